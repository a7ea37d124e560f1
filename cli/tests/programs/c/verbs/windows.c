/* Memory windows of both types, which of the model's cards only ConnectX-3 has. */
#include "node.h"

enum { START = HALF + 64, BYTES = 64, BINDABLE = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND };

/* The window is at the `to` end. */
static struct pair new_pair(struct node *node)
{
	return connect_pair(node, usual_qp(node, IBV_QPT_RC));
}

static struct ibv_mw_bind_info part_of(struct ibv_mr *mr, unsigned flags)
{
	return (struct ibv_mw_bind_info){ mr, (uintptr_t)mr->addr + START, BYTES,
					  IBV_ACCESS_REMOTE_WRITE | flags };
}

static struct ibv_send_wr binding(struct ibv_mw *mw, uint32_t rkey, struct ibv_mw_bind_info part)
{
	return (struct ibv_send_wr){ .wr_id = 1,
				     .opcode = IBV_WR_BIND_MW,
				     .send_flags = IBV_SEND_SIGNALED,
				     .bind_mw = { mw, rkey, part } };
}

/* How a write of 8 bytes ends. If well, they must be at the window's start. */
static enum ibv_wc_status write_to(struct node *node, struct pair pair, uint64_t address, uint32_t rkey)
{
	struct ibv_sge data = span(node, 0, 8);
	struct ibv_send_wr write = request(node, IBV_WR_RDMA_WRITE, 9, &data);
	write.wr.rdma.remote_addr = address;
	write.wr.rdma.rkey = rkey;
	memset(node->memory + START, 0, 8);
	post(pair.from, write);
	enum ibv_wc_status status = await_completion(node->sent).status;
	expect(!memcmp(node->memory + START, node->memory, 8), status == IBV_WC_SUCCESS);
	return status;
}

/* The same, on a pair that is then destroyed. */
static void is_denied(struct node *node, struct pair pair, uint64_t address, uint32_t rkey)
{
	expect(write_to(node, pair, address, rkey), IBV_WC_REM_ACCESS_ERR);
	destroy_pair(pair);
}

static void type_2_is_closed_by_either_end(struct node *node, struct ibv_mr *mr)
{
	struct pair pair = new_pair(node);
	struct ibv_mw *mw = ibv_alloc_mw(node->pd, IBV_MW_TYPE_2);
	require(mw && mw->pd == node->pd && mw->type == IBV_MW_TYPE_2);
	struct ibv_mw_bind_info part = part_of(mr, 0);
	uint32_t first = ibv_inc_rkey(mw->rkey), second = ibv_inc_rkey(first);
	post(pair.to, binding(mw, first, part));
	expect(succeeds(node->sent, 1).opcode, IBV_WC_BIND_MW);
	must(write_to(node, pair, part.addr, first));
	is_denied(node, new_pair(node), part.addr, first);
	expect(ibv_dereg_mr(mr), EBUSY);
	refused(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, BINDABLE),
		IBV_REREG_MR_ERR_CMD, EBUSY);

	struct ibv_sge data = span(node, 0, 8);
	struct ibv_send_wr done = request(node, IBV_WR_SEND_WITH_INV, 2, &data);
	done.invalidate_rkey = first;
	post_receive(pair.to, 3, span(node, HALF, 8));
	post(pair.from, done);
	expect(succeeds(node->sent, 2).opcode, IBV_WC_SEND);
	struct ibv_wc told = succeeds(node->received, 3);
	expect(told.wc_flags & (IBV_WC_WITH_INV | IBV_WC_WITH_IMM), IBV_WC_WITH_INV);
	require(told.invalidated_rkey == first && told.byte_len == 8);

	/* In one list, between other requests. */
	struct ibv_send_wr list[] = { request(node, IBV_WR_RDMA_WRITE, 0, &data),
				      binding(mw, second, part_of(mr, IBV_ACCESS_ZERO_BASED)),
				      request(node, IBV_WR_RDMA_WRITE, 2, &data) };
	list[0].next = &list[1];
	list[1].next = &list[2];
	post(pair.to, list[0]);
	for (int id = 0; id < 3; id++)
		succeeds(node->sent, id);
	must(write_to(node, pair, 0, second));

	struct ibv_send_wr closing = { .wr_id = 4,
				       .opcode = IBV_WR_LOCAL_INV,
				       .send_flags = IBV_SEND_SIGNALED,
				       .invalidate_rkey = second };
	post(pair.to, closing);
	expect(succeeds(node->sent, 4).opcode, IBV_WC_LOCAL_INV);
	is_denied(node, pair, 0, second);
	must(ibv_dealloc_mw(mw));
}

