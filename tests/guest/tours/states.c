/* Taking QPs from state to state, rightly and wrongly, and asking about them. */
#include "tour.h"

#include <sys/param.h>

enum {
	PLACE = IBV_QP_PKEY_INDEX | IBV_QP_PORT,
	RIGHTS = IBV_QP_ACCESS_FLAGS | IBV_QP_QKEY,
	PEER = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN,
	RESPONDER = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
	REQUESTER = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC,
	TO_RTS = IBV_QP_CUR_STATE | RIGHTS | IBV_QP_MIN_RNR_TIMER | IBV_QP_PATH_MIG_STATE,
	/* Beyond every card's tables and depths. */
	BEYOND = 200,
};

struct attributes {
	int required, optional;
};

static const struct attributes transitions[IBV_QPS_ERR + 1][IBV_QPS_ERR + 1] = {
	[IBV_QPS_RESET][IBV_QPS_INIT] = { PLACE | RIGHTS, 0 },
	[IBV_QPS_INIT][IBV_QPS_INIT] = { 0, PLACE | RIGHTS },
	[IBV_QPS_INIT][IBV_QPS_RTR] = { PEER | RESPONDER, IBV_QP_PKEY_INDEX | RIGHTS },
	[IBV_QPS_RTR][IBV_QPS_RTS] = { IBV_QP_SQ_PSN | REQUESTER, TO_RTS },
	[IBV_QPS_RTS][IBV_QPS_RTS] = { 0, TO_RTS },
	[IBV_QPS_RTS][IBV_QPS_SQD] = { 0, IBV_QP_EN_SQD_ASYNC_NOTIFY },
	[IBV_QPS_SQD][IBV_QPS_SQD] = { 0, PLACE | RIGHTS | IBV_QP_AV | RESPONDER | REQUESTER },
	[IBV_QPS_SQD][IBV_QPS_RTS] = { 0, TO_RTS },
	[IBV_QPS_SQE][IBV_QPS_RTS] = { 0, TO_RTS },
};

/* The attributes that mean nothing on each transport. */
static const int meaningless[] = {
	[IBV_QPT_RC] = IBV_QP_QKEY,
	[IBV_QPT_UC] = IBV_QP_QKEY | RESPONDER | REQUESTER,
	[IBV_QPT_UD] = IBV_QP_ACCESS_FLAGS | PEER | RESPONDER | REQUESTER | IBV_QP_PATH_MIG_STATE,
};

const char *state_name(enum ibv_qp_state state)
{
	static const char *const names[] = { "RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR" };

	return state < COUNT(names) ? names[state] : "unknown";
}

/* Our driver stops such a QP in another way, so the call has a verb of its own in the transcript. */
bool may_hold_a_shared_receive(const struct qp *qp)
{
	return qp->srq && qp->now.state >= IBV_QPS_RTR && qp->now.state != IBV_QPS_ERR;
}

/*
 * Waits for the card to finish what it can, and prints the states that it has changed. The model
 * does all of a doorbell's work before it takes a command.
 */
void settle(void)
{
	struct ibv_qp_init_attr made_with;
	struct ibv_qp_attr found;

	each(qp, tour.qps) {
		if (qp->now.state < IBV_QPS_RTR || qp->now.state == IBV_QPS_ERR)
			continue;
		must(!ibv_query_qp(qp->it, &found, IBV_QP_STATE, &made_with));
		if (found.qp_state != qp->now.state)
			say(", qp%d is in %s", qp->name, state_name(found.qp_state));
		qp->now.state = found.qp_state;
	}
}

/* Sound values for every attribute. No timer runs out during a tour. */
static struct ibv_qp_attr values(const struct qp *qp, const struct qp *peer, uint32_t psn)
{
	struct ibv_qp_attr attr = {
		.cur_qp_state = qp->now.state,
		.path_mig_state = IBV_MIG_MIGRATED,
		.dest_qp_num = peer->it->qp_num,
		.rq_psn = psn,
		.sq_psn = psn,
		.rnr_retry = 0,
	};

