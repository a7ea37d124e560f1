/*
 * Every object, change of state, opcode and flag, between QPs of one card. The example `tour` makes
 * the same calls through our driver, step for step, and the lab compares what the card was given.
 */
#include "suite.h"

#include <endian.h>
#include <stdlib.h>

enum {
	/* A region of this size opens the tour and closes it. */
	MARKER_BYTES = 0x5eed,
	BYTES = 1 << 16,
	IMMEDIATE = 0x01020304,
	SIGNALLED = IBV_SEND_SIGNALED,
	INLINE = IBV_SEND_SIGNALED | IBV_SEND_INLINE,
	PEER = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN,
	RESPONDER = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
	REQUESTER = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC,
};

static struct endpoint end;
static struct ibv_device_attr card;

static bool has_windows(void)
{
	return card.device_cap_flags & IBV_DEVICE_MEM_WINDOW_TYPE_2B;
}

static struct ibv_mr *region(struct ibv_pd *pd, size_t bytes, int access)
{
	struct ibv_mr *mr;

	access |= IBV_ACCESS_LOCAL_WRITE | (has_windows() ? IBV_ACCESS_MW_BIND : 0);
	must(mr = ibv_reg_mr(pd, end.memory, bytes, access));
	return mr;
}

/* Up to four spans, of `bytes` and then one more each time. They last until many more are made. */
static struct ibv_sge *spans(uint32_t bytes)
{
	static struct ibv_sge lists[16][4];
	static size_t made;
	struct ibv_sge *list = lists[made++ % COUNT(lists)];

	for (uint32_t i = 0; i < 4; i++)
		list[i] = (struct ibv_sge){ (uintptr_t)end.memory + 0x1008 * (i + 1), bytes + i,
					    end.mr->lkey };
	return list;
}

static struct ibv_send_wr wr(enum ibv_wr_opcode opcode, int count, uint32_t bytes, int flags)
{
	struct ibv_send_wr wr = {
		.opcode = opcode,
		.sg_list = spans(bytes),
		.num_sge = count,
		.send_flags = flags,
		.imm_data = htobe32(IMMEDIATE),
		.wr.rdma = { (uintptr_t)end.memory + 0x8010, end.mr->rkey },
	};

	if (opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
		wr.wr.atomic.rkey = end.mr->rkey;
		wr.wr.atomic.compare_add = 0x1122334455667788;
		wr.wr.atomic.swap = 0x99aabbccddeeff00;
	}
	return wr;
}

static void complete(struct ibv_cq *cq, int count)
{
	while (count--)
		expect_equal(await_completion(&end, cq).status, IBV_WC_SUCCESS);
}

/* Posts a batch, and waits for those of it that are signalled. */
static void run_list(struct ibv_qp *qp, struct ibv_send_wr *list, size_t count)
{
	struct ibv_send_wr *bad;
	int signalled = 0;

	for (size_t i = 0; i < count; i++) {
		list[i].next = i + 1 < count ? &list[i + 1] : NULL;
		signalled += !!(list[i].send_flags & SIGNALLED);
	}
	must(!ibv_post_send(qp, list, &bad));
	complete(end.send_cq, signalled);
}

#define run(qp, ...)                                        \
	run_list(qp, (struct ibv_send_wr[]){ __VA_ARGS__ }, \
		 COUNT(((struct ibv_send_wr[]){ __VA_ARGS__ })))

/* Posts receives of one span, then of two, and so on round. */
static void receive(struct ibv_qp *qp, int count)
{
	for (int i = 0; i < count; i++) {
		struct ibv_recv_wr wr = { .sg_list = spans(500), .num_sge = i % 4 + 1 }, *bad;

		must(qp->srq ? !ibv_post_srq_recv(qp->srq, &wr, &bad) : !ibv_post_recv(qp, &wr, &bad));
	}
}

static void change(struct ibv_qp *qp, enum ibv_qp_state to, struct ibv_qp_attr attr, int mask)
{
	attr.qp_state = to;
	must(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | mask));
}

static struct ibv_qp_attr attributes(uint8_t port, bool global)
{
	struct ibv_qp_attr attr = {
		.port_num = port,
		.qp_access_flags = REMOTE_ACCESS,
		.qkey = QKEY,
		.ah_attr = { .port_num = port, .sl = global ? 5 : 3, .is_global = global },
		.path_mtu = IBV_MTU_1024,
		.rq_psn = 0xabcdef,
		.sq_psn = 0xabcdef,
		.max_dest_rd_atomic = 4,
		.max_rd_atomic = 3,
		.min_rnr_timer = 13,
		.timeout = 19,
		.retry_cnt = 5,
		.rnr_retry = 6,
	};
	struct ibv_port_attr about;

