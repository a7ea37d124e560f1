#include "connection.h"

#include <sys/param.h>

void create_queues(struct endpoint *end, struct shape shape)
{
	uint32_t depth = shape.depth ?: 16, cq_depth = shape.cq_depth ?: depth;
	struct ibv_srq_init_attr shared = { .attr = { .max_wr = depth, .max_sge = MAX_SGE } };

	must(end->send_cq = ibv_create_cq(end->context, cq_depth, NULL, end->channel, 0));
	must(end->recv_cq = ibv_create_cq(end->context, cq_depth, NULL, end->channel, 0));
	end->ah = NULL;
	end->srq = NULL;
	if (shape.uses_srq)
		must(end->srq = ibv_create_srq(end->pd, &shared));

	struct ibv_qp_init_attr wanted = {
		.qp_type = shape.type ?: IBV_QPT_RC,
		.send_cq = end->send_cq,
		.recv_cq = end->recv_cq,
		.srq = end->srq,
		.cap = {
			.max_send_wr = depth,
			.max_recv_wr = end->srq ? 0 : depth,
			.max_send_sge = MAX_SGE,
			.max_recv_sge = end->srq ? 0 : MAX_SGE,
			.max_inline_data = MAX_INLINE,
		},
	};
	must(end->qp = ibv_create_qp(end->pd, &wanted));
}

void destroy_queues(struct endpoint *end)
{
	struct ibv_wc wc;

	require(!ibv_poll_cq(end->send_cq, 1, &wc) && !ibv_poll_cq(end->recv_cq, 1, &wc),
		"%s: a completion is left over", end->name);
	must(!ibv_destroy_qp(end->qp));
	must(!end->ah || !ibv_destroy_ah(end->ah));
	must(!end->srq || !ibv_destroy_srq(end->srq));
	must(!ibv_destroy_cq(end->recv_cq));
	must(!ibv_destroy_cq(end->send_cq));
}

struct ibv_qp_attr attributes_for(const struct endpoint *end, const struct endpoint *peer,
				  struct shape shape)
{
	enum ibv_mtu mtu = shape.mtu ?: IBV_MTU_1024;

	return (struct ibv_qp_attr){
		.port_num = PORT,
		.qp_access_flags = REMOTE_ACCESS,
		.qkey = QKEY,
		.ah_attr = {
			.port_num = PORT,
			.dlid = peer->port.lid,
			.is_global = end->port.link_layer == IBV_LINK_LAYER_ETHERNET,
			.grh = { .dgid = peer->gid, .sgid_index = end->gid_index, .hop_limit = 1 },
		},
		.path_mtu = MIN(mtu, MIN(end->port.active_mtu, peer->port.active_mtu)),
		.dest_qp_num = peer->qp->qp_num,
		.rq_psn = FIRST_PSN,
		.sq_psn = FIRST_PSN,
		.max_dest_rd_atomic = READS_IN_FLIGHT,
		.max_rd_atomic = READS_IN_FLIGHT,
		.min_rnr_timer = 12,
		.timeout = 18, /* about a second: the guest is emulated */
		.retry_cnt = 7,
		.rnr_retry = shape.rnr_retries,
	};
}

/* The attributes that a QP of this type needs on its way up to `state`. */
static int mask_for(enum ibv_qp_type type, enum ibv_qp_state state)
{
	const bool connected = type != IBV_QPT_UD, reliable = type == IBV_QPT_RC;
	const int peer = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
	const int responder = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
	const int requester =
		IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;

	switch (state) {
	case IBV_QPS_INIT:
		return IBV_QP_PKEY_INDEX | IBV_QP_PORT |
		       (connected ? IBV_QP_ACCESS_FLAGS : IBV_QP_QKEY);
	case IBV_QPS_RTR:
		return (connected ? peer : 0) | (reliable ? responder : 0);
	default:
		return IBV_QP_SQ_PSN | (reliable ? requester : 0);
	}
}

void bring_up(struct ibv_qp *qp, struct ibv_qp_attr attr, enum ibv_qp_state last)
{
	for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= last; attr.qp_state++)
		must(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | mask_for(qp->qp_type, attr.qp_state)));
}

static void connect_requester(struct connection link)
{
	struct endpoint *end = link.requester;
	struct ibv_qp_attr attr = attributes_for(end, link.responder, link.shape);

	bring_up(end->qp, attr, IBV_QPS_RTS);
	if (link.shape.type == IBV_QPT_UD && !end->ah)
		must(end->ah = ibv_create_ah(end->pd, &attr.ah_attr));
}

struct connection reversed(const struct connection *link)
{
	return (struct connection){ link->responder, link->requester, link->shape };
}

void connect_both(struct connection *link)
{
	connect_requester(*link);
	connect_requester(reversed(link));
}

void connection_open(struct connection *link)
{
	create_queues(link->requester, link->shape);
	create_queues(link->responder, link->shape);
	connect_both(link);
}

void connection_close(struct connection *link)
{
	destroy_queues(link->requester);
	destroy_queues(link->responder);
}

void move_to(struct endpoint *end, enum ibv_qp_state state)
{
	must(!ibv_modify_qp(end->qp, &(struct ibv_qp_attr){ .qp_state = state }, IBV_QP_STATE));
}

void start_draining(struct ibv_qp *qp)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1 };

	must(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
}

struct ibv_qp_attr query(struct endpoint *end)
{
	struct ibv_qp_init_attr made_with;
	struct ibv_qp_attr attr;

	must(!ibv_query_qp(end->qp, &attr, IBV_QP_STATE, &made_with));
	return attr;
}

enum ibv_qp_state state_of(struct endpoint *end)
{
	return query(end).qp_state;
}