	attr.port_num = qp->now.port && !one_in(12) ? qp->now.port : any_port();
	attr.ah_attr = path(qp->now.state == IBV_QPS_INIT ? qp->now.port : attr.port_num,
			    MAX(peer->now.port, 1));
	attr.pkey_index = one_in(50);
	attr.qkey = QKEY + one_in(20);
	attr.qp_access_flags = one_in(8) ? below(16) : REMOTE_ACCESS;
	attr.path_mtu = one_in(12) ? IBV_MTU_256 + below(4) : IBV_MTU_1024;
	attr.max_dest_rd_atomic = one_in(4) ? below(5) : 4;
	attr.max_rd_atomic = below(5);
	attr.min_rnr_timer = below(32);
	attr.timeout = one_of(0, 29, 30, 31);
	attr.retry_cnt = below(8);
	attr.en_sqd_async_notify = below(2);
	return attr;
}

/* Changes one attribute or one bit of the mask, which mostly makes the call wrong. */
static const char *apply_fault(struct ibv_qp_attr *attr, int *mask)
{
	switch (below(12)) {
	case 0:
		attr->port_num = one_of(0, 3);
		return "port";
	case 1:
		attr->ah_attr.port_num = below(4);
		return "path-port";
	case 2:
		attr->ah_attr.is_global = true;
		attr->ah_attr.grh.sgid_index = BEYOND;
		return "gid";
	case 3:
		attr->pkey_index = BEYOND;
		return "pkey";
	case 4:
		attr->path_mtu = one_of(0, IBV_MTU_4096, IBV_MTU_4096 + 1);
		return "mtu";
	case 5:
		*(one_in(2) ? &attr->max_rd_atomic : &attr->max_dest_rd_atomic) = BEYOND;
		return "depth";
	default:
		/* We do not serve alternate paths. */
		*mask ^= 1 << below(21) & ~IBV_QP_ALT_PATH;
		return "mask";
	}
}

static void move(struct qp *qp, enum ibv_qp_state to, const struct qp *peer, uint32_t psn,
		 bool has_fault)
{
	const enum ibv_qp_state from = qp->now.state;
	const struct attributes takes = transitions[from][to];
	struct ibv_qp_attr attr = values(qp, peer, psn);
	int mask = IBV_QP_STATE | takes.required | (takes.optional & below(1 << 21));

	mask &= ~meaningless[qp->it->qp_type];
	attr.qp_state = to;
	const char *fault = has_fault ? apply_fault(&attr, &mask) : "nothing";

	/* Given a new port and no path, Linux's mlx4_ib forgets the SL. */
	if (from == IBV_QPS_SQD && mask & IBV_QP_PORT)
		mask |= IBV_QP_AV;
	call("%s qp%d %s to %s mask=%#x port=%d path-port=%d peer=qp%d spoilt=%s",
	     to == IBV_QPS_RESET && may_hold_a_shared_receive(qp) ? "reset_qp_on_srq" : "modify_qp",
	     qp->name, state_name(from), state_name(to), mask, attr.port_num, attr.ah_attr.port_num,
	     peer->name, fault);
	if (!returned(ibv_modify_qp(qp->it, &attr, mask)))
		return;

	if (mask & IBV_QP_STATE)
		qp->now.state = to;
	qp->now.mask |= mask;
	if (mask & (IBV_QP_PORT | IBV_QP_AV))
		qp->now.port = mask & IBV_QP_PORT ? attr.port_num : attr.ah_attr.port_num;
	if (to == IBV_QPS_RTR) {
		qp->now.peer = peer->name;
		qp->now.peer_pd = peer->pd;
	}
	if (qp->now.state == IBV_QPS_RESET)
		qp->now = (typeof(qp->now)){};
	if (from == IBV_QPS_SQD)
		settle();
}

void modify_qp(void)
{
	const enum ibv_qp_state likely[][2] = {
		[IBV_QPS_RESET] = { IBV_QPS_INIT, IBV_QPS_INIT },
		[IBV_QPS_INIT] = { IBV_QPS_RTR, IBV_QPS_INIT },
		[IBV_QPS_RTR] = { IBV_QPS_RTS, IBV_QPS_RTS },
		[IBV_QPS_RTS] = { IBV_QPS_SQD, IBV_QPS_RTS },
		[IBV_QPS_SQD] = { IBV_QPS_RTS, IBV_QPS_SQD },
		[IBV_QPS_SQE] = { IBV_QPS_RTS, IBV_QPS_RTS },
		[IBV_QPS_ERR] = { IBV_QPS_RESET, IBV_QPS_ERR },
	};
	struct qp *qp = any(tour.qps), *peer = any(tour.qps);

	if (!qp)
		return;
	const enum ibv_qp_state to = one_in(4) ? below(IBV_QPS_ERR + 1) : likely[qp->now.state][below(2)];
	const uint32_t psn = below(3);

	move(qp, to, peer, psn, one_in(3));
}

