/* What Linux checks when a QP changes, and what it leaves to the card. */
#include "node.h"

enum { TO_RTR = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
		IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER };

static struct ibv_qp_attr attributes_of(struct ibv_qp *qp)
{
	struct ibv_qp_attr found;
	must(ibv_query_qp(qp, &found, EVERY_ATTRIBUTE, &(struct ibv_qp_init_attr){ 0 }));
	return found;
}

static void a_path_starts_at_the_qps_port(struct node *node)
{
	struct ibv_qp *qp = create_qp(node, usual_qp(node, IBV_QPT_RC));
	struct ibv_qp_attr wanted = { .qp_state = IBV_QPS_RTR, .path_mtu = IBV_MTU_1024 };
	bring_up(node, qp, NULL, IBV_QPS_INIT);
	for (int port = 0; port < 4; port += port ? 1 : 2) {
		wanted.ah_attr = (struct ibv_ah_attr){ .dlid = node->lid, .port_num = port };
		expect(ibv_modify_qp(qp, &wanted, TO_RTR), EINVAL);
	}

	/* Programs for RoCE give no LID, and nobody checks how wide a field is. */
	wanted.ah_attr = (struct ibv_ah_attr){ .dlid = 0, .sl = 16 + 2, .port_num = 1 };
	wanted.min_rnr_timer = 32 + 5;
	must(ibv_modify_qp(qp, &wanted, TO_RTR));
	must(ibv_destroy_ah(ibv_create_ah(node->pd, &wanted.ah_attr)));
	struct ibv_qp_attr found = attributes_of(qp);
	require(found.ah_attr.dlid == 0 && found.ah_attr.sl == 2 && found.min_rnr_timer == 5);
	/* With no room for a read, the card has no right to serve one. */
	require(found.max_dest_rd_atomic == 1 && found.qp_access_flags == IBV_ACCESS_REMOTE_WRITE);
	must(ibv_destroy_qp(qp));
}

static void a_controlled_qkey_needs_a_privilege(struct node *node)
{
	struct ibv_qp *qp = create_qp(node, usual_qp(node, IBV_QPT_UD));
	bring_up(node, qp, NULL, IBV_QPS_RTS);
	struct ibv_qp_attr wanted = { .qkey = 0x80010000 };
	expect(ibv_modify_qp(qp, &wanted, IBV_QP_QKEY), geteuid() ? EPERM : 0);
	must(ibv_destroy_qp(qp));
}

static void a_receive_may_come_before_init(struct node *node)
{
	struct ibv_qp_init_attr wanted = usual_qp(node, IBV_QPT_RC);
	struct pair pair = { create_qp(node, wanted), create_qp(node, wanted) };
	struct ibv_sge data = span(node, 0, 8);
	/* A reset drops this one. */
	post_receive(pair.to, 1, span(node, HALF, 8));
	must(move_to(pair.to, IBV_QPS_RESET));
	post_receive(pair.to, 2, span(node, HALF, 8));
	bring_up(node, pair.from, pair.to, IBV_QPS_RTS);
	bring_up(node, pair.to, pair.from, IBV_QPS_RTS);
	post(pair.from, request(node, IBV_WR_SEND, 3, &data));
	succeeds(node->sent, 3);
	succeeds(node->received, 2);
	must(memcmp(node->memory + HALF, node->memory, 8));
	destroy_pair(pair);
}

void test_changes(void)
{
	struct node node = open_node();
	a_path_starts_at_the_qps_port(&node);
	a_controlled_qkey_needs_a_privilege(&node);
	a_receive_may_come_before_init(&node);
	close_node(&node);
}
