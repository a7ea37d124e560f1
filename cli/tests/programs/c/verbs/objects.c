/* Making and destroying things, rightly and wrongly. */
#include "node.h"

#include <sys/mman.h>

static void what_is_in_use_stays(struct node *node)
{
	struct ibv_pd *pd = ibv_alloc_pd(node->context);
	struct ibv_mr *mr = ibv_reg_mr(pd, node->memory, 1, 0);
	expect(ibv_dealloc_pd(pd), EBUSY);
	must(ibv_dereg_mr(mr));
	struct ibv_ah *ah = ibv_create_ah(pd, &(struct ibv_ah_attr){ .dlid = 1, .port_num = 1 });

	struct ibv_qp_init_attr wanted = usual_qp(node, IBV_QPT_RC);
	wanted.srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { 4, 1, 0 } });
	expect(ibv_dealloc_pd(pd), EBUSY);
	struct pair pair = connect_pair(node, wanted);
	expect(ibv_destroy_srq(wanted.srq), EBUSY);
	expect(ibv_destroy_cq(node->sent), EBUSY);
	expect(ibv_destroy_cq(node->received), EBUSY);
	expect(ibv_destroy_comp_channel(node->channel), EBUSY);
	struct ibv_sge data = span(node, 0, 8);
	post(pair.from, request(node, IBV_WR_RDMA_WRITE, 1, &data));
	succeeds(node->sent, 1);
	destroy_pair(pair);
	must(ibv_destroy_srq(wanted.srq));

	wanted = usual_qp(node, IBV_QPT_UD);
	struct ibv_qp *qp = ibv_create_qp(pd, &wanted);
	expect(ibv_dealloc_pd(pd), EBUSY);
	must(ibv_destroy_qp(qp));
	/* As on Linux, an address handle is no user of its domain. */
	must(ibv_dealloc_pd(pd));
	must(ibv_destroy_ah(ah));
}

