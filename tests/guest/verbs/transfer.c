#include "transfer.h"

#include "await.h"

#include <arpa/inet.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

char last_posted[128];

static bool is_send(const struct request *request)
{
	return request->opcode == IBV_WR_SEND || request->opcode == IBV_WR_SEND_WITH_IMM ||
	       request->opcode == IBV_WR_SEND_WITH_INV;
}

static bool is_atomic(const struct request *request)
{
	return request->opcode == IBV_WR_ATOMIC_CMP_AND_SWP ||
	       request->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
}

static bool has_immediate(const struct request *request)
{
	return request->opcode == IBV_WR_SEND_WITH_IMM ||
	       request->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
}

static bool is_datagram(const struct connection *link)
{
	return link->shape.type == IBV_QPT_UD;
}

static bool arrives(const struct request *request)
{
	return request->outcome == IBV_WC_SUCCESS && !request->is_dropped;
}

/* On RC, the failures that the cases provoke fail the responder too, which flushes the receive. */
static bool has_receive(const struct connection *link, const struct request *request)
{
	return (is_send(request) || has_immediate(request)) &&
	       (arrives(request) || link->requester->qp->qp_type == IBV_QPT_RC);
}

static uint32_t length_of(const struct request *request)
{
	uint32_t length = 0;

	for (int i = 0; i < request->local.count; i++)
		length += request->local.sge[i].length;
	return length;
}

/* Four different bytes, so that a swap shows. */
static uint32_t immediate_for(const struct request *request)
{
	return htonl(0xa1b2c3d4 + (uint32_t)request->id);
}

struct request make_request(struct connection *link, enum ibv_wr_opcode opcode, uint32_t length,
			    uint32_t local_offset, uint32_t remote_offset)
{
	static uint64_t next_id;
	/* These cards may read an SGE's length of 0 as 2 GiB, so an empty message has none. */
	int segments = length > 0;

	return (struct request){
		.id = next_id++,
		.opcode = opcode,
		.flags = IBV_SEND_SIGNALED,
		.local = { segments, { take_buffer(link->requester, length, local_offset) } },
		.remote = { segments, { take_buffer(link->responder, length, remote_offset) } },
		.key = is_datagram(link) ? QKEY : link->responder->mr->rkey,
	};
}

/* Notes what a copy will leave, and first makes every byte of its target differ from that. */
static void expect_copy(struct endpoint *sender, const struct buffers *from,
			struct endpoint *receiver, const struct buffers *to)
{
	const struct ibv_sge *target = to->sge;
	uint32_t filled = 0;

	for (const struct ibv_sge *source = from->sge; source < from->sge + from->count; source++) {
		const uint8_t *bytes = expected_bytes(sender, *source);

		for (uint32_t i = 0; i < source->length; i++, filled++) {
			if (filled == target->length) {
				target++;
				filled = 0;
			}
			size_t at = target->addr - (uintptr_t)receiver->memory + filled;

			receiver->expected[at] = bytes[i];
			receiver->memory[at] = ~bytes[i];
		}
	}
}