	must(!ibv_query_port(end.context, port, &about));
	attr.ah_attr.dlid = about.lid;
	if (global) {
		attr.ah_attr.grh = (struct ibv_global_route){ .flow_label = 0x9abcd,
							      .hop_limit = 0x41,
							      .traffic_class = 0x87 };
		must(!ibv_query_gid(end.context, port, 0, &attr.ah_attr.grh.dgid));
	}
	return attr;
}

static void to_init(struct ibv_qp *qp, struct ibv_qp_attr attr)
{
	int own = qp->qp_type == IBV_QPT_UD ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS;

	change(qp, IBV_QPS_INIT, attr, IBV_QP_PKEY_INDEX | IBV_QP_PORT | own);
}

static struct ibv_qp *create(enum ibv_qp_type type, struct ibv_srq *srq, struct ibv_qp_attr attr)
{
	struct ibv_qp_init_attr wanted = {
		.qp_type = type,
		.send_cq = end.send_cq,
		.recv_cq = end.recv_cq,
		.srq = srq,
		.cap = { 16, srq ? 0 : 8, 4, srq ? 0 : 4, 150 },
	};
	struct ibv_qp *qp;

	must(qp = ibv_create_qp(end.pd, &wanted));
	to_init(qp, attr);
	return qp;
}

static void connect_to(struct ibv_qp *qp, struct ibv_qp *peer, struct ibv_qp_attr attr)
{
	const bool reliable = qp->qp_type == IBV_QPT_RC;

	attr.dest_qp_num = peer ? peer->qp_num : 0;
	change(qp, IBV_QPS_RTR, attr, (peer ? PEER : 0) | (reliable ? RESPONDER : 0));
	change(qp, IBV_QPS_RTS, attr, IBV_QP_SQ_PSN | (reliable ? REQUESTER : 0));
}

static void regions(void)
{
	const int rights[] = { 0, IBV_ACCESS_REMOTE_WRITE, IBV_ACCESS_REMOTE_READ,
			       IBV_ACCESS_REMOTE_ATOMIC };
	struct ibv_pd *other;
	struct ibv_mr *buffer;

	must(other = ibv_alloc_pd(end.context));
	for (size_t i = 0; i < COUNT(rights); i++)
		must(!ibv_dereg_mr(region(other, 1000 << 2 * i, rights[i])));
	must(buffer = ibv_reg_mr(other, end.memory, 128, IBV_ACCESS_LOCAL_WRITE));
	must(!ibv_dereg_mr(buffer));
	end.mr = region(end.pd, BYTES, REMOTE_ACCESS);
	/* The domain stays, so that no later one has its number. */
}

/* ConnectX's library pushes a lone request by BlueFlame if it is inline, a read, or an empty write. */
static void requests(struct ibv_qp *a, struct ibv_qp *b)
{
	for (int lap = 0; lap < 20; lap++)
		run(a, wr(IBV_WR_RDMA_WRITE, 1, 8, 0), wr(IBV_WR_RDMA_WRITE, 1, 8, SIGNALLED));

	receive(b, 8);
	must(!ibv_req_notify_cq(end.recv_cq, 1));
	run(a, wr(IBV_WR_SEND, 1, 100, IBV_SEND_FENCE), wr(IBV_WR_SEND, 4, 10, SIGNALLED),
	    wr(IBV_WR_SEND, 0, 0, IBV_SEND_SOLICITED), wr(IBV_WR_SEND, 1, 150, INLINE),
	    wr(IBV_WR_RDMA_WRITE, 3, 1000, 0), wr(IBV_WR_RDMA_READ, 4, 600, SIGNALLED),
	    wr(IBV_WR_ATOMIC_CMP_AND_SWP, 1, 8, SIGNALLED),
	    wr(IBV_WR_ATOMIC_FETCH_AND_ADD, 1, 8, SIGNALLED | IBV_SEND_FENCE));
	expect_notification(&end, end.recv_cq);
	complete(end.recv_cq, 4);

	must(!ibv_req_notify_cq(end.recv_cq, 0));
	run(a, wr(IBV_WR_SEND_WITH_IMM, 2, 30, 0),
	    wr(IBV_WR_RDMA_WRITE_WITH_IMM, 1, 40, SIGNALLED | IBV_SEND_SOLICITED));
	expect_notification(&end, end.recv_cq);
	run(a, wr(IBV_WR_SEND, 1, 44, INLINE));
	run(a, wr(IBV_WR_SEND, 1, 45, INLINE | IBV_SEND_FENCE));
	run(a, wr(IBV_WR_RDMA_WRITE, 1, 100, INLINE));
	run(a, wr(IBV_WR_RDMA_WRITE, 0, 0, SIGNALLED));
	run(a, wr(IBV_WR_RDMA_READ, 1, 1, SIGNALLED));

	/* With completions unread. */
	must(!ibv_resize_cq(end.recv_cq, 255));
	complete(end.recv_cq, 4);
	must(!ibv_req_notify_cq(end.recv_cq, 1));
}

