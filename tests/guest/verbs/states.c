/* The QP states beyond ready to send, and the ways back from them. */
#include "suite.h"

enum { SENDS = 3, RNR_RETRY_FOREVER = 7 };

static void send_some(struct connection link)
{
	struct request list[SENDS];

	prepare_sends(&link, list, SENDS);
	post_requests(&link, list, SENDS);
	check_transfer(&link, list, SENDS);
}

/* A drained QP still receives, and holds its sends until it is ready again. */
static void drained(struct connection *link)
{
	struct endpoint *sender = link->requester;
	struct request list[SENDS];

	send_some(*link);
	start_draining(sender->qp);
	expect_event(sender, IBV_EVENT_SQ_DRAINED, sender->qp);
	expect_equal(state_of(sender), IBV_QPS_SQD);
	expect_equal(query(sender).sq_draining, false);
	send_some(reversed(link));

	prepare_sends(link, list, SENDS);
	post_requests(link, list, SENDS);
	expect_silence(sender);
	expect_silence(link->responder);
	move_to(sender, IBV_QPS_RTS);
	check_transfer(link, list, SENDS);
}

/* A send that has no receive yet keeps the queue from draining. */
static void draining(struct connection *link)
{
	struct request request = make_request(link, IBV_WR_SEND, 100, 0, 0);
	struct endpoint *sender = link->requester;

	expect_effects(link, &request, 1);
	post_requests(link, &request, 1);
	expect_silence(sender);
	start_draining(sender->qp);
	expect_silence(sender);
	expect_equal(query(sender).sq_draining, true);

	post_receives(link, &request, 1);
	expect_event(sender, IBV_EVENT_SQ_DRAINED, sender->qp);
	check_transfer(link, &request, 1);
	expect_equal(query(sender).sq_draining, false);
}

/* A UC or UD send that fails stops only the send queue. */
static void send_queue_error(struct connection *link)
{
	struct endpoint *sender = link->requester;

	for (int round = 0; round < 4; round++) {
		struct request list[SENDS];

		for (size_t i = 0; i < SENDS; i++)
			list[i] = make_request(link, IBV_WR_SEND, 100, 0, 0);
		list[1].local.sge[0].lkey ^= 0xff;
		list[1].outcome = IBV_WC_LOC_PROT_ERR;
		list[2].outcome = IBV_WC_WR_FLUSH_ERR;
		transfer(link, list, SENDS);
		expect_equal(state_of(sender), IBV_QPS_SQE);
		send_some(reversed(link));

		move_to(sender, IBV_QPS_RTS);
		send_some(*link);
	}
}

/* Resets from ready and from error, with the rings part used and receives still posted. */
static void reuse(struct connection *link)
{
	for (int round = 0; round < 4; round++) {
		struct request stale[SENDS];

		for (int i = 0; i <= 2 * round; i++)
			send_some(*link);
		prepare_sends(link, stale, SENDS);
		abandon_memory(link->responder);
		if (round % 2)
			move_to(link->requester, IBV_QPS_ERR);

		move_to(link->requester, IBV_QPS_RESET);
		move_to(link->responder, IBV_QPS_RESET);
		expect_equal(state_of(link->responder), IBV_QPS_RESET);
		connect_both(link);
	}
	send_some(*link);
}

/* A QP that is only ready to receive announces its first packet, and no other. */
static void established(struct connection *link)
{
	struct endpoint *receiver = link->responder;

	move_to(receiver, IBV_QPS_RESET);
	bring_up(receiver->qp, attributes_for(receiver, link->requester, link->shape), IBV_QPS_RTR);
	send_some(*link);
	expect_event(receiver, IBV_EVENT_COMM_EST, receiver->qp);
	expect_silence(receiver);
}

const struct test_case state_cases[] = {
	{ "SQD on RC", drained, {} },
	{ "SQD on UD", drained, { .type = IBV_QPT_UD } },
	{ "SQD with a send in progress", draining, { .rnr_retries = RNR_RETRY_FOREVER } },
	{ "SQE on UC", send_queue_error, { .type = IBV_QPT_UC } },
	{ "SQE on UD", send_queue_error, { .type = IBV_QPT_UD } },
	{ "reuse of an RC QP", reuse, {} },
	{ "reuse of a UD QP", reuse, { .type = IBV_QPT_UD } },
	{ "communication established", established, {} },
	{},
};