static void expect_atomic(struct connection *link, const struct request *request)
{
	uint8_t *target = expected_bytes(link->responder, request->remote.sge[0]);
	uint64_t value;

	memcpy(&value, target, sizeof(value));
	memcpy(expected_bytes(link->requester, request->local.sge[0]), &value, sizeof(value));
	if (request->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
		value += request->compare_add;
	else if (value == request->compare_add)
		value = request->swap;
	memcpy(target, &value, sizeof(value));
}

void expect_effects(struct connection *link, const struct request *requests, size_t count)
{
	struct endpoint *near = link->requester, *far = link->responder;

	for (const struct request *request = requests; request < requests + count; request++) {
		if (!arrives(request))
			continue;
		if (is_atomic(request))
			expect_atomic(link, request);
		else if (request->opcode == IBV_WR_RDMA_READ)
			expect_copy(far, &request->remote, near, &request->local);
		else
			expect_copy(near, &request->local, far, &request->remote);
	}
}

void post_receives(struct connection *link, struct request *requests, size_t count)
{
	static struct ibv_recv_wr list[MAX_REQUESTS];
	static struct ibv_sge datagrams[MAX_REQUESTS][2];
	struct endpoint *end = link->responder;
	struct ibv_recv_wr *head = NULL, *refused;

	must(count <= MAX_REQUESTS);
	for (size_t i = count; i--;) {
		struct request *request = &requests[i];

		if (!has_receive(link, request))
			continue;
		list[i] = (struct ibv_recv_wr){
			.wr_id = request->id,
			.next = head,
			.sg_list = request->remote.sge,
			.num_sge = is_send(request) ? request->remote.count : 0,
		};
		head = &list[i];
		if (is_datagram(link)) {
			datagrams[i][0] = (struct ibv_sge){ (uintptr_t)&end->grh, sizeof(end->grh),
							    end->grh_mr->lkey };
			datagrams[i][1] = request->remote.sge[0];
			head->sg_list = datagrams[i];
			head->num_sge++;
		}
	}
	if (head && (end->srq ? ibv_post_srq_recv(end->srq, head, &refused) :
				ibv_post_recv(end->qp, head, &refused)))
		errx(1, "%s: receive %td was refused", end->name, refused - list);
}

static struct ibv_send_wr work_request(struct connection *link, struct request *request)
{
	struct ibv_send_wr wr = {
		.wr_id = request->id,
		.sg_list = request->local.sge,
		.num_sge = request->local.count,
		.opcode = request->opcode,
		.send_flags = request->flags,
		.imm_data = has_immediate(request) ? immediate_for(request) : 0,
	};

	if (is_datagram(link)) {
		wr.wr.ud.ah = link->requester->ah;
		wr.wr.ud.remote_qpn = link->responder->qp->qp_num;
		wr.wr.ud.remote_qkey = request->key;
	} else if (is_atomic(request)) {
		wr.wr.atomic.remote_addr = request->remote.sge[0].addr;
		wr.wr.atomic.rkey = request->key;
		wr.wr.atomic.compare_add = request->compare_add;
		wr.wr.atomic.swap = request->swap;
	} else if (request->opcode == IBV_WR_BIND_MW) {
		wr.num_sge = 0;
		wr.bind_mw.mw = request->window;
		wr.bind_mw.rkey = request->key;
		wr.bind_mw.bind_info = (struct ibv_mw_bind_info){
			request->region, wr.sg_list->addr, wr.sg_list->length, request->access
		};
	} else if (request->opcode == IBV_WR_SEND_WITH_INV || request->opcode == IBV_WR_LOCAL_INV) {
		wr.invalidate_rkey = request->key;
	} else {
		wr.wr.rdma.remote_addr = request->remote.sge[0].addr;
		wr.wr.rdma.rkey = request->key;
	}
	return wr;
}

void post_requests(struct connection *link, struct request *requests, size_t count)
{
	static struct ibv_send_wr list[MAX_REQUESTS];
	struct ibv_send_wr *refused;

	must(count <= MAX_REQUESTS);
	snprintf(last_posted, sizeof(last_posted),
		 "a list of %zu from id %" PRIu64 ", the first with opcode %d and %u bytes", count,
		 requests->id, requests->opcode, length_of(requests));
	for (size_t i = 0; i < count; i++) {
		list[i] = work_request(link, &requests[i]);
		list[i].next = i + 1 < count ? &list[i + 1] : NULL;
	}
	require(!ibv_post_send(link->requester->qp, list, &refused), "%s: request %td was refused",
		link->requester->name, refused - list);
}

static enum ibv_wc_opcode completes_as(const struct request *request)
{
	switch (request->opcode) {
	case IBV_WR_RDMA_READ:
		return IBV_WC_RDMA_READ;
	case IBV_WR_ATOMIC_CMP_AND_SWP:
		return IBV_WC_COMP_SWAP;
	case IBV_WR_ATOMIC_FETCH_AND_ADD:
		return IBV_WC_FETCH_ADD;
	case IBV_WR_BIND_MW:
		return IBV_WC_BIND_MW;
	case IBV_WR_LOCAL_INV:
		return IBV_WC_LOCAL_INV;
	default:
		return is_send(request) ? IBV_WC_SEND : IBV_WC_RDMA_WRITE;
	}
}

void check_requests(struct connection *link, const struct request *requests, size_t count)
{
	struct endpoint *end = link->requester;

	for (const struct request *request = requests; request < requests + count; request++) {
		/* A request that fails completes whether it is signalled or not. */
		if (request->outcome != IBV_WC_SUCCESS) {
			expect_completion(end, end->send_cq, request->id, request->outcome);
		} else if (request->flags & IBV_SEND_SIGNALED) {
			struct ibv_wc wc =
				expect_completion(end, end->send_cq, request->id, IBV_WC_SUCCESS);

			expect_equal(wc.opcode, completes_as(request));
			if (request->opcode == IBV_WR_RDMA_READ || is_atomic(request))
				expect_equal(wc.byte_len, length_of(request));
		}
	}
}

static struct ibv_wc check_receive(struct connection *link, const struct request *request)
{
	struct endpoint *end = link->responder;

	if (!arrives(request))
		return expect_completion(end, end->recv_cq, request->id, IBV_WC_WR_FLUSH_ERR);

	struct ibv_wc wc = expect_completion(end, end->recv_cq, request->id, IBV_WC_SUCCESS);
	bool invalidates = request->opcode == IBV_WR_SEND_WITH_INV;

	expect_equal(wc.opcode, is_send(request) ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM);
	expect_equal(wc.byte_len, length_of(request) + (is_datagram(link) ? sizeof(end->grh) : 0));
	expect_equal(!!(wc.wc_flags & IBV_WC_WITH_IMM), has_immediate(request));
	expect_equal(!!(wc.wc_flags & IBV_WC_WITH_INV), invalidates);
	if (has_immediate(request))
		expect_equal(wc.imm_data, immediate_for(request));
	if (invalidates)
		expect_equal(wc.invalidated_rkey, request->key);
	if (is_datagram(link)) {
		expect_equal(wc.src_qp, link->requester->qp->qp_num);
		expect_equal(wc.slid, link->requester->port.lid);
	}
	return wc;
}

struct ibv_wc check_receives(struct connection *link, const struct request *requests, size_t count)
{
	struct ibv_wc last = {};

	for (size_t i = 0; i < count; i++)
		if (has_receive(link, &requests[i]))
			last = check_receive(link, &requests[i]);
	return last;
}

void check_memory(struct connection *link)
{
	verify_memory(link->requester);
	verify_memory(link->responder);
}

void check_transfer(struct connection *link, const struct request *requests, size_t count)
{
	check_requests(link, requests, count);
	check_receives(link, requests, count);
	check_memory(link);
}

void prepare_sends(struct connection *link, struct request *requests, size_t count)
{
	for (size_t i = 0; i < count; i++)
		requests[i] = make_request(link, IBV_WR_SEND, 100 + i, i, 0);
	expect_effects(link, requests, count);
	post_receives(link, requests, count);
}

void transfer(struct connection *link, struct request *requests, size_t count)
{
	expect_effects(link, requests, count);
	post_receives(link, requests, count);
	post_requests(link, requests, count);
	check_transfer(link, requests, count);
}

void transfer_one(struct connection *link, struct request request)
{
	transfer(link, &request, 1);
}
