#include "node.h"

void expect_at(const char *file, int line, const char *what, long value, long wanted)
{
	if (value == wanted)
		return;
	fprintf(stderr, "%s:%d: %s is %ld (%s), not %ld\n", file, line, what, value,
		value < 0 ? fi_strerror(-value) : "no error", wanted);
	exit(1);
}

struct fi_info *hints_for(enum fi_ep_type type, uint64_t caps)
{
	struct fi_info *hints = fi_allocinfo();

	hints->caps = caps;
	hints->mode = FI_RX_CQ_DATA;
	hints->ep_attr->type = type;
	hints->domain_attr->mr_mode = MR_MODE;
	hints->fabric_attr->prov_name = strdup("uhca");
	return hints;
}

struct fi_info *info_for(struct fi_info *hints, const char *node, const char *service,
			 uint64_t flags)
{
	struct fi_info *info;

	must(fi_getinfo(API, node, service, flags, hints, &info));
	fi_freeinfo(hints);
	return info;
}

static struct fid_eq *open_eq(struct fid_fabric *fabric)
{
	struct fi_eq_attr attr = { .wait_obj = FI_WAIT_FD, .flags = FI_WRITE };
	struct fid_eq *eq;

	must(fi_eq_open(fabric, &attr, &eq, NULL));
	return eq;
}

struct node open_node(struct fid_fabric *fabric, struct fi_info *info, struct shape shape)
{
	struct fi_cq_attr cq = { .format = shape.format ?: FI_CQ_FORMAT_DATA,
				 .wait_obj = FI_WAIT_FD };
	uint64_t access = FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
	struct node node = { .info = info, .memory = calloc(1, MEMORY_BYTES) };

	if (shape.depth)
		info->tx_attr->size = info->rx_attr->size = shape.depth;
	if (!fabric) {
		must(fi_fabric(info->fabric_attr, &node.fabric, NULL));
		fabric = node.fabric;
	}
	node.eq = open_eq(fabric);
	must(fi_domain(fabric, info, &node.domain, NULL));
	must(fi_cq_open(node.domain, &cq, &node.tx, NULL));
	must(fi_cq_open(node.domain, &cq, &node.rx, NULL));
	must(fi_mr_reg(node.domain, node.memory, MEMORY_BYTES, access, 0, 0, 0, &node.mr, NULL));
	node.desc = fi_mr_desc(node.mr);

	must(fi_endpoint(node.domain, info, &node.ep, node.memory));
	if (info->ep_attr->type != FI_EP_MSG) {
		must(fi_av_open(node.domain, &(struct fi_av_attr){ 0 }, &node.av, NULL));
		must(fi_ep_bind(node.ep, &node.av->fid, 0));
	}
	must(fi_ep_bind(node.ep, &(shape.eq ?: node.eq)->fid, 0));
	must(fi_ep_bind(node.ep, &node.tx->fid, FI_TRANSMIT | shape.bind_flags));
	must(fi_ep_bind(node.ep, &node.rx->fid, FI_RECV | shape.bind_flags));
	must(fi_enable(node.ep));
	return node;
}

#define close_any(object) must((object) ? fi_close(&(object)->fid) : 0)

void close_node(struct node *node)
{
	close_any(node->ep);
	close_any(node->mr);
	close_any(node->av);
	close_any(node->rx);
	close_any(node->tx);
	close_any(node->domain);
	close_any(node->eq);
	close_any(node->fabric);
	fi_freeinfo(node->info);
	free(node->memory);
}

fi_addr_t insert(struct node *node, struct node *peer)
{
	struct sockaddr_storage name;
	size_t bytes = sizeof(name);
	fi_addr_t address;

	must(fi_getname(&peer->ep->fid, &name, &bytes));
	expect(fi_av_insert(node->av, &name, 1, &address, 0, NULL), 1);
	return address;
}

struct listener open_listener(struct fi_info *info)
{
	struct listener listener = { .info = info };
	size_t bytes = sizeof(listener.name);

