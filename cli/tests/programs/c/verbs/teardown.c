/* Teardowns of few objects and of four times as many, whose instructions callgrind counts. */
#include "node.h"

enum { FEW = 100, MANY = 4 * FEW, UNREAD = 8 };

static struct node node;
static struct ibv_cq *cqs[MANY];
static struct ibv_qp *qps[MANY];
static struct ibv_mr *mrs[MANY];
static struct pair pair;

/* Callgrind knows this function by name. */
__attribute__((noinline)) void counted(void (*end)(int), int count)
{
	for (int i = 0; i < count; i++)
		end(i);
}

/* A QP that has failed, and so has flushed its receives. */
static struct ibv_qp *failed_qp(struct ibv_cq *cq, struct ibv_srq *srq, int receives)
{
	struct ibv_qp_init_attr wanted = { .send_cq = cq, .recv_cq = cq, .srq = srq,
					   .cap = { 1, UNREAD, 1, 1 }, .qp_type = IBV_QPT_UD };
	struct ibv_qp *qp = create_qp(&node, wanted);
	bring_up(&node, qp, NULL, IBV_QPS_INIT);
	for (int id = 0; id < receives; id++)
		post_receive(qp, id, span(&node, 0, 8));
	must(move_to(qp, IBV_QPS_ERR));
	return qp;
}

static void end_qp(int i)
{
	must(ibv_destroy_qp(qps[i]));
}

static void end_cq(int i)
{
	must(ibv_destroy_cq(cqs[i]));
}

/* Each is written from first, since a card may keep something of a region that it has used. */
static void end_mr(int i)
{
	struct ibv_sge data = { (uintptr_t)mrs[i]->addr, 8, mrs[i]->lkey };
	post(pair.from, request(&node, IBV_WR_RDMA_WRITE, i, &data));
	succeeds(node.sent, i);
	must(ibv_dereg_mr(mrs[i]));
}

static void qps_with_unread_completions(int count)
{
	struct ibv_cq *cq = ibv_create_cq(node.context, MANY * UNREAD + 2, NULL, NULL, 0);
	struct ibv_qp *first = failed_qp(cq, NULL, 1);
	for (int i = 0; i < count; i++)
		qps[i] = failed_qp(cq, NULL, UNREAD);
	struct ibv_qp *last = failed_qp(cq, NULL, 1);
	counted(end_qp, count);
	expect(completes(cq, 0, IBV_WC_WR_FLUSH_ERR).qp_num, first->qp_num);
	expect(completes(cq, 0, IBV_WC_WR_FLUSH_ERR).qp_num, last->qp_num);
	require(is_empty(cq));
	destroy_pair((struct pair){ first, last });
	must(ibv_destroy_cq(cq));
}

static void qps_with_unread_events(int count)
{
	struct ibv_srq *srq = ibv_create_srq(node.pd, &(struct ibv_srq_init_attr){ .attr = { 1, 1 } });
	struct ibv_qp *first = failed_qp(node.sent, srq, 0);
	for (int i = 0; i < count; i++)
		qps[i] = failed_qp(node.sent, srq, 0);
	counted(end_qp, count);
	struct ibv_async_event event = await_event(&node, IBV_EVENT_QP_LAST_WQE_REACHED);
	require(event.element.qp == first && !is_readable(node.context->async_fd, 0));
	ibv_ack_async_event(&event);
	must(ibv_destroy_qp(first));
	must(ibv_destroy_srq(srq));
}

static void cqs_with_unread_events(int count)
{
	for (int i = 0; i < count; i++) {
		require(cqs[i] = ibv_create_cq(node.context, 1, NULL, node.channel, 0));
		must(ibv_req_notify_cq(cqs[i], 0));
		must(ibv_destroy_qp(failed_qp(cqs[i], NULL, 1)));
	}
	require(is_readable(node.channel->fd, MAX_WAIT_MS));
	counted(end_cq, count);
	require(!is_readable(node.channel->fd, 0));
}

static void regions(int count)
{
	for (int i = 0; i < count; i++)
		require(mrs[i] = ibv_reg_mr(node.pd, node.memory + 8 * i, 8, ACCESS_ALL));
	pair = connect_pair(&node, usual_qp(&node, IBV_QPT_RC));
	counted(end_mr, count);
	destroy_pair(pair);
}

#define twice(teardown) (puts("counting " #teardown), teardown(FEW), teardown(MANY))

void tear_down(void)
{
	node = open_node();
	twice(qps_with_unread_completions);
	twice(qps_with_unread_events);
	twice(cqs_with_unread_events);
	twice(regions);
	close_node(&node);
}
