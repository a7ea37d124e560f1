/* Completion queues and shared receive queues, with their events. */
#include "suite.h"

#include <time.h>

static void solicited(struct connection *link)
{
	struct endpoint *receiver = link->responder;
	struct request plain = make_request(link, IBV_WR_SEND, 100, 0, 0);

	must(!ibv_req_notify_cq(receiver->recv_cq, true));
	transfer_one(link, plain);
	expect_silence(receiver);

	for (int armed = true; armed >= false; armed--) {
		struct request urgent = make_request(link, IBV_WR_SEND, 100, 0, 0);

		urgent.flags |= IBV_SEND_SOLICITED;
		transfer_one(link, urgent);
		if (armed)
			expect_notification(receiver, receiver->recv_cq);
	}
	expect_silence(receiver);
}

/* A completion in error counts as solicited. */
static void solicited_by_failure(struct connection *link)
{
	struct endpoint *receiver = link->responder;
	struct request request = make_request(link, IBV_WR_SEND, 100, 0, 0);

	request.outcome = IBV_WC_WR_FLUSH_ERR;
	post_receives(link, &request, 1);
	must(!ibv_req_notify_cq(receiver->recv_cq, true));
	move_to(receiver, IBV_QPS_ERR);
	expect_notification(receiver, receiver->recv_cq);
	check_receives(link, &request, 1);
	check_memory(link);
}

/* Grows and shrinks the CQ with 0 to 6 completions unread, at many places in the ring. */
static void resize(struct connection *link)
{
	enum { SENDS = 7 };
	static const int depths[] = { 100, 15, 1000, 31, 15, 63 };
	struct ibv_cq *cq = link->responder->recv_cq;
	struct request list[SENDS];

	for (size_t round = 0; round < 3 * SENDS; round++) {
		size_t unread = round % SENDS;
		int depth = depths[round % COUNT(depths)];

		prepare_sends(link, list, SENDS);
		for (size_t i = 0; i < SENDS; i++) {
			if (i == unread)
				must(!ibv_resize_cq(cq, depth));
			/* Once a send is acknowledged, its receive has completed. */
			post_requests(link, &list[i], 1);
			check_requests(link, &list[i], 1);
		}
		require(cq->cqe >= depth && cq->cqe < 2 * depth, "the CQ holds %d, for %d", cq->cqe,
			depth);
		check_receives(link, list, SENDS);
		check_memory(link);
	}
}

/* On UC, where a send succeeds whatever becomes of its receiver. */
static void overrun(struct connection *link)
{
	enum { SENDS = 12 };
	struct endpoint *receiver = link->responder;
	struct request list[SENDS];
	struct ibv_wc wc;

	must(receiver->recv_cq->cqe < SENDS);
	prepare_sends(link, list, SENDS);
	for (size_t i = 0; i < SENDS; i++) {
		post_requests(link, &list[i], 1);
		check_requests(link, &list[i], 1);
	}
	expect_event(receiver, IBV_EVENT_CQ_ERR, receiver->recv_cq);
	expect_event(receiver, IBV_EVENT_QP_FATAL, receiver->qp);
	expect_equal(state_of(receiver), IBV_QPS_ERR);

	while (ibv_poll_cq(receiver->recv_cq, 1, &wc) > 0)
		;
	abandon_memory(receiver);
	verify_memory(link->requester);
}

/* The microseconds from posting `count` sends to the receiver's completion event. */
static long time_notification(struct connection *link, size_t count)
{
	struct endpoint *receiver = link->responder;
	struct timespec start, stop;
	struct request list[count];

	prepare_sends(link, list, count);
	must(!ibv_req_notify_cq(receiver->recv_cq, false));
	clock_gettime(CLOCK_MONOTONIC, &start);
	post_requests(link, list, count);
	expect_notification(receiver, receiver->recv_cq);
	clock_gettime(CLOCK_MONOTONIC, &stop);
	check_transfer(link, list, count);
	return (stop.tv_sec - start.tv_sec) * 1000000 + (stop.tv_nsec - start.tv_nsec) / 1000;
}

