/* Asynchronous events. */
#include "node.h"

static void qp_reports(struct node *node, struct ibv_qp *qp, enum ibv_event_type type)
{
	struct ibv_async_event event = await_event(node, type);
	require(event.element.qp == qp);
	ibv_ack_async_event(&event);
}

static void a_connection_from_first_packet_to_failure(struct node *node)
{
	struct ibv_qp_init_attr wanted = usual_qp(node, IBV_QPT_RC);
	struct pair pair = { create_qp(node, wanted), create_qp(node, wanted) };
	bring_up(node, pair.from, pair.to, IBV_QPS_RTS);
	bring_up(node, pair.to, pair.from, IBV_QPS_RTR);
	send_message(node, pair, 1, 0);
	succeeds(node->sent, 1);
	qp_reports(node, pair.to, IBV_EVENT_COMM_EST);

	struct ibv_qp_attr drain = { .qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1 };
	must(ibv_modify_qp(pair.from, &drain, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
	qp_reports(node, pair.from, IBV_EVENT_SQ_DRAINED);
	expect(state_of(pair.from), IBV_QPS_SQD);
	must(move_to(pair.from, IBV_QPS_RTS));

	struct ibv_sge data = span(node, 0, 8);
	struct ibv_send_wr write = request(node, IBV_WR_RDMA_WRITE, 2, &data);
	write.wr.rdma.remote_addr += HALF;
	post(pair.from, write);
	completes(node->sent, 2, IBV_WC_REM_ACCESS_ERR);
	qp_reports(node, pair.to, IBV_EVENT_QP_ACCESS_ERR);
	destroy_pair(pair);
}

static void a_peer_asks_for_an_atomic_out_of_line(struct node *node)
{
	struct pair pair = connect_pair(node, usual_qp(node, IBV_QPT_RC));
	struct ibv_sge data = span(node, 0, 8);
	struct ibv_send_wr add = request(node, IBV_WR_ATOMIC_FETCH_AND_ADD, 1, &data);
	add.wr.atomic.remote_addr++;
	add.wr.atomic.rkey = node->mr->rkey;
	post(pair.from, add);
	completes(node->sent, 1, IBV_WC_REM_INV_REQ_ERR);
	qp_reports(node, pair.to, IBV_EVENT_QP_REQ_ERR);
	destroy_pair(pair);
}

static void an_srq_runs_low(struct node *node)
{
	struct ibv_qp_init_attr wanted = usual_qp(node, IBV_QPT_RC);
	struct ibv_srq_init_attr shared = { .attr = { 7, 1, 0 } };
	struct ibv_srq *srq = wanted.srq = ibv_create_srq(node->pd, &shared);
	struct pair pair = connect_pair(node, wanted);
	struct ibv_srq_attr found = { .srq_limit = 2 };
	expect(ibv_modify_srq(srq, &found, IBV_SRQ_MAX_WR), EINVAL);
	must(ibv_modify_srq(srq, &found, IBV_SRQ_LIMIT));
	must(ibv_query_srq(srq, &found));
	require(found.srq_limit == 2 && found.max_wr == shared.attr.max_wr && found.max_sge == 1);

	send_message(node, pair, 1, 0);
	expect(succeeds(node->received, 1).qp_num, pair.to->qp_num);
	must(memcmp(node->memory + HALF, node->memory, 8));
	struct ibv_async_event event = await_event(node, IBV_EVENT_SRQ_LIMIT_REACHED);
	require(event.element.srq == srq);
	ibv_ack_async_event(&event);
	must(move_to(pair.to, IBV_QPS_ERR));
	qp_reports(node, pair.to, IBV_EVENT_QP_LAST_WQE_REACHED);

	/* An event that is not taken goes with its QP. */
	must(move_to(pair.from, IBV_QPS_ERR));
	require(is_readable(node->context->async_fd, MAX_WAIT_MS));
	destroy_pair(pair);
	require(!is_readable(node->context->async_fd, 0));
	must(ibv_destroy_srq(srq));
}

static void a_cq_overruns(struct node *node)
{
	struct ibv_qp_init_attr wanted = usual_qp(node, IBV_QPT_RC);
	struct ibv_cq *cq = wanted.send_cq = ibv_create_cq(node->context, 1, NULL, NULL, 0);
	struct pair pair = connect_pair(node, wanted);
	struct ibv_sge data = span(node, 0, 8);
	for (int id = 0; id < cq->cqe + 2; id++)
		post(pair.from, request(node, IBV_WR_RDMA_WRITE, id, &data));
	struct ibv_async_event event = await_event(node, IBV_EVENT_CQ_ERR);
	require(event.element.cq == cq);
	ibv_ack_async_event(&event);
	qp_reports(node, pair.from, IBV_EVENT_QP_FATAL);
	int count;
	while ((count = ibv_poll_cq(cq, 1, &(struct ibv_wc){ 0 })) > 0)
		;
	expect(count, 0);
	destroy_pair(pair);
	must(ibv_destroy_cq(cq));
}

void test_events(void)
{
	struct node node = open_node(), other = open_node();
	a_connection_from_first_packet_to_failure(&node);
	a_peer_asks_for_an_atomic_out_of_line(&node);
	an_srq_runs_low(&node);
	a_cq_overruns(&node);
	must(fcntl(other.context->async_fd, F_SETFL, O_NONBLOCK));
	refused(ibv_get_async_event(other.context, &(struct ibv_async_event){ 0 }), -1, EAGAIN);
	close_node(&other);
	close_node(&node);
}

/* Passes over the port's other events. */
static void both_hear(struct ibv_context *contexts[2], enum ibv_event_type type)
{
	for (int i = 0; i < 2; i++) {
		struct ibv_async_event event;
		do {
			must(ibv_get_async_event(contexts[i], &event));
			ibv_ack_async_event(&event);
		} while (event.event_type != type || event.element.port_num != 1);
	}
}

void watch_port(void)
{
	struct ibv_context *contexts[] = { open_context(), open_context() };
	puts("waiting for a manager");
	both_hear(contexts, IBV_EVENT_LID_CHANGE);
	both_hear(contexts, IBV_EVENT_PORT_ACTIVE);
	puts("waiting for the link to go");
	both_hear(contexts, IBV_EVENT_PORT_ERR);
}
