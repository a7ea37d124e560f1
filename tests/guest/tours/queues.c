/* Making and destroying CQs, SRQs and QPs, and attaching QPs to groups. */
#include "tour.h"

/* More than any card has of anything. */
enum { TOO_MANY = 1 << 24 };

static int cq_depth(void)
{
	return one_in(8) ? one_of(0, TOO_MANY) : one_of(1, 7, 16, 31, 40, 64, 127, 300, 300);
}

void create_cq(void)
{
	struct cq *cq = vacancy(tour.cqs);

	if (!cq)
		return;
	const int depth = cq_depth(), name = call("create_cq depth=%d", depth);
	struct ibv_cq *it = ibv_create_cq(tour.context, depth, NULL, NULL, 0);

	if (made(it)) {
		*cq = (struct cq){ .name = name, .it = it, .depth = depth };
		say(" depth=%d", it->cqe);
	}
}

void resize_cq(void)
{
	struct cq *cq = any(tour.cqs);
	const int depth = cq_depth();

	if (!cq || (depth && depth < cq->reserved))
		return;
	call("resize_cq cq%d depth=%d", cq->name, depth);
	if (returned(ibv_resize_cq(cq->it, depth)))
		cq->depth = depth;
	say(" depth=%d", cq->it->cqe);
}

void modify_cq(void)
{
	struct cq *cq = any(tour.cqs);
	struct ibv_modify_cq_attr wanted = { .attr_mask = IBV_CQ_ATTR_MODERATE };

	if (!cq)
		return;
	wanted.moderate.cq_count = below(4);
	wanted.moderate.cq_period = one_of(0, 1, 500);
	call("modify_cq cq%d count=%d period=%d", cq->name, wanted.moderate.cq_count,
	     wanted.moderate.cq_period);
	returned(ibv_modify_cq(cq->it, &wanted));
}

void destroy_cq(void)
{
	struct cq *cq = any(tour.cqs);

	if (!cq)
		return;
	call("destroy_cq cq%d", cq->name);
	if (returned(ibv_destroy_cq(cq->it)))
		cq->name = 0;
}

void create_srq(void)
{
	struct srq *srq = vacancy(tour.srqs);
	struct pd *pd = any(tour.pds);
	struct ibv_srq_attr asked = { .max_wr = 1 + below(10) };

	if (!srq || !pd)
		return;
	asked.max_sge = 1 + below(5);
	if (one_in(8))
		*(one_in(2) ? &asked.max_wr : &asked.max_sge) = TOO_MANY;
	int name = call("create_srq pd%d depth=%d sges=%d", pd->name, asked.max_wr, asked.max_sge);
	struct ibv_srq_init_attr wanted = { .attr = asked };
	struct ibv_srq *it = ibv_create_srq(pd->it, &wanted);

	if (made(it)) {
		*srq = (struct srq){ name, it, pd->name, asked, wanted.attr };
		say(" depth=%d", wanted.attr.max_wr);
	}
}

void modify_srq(void)
{
	struct srq *srq = any(tour.srqs);

	if (!srq)
		return;
	struct ibv_srq_attr wanted = { .max_wr = 20, .srq_limit = below(srq->granted.max_wr + 3) };
	const int mask = one_in(4) ? below(4) : IBV_SRQ_LIMIT;

	call("modify_srq srq%d mask=%#x limit=%d", srq->name, mask, wanted.srq_limit);
	returned(ibv_modify_srq(srq->it, &wanted, mask));
}

void query_srq(void)
{
	struct srq *srq = any(tour.srqs);
	struct ibv_srq_attr found;

	if (!srq)
		return;
	call("query_srq srq%d", srq->name);
	if (returned(ibv_query_srq(srq->it, &found)))
		say(" depth=%d limit=%d", found.max_wr, found.srq_limit);
}

void destroy_srq(void)
{
	struct srq *srq = any(tour.srqs);

	if (!srq)
		return;
	call("destroy_srq srq%d", srq->name);
	if (returned(ibv_destroy_srq(srq->it)))
		srq->name = 0;
}

/* Counts a QP in or out of its CQs. Returns whether no overrun is possible. */
static bool reserve(const struct qp *qp, int sign)
{
	const int receives = qp->srq ? qp->srq->granted.max_wr : qp->asked.max_recv_wr;

	qp->send_cq->reserved += sign * (int)qp->asked.max_send_wr;
	qp->recv_cq->reserved += sign * receives;
	return qp->send_cq->reserved <= qp->send_cq->depth &&
	       qp->recv_cq->reserved <= qp->recv_cq->depth;
}

