/* Ids at each stage, and their events. */

#include "ids.h"

struct rdma_event_channel *channel;

struct sockaddr *at(const char *host, int port)
{
	static struct sockaddr_in address = { .sin_family = AF_INET };
	address.sin_port = htons(port);
	CHECK(inet_pton(AF_INET, host, &address.sin_addr) == 1);
	return (struct sockaddr *)&address;
}

int is_readable(struct rdma_event_channel *on, int wait_ms)
{
	struct pollfd watched = { .fd = on->fd, .events = POLLIN };
	return poll(&watched, 1, wait_ms) == 1;
}

struct rdma_cm_event *next(struct rdma_event_channel *on, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;
	CHECK(is_readable(on, PATIENCE_MS));
	OK(rdma_get_cm_event(on, &event));
	if (event->event != type) {
		fprintf(stderr, "%s (%d) came, not %s\n", rdma_event_str(event->event),
			event->status, rdma_event_str(type));
		exit(1);
	}
	return event;
}

void expect(struct rdma_cm_id *id, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event = next(id->channel, type);
	CHECK(event->id == id);
	OK(rdma_ack_cm_event(event));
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

struct rdma_cm_id *routed(enum rdma_port_space space, int port)
{
	struct rdma_cm_id *id = new_id(space);
	OK(rdma_resolve_addr(id, NULL, at("127.0.0.1", port), PATIENCE_MS));
	expect(id, RDMA_CM_EVENT_ADDR_RESOLVED);
	OK(rdma_resolve_route(id, PATIENCE_MS));
	expect(id, RDMA_CM_EVENT_ROUTE_RESOLVED);
	return id;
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
	OK(ibv_query_qp(id->qp, &attributes, ~0, &made));
	return attributes;
}