static void wrong_regions_are_refused(struct node *node)
{
	struct ibv_pd *pd = node->pd;
	size_t page = getpagesize();
	char *pages = mmap(NULL, 3 * page, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	must(munmap(pages + page, page));
	refused(ibv_reg_mr(pd, pages, page + 1, 0), NULL, EFAULT);
	refused(ibv_reg_mr(pd, pages, page, IBV_ACCESS_LOCAL_WRITE), NULL, EFAULT);
	refused(ibv_reg_mr(pd, NULL, page, 0), NULL, EFAULT);
	refused(ibv_reg_mr(pd, node->memory, 8, IBV_ACCESS_REMOTE_WRITE), NULL, EINVAL);
	refused(ibv_reg_mr(pd, node->memory, 8, 1 << 19), NULL, EINVAL);
	refused(ibv_reg_mr_iova(pd, pages, 8, 1, 0), NULL, EINVAL);
	must(ibv_dereg_mr(ibv_reg_mr(pd, pages, page, IBV_ACCESS_RELAXED_ORDERING)));
	must(munmap(pages, page));
	must(munmap(pages + 2 * page, page));
}

static void wrong_queues_are_refused(struct node *node)
{
	struct ibv_context *context = node->context;
	refused(ibv_create_cq(context, 0, NULL, NULL, 0), NULL, EINVAL);
	refused(ibv_create_cq(context, -1, NULL, NULL, 0), NULL, EINVAL);
	refused(ibv_create_cq(context, 1, NULL, NULL, context->num_comp_vectors), NULL, EINVAL);
	struct ibv_srq_init_attr huge = { .attr = { ~0U, 1, 0 } };
	/* libmthca leaves errno as it was. */
	errno = is_connectx(context) || is_uhca() ? 0 : EINVAL;
	require(!ibv_create_srq(node->pd, &huge) && errno == EINVAL);

	struct node other = open_node();
	struct ibv_qp_init_attr wanted = usual_qp(&other, IBV_QPT_RC);
	/* Linux's libraries crash at these, or go on with what they were given. */
	if (is_uhca()) {
		refused(ibv_create_qp(node->pd, &wanted), NULL, EINVAL);
		refused(ibv_create_ah(node->pd, &(struct ibv_ah_attr){ .dlid = 1 }), NULL, EINVAL);
		refused(ibv_create_cq(context, 1, NULL, other.channel, 0), NULL, EINVAL);
		expect(ibv_destroy_qp(NULL), EINVAL);
		wanted.recv_cq = NULL;
		refused(ibv_create_qp(other.pd, &wanted), NULL, EINVAL);
	}
	close_node(&other);
}

static void wrong_changes_change_nothing(struct node *node)
{
	struct ibv_qp_init_attr wanted = usual_qp(node, IBV_QPT_UD);
	wanted.cap = (struct ibv_qp_cap){ 0 };
	if (!is_connectx(node->context)) {
		refused(ibv_create_qp(node->pd, &wanted), NULL, EINVAL);
		wanted.cap.max_send_wr = 1;
	}
	struct ibv_qp *qp = ibv_create_qp(node->pd, &wanted);
	require(qp);

	int mask = IBV_QP_STATE | IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_QKEY;
	struct ibv_qp_attr right = { .qp_state = IBV_QPS_INIT, .port_num = 1 }, wrong = right;
	expect(move_to(qp, IBV_QPS_RTR), EINVAL);
	expect(move_to(qp, 99), EINVAL);
	expect(ibv_modify_qp(qp, &right, mask & ~IBV_QP_QKEY), EINVAL);
	expect(ibv_modify_qp(qp, &right, mask | IBV_QP_TIMEOUT), EINVAL);
	expect(ibv_modify_qp(qp, &right, mask | IBV_QP_CAP), EINVAL);
	wrong.pkey_index = 256;
	expect(ibv_modify_qp(qp, &wrong, mask), EINVAL);
	require(qp->state == IBV_QPS_RESET && state_of(qp) == IBV_QPS_RESET);
	must(move_to(qp, IBV_QPS_RESET));
	must(ibv_modify_qp(qp, &right, mask));
	must(ibv_destroy_qp(qp));
}

/* Programs free what the ids stand for as soon as the QP has gone. */
static void a_qp_leaves_nothing_in_its_cqs(struct node *node, bool is_reset)
{
	struct pair gone = connect_pair(node, usual_qp(node, IBV_QPT_RC));
	struct pair kept = connect_pair(node, usual_qp(node, IBV_QPT_RC));
	for (int id = 0; id < 6; id++) {
		send_message(node, id % 2 ? kept : gone, id, 0);
		succeeds(node->sent, id);
	}
	post_receive(gone.to, 6, span(node, HALF, 8));
	must(is_reset ? move_to(gone.to, IBV_QPS_RESET) : ibv_destroy_qp(gone.to));
	send_message(node, kept, 7, 0);
	succeeds(node->sent, 7);

	struct ibv_wc left[8];
	expect(ibv_poll_cq(node->received, 1, left), 1);
	expect(ibv_poll_cq(node->received, 7, left + 1), 3);
	for (int i = 0; i < 4; i++)
		require(left[i].wr_id == 2U * i + 1 && left[i].qp_num == kept.to->qp_num);
	if (is_reset) {
		must(move_to(gone.from, IBV_QPS_RESET));
		bring_up(node, gone.from, gone.to, IBV_QPS_RTS);
		bring_up(node, gone.to, gone.from, IBV_QPS_RTS);
		send_message(node, gone, 8, 0);
		succeeds(node->received, 8);
		must(ibv_destroy_qp(gone.to));
	}
	must(ibv_destroy_qp(gone.from));
	destroy_pair(kept);
	require(is_empty(node->sent) && is_empty(node->received));
}

static void a_resized_cq_keeps_its_completions(struct node *node)
{
	struct pair pair = connect_pair(node, usual_qp(node, IBV_QPT_RC));
	for (int id = 0; id < 3; id++) {
		send_message(node, pair, id, 0);
		succeeds(node->sent, id);
	}
	/* ib_mthca leaves this check to firmware, whose status is the model's guess. */
	int code = ibv_resize_cq(node->received, 1);
	require(code == EINVAL || (code && !is_uhca() && !is_connectx(node->context)));
	must(ibv_resize_cq(node->received, 1000));
	require(node->received->cqe >= 1000);
	for (int id = 0; id < 3; id++)
		succeeds(node->received, id);
	destroy_pair(pair);
}

/* The descriptors go last, once nothing holds the channel. */
static void closing_destroys_what_is_left(struct node *node)
{
	struct node closed = open_node();
	struct pair pair = connect_pair(node, usual_qp(node, IBV_QPT_RC));
	connect_pair(&closed, usual_qp(&closed, IBV_QPT_RC));
	int descriptors[] = { closed.context->async_fd, closed.channel->fd };
	must(ibv_close_device(closed.context));
	free(closed.memory);
	/* Linux's library leaks the channel. */
	for (int i = 0; i < 1 + is_uhca(); i++)
		refused(fcntl(descriptors[i], F_GETFD), -1, EBADF);
	send_message(node, pair, 1, 0);
	succeeds(node->received, 1);
	destroy_pair(pair);
}

void test_objects(void)
{
	struct node node = open_node();
	what_is_in_use_stays(&node);
	wrong_regions_are_refused(&node);
	wrong_queues_are_refused(&node);
	wrong_changes_change_nothing(&node);
	a_qp_leaves_nothing_in_its_cqs(&node, false);
	a_qp_leaves_nothing_in_its_cqs(&node, true);
	a_resized_cq_keeps_its_completions(&node);
	closing_destroys_what_is_left(&node);
	close_node(&node);
}