/* A busy host only ever makes an event later, so every try must be held, and one be prompt. */
static void moderation(struct connection *link)
{
	enum { ENOUGH = 4, PERIOD = 60000, HELD = PERIOD * 3 / 4, TRIES = 100 };
	struct ibv_modify_cq_attr attr = {
		.attr_mask = IBV_CQ_ATTR_MODERATE,
		.moderate = { .cq_count = ENOUGH, .cq_period = PERIOD },
	};

	must(!ibv_modify_cq(link->responder->recv_cq, &attr));
	for (size_t count = 1; count < ENOUGH; count++)
		require(time_notification(link, count) >= HELD, "%zu completions were not held back",
			count);
	for (int tries = 1; time_notification(link, ENOUGH) >= HELD; tries++)
		require(tries < TRIES, "%d completions are always held back", ENOUGH);
}

/* The order of ibv_get_cq_event(3): the CQ is armed again before it is polled. */
static void reported_once(struct connection *link)
{
	struct endpoint *receiver = link->responder;
	struct request request;

	prepare_sends(link, &request, 1);
	must(!ibv_req_notify_cq(receiver->recv_cq, false));
	post_requests(link, &request, 1);
	expect_notification(receiver, receiver->recv_cq);
	must(!ibv_req_notify_cq(receiver->recv_cq, false));
	check_transfer(link, &request, 1);
	expect_silence(receiver);
}

static uint32_t srq_limit(struct endpoint *end)
{
	struct ibv_srq_attr attr;

	must(!ibv_query_srq(end->srq, &attr));
	return attr.srq_limit;
}

static void send_prepared(struct connection *link, struct request *requests, size_t count)
{
	post_requests(link, requests, count);
	check_requests(link, requests, count);
	check_receives(link, requests, count);
}

/* The event comes once, when fewer receives than the limit are left. Three rounds wrap the SRQ. */
static void limit(struct connection *link)
{
	enum { SENDS = 13, LIMIT = 4, ABOVE = SENDS - LIMIT };
	struct endpoint *receiver = link->responder;
	struct ibv_srq_attr attr = { .srq_limit = LIMIT };
	struct request list[SENDS];

	for (int round = 0; round < 3; round++) {
		prepare_sends(link, list, SENDS);
		must(!ibv_modify_srq(receiver->srq, &attr, IBV_SRQ_LIMIT));
		send_prepared(link, list, ABOVE);
		expect_equal(srq_limit(receiver), LIMIT);

		send_prepared(link, &list[ABOVE], 1);
		expect_event(receiver, IBV_EVENT_SRQ_LIMIT_REACHED, receiver->srq);
		expect_equal(srq_limit(receiver), 0);

		send_prepared(link, &list[ABOVE + 1], LIMIT - 1);
		check_memory(link);
	}
	expect_silence(receiver);
}

/* A QP that fails flushes none of an SRQ's receives: they are still there after its reset. */
static void last_wqe(struct connection *link)
{
	enum { SENDS = 6, BEFORE = 2 };
	struct endpoint *receiver = link->responder;
	struct request list[SENDS];

	prepare_sends(link, list, SENDS);
	send_prepared(link, list, BEFORE);
	move_to(receiver, IBV_QPS_ERR);
	expect_event(receiver, IBV_EVENT_QP_LAST_WQE_REACHED, receiver->qp);
	expect_silence(receiver);

	move_to(link->requester, IBV_QPS_RESET);
	move_to(receiver, IBV_QPS_RESET);
	connect_both(link);
	send_prepared(link, &list[BEFORE], SENDS - BEFORE);
	check_memory(link);
}

const struct test_case queue_cases[] = {
	{ "solicited events on RC", solicited, {} },
	{ "solicited events on UD", solicited, { .type = IBV_QPT_UD } },
	{ "a failure is solicited", solicited_by_failure, {} },
	{ "a completion is reported once", reported_once, {} },
	{ "CQ resize", resize, {} },
	{ "CQ overrun", overrun, { .type = IBV_QPT_UC, .cq_depth = 7 } },
	{ "CQ moderation", moderation, {} },
	{ "the SRQ limit", limit, { .uses_srq = true } },
	{ "the last WQE", last_wqe, { .uses_srq = true } },
	{},
};
