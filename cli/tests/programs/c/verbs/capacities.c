/* What a QP holds: all that its rings have room for, and not only what was asked. */
#include "node.h"

static struct ibv_qp_cap granted(struct node *node, enum ibv_qp_type type, struct ibv_qp_cap cap)
{
	struct ibv_qp_init_attr wanted = usual_qp(node, type);
	wanted.cap = cap;
	struct ibv_qp *qp = ibv_create_qp(node->pd, &wanted);
	if (!qp)
		return (struct ibv_qp_cap){ 0 };
	must(ibv_destroy_qp(qp));
	return wanted.cap;
}

static void a_cap_is_rounded_up(struct node *node)
{
	const struct {
		enum ibv_qp_type type;
		struct ibv_qp_cap asked, connectx, infinihost;
	} cases[] = {
		{ IBV_QPT_RC, { 1, 1, 1, 1, 0 }, { 31, 1, 2, 1, 28 }, { 1, 1, 2, 3, 28 } },
		{ IBV_QPT_RC, { 100, 100, 3, 3, 0 }, { 111, 128, 6, 4, 88 }, { 128, 128, 6, 3, 92 } },
		{ IBV_QPT_UC, { 5, 5, 1, 5, 220 }, { 11, 8, 30, 8, 448 }, { 8, 8, 14, 7, 220 } },
		{ IBV_QPT_UD, { 16, 16, 1, 2, 0 }, { 47, 16, 4, 2, 60 }, { 16, 16, 4, 3, 60 } },
	};
	for (size_t i = 0; i < sizeof(cases) / sizeof(*cases); i++) {
		struct ibv_qp_cap got = granted(node, cases[i].type, cases[i].asked);
		struct ibv_qp_cap right = is_connectx(node->context) ? cases[i].connectx : cases[i].infinihost;
		expect(got.max_send_wr, right.max_send_wr);
		expect(got.max_recv_wr, right.max_recv_wr);
		expect(got.max_send_sge, right.max_send_sge);
		expect(got.max_recv_sge, right.max_recv_sge);
		expect(got.max_inline_data, right.max_inline_data);
	}
}

/* A datagram's address takes room that a connection has for data. */
static void the_most_inline_data_arrives(struct node *node, enum ibv_qp_type type, uint32_t bytes)
{
	struct ibv_qp_init_attr wanted = usual_qp(node, type);
	wanted.cap.max_inline_data = bytes;
	struct pair pair = connect_pair(node, wanted);
	struct ibv_sge data = span(node, 0, bytes);
	struct ibv_send_wr send = request(node, IBV_WR_SEND, 1, &data);
	struct ibv_ah_attr way = { .dlid = node->lid, .port_num = 1 };
	send.send_flags |= IBV_SEND_INLINE;
	send.wr.ud.ah = ibv_create_ah(node->pd, &way);
	send.wr.ud.remote_qpn = pair.to->qp_num;
	send.wr.ud.remote_qkey = QKEY;
	memset(node->memory + HALF, 0, HALF);
	post_receive(pair.to, 2, span(node, HALF, HALF));
	post(pair.from, send);
	succeeds(node->sent, 1);
	uint32_t arrived = succeeds(node->received, 2).byte_len;
	must(memcmp(node->memory + HALF + arrived - bytes, node->memory, bytes));
	must(ibv_destroy_ah(send.wr.ud.ah));
	destroy_pair(pair);
	expect(granted(node, type, (struct ibv_qp_cap){ 1, 1, 1, 1, 1025 }).max_send_wr, 0);
}

static void a_qp_may_lack_either_queue(struct node *node)
{
	struct ibv_qp_init_attr sender = usual_qp(node, IBV_QPT_RC), receiver = sender;
	sender.cap.max_recv_wr = sender.cap.max_recv_sge = 0;
	receiver.cap.max_send_wr = receiver.cap.max_send_sge = 0;
	struct pair pair = { create_qp(node, sender), create_qp(node, receiver) };
	bring_up(node, pair.from, pair.to, IBV_QPS_RTS);
	bring_up(node, pair.to, pair.from, IBV_QPS_RTS);
	for (int id = 0; id < 3; id++) {
		send_message(node, pair, id, 0);
		succeeds(node->sent, id);
		succeeds(node->received, id);
	}
	must(move_to(pair.from, IBV_QPS_ERR) || move_to(pair.to, IBV_QPS_ERR));
	destroy_pair(pair);
}

void test_capacities(void)
{
	struct node node = open_node();
	a_cap_is_rounded_up(&node);
	a_qp_may_lack_either_queue(&node);
	if (is_connectx(node.context)) {
		the_most_inline_data_arrives(&node, IBV_QPT_RC, 912);
		the_most_inline_data_arrives(&node, IBV_QPT_UC, 912);
		the_most_inline_data_arrives(&node, IBV_QPT_UD, 884);
	}
	close_node(&node);
}