static void bind_type_1(struct node *node, struct ibv_mw *mw, struct ibv_mw_bind_info part)
{
	struct pair pair = new_pair(node);
	uint32_t before = mw->rkey;
	must(ibv_bind_mw(pair.to, mw, &(struct ibv_mw_bind){ 5, IBV_SEND_SIGNALED, part }));
	expect(succeeds(node->sent, 5).opcode, IBV_WC_BIND_MW);
	expect(mw->rkey, ibv_inc_rkey(before));
	destroy_pair(pair);
}

static void type_1_serves_any_qp(struct node *node, struct ibv_mr *mr)
{
	struct ibv_mw *mw = ibv_alloc_mw(node->pd, IBV_MW_TYPE_1);
	require(mw);
	struct ibv_mw_bind_info part = part_of(mr, 0);
	bind_type_1(node, mw, part);
	uint32_t first = mw->rkey;
	struct pair pair = new_pair(node);
	must(write_to(node, pair, part.addr, first));
	is_denied(node, new_pair(node), part.addr + BYTES - 7, first);
	bind_type_1(node, mw, part);
	must(write_to(node, pair, part.addr, mw->rkey));
	is_denied(node, pair, part.addr, first);

	uint32_t last = mw->rkey;
	part.length = 0;
	bind_type_1(node, mw, part);
	is_denied(node, new_pair(node), part.addr, last);
	must(ibv_dealloc_mw(mw));
}

static void a_region_must_allow_windows(struct node *node)
{
	struct pair pair = new_pair(node);
	struct ibv_mw *mw = ibv_alloc_mw(node->pd, IBV_MW_TYPE_2);
	post(pair.to, binding(mw, ibv_inc_rkey(mw->rkey), part_of(node->mr, 0)));
	completes(node->sent, 1, IBV_WC_MW_BIND_ERR);
	destroy_pair(pair);
	must(ibv_dealloc_mw(mw));

	struct ibv_pd *pd = ibv_alloc_pd(node->context);
	refused(ibv_alloc_mw(pd, 3), NULL, EINVAL);
	mw = ibv_alloc_mw(pd, IBV_MW_TYPE_2);
	expect(ibv_dealloc_pd(pd), EBUSY);
	must(ibv_dealloc_mw(mw));
	must(ibv_dealloc_pd(pd));
}

/* The windows must go before their regions, in whatever order they were made. */
static void leave_windows_bound(void)
{
	struct node node = open_node();
	for (int i = 0; i < 8; i++) {
		struct ibv_mr *mr = ibv_reg_mr(node.pd, node.memory, MEMORY_BYTES, BINDABLE);
		bind_type_1(&node, ibv_alloc_mw(node.pd, IBV_MW_TYPE_1), part_of(mr, 0));
	}
	must(ibv_close_device(node.context));
	free(node.memory);
}

void test_windows(void)
{
	enum { BOTH = IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B };
	enum { CONNECTX3 = 0x1003, CONNECTX3_PRO = 0x1007 };
	struct node node = open_node();
	struct ibv_device_attr card;
	must(ibv_query_device(node.context, &card));
	bool has_windows = card.vendor_part_id == CONNECTX3 || card.vendor_part_id == CONNECTX3_PRO;
	expect(card.device_cap_flags & BOTH, has_windows ? BOTH : 0);
	if (!has_windows) {
		refused(ibv_alloc_mw(node.pd, IBV_MW_TYPE_1), NULL, EOPNOTSUPP);
		refused(ibv_alloc_mw(node.pd, IBV_MW_TYPE_2), NULL, EOPNOTSUPP);
	} else {
		struct ibv_mr *mr = ibv_reg_mr(node.pd, node.memory, MEMORY_BYTES, BINDABLE);
		leave_windows_bound();
		type_2_is_closed_by_either_end(&node, mr);
		type_1_serves_any_qp(&node, mr);
		a_region_must_allow_windows(&node);
		must(ibv_dereg_mr(mr));
	}
	close_node(&node);
}