	must(fi_fabric(info->fabric_attr, &listener.fabric, NULL));
	listener.eq = open_eq(listener.fabric);
	must(fi_passive_ep(listener.fabric, info, &listener.pep, NULL));
	must(fi_pep_bind(listener.pep, &listener.eq->fid, 0));
	must(fi_listen(listener.pep));
	must(fi_getname(&listener.pep->fid, &listener.name, &bytes));
	return listener;
}

void close_listener(struct listener *listener)
{
	close_any(listener->pep);
	close_any(listener->eq);
	close_any(listener->fabric);
	fi_freeinfo(listener->info);
}

struct node open_client(struct listener *listener, struct shape shape)
{
	return open_node(listener->fabric, fi_dupinfo(listener->info), shape);
}

struct pair open_pair(struct shape shape)
{
	return connect_pair(info_for(hints_for(FI_EP_MSG, FI_MSG | FI_RMA), NULL, NULL, 0), shape);
}

/* One thread waits for the server first, so the client must progress with no call. */
struct pair connect_pair(struct fi_info *info, struct shape shape)
{
	struct pair pair = { .listener = open_listener(info) };
	struct listener *listener = &pair.listener;

	pair.client = open_client(listener, shape);
	must(fi_connect(pair.client.ep, &listener->name, NULL, 0));
	pair.server = open_node(listener->fabric, await_event(listener->eq, FI_CONNREQ).info, shape);
	must(fi_accept(pair.server.ep, NULL, 0));
	await_event(pair.server.eq, FI_CONNECTED);
	await_event(pair.client.eq, FI_CONNECTED);
	return pair;
}

void close_pair(struct pair *pair)
{
	close_node(&pair->client);
	close_node(&pair->server);
	close_listener(&pair->listener);
}

struct event await_event(struct fid_eq *eq, uint32_t kind)
{
	struct event event = { 0 };
	size_t room = sizeof(event) - offsetof(struct event, fid);
	ssize_t bytes = fi_eq_sread(eq, &event.kind, &event.fid, room, MAX_WAIT_MS, 0);

	must(bytes < 0 ? bytes : 0);
	expect(event.kind, kind);
	event.bytes = bytes - sizeof(struct fi_eq_cm_entry);
	return event;
}

struct fi_eq_err_entry await_event_error(struct fid_eq *eq, int error)
{
	struct fi_eq_err_entry entry = { 0 };
	struct fi_eq_entry none;
	uint32_t kind;

	expect(fi_eq_sread(eq, &kind, &none, sizeof(none), MAX_WAIT_MS, 0), -FI_EAVAIL);
	expect(fi_eq_readerr(eq, &entry, 0), sizeof(entry));
	expect(entry.err, error);
	return entry;
}

struct fi_cq_data_entry await_entry(struct fid_cq *cq, uintptr_t context, uint64_t flags)
{
	struct fi_cq_data_entry entry;

	expect(fi_cq_sread(cq, &entry, 1, NULL, MAX_WAIT_MS), 1);
	expect(entry.op_context, context);
	expect(entry.flags, flags);
	return entry;
}

struct fi_cq_err_entry await_error(struct fid_cq *cq, uintptr_t context, int error)
{
	struct fi_cq_err_entry entry = { 0 };
	struct fi_cq_tagged_entry none;

	expect(fi_cq_sread(cq, &none, 1, NULL, MAX_WAIT_MS), -FI_EAVAIL);
	expect(fi_cq_readerr(cq, &entry, 0), 1);
	expect(entry.op_context, context);
	expect(entry.err, error);
	return entry;
}

void expect_empty(struct fid_cq *cq)
{
	struct fi_cq_tagged_entry none;

	expect(fi_cq_read(cq, &none, 1), -FI_EAGAIN);
}

static char byte_at(size_t place, unsigned seed)
{
	return (place + 1) * 2654435761u >> 13 ^ seed;
}

void fill(char *bytes, size_t count, unsigned seed)
{
	for (size_t place = 0; place < count; place++)
		bytes[place] = byte_at(place, seed);
}

bool is_filled(const char *bytes, size_t count, unsigned seed)
{
	for (size_t place = 0; place < count; place++)
		if (bytes[place] != byte_at(place, seed))
			return false;
	return true;
}
