/* Ids at each stage, and their events. */

#include "ids.h"

struct rdma_event_channel *channel;

struct sockaddr *at(const char *host, int port)
{
	static union {
		struct sockaddr any;
		struct sockaddr_in v4;
		struct sockaddr_in6 v6;
	} address;

	memset(&address, 0, sizeof address);
	address.any.sa_family = strchr(host, ':') ? AF_INET6 : AF_INET;
	address.v4.sin_port = htons(port);
	CHECK(inet_pton(AF_INET, host, &address.v4.sin_addr) ||
	      inet_pton(AF_INET6, host, &address.v6.sin6_addr));
	return &address.any;
}

struct sockaddr *here(int family, int port)
{
	return at(family == AF_INET ? getenv("HERE4") ?: "127.0.0.1" : getenv("HERE6") ?: "::1", port);
}

struct sockaddr *port_address(int port)
{
	struct ibv_context **devices = rdma_get_devices(NULL);
	struct ibv_port_attr first;
	char text[INET_ADDRSTRLEN];

	OK(ibv_query_port(devices[0], 1, &first));
	rdma_free_devices(devices);
	sprintf(text, "198.18.%d.%d", first.lid >> 8, first.lid & 0xff);
	return at(getenv("HERE4") ?: text, port);
}

uint32_t unused_qpn(void)
{
	static uint32_t given;

	return 0x400000 + (getpid() % 0x1000 << 8) + given++;
}

int set_flag(struct rdma_cm_id *id, int option, int value)
{
	return rdma_set_option(id, RDMA_OPTION_ID, option, &value, sizeof value);
}

int is_readable(struct rdma_event_channel *on, int wait_ms)
{
	struct pollfd watched = { .fd = on->fd, .events = POLLIN };
	return poll(&watched, 1, wait_ms) == 1;
}

struct rdma_cm_event *next(struct rdma_event_channel *on, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;
	CHECK(is_readable(on, MAX_WAIT_MS));
	OK(rdma_get_cm_event(on, &event));
	if (event->event != type) {
		fprintf(stderr, "%s (%d) came, not %s\n", rdma_event_str(event->event),
			event->status, rdma_event_str(type));
		exit(1);
	}
	return event;
}

struct rdma_cm_event take(struct rdma_event_channel *on, enum rdma_cm_event_type type)
{
	static char data[UINT8_MAX];
	struct rdma_cm_event *event = next(on, type), copy = *event;
	struct rdma_conn_param *said = &copy.param.conn;

	if (said->private_data_len)
		said->private_data = memcpy(data, said->private_data, said->private_data_len);
	OK(rdma_ack_cm_event(event));
	return copy;
}

void expect(struct rdma_cm_id *id, enum rdma_cm_event_type type)
{
	CHECK(take(id->channel, type).id == id);
}

/* Each has a channel of its own, so that the two ends' events need no order. */
struct rdma_cm_id *new_id(enum rdma_port_space space)
{
	struct rdma_cm_id *id;
	OK(rdma_create_id(rdma_create_event_channel(), &id, &channel, space));
	return id;
}

struct rdma_cm_id *listener(enum rdma_port_space space, int port)
{
	struct rdma_cm_id *id = new_id(space);
	OK(rdma_bind_addr(id, at("0.0.0.0", port)));
	OK(rdma_listen(id, 0));
	return id;
}

struct rdma_cm_id *resolved(enum rdma_port_space space, struct sockaddr *address)
{
	struct rdma_cm_id *id = new_id(space);
	OK(rdma_resolve_addr(id, NULL, address, MAX_WAIT_MS));
	expect(id, RDMA_CM_EVENT_ADDR_RESOLVED);
	return id;
}

struct rdma_cm_id *routed_to(enum rdma_port_space space, struct sockaddr *address)
{
	struct rdma_cm_id *id = resolved(space, address);
	OK(rdma_resolve_route(id, MAX_WAIT_MS));
	expect(id, RDMA_CM_EVENT_ROUTE_RESOLVED);
	return id;
}

struct rdma_cm_id *routed(enum rdma_port_space space, int port)
{
	return routed_to(space, here(AF_INET, port));
}

void give_qp(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr_ex wanted = { .cap = { 4, 4, 1, 1, 16 }, .qp_type = id->qp_type };
	OK(rdma_create_qp_ex(id, &wanted));
}

struct ibv_qp_attr query(struct rdma_cm_id *id)
{
	struct ibv_qp_attr attributes;
	struct ibv_qp_init_attr made;
	OK(ibv_query_qp(id->qp, &attributes, EVERY_ATTRIBUTE, &made));
	return attributes;
}

struct rdma_cm_id *accept_next(struct rdma_cm_id *server, struct rdma_cm_id *client,
			       struct rdma_conn_param *reply)
{
	struct rdma_cm_id *asked = take(server->channel, RDMA_CM_EVENT_CONNECT_REQUEST).id;
	give_qp(asked);
	OK(rdma_accept(asked, reply));
	expect(client, RDMA_CM_EVENT_ESTABLISHED);
	expect(asked, RDMA_CM_EVENT_ESTABLISHED);
	return asked;
}

struct rdma_cm_id *establish(struct rdma_cm_id *server, struct rdma_cm_id *client)
{
	give_qp(client);
	OK(rdma_connect(client, NULL));
	return accept_next(server, client, NULL);
}
