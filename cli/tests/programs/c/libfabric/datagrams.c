/* Address vectors, datagrams and groups. */
#include "node.h"

#define SENT (FI_MSG | FI_SEND)
#define RECEIVED (FI_MSG | FI_RECV)

enum { GREETING_BYTES = 1500 };

static struct node open_datagrams(const char *destination)
{
	struct fi_info *hints = hints_for(FI_EP_DGRAM, FI_MSG | FI_MULTICAST);

	return open_node(NULL, info_for(hints, destination, NULL, 0), (struct shape){ 0 });
}

static void deliver(struct node *us, fi_addr_t to, struct node *peer, size_t bytes)
{
	memset(peer->memory, 0, bytes + 1);
	fill(us->memory, bytes, bytes);
	must(fi_recv(peer->ep, peer->memory, 4096, peer->desc, FI_ADDR_UNSPEC, CONTEXT(1)));
	must(fi_senddata(us->ep, us->memory, bytes, us->desc, 77, to, CONTEXT(2)));
	expect(await_entry(peer->rx, 1, RECEIVED | FI_REMOTE_CQ_DATA).len, bytes);
	require(is_filled(peer->memory, bytes, bytes) && !peer->memory[bytes]);
	await_entry(us->tx, 2, SENT);
}

static void a_vector_is_a_table(struct node *us, struct node *peer)
{
	struct sockaddr_in names[3], found;
	size_t bytes = sizeof(found);
	char text[64], wanted[64];
	fi_addr_t places[3];
	int errors[3];

	must(fi_getname(&us->ep->fid, &names[0], &bytes));
	must(fi_getname(&peer->ep->fid, &names[2], &bytes));
	names[1] = names[2];
	names[1].sin_addr.s_addr = inet_addr("239.1.2.4");
	expect(fi_av_insert(us->av, names, 3, places, FI_SYNC_ERR, errors), 2);
	require(places[0] == 0 && places[1] == FI_ADDR_NOTAVAIL && places[2] == 1);
	require(errors[0] == 0 && errors[1] == FI_EINVAL && errors[2] == 0);
	deliver(us, 0, us, 10);

	names[0].sin_family = AF_UNIX;
	names[1].sin_family = AF_INET6;
	expect(fi_av_insert(us->av, names, 3, places, FI_SYNC_ERR, errors), 1);
	require(errors[0] == FI_EINVAL && errors[1] == FI_EINVAL && places[2] == 2);
	places[0] = 0;

	must(fi_av_lookup(us->av, 1, &found, &bytes));
	must(memcmp(&found, &names[2], sizeof(found)));
	sprintf(wanted, "fi_sockaddr_in://%s:%d", inet_ntoa(found.sin_addr), ntohs(found.sin_port));
	bytes = sizeof(text);
	must(strcmp(fi_av_straddr(us->av, &found, text, &bytes), wanted));
	expect(bytes, strlen(wanted) + 1);

	must(fi_av_remove(us->av, (fi_addr_t[]){ 1, 0 }, 2, 0));
	expect(fi_av_remove(us->av, places, 1, 0), -FI_EINVAL);
	expect(fi_inject(us->ep, "", 1, 1), -FI_EINVAL);
	expect(fi_av_insertsvc(us->av, wanted, NULL, places, 0, NULL), 1);
	expect(places[0], 0);
}

static ssize_t inject_once_asked(struct node *us, fi_addr_t to)
{
	ssize_t outcome;

	while ((outcome = fi_inject(us->ep, "late", 5, to)) == -FI_EAGAIN)
		poll(NULL, 0, 1);
	return outcome;
}

static void a_peer_is_inserted_before_it_is_there(struct node *us)
{
	struct sockaddr_in name, found;
	size_t bytes = sizeof(name);
	struct node peer;
	fi_addr_t to;

	must(fi_getname(&us->ep->fid, &name, &bytes));
	name.sin_port = htons(9009);
	expect(fi_av_insert(us->av, &name, 1, &to, 0, NULL), 1);
	must(fi_av_lookup(us->av, to, &found, &bytes));
	must(memcmp(&found, &name, sizeof(name)));
	expect(inject_once_asked(us, to), -FI_ECONNREFUSED);

	peer = open_node(NULL, info_for(hints_for(FI_EP_DGRAM, FI_MSG), NULL, "9009", FI_SOURCE),
			 (struct shape){ 0 });
	must(fi_recv(peer.ep, peer.memory, 100, peer.desc, FI_ADDR_UNSPEC, CONTEXT(1)));
	must(inject_once_asked(us, to));
	expect(await_entry(peer.rx, 1, RECEIVED).len, 5);
	must(strcmp(peer.memory, "late"));
	deliver(us, to, &peer, 100);
	close_node(&peer);

	/* No port has this LID, and a send does not wait to be told so. */
	name.sin_addr.s_addr = inet_addr("198.18.99.99");
	expect(fi_av_insert(us->av, &name, 1, &to, 0, NULL), 1);
	expect(fi_inject(us->ep, "lost", 5, to), -FI_EAGAIN);
	expect(inject_once_asked(us, to), -FI_EHOSTUNREACH);
}

static void a_long_datagram_is_cut(struct node *us, fi_addr_t to, struct node *peer)
{
	struct fi_cq_err_entry error;

	memset(peer->memory, 0, 200);
	fill(us->memory, 2048, 3);
	must(fi_recv(peer->ep, peer->memory, 100, peer->desc, FI_ADDR_UNSPEC, CONTEXT(1)));
	must(fi_send(us->ep, us->memory, 2048, us->desc, to, CONTEXT(2)));
	error = await_error(peer->rx, 1, FI_ETRUNC);
	require(error.len == 100 && error.olen == 1948);
	require(is_filled(peer->memory, 100, 3) && !peer->memory[100]);
	await_entry(us->tx, 2, SENT);
	deliver(us, to, peer, 100);
	expect(fi_send(us->ep, us->memory, 4097, us->desc, to, NULL), -FI_EMSGSIZE);
}

