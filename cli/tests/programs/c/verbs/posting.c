/* Lists of requests, and those in them that are refused. */
#include "node.h"

/* libmthca does not say why it refuses a request. */
static int refusal(struct node *node, int code)
{
	return is_connectx(node->context) ? code : -1;
}

/* Posts a write, `wrong` and another write. Only the first may go. */
static void stops_at(struct node *node, struct pair pair, struct ibv_send_wr wrong, int code)
{
	struct ibv_sge data = span(node, 0, 8);
	struct ibv_send_wr *bad = NULL, first = request(node, IBV_WR_RDMA_WRITE, 1, &data);
	struct ibv_send_wr last = request(node, IBV_WR_RDMA_WRITE, 3, &data);
	first.next = &wrong;
	wrong.next = &last;
	expect(ibv_post_send(pair.from, &first, &bad), refusal(node, code));
	require(bad == &wrong);
	succeeds(node->sent, 1);
	/* libmthca would link the next request to the one that it has refused. */
	if (!is_uhca() && !is_connectx(node->context)) {
		must(move_to(pair.from, IBV_QPS_RESET) || move_to(pair.to, IBV_QPS_RESET));
		bring_up(node, pair.from, pair.to, IBV_QPS_RTS);
		bring_up(node, pair.to, pair.from, IBV_QPS_RTS);
	}
	post(pair.from, request(node, IBV_WR_RDMA_WRITE, 4, &data));
	succeeds(node->sent, 4);
}

static void a_list_goes_up_to_its_first_fault(struct node *node)
{
	struct pair pair = connect_pair(node, usual_qp(node, IBV_QPT_UC));
	struct ibv_qp_cap cap = cap_of(pair.from);
	struct ibv_sge many[64] = { span(node, 0, cap.max_inline_data), span(node, 0, 1) };
	struct ibv_send_wr wrong = request(node, IBV_WR_RDMA_WRITE, 2, many);
	wrong.num_sge = cap.max_send_sge + 1;
	stops_at(node, pair, wrong, ENOMEM);
	wrong.send_flags |= IBV_SEND_INLINE;
	wrong.sg_list++;
	stops_at(node, pair, wrong, ENOMEM);
	wrong.sg_list--;
	wrong.num_sge = 2;
	stops_at(node, pair, wrong, ENOMEM);
	stops_at(node, pair, request(node, 99, 2, many), EINVAL);
	/* Linux's libraries crash at these, or leave them to the card. */
	if (is_uhca()) {
		wrong.num_sge = -1;
		stops_at(node, pair, wrong, EINVAL);
		stops_at(node, pair, request(node, IBV_WR_SEND, 2, NULL), EINVAL);
		stops_at(node, pair, request(node, IBV_WR_RDMA_READ, 2, many), EINVAL);
	}
	if (!is_connectx(node->context))
		stops_at(node, pair, request(node, IBV_WR_LOCAL_INV, 2, many), EINVAL);
	destroy_pair(pair);
}

/* Plain requests on RC take a fast path, which must leave no trace if the rest of the list cannot. */
static void a_list_may_start_plainly(struct node *node)
{
	struct pair pair = connect_pair(node, usual_qp(node, IBV_QPT_RC));
	struct ibv_sge data = span(node, 0, 8);
	struct ibv_send_wr first = request(node, IBV_WR_RDMA_WRITE, 1, &data);
	struct ibv_send_wr second = request(node, IBV_WR_RDMA_WRITE, 2, &data);
	first.next = &second;
	second.send_flags |= IBV_SEND_INLINE;
	post(pair.from, first);
	succeeds(node->sent, 1);
	succeeds(node->sent, 2);
	if (is_uhca())
		stops_at(node, pair, request(node, IBV_WR_SEND, 2, NULL), EINVAL);
	stops_at(node, pair, request(node, 99, 2, &data), EINVAL);
	require(is_empty(node->sent));
	destroy_pair(pair);
}

