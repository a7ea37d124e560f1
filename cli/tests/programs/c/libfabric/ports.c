/* A card with two ports, whose GIDs end in an odd number and the next. */
#include "node.h"

static const struct shape usual;

static struct fi_info *info_on(enum fi_ep_type type, const char *address)
{
	return info_for(hints_for(type, FI_MSG), address, NULL, FI_SOURCE);
}

static void deliver(struct node *us, fi_addr_t to, struct node *peer)
{
	must(fi_recv(peer->ep, peer->memory, 8, peer->desc, FI_ADDR_UNSPEC, CONTEXT(1)));
	must(fi_inject(us->ep, "port", 5, to));
	expect(await_entry(peer->rx, 1, FI_MSG | FI_RECV).len, 5);
}

static void datagrams_cross(struct node *first, const char *address)
{
	struct node second = open_node(NULL, info_on(FI_EP_DGRAM, address), usual);
	struct fid_ep *foreign;

	deliver(first, insert(first, &second), &second);
	deliver(&second, insert(&second, first), first);

	must(fi_endpoint(first->domain, second.info, &foreign, NULL));
	must(fi_ep_bind(foreign, &first->av->fid, 0));
	must(fi_ep_bind(foreign, &first->tx->fid, FI_TRANSMIT | FI_RECV));
	expect(fi_enable(foreign), -FI_EINVAL);
	must(fi_close(&foreign->fid));
	close_node(&second);
}

static void a_connection_crosses(const char *from, const char *to)
{
	struct listener listener = open_listener(info_on(FI_EP_MSG, to));
	struct node client = open_node(listener.fabric, info_on(FI_EP_MSG, from), usual), server;

	must(fi_connect(client.ep, &listener.name, NULL, 0));
	server = open_node(listener.fabric, await_event(listener.eq, FI_CONNREQ).info, usual);
	must(fi_accept(server.ep, NULL, 0));
	await_event(server.eq, FI_CONNECTED);
	await_event(client.eq, FI_CONNECTED);
	deliver(&client, 0, &server);
	deliver(&server, 0, &client);
	close_node(&client);
	close_node(&server);
	close_listener(&listener);
}

void use_both_ports(void)
{
	struct node node = open_node(NULL, info_on(FI_EP_DGRAM, "::"), usual);
	char first[INET6_ADDRSTRLEN], second[INET6_ADDRSTRLEN];
	struct sockaddr_in6 name;

	must(fi_getname(&node.ep->fid, &name, &(size_t){ sizeof(name) }));
	inet_ntop(AF_INET6, &name.sin6_addr, first, sizeof(first));
	/* Either may have been the first to come up. */
	name.sin6_addr.s6_addr[15] += name.sin6_addr.s6_addr[15] % 2 ? 1 : -1;
	inet_ntop(AF_INET6, &name.sin6_addr, second, sizeof(second));

	datagrams_cross(&node, second);
	a_connection_crosses("::", second);
	a_connection_crosses(second, first);
	close_node(&node);
}
