/* UD QPs, their addresses and their groups. */
#include "node.h"

enum { BYTES = 50, GROUP_LID = 0xc001, GROUP_QPN = 0xffffff };
/* A GRH need not be aligned. */
enum { ROOM = HALF + 1 };

static struct ibv_wc deliver(struct node *node, struct pair pair, struct ibv_ah *ah, uint32_t qpn,
			     unsigned flags)
{
	memset(node->memory + HALF, 0, HALF);
	post_receive(pair.to, 2, span(node, ROOM, GRH_BYTES + BYTES));
	struct ibv_sge data = span(node, 3, BYTES);
	struct ibv_send_wr send = request(node, IBV_WR_SEND_WITH_IMM, 1, &data);
	send.send_flags |= flags;
	send.imm_data = 0xa1b2c3d4;
	send.wr.ud.ah = ah;
	send.wr.ud.remote_qpn = qpn;
	send.wr.ud.remote_qkey = QKEY;
	post(pair.from, send);
	succeeds(node->sent, 1);
	must(ibv_destroy_ah(ah));

	struct ibv_wc done = succeeds(node->received, 2);
	require(done.qp_num == pair.to->qp_num && done.src_qp == pair.from->qp_num);
	require(done.byte_len == GRH_BYTES + BYTES && done.imm_data == 0xa1b2c3d4);
	expect(done.slid, node->lid);
	must(memcmp(node->memory + ROOM + GRH_BYTES, node->memory + 3, BYTES));
	return done;
}

static void a_sender_can_be_answered(struct node *node, struct pair pair, bool is_global)
{
	struct ibv_ah_attr back, way = {
		.grh = { .dgid = node->gid, .flow_label = 0xabcde, .hop_limit = 1, .traffic_class = 0x35 },
		.dlid = node->lid,
		.sl = 5,
		.static_rate = IBV_RATE_2_5_GBPS,
		.is_global = is_global,
		.port_num = 1,
	};
	struct ibv_wc done = deliver(node, pair, ibv_create_ah(node->pd, &way), pair.to->qp_num, 0);
	expect(done.wc_flags, IBV_WC_WITH_IMM | (is_global ? IBV_WC_GRH : 0));
	struct ibv_grh *grh = (struct ibv_grh *)(node->memory + ROOM);
	must(ibv_init_ah_from_wc(node->context, 1, &done, grh, &back));
	require(back.dlid == node->lid && back.sl == 5 && back.is_global == is_global);
	if (is_global) {
		require(back.grh.flow_label == 0xabcde && back.grh.traffic_class == 0x35);
		must(memcmp(&back.grh.dgid, &node->gid, sizeof(node->gid)));
	}
	struct ibv_ah *ah = ibv_create_ah_from_wc(node->pd, &done, grh, 1);
	deliver(node, (struct pair){ pair.to, pair.from }, ah, done.src_qp, IBV_SEND_INLINE);
}

/* A card gives its own datagrams to the QPs that are attached, with no help from the subnet. */
static void an_attached_qp_gets_the_group(struct node *node, struct pair pair)
{
	union ibv_gid group = { .raw = { 0xff, 0x12, [15] = 7 } };
	expect(ibv_attach_mcast(pair.to, &node->gid, GROUP_LID), EINVAL);
	expect(ibv_attach_mcast(pair.to, &group, node->lid), EINVAL);
	struct ibv_qp *connected = create_qp(node, usual_qp(node, IBV_QPT_RC));
	expect(ibv_attach_mcast(connected, &group, GROUP_LID), EINVAL);
	must(ibv_destroy_qp(connected));

	must(ibv_attach_mcast(pair.to, &group, GROUP_LID));
	must(ibv_attach_mcast(pair.to, &group, GROUP_LID));
	expect(ibv_destroy_qp(pair.to), EBUSY);
	struct ibv_ah_attr way = { .grh.dgid = group, .dlid = GROUP_LID, .is_global = 1, .port_num = 1 };
	deliver(node, pair, ibv_create_ah(node->pd, &way), GROUP_QPN, 0);
	must(ibv_detach_mcast(pair.to, &group, GROUP_LID));
	expect(ibv_detach_mcast(pair.to, &group, GROUP_LID), EINVAL);
}

void test_datagrams(void)
{
	struct node node = open_node();
	struct pair pair = connect_pair(&node, usual_qp(&node, IBV_QPT_UD));
	a_sender_can_be_answered(&node, pair, false);
	a_sender_can_be_answered(&node, pair, true);
	an_attached_qp_gets_the_group(&node, pair);
	destroy_pair(pair);
	close_node(&node);
}