/* Takes a QP and another, or itself, to where they can send to each other. */
void connect_qp(struct qp *qp)
{
	struct qp *ends[] = { qp, NULL };
	const uint32_t psn = one_of(0, 0xabcdef, 0xfffffe);

	do
		ends[1] = any(tour.qps);
	while (ends[1]->it->qp_type != ends[0]->it->qp_type);

	for (int i = 0; i < 2; i++)
		if (ends[i]->now.state > IBV_QPS_INIT)
			move(ends[i], IBV_QPS_RESET, ends[!i], psn, false);
	for (enum ibv_qp_state to = IBV_QPS_INIT; to <= IBV_QPS_RTS; to++)
		for (int i = 0; i < 2; i++)
			if (ends[i]->now.state == to - 1)
				move(ends[i], to, ends[!i], psn, false);
}

void query_qp(void)
{
	struct qp *qp = any(tour.qps);
	struct ibv_qp_init_attr made_with;
	struct ibv_qp_attr found;

	if (!qp)
		return;
	call("query_qp qp%d", qp->name);
	if (!returned(ibv_query_qp(qp->it, &found, IBV_QP_STATE | qp->now.mask, &made_with)))
		return;
	say(" %s", state_name(found.qp_state));

	/*
	 * Only those that have been set are defined. Linux gives a depth of 0 as 1, and gives the
	 * rights to read and for atomics only while the depth lets a peer use them.
	 */
	const struct {
		int bit;
		const char *name;
		unsigned value;
	} shown[] = {
		{ IBV_QP_STATE, "draining", found.qp_state == IBV_QPS_SQD && found.sq_draining },
		{ found.qp_state == IBV_QPS_ERR ? 0 : IBV_QP_PORT, "port", found.port_num },
		{ IBV_QP_PKEY_INDEX, "pkey", found.pkey_index },
		{ IBV_QP_QKEY, "qkey", found.qkey },
		{ IBV_QP_ACCESS_FLAGS, "writable", !!(found.qp_access_flags & IBV_ACCESS_REMOTE_WRITE) },
		{ IBV_QP_AV, "to", port_of_lid(found.ah_attr.dlid) },
		{ IBV_QP_AV, "sl", found.ah_attr.sl },
		{ IBV_QP_AV, "bits", found.ah_attr.src_path_bits },
		{ IBV_QP_AV, "flow", found.ah_attr.is_global ? found.ah_attr.grh.flow_label : 0 },
		{ IBV_QP_PATH_MTU, "mtu", found.path_mtu },
		{ IBV_QP_DEST_QPN, "peer", name_of_qp(found.dest_qp_num) },
		{ IBV_QP_RQ_PSN, "rq_psn", found.rq_psn },
		{ IBV_QP_SQ_PSN, "sq_psn", found.sq_psn },
		{ IBV_QP_MAX_DEST_RD_ATOMIC, "max_dest_rd_atomic", MAX(found.max_dest_rd_atomic, 1) },
		{ IBV_QP_MAX_QP_RD_ATOMIC, "max_rd_atomic", MAX(found.max_rd_atomic, 1) },
		{ IBV_QP_MIN_RNR_TIMER, "min_rnr_timer", found.min_rnr_timer },
		{ IBV_QP_TIMEOUT, "timeout", found.timeout },
		{ IBV_QP_RETRY_CNT, "retry_cnt", found.retry_cnt },
		{ IBV_QP_RNR_RETRY, "rnr_retry", found.rnr_retry },
	};

	for (size_t i = 0; i < COUNT(shown); i++)
		if (qp->now.mask & shown[i].bit)
			say(" %s=%u", shown[i].name, shown[i].value);
}
