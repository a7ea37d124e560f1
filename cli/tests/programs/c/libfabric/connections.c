/* Connecting, rejecting and shutting down. */
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>

#include "node.h"

#define SERVICE "7471"

static const struct shape usual;

static struct listener listen_on(const char *node)
{
	return open_listener(info_for(hints_for(FI_EP_MSG, FI_MSG), node, "0", FI_SOURCE));
}

static void expect_peers(struct node *one, struct node *other)
{
	struct sockaddr_storage name, peer;
	size_t name_bytes = sizeof(name), peer_bytes = 1;

	must(fi_getname(&one->ep->fid, &name, &name_bytes));
	expect(fi_getpeer(other->ep, &peer, &peer_bytes), -FI_ETOOSMALL);
	expect(peer_bytes, name_bytes);
	must(fi_getpeer(other->ep, &peer, &peer_bytes));
	must(memcmp(&name, &peer, name_bytes));
}

static void data_goes_both_ways(const char *node)
{
	struct listener listener = listen_on(node);
	struct node client = open_client(&listener, usual), server;
	size_t most, bytes = sizeof(most);
	struct fi_eq_cm_entry peeked;
	struct event event;
	char data[200];

	must(fi_getopt(&listener.pep->fid, FI_OPT_ENDPOINT, FI_OPT_CM_DATA_SIZE, &most, &bytes));
	expect(most, 55);
	fill(data, sizeof(data), 1);
	expect(fi_inject(client.ep, data, 1, 0), -FI_ENOTCONN);
	must(fi_connect(client.ep, &listener.name, data, sizeof(data)));

	expect(fi_eq_sread(listener.eq, &event.kind, &peeked, sizeof(peeked), MAX_WAIT_MS, FI_PEEK),
	       sizeof(peeked));
	expect(fi_eq_read(listener.eq, &event.kind, &peeked, 1, 0), -FI_ETOOSMALL);
	event = await_event(listener.eq, FI_CONNREQ);
	expect(event.fid, &listener.pep->fid);
	expect(event.info, peeked.info);
	expect(event.bytes, most);
	require(is_filled(event.data, most, 1));

	server = open_node(listener.fabric, event.info, usual);
	must(fi_accept(server.ep, "yes", 3));
	event = await_event(client.eq, FI_CONNECTED);
	expect(event.fid, &client.ep->fid);
	expect(event.bytes, 3);
	must(strcmp(event.data, "yes"));
	expect(await_event(server.eq, FI_CONNECTED).bytes, 0);
	expect(fi_reject(listener.pep, server.info->handle, NULL, 0), -FI_EOPBADSTATE);
	expect(fi_connect(client.ep, &listener.name, NULL, 0), -FI_EOPBADSTATE);

	expect_peers(&client, &server);
	expect_peers(&server, &client);
	close_node(&client);
	expect(await_event(server.eq, FI_SHUTDOWN).fid, &server.ep->fid);
	close_node(&server);
	close_listener(&listener);
}

static void a_rejection_has_data(void)
{
	struct listener listener = listen_on(NULL);
	struct node client = open_client(&listener, usual);
	struct fi_eq_err_entry error;
	struct fi_info *request;

	must(fi_connect(client.ep, &listener.name, NULL, 0));
	request = await_event(listener.eq, FI_CONNREQ).info;
	must(fi_reject(listener.pep, request->handle, "busy", 5));
	fi_freeinfo(request);

	error = await_event_error(client.eq, FI_ECONNREFUSED);
	expect(error.fid, &client.ep->fid);
	expect(error.context, client.memory);
	expect(error.err_data_size, 5);
	must(strcmp(error.err_data, "busy"));
	require(strstr(fi_eq_strerror(client.eq, error.prov_errno, NULL, NULL, 0), "refused"));
	close_node(&client);
	close_listener(&listener);
}

