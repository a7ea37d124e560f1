/* Atomics, fences, empty messages, UC and UD. */
#include "suite.h"

#include <arpa/inet.h>
#include <string.h>

/* UD has the first two, and UC the first four. */
static const enum ibv_wr_opcode opcodes[] = {
	IBV_WR_SEND,
	IBV_WR_SEND_WITH_IMM,
	IBV_WR_RDMA_WRITE,
	IBV_WR_RDMA_WRITE_WITH_IMM,
	IBV_WR_RDMA_READ,
};

/* Sends every operation of the transport in one list. */
static void transfer_each_operation(struct connection *link, uint32_t length, uint32_t offset)
{
	size_t count = link->shape.type == IBV_QPT_UD ? 2 : link->shape.type == IBV_QPT_UC ? 4 : 5;
	struct request list[COUNT(opcodes)];

	/* Nothing acknowledges a UC write, but the immediate after it shows that it has arrived. */
	for (size_t i = 0; i < count; i++)
		list[i] = make_request(link, opcodes[i], length, offset, 3 * offset);
	transfer(link, list, count);
}

/* One list, longer than may be in flight, on one word: each result shows the steps before it. */
static void atomics(struct connection *link)
{
	static const uint64_t start = 0x01020304ffffffff, other = 0xf0e0d0c0b0a09080;
	static const struct {
		enum ibv_wr_opcode opcode;
		uint64_t compare_add, swap;
	} steps[] = {
		{ IBV_WR_ATOMIC_FETCH_AND_ADD, 1, 0 }, /* carries into the upper half */
		{ IBV_WR_ATOMIC_FETCH_AND_ADD, -1, 0 }, /* carries out of the word */
		{ IBV_WR_ATOMIC_CMP_AND_SWP, start ^ 1, 7 }, /* two misses, by one bit */
		{ IBV_WR_ATOMIC_CMP_AND_SWP, start ^ 1ull << 63, 7 },
		{ IBV_WR_ATOMIC_CMP_AND_SWP, start, other },
		{ IBV_WR_ATOMIC_CMP_AND_SWP, start, 7 },
		{ IBV_WR_ATOMIC_FETCH_AND_ADD, 0, 0 },
		{ IBV_WR_ATOMIC_FETCH_AND_ADD, 0x1122334455667788, 0 },
	};
	struct ibv_sge word = take_buffer(link->responder, sizeof(start), 8);
	struct request list[COUNT(steps)];

	memcpy((void *)(uintptr_t)word.addr, &start, sizeof(start));
	memcpy(expected_bytes(link->responder, word), &start, sizeof(start));
	for (size_t i = 0; i < COUNT(steps); i++) {
		list[i] = make_request(link, steps[i].opcode, sizeof(start), 0, 0);
		list[i].remote.sge[0] = word;
		list[i].compare_add = steps[i].compare_add;
		list[i].swap = steps[i].swap;
	}
	transfer(link, list, COUNT(steps));
}

/* Sends back the bytes that the read before it fetches. */
static void fence(struct connection *link)
{
	struct request list[] = {
		make_request(link, IBV_WR_RDMA_READ, 300000, 0, 0),
		make_request(link, IBV_WR_SEND, 64, 0, 0),
	};

	list[1].local.sge[0].addr = list[0].local.sge[0].addr + 300000 - 64;
	list[1].flags |= IBV_SEND_FENCE;
	transfer(link, list, COUNT(list));
}

static void empty_messages(struct connection *link)
{
	transfer_each_operation(link, 0, 0);
	transfer_each_operation(link, 1, 0);
}

static void empty_rdma_needs_no_key(struct connection *link)
{
	struct request list[] = {
		make_request(link, IBV_WR_RDMA_WRITE, 0, 0, 0),
		make_request(link, IBV_WR_RDMA_READ, 0, 0, 0),
	};

	list[0].key = list[1].key = ~link->responder->mr->rkey;
	transfer(link, list, COUNT(list));
}

static void uc_sizes(struct connection *link)
{
	static const uint32_t lengths[] = { 1, 5, 1023, 1024, 1025, 4096, 12289, 65537 };

	for (size_t i = 0; i < COUNT(lengths); i++)
		transfer_each_operation(link, lengths[i], i);
}