static struct ibv_qp_cap capacities(bool has_srq)
{
	struct ibv_qp_cap cap = { .max_send_wr = one_of(1, 3, 4, 8, 15, 16, 32) };

	cap.max_send_sge = 1 + below(6);
	cap.max_inline_data = one_of(0, 28, 29, 44, 88, 89, 150, 400);
	if (!has_srq) {
		/* A power of two, which no stack rounds up, so that all find the queue full alike. */
		cap.max_recv_wr = 1 << below(4);
		cap.max_recv_sge = 1 + below(5);
	}
	return cap;
}

void create_qp(void)
{
	static const char *const types[] = {
		[IBV_QPT_RC] = "RC", [IBV_QPT_UC] = "UC", [IBV_QPT_UD] = "UD"
	};
	struct qp *place = vacancy(tour.qps), qp = { .send_cq = any(tour.cqs) };
	struct pd *pd = any(tour.pds);

	qp.recv_cq = any(tour.cqs);
	qp.srq = one_in(4) ? any(tour.srqs) : NULL;
	qp.asked = capacities(qp.srq);
	if (!place || !pd || !qp.send_cq)
		return;
	const bool fits = reserve(&qp, 1);

	reserve(&qp, -1);
	if (!fits)
		return;

	struct ibv_qp_init_attr wanted = {
		.qp_type = one_of(IBV_QPT_RC, IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD),
		.send_cq = qp.send_cq->it,
		.recv_cq = qp.recv_cq->it,
		.srq = qp.srq ? qp.srq->it : NULL,
		.cap = qp.asked,
	};
	struct ibv_qp_cap *cap = &wanted.cap;
	uint32_t *const limits[] = { &cap->max_send_wr, &cap->max_send_sge, &cap->max_inline_data };

	wanted.sq_sig_all = one_in(5);
	if (one_in(10))
		*limits[below(COUNT(limits))] = TOO_MANY;
	qp.pd = pd->name;
	qp.name = call("create_qp %s pd%d cq%d cq%d srq%d sends=%dx%d receives=%dx%d inline=%d all=%d",
		       types[wanted.qp_type], qp.pd, qp.send_cq->name, qp.recv_cq->name,
		       qp.srq ? qp.srq->name : 0, cap->max_send_wr, cap->max_send_sge,
		       cap->max_recv_wr, cap->max_recv_sge, cap->max_inline_data, wanted.sq_sig_all);
	if (made(qp.it = ibv_create_qp(pd->it, &wanted))) {
		qp.granted = wanted.cap;
		*place = qp;
		reserve(&qp, 1);
		note_qp(qp.it, qp.name);
	}
}

void destroy_qp(void)
{
	struct qp *qp = any(tour.qps);

	if (!qp)
		return;
	call("%s qp%d %s", may_hold_a_shared_receive(qp) ? "destroy_qp_on_srq" : "destroy_qp",
	     qp->name, state_name(qp->now.state));
	if (returned(ibv_destroy_qp(qp->it))) {
		reserve(qp, -1);
		qp->name = 0;
	}
}

void attach_mcast(void)
{
	struct qp *qp = any(tour.qps);
	const int index = below(GROUPS), lid = one_in(10) ? one_of(1, 0xffff) : GROUP_LID;
	union ibv_gid gid = group(index);

	if (!qp)
		return;
	if (one_in(10))
		gid.raw[0] = 0xfe;
	call("attach_mcast qp%d gid=%x..%x lid=%#x", qp->name, gid.raw[0], gid.raw[15], lid);
	if (returned(ibv_attach_mcast(qp->it, &gid, lid)))
		qp->is_attached[index] = true;
}

void detach_mcast(void)
{
	struct qp *qp = any(tour.qps);
	int index = below(GROUPS);

	if (!qp)
		return;
	for (int tries = one_of(0, GROUPS, GROUPS); tries && !qp->is_attached[index]; tries--)
		index = (index + 1) % GROUPS;
	const union ibv_gid gid = group(index);

	call("detach_mcast qp%d gid=%x..%x", qp->name, gid.raw[0], gid.raw[15]);
	if (returned(ibv_detach_mcast(qp->it, &gid, GROUP_LID)))
		qp->is_attached[index] = false;
}
