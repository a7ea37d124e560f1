/*
 * Provokes completion errors, and prints what both ends saw. It judges nothing but memory:
 * `tests/lab/errors.txt` has the cases, their words and the expected lines.
 */
#include "suite.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum {
	REQUESTS = 2,
	LENGTH = 512,
	LONG_READ = 512 << 10,
	BEYOND_ANY_MTU = 4097,
	SHORT_TIMEOUT = 11, /* 8 ms */
};

#define NAME(prefix, name) [prefix##name] = #name

static const char *const transports[] = { [IBV_QPT_RC] = "rc", [IBV_QPT_UC] = "uc",
					  [IBV_QPT_UD] = "ud" };

static const char *const operations[] = {
	[IBV_WR_SEND] = "send",
	[IBV_WR_RDMA_WRITE] = "write",
	[IBV_WR_RDMA_WRITE_WITH_IMM] = "write-immediate",
	[IBV_WR_RDMA_READ] = "read",
	[IBV_WR_ATOMIC_FETCH_AND_ADD] = "atomic",
	[IBV_WR_BIND_MW] = "bind",
};

static const char *const statuses[] = {
	NAME(IBV_WC_, SUCCESS),		NAME(IBV_WC_, LOC_LEN_ERR),
	NAME(IBV_WC_, LOC_QP_OP_ERR),	NAME(IBV_WC_, LOC_PROT_ERR),
	NAME(IBV_WC_, WR_FLUSH_ERR),	NAME(IBV_WC_, BAD_RESP_ERR),
	NAME(IBV_WC_, LOC_ACCESS_ERR),	NAME(IBV_WC_, REM_INV_REQ_ERR),
	NAME(IBV_WC_, REM_ACCESS_ERR),	NAME(IBV_WC_, REM_OP_ERR),
	NAME(IBV_WC_, RETRY_EXC_ERR),	NAME(IBV_WC_, RNR_RETRY_EXC_ERR),
	NAME(IBV_WC_, MW_BIND_ERR),
};

static const char *const states[] = {
	NAME(IBV_QPS_, INIT), NAME(IBV_QPS_, RTS), NAME(IBV_QPS_, SQE), NAME(IBV_QPS_, ERR),
};

static const char *const events[] = {
	NAME(IBV_EVENT_, QP_FATAL), NAME(IBV_EVENT_, QP_REQ_ERR), NAME(IBV_EVENT_, QP_ACCESS_ERR),
};

static FILE *report;

static int find(const char *word, const char *const *names, size_t count)
{
	for (size_t i = 0; i < count; i++)
		if (names[i] && !strcmp(names[i], word))
			return i;
	errx(2, "a case has the unknown word %s", word);
}

static void print_name(size_t value, const char *const *names, size_t count)
{
	if (value < count && names[value])
		fprintf(report, " %s", names[value]);
	else
		fprintf(report, " %zu", value);
}

/* One end as it will be set up. */
struct side {
	struct endpoint *end;
	struct ibv_qp_attr attr;
	struct ibv_pd *other_pd;
	struct ibv_mr *other_mr;
};

/* An exchange that works, until `apply_fault` has changed it. */
struct plan {
	struct side requester, responder;
	enum ibv_qp_state requester_state, responder_state;
	struct request request;
	struct ibv_pd *ah_pd;
	bool posts_receives;
};

static struct ibv_mr *register_again(struct side *side, struct ibv_pd *pd, struct ibv_sge buffer,
				     int access)
{
	must(side->other_mr = ibv_reg_mr(pd, (void *)(uintptr_t)buffer.addr, buffer.length, access));
	return side->other_mr;
}

static uint32_t foreign_key(struct side *side, struct ibv_sge buffer)
{
	return register_again(side, side->other_pd, buffer, ALL_ACCESS)->lkey;
}

static uint32_t stale_key(struct side *side, struct ibv_sge buffer)
{
	uint32_t key = register_again(side, side->end->pd, buffer, ALL_ACCESS)->lkey;

	must(!ibv_dereg_mr(side->other_mr));
	side->other_mr = NULL;
	return key;
}

static int right_for(enum ibv_wr_opcode opcode)
{
	switch (opcode) {
	case IBV_WR_RDMA_READ:
		return IBV_ACCESS_REMOTE_READ;
	case IBV_WR_ATOMIC_FETCH_AND_ADD:
		return IBV_ACCESS_REMOTE_ATOMIC;
	default:
		return IBV_ACCESS_REMOTE_WRITE;
	}
}