/* The first has its request in the EQ when the listener closes, and the second comes too late. */
static void a_closed_listener_refuses(void)
{
	struct listener listener = listen_on(NULL);
	struct node first = open_client(&listener, usual), second = open_client(&listener, usual);
	struct fi_eq_cm_entry entry;
	uint32_t kind;
	int fd;

	must(fi_control(&listener.eq->fid, FI_GETWAIT, &fd));
	expect(fcntl(fd, F_GETFL) & O_NONBLOCK, O_NONBLOCK);
	must(fi_trywait(listener.fabric, &(fid_t){ &listener.eq->fid }, 1));
	must(fi_connect(first.ep, &listener.name, NULL, 0));
	expect(poll(&(struct pollfd){ fd, POLLIN, 0 }, 1, MAX_WAIT_MS), 1);
	expect(fi_trywait(listener.fabric, &(fid_t){ &listener.eq->fid }, 1), -FI_EAGAIN);

	must(fi_close(&listener.pep->fid));
	listener.pep = NULL;
	expect(fi_eq_read(listener.eq, &kind, &entry, sizeof(entry), 0), -FI_EAGAIN);
	expect(poll(&(struct pollfd){ fd, POLLIN, 0 }, 1, 0), 0);
	await_event_error(first.eq, FI_ECONNREFUSED);
	must(fi_connect(second.ep, &listener.name, NULL, 0));
	await_event_error(second.eq, FI_ECONNREFUSED);
	close_node(&first);
	close_node(&second);
	close_listener(&listener);
}

static void a_full_backlog_refuses(void)
{
	struct listener listener = listen_on(NULL);
	struct node first = open_client(&listener, usual), second = open_client(&listener, usual);
	struct fi_eq_cm_entry entry;
	uint32_t kind;

	must(fi_control(&listener.pep->fid, FI_BACKLOG, &(int){ 1 }));
	must(fi_connect(first.ep, &listener.name, NULL, 0));
	expect(fi_eq_sread(listener.eq, &kind, &entry, sizeof(entry), MAX_WAIT_MS, FI_PEEK),
	       sizeof(entry));
	must(fi_connect(second.ep, &listener.name, NULL, 0));
	await_event_error(second.eq, FI_ECONNREFUSED);

	must(fi_close(await_event(listener.eq, FI_CONNREQ).info->handle));
	fi_freeinfo(entry.info);
	await_event_error(first.eq, FI_ECONNREFUSED);
	close_node(&first);
	close_node(&second);
	close_listener(&listener);
}

/* The client may have left before the server's thread has seen that it came. */
static void a_brief_connection_is_no_failure(void)
{
	struct listener listener = listen_on(NULL);

	for (int round = 0; round < 10; round++) {
		struct node client = open_client(&listener, usual), server;

		must(fi_connect(client.ep, &listener.name, NULL, 0));
		server = open_node(listener.fabric, await_event(listener.eq, FI_CONNREQ).info, usual);
		must(fi_accept(server.ep, NULL, 0));
		await_event(client.eq, FI_CONNECTED);
		close_node(&client);
		await_event(server.eq, FI_CONNECTED);
		await_event(server.eq, FI_SHUTDOWN);
		close_node(&server);
	}
	close_listener(&listener);
}

static void an_address_has_one_listener(void)
{
	struct listener listener = listen_on(NULL);
	struct sockaddr_in foreign = { AF_INET, 0, { inet_addr("192.0.2.1") }, { 0 } };
	struct fid_pep *second;

	must(fi_passive_ep(listener.fabric, listener.info, &second, NULL));
	expect(fi_setname(&second->fid, &listener.name, sizeof(foreign)), -FI_EADDRINUSE);
	expect(fi_setname(&second->fid, &foreign, sizeof(foreign)), -FI_EADDRNOTAVAIL);
	expect(fi_listen(second), -FI_ENOEQ);
	must(fi_close(&second->fid));
	close_listener(&listener);
}

static void shutting_down_cancels_what_is_posted(void)
{
	struct pair pair = open_pair(usual);
	struct node *client = &pair.client, *server = &pair.server;
	struct fi_cq_err_entry error = { 0 };

	must(fi_recv(client->ep, client->memory, 8, client->desc, 0, CONTEXT(1)));
	must(fi_recv(server->ep, server->memory, 8, server->desc, 0, CONTEXT(2)));
	must(fi_recv(server->ep, server->memory, 8, server->desc, 0, CONTEXT(3)));
	must(fi_send(client->ep, client->memory, 8, client->desc, 0, CONTEXT(4)));
	await_entry(client->tx, 4, FI_MSG | FI_SEND);

	must(fi_shutdown(client->ep, 0));
	expect(fi_cq_readerr(client->rx, &error, 0), 1);
	expect(error.op_context, 1);
	expect(error.err, FI_ECANCELED);
	expect(fi_inject(client->ep, "", 1, 0), -FI_ENOTCONN);

	await_event(client->eq, FI_SHUTDOWN);
	await_event(server->eq, FI_SHUTDOWN);
	await_entry(server->rx, 2, FI_MSG | FI_RECV);
	await_error(server->rx, 3, FI_ECANCELED);
	must(fi_shutdown(server->ep, 0));
	must(fi_trywait(pair.listener.fabric, &(fid_t){ &server->eq->fid }, 1));
	close_pair(&pair);
}