/* Each number of SGEs, inline or not, has code of its own. A list must keep its order across them. */
static void a_list_may_mix_its_forms(struct node *node)
{
	enum { COUNT = 6, ROOM = 16, PIECE = 4 };
	static const struct {
		int sges, flags;
	} forms[COUNT] = { { 1, 0 }, { 2, 0 }, { 2, IBV_SEND_INLINE }, { 1, IBV_SEND_INLINE }, { 0, 0 }, { 1, 0 } };
	struct pair pair = connect_pair(node, usual_qp(node, IBV_QPT_RC));
	struct ibv_sge data[COUNT][2], room[COUNT][2];
	struct ibv_send_wr sends[COUNT], *bad_send;
	struct ibv_recv_wr receives[COUNT], *bad_receive;
	memset(node->memory + HALF, 0, COUNT * ROOM);
	for (int i = 0; i < COUNT; i++) {
		bool is_last = i + 1 == COUNT, is_split = i % 3 == 2;
		data[i][0] = span(node, i * ROOM, PIECE);
		data[i][1] = span(node, i * ROOM + PIECE, PIECE);
		room[i][0] = span(node, HALF + i * ROOM, is_split ? 1 : ROOM);
		room[i][1] = span(node, HALF + i * ROOM + 1, ROOM - 1);
		sends[i] = request(node, IBV_WR_SEND, i, data[i]);
		sends[i].num_sge = forms[i].sges;
		sends[i].send_flags |= forms[i].flags;
		sends[i].next = is_last ? NULL : &sends[i + 1];
		receives[i] = (struct ibv_recv_wr){ i, is_last ? NULL : &receives[i + 1], room[i], 1 + is_split };
	}
	must(ibv_post_recv(pair.to, receives, &bad_receive));
	must(ibv_post_send(pair.from, sends, &bad_send));
	for (int i = 0; i < COUNT; i++) {
		succeeds(node->sent, i);
		expect(succeeds(node->received, i).byte_len, forms[i].sges * PIECE);
		must(memcmp(node->memory + HALF + i * ROOM, node->memory + i * ROOM, forms[i].sges * PIECE));
	}
	destroy_pair(pair);
}

static void unsignalled_sends_hold_their_places(struct node *node)
{
	struct pair pair = connect_pair(node, usual_qp(node, IBV_QPT_RC));
	struct ibv_sge data = span(node, 0, 8);
	int depth = cap_of(pair.from).max_send_wr;
	struct ibv_send_wr *bad, list[depth + 1];
	for (int round = 0; round < 3; round++) {
		for (int i = 0; i <= depth; i++) {
			list[i] = request(node, IBV_WR_RDMA_WRITE, i, &data);
			list[i].send_flags = i == depth - 1 ? IBV_SEND_SIGNALED : 0;
			list[i].next = i < depth ? &list[i + 1] : NULL;
		}
		must(ibv_req_notify_cq(node->sent, 0));
		expect(ibv_post_send(pair.from, list, &bad), refusal(node, ENOMEM));
		require(bad == &list[depth]);
		/* They have all ended by the time of the event, but nobody has polled. */
		must(ibv_get_cq_event(node->channel, &(struct ibv_cq *){ 0 }, &(void *){ 0 }));
		ibv_ack_cq_events(node->sent, 1);
		expect(ibv_post_send(pair.from, bad, &bad), refusal(node, ENOMEM));
		succeeds(node->sent, depth - 1);
		require(is_empty(node->sent));
	}
	destroy_pair(pair);
}

static void a_qp_can_signal_every_send(struct node *node)
{
	struct ibv_qp_init_attr wanted = usual_qp(node, IBV_QPT_RC);
	wanted.sq_sig_all = 1;
	struct pair pair = connect_pair(node, wanted);
	post(pair.from, (struct ibv_send_wr){ .wr_id = 5, .opcode = IBV_WR_RDMA_WRITE });
	succeeds(node->sent, 5);
	destroy_pair(pair);
}