static void apply_fault(struct plan *plan, const char *fault)
{
	struct side *near = &plan->requester, *far = &plan->responder;
	struct request *request = &plan->request;
	struct ibv_sge *local = request->local.sge, *remote = request->remote.sge;
	int right = right_for(request->opcode);

#define IS(word) (!strcmp(fault, word))
	if (IS("no-fault")) {
		return;
	} else if (IS("short-receive")) {
		remote->length--;
	} else if (IS("beyond-mtu")) {
		*local = take_buffer(near->end, BEYOND_ANY_MTU, 0);
	} else if (IS("foreign-address")) {
		plan->ah_pd = near->other_pd;
	} else if (IS("foreign-lkey")) {
		local->lkey = foreign_key(near, *local);
	} else if (IS("stale-lkey")) {
		local->lkey = stale_key(near, *local);
	} else if (IS("foreign-receive")) {
		remote->lkey = foreign_key(far, *remote);
	} else if (IS("wide-window")) {
		must(request->window = ibv_alloc_mw(near->end->pd, IBV_MW_TYPE_2));
		request->region = register_again(near, near->end->pd, *local, IBV_ACCESS_MW_BIND);
		request->key = ibv_inc_rkey(request->window->rkey);
		request->access = IBV_ACCESS_REMOTE_READ;
		local->length++;
	} else if (IS("failed-qp")) {
		plan->requester_state = IBV_QPS_ERR;
	} else if (IS("qp-forbids")) {
		far->attr.qp_access_flags &= ~right;
	} else if (IS("misaligned")) {
		remote->addr += 4;
	} else if (IS("too-many")) {
		far->attr.max_dest_rd_atomic = 1;
		*local = take_buffer(near->end, LONG_READ, 0);
		*remote = take_buffer(far->end, LONG_READ, 0);
		request->flags &= ~IBV_SEND_FENCE;
	} else if (IS("smaller-mtu")) {
		far->attr.path_mtu = IBV_MTU_256;
	} else if (IS("stale-rkey")) {
		request->key = stale_key(far, *remote);
	} else if (IS("foreign-rkey")) {
		request->key = foreign_key(far, *remote);
	} else if (IS("past-region")) {
		request->key = register_again(far, far->end->pd, *remote, ALL_ACCESS)->rkey;
		remote->addr += 8;
	} else if (IS("region-forbids")) {
		request->key = register_again(far, far->end->pd, *remote, ALL_ACCESS & ~right)->rkey;
	} else if (IS("silent-peer")) {
		plan->responder_state = IBV_QPS_INIT;
		near->attr.timeout = SHORT_TIMEOUT;
		near->attr.retry_cnt = 2;
	} else if (IS("no-receive")) {
		plan->posts_receives = false;
		near->attr.rnr_retry = 2;
	} else {
		errx(2, "a case has the unknown word %s", fault);
	}
#undef IS
}

static void post_receive(struct endpoint *end, struct ibv_sge buffer, uint64_t id)
{
	struct ibv_recv_wr *refused, wr = { .wr_id = id, .sg_list = &buffer, .num_sge = 1 };

	must(!ibv_post_recv(end->qp, &wr, &refused));
}

/* Returns the status of the first request. */
static enum ibv_wc_status carry_out(struct connection *link, struct plan *plan)
{
	struct endpoint *near = link->requester, *far = link->responder;
	struct request requests[REQUESTS];
	struct ibv_wc wc[REQUESTS];

	bring_up(near->qp, plan->requester.attr, IBV_QPS_RTS);
	bring_up(far->qp, plan->responder.attr, plan->responder_state);
	if (plan->requester_state != IBV_QPS_RTS)
		move_to(near, plan->requester_state);
	if (link->shape.type == IBV_QPT_UD)
		must(near->ah = ibv_create_ah(plan->ah_pd, &plan->requester.attr.ah_attr));

	for (size_t i = 0; i < REQUESTS; i++) {
		requests[i] = plan->request;
		requests[i].id = i;
		if (plan->posts_receives)
			post_receive(far, plan->request.remote.sge[0], i);
	}
	post_requests(link, requests, REQUESTS);
	for (size_t i = 0; i < REQUESTS; i++) {
		wc[i] = await_completion(near, near->send_cq);
		expect_equal(wc[i].wr_id, i);
		print_name(wc[i].status, statuses, COUNT(statuses));
	}
	return wc[0].status;
}