static void a_failed_endpoint_is_enabled_again(struct node *us, fi_addr_t to, struct node *peer)
{
	char unregistered[200] = { 0 };

	must(fi_send(us->ep, unregistered, sizeof(unregistered), us->desc, to, CONTEXT(1)));
	await_error(us->tx, 1, FI_EACCES);
	must(fi_enable(us->ep));
	deliver(us, to, peer, 200);

	must(fi_recv(peer->ep, unregistered, 200, peer->desc, FI_ADDR_UNSPEC, CONTEXT(2)));
	must(fi_inject(us->ep, "", 1, to));
	await_error(peer->rx, 2, FI_EACCES);
	must(fi_enable(peer->ep));
	deliver(us, to, peer, 200);
}

static struct fid_mc *join(struct node *node, uint64_t flags)
{
	struct fi_eq_entry entry;
	struct fid_mc *group;
	uint32_t kind;

	must(fi_join(node->ep, node->info->dest_addr, flags, &group, CONTEXT(7)));
	expect(fi_eq_sread(node->eq, &kind, &entry, sizeof(entry), MAX_WAIT_MS, 0), sizeof(entry));
	require(kind == FI_JOIN_COMPLETE && entry.fid == &group->fid && entry.context == CONTEXT(7));
	return group;
}

static void greet(struct node *node, struct fid_mc *group)
{
	struct iovec iov = { node->memory, GREETING_BYTES };
	struct fi_msg message = { &iov, &node->desc, 1, fi_mc_addr(group), CONTEXT(2), 0 };

	fill(node->memory, GREETING_BYTES, 4);
	must(fi_sendmsg(node->ep, &message, FI_MULTICAST));
	await_entry(node->tx, 2, SENT | FI_MULTICAST);
}

static void await_greeting(struct node *node)
{
	expect(await_entry(node->rx, 1, RECEIVED).len, GREETING_BYTES);
	require(is_filled(node->memory, GREETING_BYTES, 4));
}

static void only_members_receive(const char *address)
{
	struct node sender = open_datagrams(address), stays = open_datagrams(address);
	struct node leaves = open_datagrams(address), *all[] = { &sender, &stays, &leaves };
	struct fid_mc *sending = join(&sender, FI_SEND), *staying = join(&stays, FI_RECV);
	struct fid_mc *leaving = join(&leaves, 0), *none;

	expect(fi_join(stays.ep, stays.info->src_addr, 0, &none, NULL), -FI_EINVAL);
	expect(fi_close(&leaves.ep->fid), -FI_EBUSY);
	must(fi_close(&leaving->fid));
	for (int i = 0; i < 3; i++)
		must(fi_recv(all[i]->ep, all[i]->memory, 2048, all[i]->desc, 0, CONTEXT(1)));
	greet(&sender, sending);
	await_greeting(&stays);
	expect_empty(sender.rx);
	expect_empty(leaves.rx);

	/* One that is closed at once leaves no event behind. */
	must(fi_join(leaves.ep, leaves.info->dest_addr, 0, &leaving, NULL));
	must(fi_close(&leaving->fid));
	must(fi_trywait(leaves.fabric, &(fid_t){ &leaves.eq->fid }, 1));
	must(fi_close(&sending->fid));
	must(fi_close(&staying->fid));
	for (int i = 0; i < 3; i++)
		close_node(all[i]);
}

void test_datagrams(void)
{
	struct node us = open_datagrams(NULL), peer = open_datagrams(NULL);

	a_vector_is_a_table(&us, &peer);
	for (size_t bytes = 0; bytes <= 2048; bytes += 128)
		deliver(&us, 0, &peer, bytes);
	a_peer_is_inserted_before_it_is_there(&us);
	a_long_datagram_is_cut(&us, 0, &peer);
	a_failed_endpoint_is_enabled_again(&us, 0, &peer);
	close_node(&us);
	close_node(&peer);
	only_members_receive("239.1.2.4");
	only_members_receive("ff05::1234");
}

void listen_to_group(const char *address)
{
	struct node node = open_datagrams(address);
	struct fid_mc *group;

	must(fi_recv(node.ep, node.memory, 2048, node.desc, FI_ADDR_UNSPEC, CONTEXT(1)));
	group = join(&node, 0);
	puts("joined");
	await_greeting(&node);
	puts("greeted");
	must(fi_close(&group->fid));
	close_node(&node);
}

void fail_to_join(const char *address)
{
	struct node node = open_datagrams(address);
	struct fi_eq_err_entry error;
	struct fid_mc *group;

	must(fi_join(node.ep, node.info->dest_addr, 0, &group, CONTEXT(7)));
	error = await_event_error(node.eq, FI_EINVAL);
	require(error.fid == &group->fid && error.context == CONTEXT(7));
	puts(fi_eq_strerror(node.eq, error.prov_errno, NULL, NULL, 0));
	expect(fi_inject(node.ep, "", 1, fi_mc_addr(group)), -FI_EOPBADSTATE);
	must(fi_close(&group->fid));
	close_node(&node);
}

void send_to_group(const char *address)
{
	struct node node = open_datagrams(address);
	struct fid_mc *group = join(&node, FI_SEND);

	greet(&node, group);
	must(fi_close(&group->fid));
	close_node(&node);
}