static void ud_sizes(struct connection *link)
{
	const uint32_t mtu = 128 << link->requester->port.active_mtu;
	const uint32_t lengths[] = { 1, 2, 3, 4, 257, mtu - 1, mtu };

	for (size_t i = 0; i < COUNT(lengths); i++)
		transfer_each_operation(link, lengths[i], i);
}

/* Sends one datagram along `path`, and returns the completion of its receive. */
static struct ibv_wc send_along(struct connection *link, struct ibv_ah_attr *path, uint32_t length)
{
	struct request request = make_request(link, IBV_WR_SEND, length, 0, 0);
	struct endpoint *end = link->requester;

	must(!ibv_destroy_ah(end->ah));
	must(end->ah = ibv_create_ah(end->pd, path));
	expect_effects(link, &request, 1);
	post_receives(link, &request, 1);
	post_requests(link, &request, 1);
	check_requests(link, &request, 1);

	struct ibv_wc wc = check_receives(link, &request, 1);

	check_memory(link);
	expect_equal(wc.sl, path->sl);
	expect_equal(!!(wc.wc_flags & IBV_WC_GRH), path->is_global);
	return wc;
}

static void global_route(struct connection *link)
{
	enum { LENGTH = 101, PADDED = 104, BTH = 12, DETH = 8, ICRC = 4, NEXT_IS_BTH = 0x1b };
	struct endpoint *sender = link->requester, *receiver = link->responder;
	struct ibv_ah_attr path = attributes_for(sender, receiver, link->shape).ah_attr;
	struct connection back = reversed(link);
	struct ibv_grh *grh = &receiver->grh;

	path.sl = 5;
	send_along(link, &path, LENGTH);

	path.is_global = 1;
	path.grh.traffic_class = 0xa5;
	path.grh.flow_label = 0x12345;
	path.grh.hop_limit = 9;
	struct ibv_wc wc = send_along(link, &path, LENGTH);

	expect_equal(ntohl(grh->version_tclass_flow), 0x6a512345);
	expect_equal(ntohs(grh->paylen), BTH + DETH + PADDED + ICRC);
	expect_equal(grh->next_hdr, NEXT_IS_BTH);
	expect_equal(grh->hop_limit, 9);
	require(!memcmp(&grh->sgid, &sender->gid, sizeof(grh->sgid)), "the source GID is wrong");
	require(!memcmp(&grh->dgid, &receiver->gid, sizeof(grh->dgid)), "the target GID is wrong");

	/* The completion and the header are all that a server has to answer by. */
	must(!ibv_init_ah_from_wc(receiver->context, PORT, &wc, grh, &path));
	send_along(&back, &path, LENGTH);
}

static uint32_t qkey_violations(struct endpoint *end)
{
	struct ibv_port_attr port;

	must(!ibv_query_port(end->context, PORT, &port));
	return port.qkey_viol_cntr;
}

/* The first datagram would take the receive of the second. */
static void wrong_qkey(struct connection *link)
{
	uint32_t before = qkey_violations(link->responder);
	struct request list[] = {
		make_request(link, IBV_WR_SEND, 100, 0, 0),
		make_request(link, IBV_WR_SEND, 100, 0, 0),
	};

	list[0].key ^= 1;
	list[0].is_dropped = true;
	transfer(link, list, COUNT(list));
	expect_equal(qkey_violations(link->responder), before + 1);
}

/* A Q_Key with its top bit set stands for the sending QP's own. */
static void own_qkey(struct connection *link)
{
	struct request request = make_request(link, IBV_WR_SEND, 100, 0, 0);

	request.key = 1u << 31;
	transfer_one(link, request);
}

const struct test_case transport_cases[] = {
	{ "atomics", atomics, {} },
	{ "a fence", fence, {} },
	{ "empty RC messages", empty_messages, {} },
	{ "empty UC messages", empty_messages, { .type = IBV_QPT_UC } },
	{ "empty datagrams", empty_messages, { .type = IBV_QPT_UD } },
	{ "empty RDMA needs no key", empty_rdma_needs_no_key, {} },
	{ "UC sizes", uc_sizes, { .type = IBV_QPT_UC } },
	{ "UD sizes", ud_sizes, { .type = IBV_QPT_UD } },
	{ "a GRH", global_route, { .type = IBV_QPT_UD } },
	{ "a wrong Q_Key", wrong_qkey, { .type = IBV_QPT_UD } },
	{ "the Q_Key of the QP", own_qkey, { .type = IBV_QPT_UD } },
	{},
};