/* A second QP on the same device, which exists to raise an event on demand. */
static struct endpoint marker_open(const struct endpoint *end)
{
	struct endpoint marker = *end;
	struct shape shape = { .type = IBV_QPT_UD };

	create_queues(&marker, shape);
	bring_up(marker.qp, attributes_for(&marker, &marker, shape), IBV_QPS_RTS);
	return marker;
}

/* A card's events keep their order, so the marker's comes after all of the case's. */
static void print_state_and_events(struct endpoint *end, struct endpoint *marker)
{
	struct ibv_async_event event;

	print_name(state_of(end), states, COUNT(states));
	start_draining(marker->qp);
	while ((event = await_event(end)).element.qp != marker->qp) {
		require(event.element.qp == end->qp, "%s: an event was about another object",
			end->name);
		print_name(event.event_type, events, COUNT(events));
	}
	move_to(marker, IBV_QPS_RTS);
}

static void print_receives(struct endpoint *end, size_t posted, enum ibv_wc_status first_request)
{
	/* A responder may send its NAK before it changes state. */
	bool has_refused =
		first_request >= IBV_WC_REM_INV_REQ_ERR && first_request <= IBV_WC_REM_OP_ERR;
	bool is_flushing = has_refused || state_of(end) == IBV_QPS_ERR;
	struct ibv_wc wc;

	for (size_t i = 0; i < posted; i++) {
		if (is_flushing)
			wc = await_completion(end, end->recv_cq);
		else if (ibv_poll_cq(end->recv_cq, 1, &wc) != 1)
			break;
		expect_equal(wc.wr_id, i);
		print_name(wc.status, statuses, COUNT(statuses));
	}
}

static struct side side_open(struct connection link)
{
	struct side side = {
		.end = link.requester,
		.attr = attributes_for(link.requester, link.responder, link.shape),
	};

	must(side.other_pd = ibv_alloc_pd(side.end->context));
	return side;
}

static void side_close(struct side *side)
{
	must(!side->other_mr || !ibv_dereg_mr(side->other_mr));
	must(!ibv_dealloc_pd(side->other_pd));
	abandon_memory(side->end);
}

static void provoke(struct endpoint ends[2], struct endpoint markers[2], const char *description)
{
	struct endpoint *requester = &ends[0], *responder = &ends[1];
	char transport[32], operation[32], fault[32];

	require(sscanf(description, "%31s %31s %31s", transport, operation, fault) == 3,
		"a case is three words, not \"%s\"", description);

	enum ibv_wr_opcode opcode = find(operation, operations, COUNT(operations));
	uint32_t length = opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ? sizeof(uint64_t) : LENGTH;
	struct connection link = { requester, responder,
				   { .type = find(transport, transports, COUNT(transports)) } };

	create_queues(requester, link.shape);
	create_queues(responder, link.shape);

	struct plan plan = {
		.requester = side_open(link),
		.responder = side_open(reversed(&link)),
		.requester_state = IBV_QPS_RTS,
		.responder_state = IBV_QPS_RTS,
		.request = make_request(&link, opcode, length, 0, 0),
		.ah_pd = requester->pd,
		.posts_receives = true,
	};

	plan.request.flags |= IBV_SEND_FENCE;
	plan.request.compare_add = 1;
	apply_fault(&plan, fault);

	fprintf(report, "%s |", description);

	enum ibv_wc_status first_request = carry_out(&link, &plan);

	if (first_request == IBV_WC_REM_ACCESS_ERR)
		check_memory(&link);
	print_state_and_events(requester, &markers[0]);
	fprintf(report, " |");
	print_receives(responder, plan.posts_receives ? REQUESTS : 0, first_request);
	print_state_and_events(responder, &markers[1]);
	fputc('\n', report);

	connection_close(&link);
	must(!plan.request.window || !ibv_dealloc_mw(plan.request.window));
	side_close(&plan.requester);
	side_close(&plan.responder);
}

void provoke_errors(struct endpoint ends[2], char **cases)
{
	struct endpoint markers[] = { marker_open(&ends[0]), marker_open(&ends[1]) };

	/* libmthca and libmlx4 describe a local QP operation error on stdout. */
	must(report = fdopen(dup(STDOUT_FILENO), "w"));
	must(dup2(STDERR_FILENO, STDOUT_FILENO) >= 0);
	for (; *cases; cases++)
		provoke(ends, markers, *cases);
	must(!fclose(report));
	destroy_queues(&markers[0]);
	destroy_queues(&markers[1]);
}
