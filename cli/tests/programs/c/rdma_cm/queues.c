/* The CQs of an id, which a program may put there itself. */

#include "ids.h"

static const struct ibv_qp_init_attr usual = { .qp_type = IBV_QPT_RC, .cap = { 4, 4, 1, 1, 0 } };

static void one_cq_of_the_programs_serves_both_queues(bool is_given)
{
	struct rdma_cm_id *id = routed(RDMA_PS_TCP, 2200);
	struct ibv_comp_channel *events = ibv_create_comp_channel(id->verbs);
	struct ibv_cq *cq = ibv_create_cq(id->verbs, 16, id, events, 0);
	struct ibv_qp_init_attr wanted = usual;
	int descriptor = events->fd;

	id->send_cq = id->recv_cq = cq;
	id->send_cq_channel = id->recv_cq_channel = events;
	wanted.send_cq = ibv_create_cq(id->verbs, 16, NULL, NULL, 0);
	FAILS(rdma_create_qp(id, NULL, &wanted), EINVAL);
	OK(ibv_destroy_cq(wanted.send_cq));

	wanted.send_cq = wanted.recv_cq = is_given ? cq : NULL;
	OK(rdma_create_qp(id, NULL, &wanted));
	CHECK(id->qp->send_cq == cq && id->qp->recv_cq == cq && wanted.send_cq == cq);
	rdma_destroy_qp(id);
	CHECK(!id->qp && !id->recv_cq);
	FAILS(fcntl(descriptor, F_GETFD), EBADF);
	OK(rdma_destroy_id(id));
}

static void a_cq_that_is_given_stays_the_programs(void)
{
	struct rdma_cm_id *id = routed(RDMA_PS_TCP, 2200);
	struct ibv_qp_init_attr wanted = usual;
	struct ibv_cq *cq = wanted.send_cq = ibv_create_cq(id->verbs, 16, NULL, NULL, 0);

	OK(rdma_create_qp(id, NULL, &wanted));
	CHECK(!id->send_cq && id->recv_cq == wanted.recv_cq && id->recv_cq->cq_context == id);
	FAILS(rdma_create_qp(id, NULL, &wanted), EINVAL);
	rdma_destroy_qp(id);
	OK(ibv_destroy_cq(cq));
}

static void a_queue_with_no_depth_gets_no_cq(void)
{
	struct rdma_cm_id *id = routed(RDMA_PS_TCP, 2200);
	struct ibv_qp_init_attr wanted = usual;

	wanted.cap.max_send_wr = 0;
	CHECK(rdma_create_qp(id, NULL, &wanted) == -1 && !id->qp && !id->recv_cq);
}

void test_queues(void)
{
	one_cq_of_the_programs_serves_both_queues(false);
	one_cq_of_the_programs_serves_both_queues(true);
	a_cq_that_is_given_stays_the_programs();
	/* The real library goes on to crash. */
	if (is_uhca())
		a_queue_with_no_depth_gets_no_cq();
}