static void closing_discards_what_is_posted(void)
{
	struct pair pair = open_pair(usual);
	struct node *client = &pair.client, *server = &pair.server;

	must(fi_recv(server->ep, server->memory, 8, server->desc, 0, CONTEXT(1)));
	must(fi_recv(server->ep, server->memory, 8, server->desc, 0, CONTEXT(2)));
	must(fi_send(client->ep, client->memory, 8, client->desc, 0, CONTEXT(3)));
	await_entry(client->tx, 3, FI_MSG | FI_SEND);
	must(fi_close(&server->ep->fid));
	server->ep = NULL;
	await_entry(server->rx, 1, FI_MSG | FI_RECV);
	expect_empty(server->rx);
	close_pair(&pair);
}

/* In a process of its own, it takes one message and ends without closing anything. */
void serve_and_vanish(bool is_killed)
{
	struct fi_info *info = info_for(hints_for(FI_EP_MSG, FI_MSG), NULL, SERVICE, FI_SOURCE);
	struct listener listener = open_listener(info);
	struct node node;

	puts("listening");
	node = open_node(listener.fabric, await_event(listener.eq, FI_CONNREQ).info, usual);
	must(fi_recv(node.ep, NULL, 0, NULL, 0, CONTEXT(1)));
	must(fi_accept(node.ep, NULL, 0));
	await_entry(node.rx, 1, FI_MSG | FI_RECV);
	if (is_killed)
		raise(SIGKILL);
}

void outlive_server(void)
{
	struct fi_info *info = info_for(hints_for(FI_EP_MSG, FI_MSG), "127.0.0.1", SERVICE, 0);
	struct node node = open_node(NULL, info, usual);

	must(fi_recv(node.ep, NULL, 0, NULL, 0, CONTEXT(1)));
	must(fi_connect(node.ep, NULL, NULL, 0));
	await_event(node.eq, FI_CONNECTED);
	must(fi_inject(node.ep, NULL, 0, 0));
	await_event(node.eq, FI_SHUTDOWN);
	await_error(node.rx, 1, FI_ECANCELED);
	close_node(&node);
}

enum { IN_A_ROW = 40 };

struct row {
	struct listener listener;
	struct node clients[IN_A_ROW];
};

static void *connect_in_a_row(void *argument)
{
	struct row *row = argument;

	for (int i = 0; i < IN_A_ROW; i++) {
		must(fi_connect(row->clients[i].ep, &row->listener.name, NULL, 0));
		await_event(row->clients[i].eq, FI_CONNECTED);
	}
	return NULL;
}

static void events_come_in_the_order_of_the_peers_messages(void)
{
	struct row row = { .listener = listen_on(NULL) };
	struct fid_eq *eq = row.listener.eq;
	struct node servers[IN_A_ROW];
	pthread_t client;

	for (int i = 0; i < IN_A_ROW; i++)
		row.clients[i] = open_client(&row.listener, usual);
	must(pthread_create(&client, NULL, connect_in_a_row, &row));
	for (int i = 0; i < IN_A_ROW; i++) {
		servers[i] = open_node(row.listener.fabric, await_event(eq, FI_CONNREQ).info,
				       (struct shape){ .eq = eq });
		must(fi_accept(servers[i].ep, NULL, 0));
		await_event(eq, FI_CONNECTED);
	}
	must(pthread_join(client, NULL));
	for (int i = 0; i < IN_A_ROW; i++) {
		close_node(&servers[i]);
		close_node(&row.clients[i]);
	}
	close_listener(&row.listener);
}

void test_connections(void)
{
	data_goes_both_ways(NULL);
	data_goes_both_ways("127.0.0.1");
	data_goes_both_ways("::");
	a_rejection_has_data();
	a_closed_listener_refuses();
	a_full_backlog_refuses();
	a_brief_connection_is_no_failure();
	events_come_in_the_order_of_the_peers_messages();
	an_address_has_one_listener();
	shutting_down_cancels_what_is_posted();
	closing_discards_what_is_posted();
}