static void windows(struct ibv_qp *a, struct ibv_qp *b)
{
	const int rights[] = { IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC,
			       IBV_ACCESS_REMOTE_WRITE };
	struct ibv_send_wr bind = wr(IBV_WR_BIND_MW, 0, 0, 0), close;
	struct ibv_mw *window;

	must(window = ibv_alloc_mw(end.pd, IBV_MW_TYPE_2));
	bind.bind_mw.mw = window;
	bind.bind_mw.rkey = window->rkey;
	for (size_t i = 0; i < COUNT(rights); i++) {
		bind.bind_mw.rkey = ibv_inc_rkey(bind.bind_mw.rkey);
		bind.bind_mw.bind_info = (struct ibv_mw_bind_info){
			end.mr, (uintptr_t)end.memory + 0x2040, 0x345, rights[i]
		};
		run(a, bind, wr(IBV_WR_RDMA_WRITE, 0, 0, SIGNALLED));
		close = wr(i ? IBV_WR_SEND_WITH_INV : IBV_WR_LOCAL_INV, i, 20, 0);
		close.invalidate_rkey = bind.bind_mw.rkey;
		receive(a, i);
		run(i ? b : a, close, wr(IBV_WR_RDMA_WRITE, 0, 0, SIGNALLED));
		complete(end.recv_cq, i);
	}
	must(!ibv_dealloc_mw(window));
}

static void states(struct ibv_qp *qp, struct ibv_qp_attr attr)
{
	struct ibv_qp_init_attr made_with;
	struct ibv_qp_attr found;

	attr.qp_access_flags = IBV_ACCESS_REMOTE_READ;
	change(qp, IBV_QPS_RTS, attr, IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER);
	start_draining(qp);
	while (await_event(&end).event_type != IBV_EVENT_SQ_DRAINED)
		;
	must(!ibv_query_qp(qp, &found, IBV_QP_STATE, &made_with));
	attr.max_dest_rd_atomic = attr.max_rd_atomic = 0;
	attr.ah_attr.src_path_bits = 0x45;
	change(qp, IBV_QPS_SQD, attr, IBV_QP_AV | IBV_QP_PKEY_INDEX | RESPONDER | REQUESTER);
	change(qp, IBV_QPS_RTS, attr, IBV_QP_ACCESS_FLAGS);
	change(qp, IBV_QPS_SQD, attr, 0);
	change(qp, IBV_QPS_ERR, attr, 0);
	change(qp, IBV_QPS_RESET, attr, 0);
	to_init(qp, attr);
}

static void reliable(void)
{
	struct ibv_qp_attr attr = attributes(1, false);
	struct ibv_qp *a = create(IBV_QPT_RC, NULL, attr), *b = create(IBV_QPT_RC, NULL, attr);

	attr.pkey_index = 1;
	to_init(a, attr);
	attr.pkey_index = 0;
	to_init(a, attr);
	connect_to(a, b, attr);
	connect_to(b, a, attr);
	requests(a, b);
	if (has_windows())
		windows(a, b);
	states(a, attr);
	must(!ibv_destroy_qp(a) && !ibv_destroy_qp(b));
}

static void unreliable(void)
{
	struct ibv_qp_attr attr = attributes(card.phys_port_cnt, true);
	struct ibv_srq_init_attr shared = { .attr = { .max_wr = 7, .max_sge = 4 } };
	struct ibv_srq_attr limit = { .srq_limit = 1 };
	struct ibv_srq *srq;

	must(srq = ibv_create_srq(end.pd, &shared));
	struct ibv_qp *a = create(IBV_QPT_UC, NULL, attr), *b = create(IBV_QPT_UC, srq, attr);

	connect_to(a, b, attr);
	connect_to(b, a, attr);
	receive(b, 5);
	must(!ibv_modify_srq(srq, &limit, IBV_SRQ_LIMIT) && !ibv_query_srq(srq, &limit));
	run(a, wr(IBV_WR_SEND, 1, 100, 0), wr(IBV_WR_RDMA_WRITE, 2, 900, 0),
	    wr(IBV_WR_SEND, 1, 1, INLINE), wr(IBV_WR_SEND_WITH_IMM, 0, 0, 0),
	    wr(IBV_WR_RDMA_WRITE_WITH_IMM, 1, 7, INLINE));
	complete(end.recv_cq, 4);
	change(b, IBV_QPS_ERR, attr, 0);
	/* Linux warns of an event that it takes after its QP has gone. */
	while (await_event(&end).event_type != IBV_EVENT_QP_LAST_WQE_REACHED)
		continue;
	must(!ibv_destroy_qp(a) && !ibv_destroy_qp(b) && !ibv_destroy_srq(srq));
}