static void receives_stop_where_the_queue_is_full(struct node *node)
{
	struct ibv_sge room[4] = { span(node, HALF, 8) };
	struct ibv_recv_wr *bad, list[2 * DEPTH], wide = { .sg_list = room, .num_sge = 4 };
	for (int i = 0; i < 2 * DEPTH; i++)
		list[i] = (struct ibv_recv_wr){ i, i + 1 < 2 * DEPTH ? &list[i + 1] : NULL, room, 1 };

	struct ibv_qp_init_attr wanted = usual_qp(node, IBV_QPT_UD);
	struct ibv_qp *qp = create_qp(node, wanted);
	bring_up(node, qp, NULL, IBV_QPS_INIT);
	expect(ibv_post_recv(qp, &wide, &bad), refusal(node, ENOMEM));
	expect(ibv_post_recv(qp, list, &bad), refusal(node, ENOMEM));
	require(bad == &list[DEPTH]);
	must(move_to(qp, IBV_QPS_ERR));
	for (int id = 0; id < DEPTH; id++)
		completes(node->received, id, IBV_WC_WR_FLUSH_ERR);
	must(ibv_destroy_qp(qp));

	struct ibv_srq_init_attr shared = { .attr = { 5, 2, 0 } };
	require(wanted.srq = ibv_create_srq(node->pd, &shared));
	require(shared.attr.max_wr >= 5 && shared.attr.max_wr < 2 * DEPTH);
	expect(ibv_post_srq_recv(wanted.srq, &wide, &bad), -1);
	expect(ibv_post_srq_recv(wanted.srq, list, &bad), -1);
	require(bad == &list[shared.attr.max_wr]);
	qp = create_qp(node, wanted);
	bring_up(node, qp, NULL, IBV_QPS_INIT);
	/* libmthca takes these, and the card never looks at them. */
	if (is_uhca() || is_connectx(node->context)) {
		expect(ibv_post_recv(qp, &list[2 * DEPTH - 1], &bad), refusal(node, ENOMEM));
		expect(ibv_post_recv(qp, list, &bad), refusal(node, ENOMEM));
		require(bad == list);
	}
	must(ibv_destroy_qp(qp));
	must(ibv_destroy_srq(wanted.srq));
}

static void a_send_needs_a_ready_qp_and_an_address(struct node *node)
{
	struct ibv_qp *qp = create_qp(node, usual_qp(node, IBV_QPT_UD));
	struct ibv_ah_attr way = { .dlid = node->lid, .port_num = 1 };
	struct ibv_ah *ah = ibv_create_ah(node->pd, &way);
	struct ibv_send_wr *bad = NULL, send = { .opcode = IBV_WR_SEND, .wr.ud.ah = ah };
	expect(ibv_post_send(qp, &send, &bad), refusal(node, EINVAL));
	require(bad == &send);
	bring_up(node, qp, NULL, IBV_QPS_RTS);
	must(ibv_post_send(qp, &send, NULL));
	send.wr.ud.ah = NULL;
	expect(ibv_post_send(qp, &send, NULL), refusal(node, EINVAL));
	must(ibv_destroy_qp(qp));
	must(ibv_destroy_ah(ah));
}

void test_posting(void)
{
	struct node node = open_node();
	a_list_goes_up_to_its_first_fault(&node);
	a_list_may_start_plainly(&node);
	a_list_may_mix_its_forms(&node);
	unsignalled_sends_hold_their_places(&node);
	a_qp_can_signal_every_send(&node);
	receives_stop_where_the_queue_is_full(&node);
	expect(ibv_poll_cq(node.sent, 0, NULL), 0);
	if (is_uhca()) {
		a_send_needs_a_ready_qp_and_an_address(&node);
		require(ibv_poll_cq(node.sent, -1, &(struct ibv_wc){ 0 }) < 0);
	}
	close_node(&node);
}
