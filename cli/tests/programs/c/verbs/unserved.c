/* What a program may try, and fall back from. */
#include "node.h"

#include <infiniband/efadv.h>
#include <infiniband/mlx5dv.h>

#define lacks(call) refused(call, NULL, EOPNOTSUPP)

/* Its header cannot be included beside mlx5's. */
int mlx4dv_query_device(struct ibv_context *context, void *attributes);

static void newer_verbs(struct node *node, struct ibv_qp *qp)
{
	struct ibv_context *context = node->context;
	lacks(ibv_alloc_dm(context, &(struct ibv_alloc_dm_attr){ .length = 8 }));
	lacks(ibv_alloc_td(context, &(struct ibv_td_init_attr){ 0 }));
	lacks(ibv_alloc_null_mr(node->pd));
	lacks(ibv_reg_mr(node->pd, node->memory, 8, IBV_ACCESS_ON_DEMAND));
	lacks(ibv_reg_dmabuf_mr(node->pd, 0, 8, 0, 0, 0));
	lacks(ibv_import_pd(context, 0));
	lacks(ibv_import_mr(node->pd, 0));
	expect(ibv_query_ece(qp, &(struct ibv_ece){ 0 }), EOPNOTSUPP);
	expect(ibv_query_qp_data_in_order(qp, IBV_WR_RDMA_WRITE, 0), 0);
}

static void what_linux_has(struct node *node, struct ibv_qp *qp)
{
	struct ibv_context *context = node->context;
	lacks(ibv_open_xrcd(context, &(struct ibv_xrcd_init_attr){ 0 }));
	lacks(ibv_create_flow(qp, &(struct ibv_flow_attr){ 0 }));
	lacks(ibv_create_wq(context, &(struct ibv_wq_init_attr){ 0 }));
	lacks(ibv_import_device(context->cmd_fd));
	expect(ibv_modify_qp(qp, &(struct ibv_qp_attr){ 0 }, IBV_QP_ALT_PATH), EOPNOTSUPP);
	expect(ibv_get_device_index(context->device), -1);
	expect(mlx4dv_query_device(context, (char[256]){ 0 }), EOPNOTSUPP);

	struct ibv_qp_init_attr_ex wanted = { .send_cq = node->sent,
					      .recv_cq = node->received,
					      .cap = { 1, 1, 1, 1, 0 },
					      .qp_type = IBV_QPT_RAW_PACKET,
					      .comp_mask = IBV_QP_INIT_ATTR_PD,
					      .pd = node->pd };
	lacks(ibv_create_qp_ex(context, &wanted));
	wanted.qp_type = IBV_QPT_RC;
	must(ibv_destroy_qp(ibv_create_qp_ex(context, &wanted)));
	wanted.comp_mask |= IBV_QP_INIT_ATTR_CREATE_FLAGS;
	wanted.create_flags = IBV_QP_CREATE_CVLAN_STRIPPING;
	lacks(ibv_create_qp_ex(context, &wanted));
}

static void other_cards_own_calls(struct node *node, struct ibv_qp *qp)
{
	struct ibv_context *context = node->context;
	char room[256] = { 0 };
	require(!mlx5dv_is_supported(context->device));
	lacks(mlx5dv_open_device(context->device, &(struct mlx5dv_context_attr){ 0 }));
	lacks(mlx5dv_create_qp(context, &(struct ibv_qp_init_attr_ex){ 0 }, NULL));
	lacks(mlx5dv_create_mkey(&(struct mlx5dv_mkey_init_attr){ .pd = node->pd }));
	expect(mlx5dv_query_device(context, &(struct mlx5dv_context){ 0 }), EOPNOTSUPP);
	expect(mlx5dv_devx_general_cmd(context, room, 16, room, sizeof(room)), EOPNOTSUPP);
	expect(mlx5dv_init_obj(&(struct mlx5dv_obj){ .qp.in = qp }, MLX5DV_OBJ_QP), EOPNOTSUPP);
	expect(efadv_query_device(context, (void *)room, sizeof(room)), EOPNOTSUPP);
}

void test_unserved(void)
{
	struct node node = open_node();
	struct pair pair = connect_pair(&node, usual_qp(&node, IBV_QPT_RC));
	newer_verbs(&node, pair.from);
	if (is_uhca())
		what_linux_has(&node, pair.from);
	other_cards_own_calls(&node, pair.from);
	send_message(&node, pair, 1, 0);
	succeeds(node.received, 1);
	destroy_pair(pair);
	close_node(&node);
}