static struct ibv_send_wr to(struct ibv_ah *ah, struct ibv_qp *peer, struct ibv_send_wr wr)
{
	wr.wr.ud.ah = ah;
	wr.wr.ud.remote_qpn = peer->qp_num;
	wr.wr.ud.remote_qkey = QKEY;
	return wr;
}

/* The model's hash is a sum, so the two groups share a chain. */
static void groups(struct ibv_qp *a, struct ibv_qp *b)
{
	const union ibv_gid first = { { 0xff, 0x12, [13] = 1, [15] = 2 } };
	const union ibv_gid second = { { 0xff, 0x12, [13] = 2, [15] = 1 } };
	const uint16_t lid = 0xc123;

	must(!ibv_attach_mcast(a, &first, lid) && !ibv_attach_mcast(b, &first, lid));
	must(!ibv_attach_mcast(b, &second, lid));
	must(!ibv_detach_mcast(a, &first, lid) && !ibv_detach_mcast(b, &first, lid));
	must(!ibv_detach_mcast(b, &second, lid));
}

static void datagrams(void)
{
	struct ibv_qp_attr attr = attributes(card.phys_port_cnt, false);
	struct ibv_qp_attr global = attributes(card.phys_port_cnt, true);
	struct ibv_qp *a = create(IBV_QPT_UD, NULL, attr), *b = create(IBV_QPT_UD, NULL, attr);
	struct ibv_ah *near, *far;

	connect_to(a, NULL, attr);
	connect_to(b, NULL, attr);
	must(near = ibv_create_ah(end.pd, &attr.ah_attr));
	must(far = ibv_create_ah(end.pd, &global.ah_attr));
	receive(b, 4);
	run(a, to(near, b, wr(IBV_WR_SEND, 4, 50, 0)), to(far, b, wr(IBV_WR_SEND, 0, 0, 0)),
	    to(far, b, wr(IBV_WR_SEND_WITH_IMM, 1, 60, SIGNALLED | IBV_SEND_SOLICITED)));
	run(a, to(near, b, wr(IBV_WR_SEND, 1, 70, INLINE)));
	complete(end.recv_cq, 4);

	groups(a, b);

	/* A datagram that is too long stops the send queue. */
	struct ibv_send_wr fine = to(near, b, wr(IBV_WR_SEND, 0, 0, 0)), *bad;
	struct ibv_send_wr too_long = to(near, b, wr(IBV_WR_SEND, 1, 9000, SIGNALLED));

	fine.next = &too_long;
	must(!ibv_post_send(a, &fine, &bad));
	expect_equal(await_completion(&end, end.send_cq).status, IBV_WC_LOC_LEN_ERR);
	attr.cur_qp_state = IBV_QPS_SQE;
	change(a, IBV_QPS_RTS, attr, IBV_QP_CUR_STATE | IBV_QP_QKEY);

	must(!ibv_destroy_qp(a) && !ibv_destroy_qp(b));
	must(!ibv_destroy_ah(near) && !ibv_destroy_ah(far));
}

void tour(const char *device)
{
	struct ibv_modify_cq_attr moderation = { IBV_CQ_ATTR_MODERATE, { 3, 500 } };
	struct ibv_device_attr_ex offers;
	struct ibv_mr *marker;

	end = (struct endpoint){ .name = device, .context = open_device(device) };
	must(!ibv_query_device_ex(end.context, NULL, &offers));
	card = offers.orig_attr;
	must(end.memory = aligned_alloc(BYTES, BYTES));
	must(end.channel = ibv_create_comp_channel(end.context));
	must(end.pd = ibv_alloc_pd(end.context));
	marker = region(end.pd, MARKER_BYTES, 0);

	regions();
	must(end.send_cq = ibv_create_cq(end.context, 127, NULL, NULL, 0));
	must(end.recv_cq = ibv_create_cq(end.context, 10, NULL, end.channel, 0));
	if (offers.cq_mod_caps.max_cq_count)
		must(!ibv_modify_cq(end.send_cq, &moderation));
	reliable();
	unreliable();
	datagrams();
	must(!ibv_query_port(end.context, 1, &end.port));
	send_mads(device, end.port.sm_lid, attributes(1, true).ah_attr.grh);

	must(!ibv_destroy_cq(end.recv_cq) && !ibv_destroy_cq(end.send_cq));
	must(!ibv_dereg_mr(end.mr) && !ibv_dereg_mr(marker));
	must(!ibv_close_device(end.context));
}
