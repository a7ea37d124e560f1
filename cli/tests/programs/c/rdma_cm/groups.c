/* Multicast groups. */

#include "ids.h"

#include <signal.h>

static struct rdma_cm_id *member(void)
{
	return resolved(RDMA_PS_UDP, here(AF_INET, 1));
}

/* A full member's QP gets its own datagram, and a send-only member's does not. */
static void send_only_member(void)
{
	struct rdma_cm_id *ids[] = { member(), member() };
	struct rdma_cm_join_mc_attr_ex wanted = { .comp_mask = 3, .addr = at("239.0.0.9", 0) };
	struct rdma_ud_param group;
	struct ibv_wc done;
	char room[64];

	for (int send_only = 0; send_only < 2; send_only++) {
		struct rdma_cm_id *id = ids[send_only];
		give_qp(id);
		OK(rdma_post_recv(id, NULL, room, sizeof room, rdma_reg_msgs(id, room, sizeof room)));
		wanted.join_flags = RDMA_MC_JOIN_FLAG_RESERVED;
		FAILS(rdma_join_multicast_ex(id, &wanted, room), EINVAL);
		wanted.join_flags = send_only;
		OK(rdma_join_multicast_ex(id, &wanted, room));
		struct rdma_cm_event *event = next(id->channel, RDMA_CM_EVENT_MULTICAST_JOIN);
		group = event->param.ud;
		CHECK(group.private_data == room && group.qkey == RDMA_UDP_QKEY);
		OK(rdma_ack_cm_event(event));
	}
	struct ibv_ah *way = ibv_create_ah(ids[1]->pd, &group.ah_attr);
	OK(rdma_post_ud_send(ids[1], NULL, "all", 4, NULL, IBV_SEND_INLINE, way, group.qp_num));
	CHECK(rdma_get_recv_comp(ids[0], &done) == 1 && done.src_qp == ids[1]->qp->qp_num);
	CHECK(ibv_poll_cq(ids[1]->recv_cq, 1, &done) == 0);
	OK(rdma_leave_multicast(ids[0], wanted.addr));
	OK(ibv_destroy_qp(ids[0]->qp));
}

/* A QP that comes after the join is the program's to attach, and is detached by the leave. */
static void late_member(void)
{
	struct rdma_cm_id *id = member();

	OK(rdma_join_multicast(id, at("239.0.0.10", 0), NULL));
	struct rdma_cm_event *event = next(id->channel, RDMA_CM_EVENT_MULTICAST_JOIN);
	struct ibv_ah_attr *group = &event->param.ud.ah_attr;
	give_qp(id);
	OK(ibv_attach_mcast(id->qp, &group->grh.dgid, group->dlid));
	OK(rdma_ack_cm_event(event));
	OK(rdma_leave_multicast(id, at("239.0.0.10", 0)));
	OK(ibv_destroy_qp(id->qp));
}

/* Its own datagram goes first, so the other member's shows that it was not merely late. */
static void member_that_blocks_loopback(void)
{
	struct rdma_cm_id *ids[] = { member(), member() };
	struct ibv_qp_init_attr_ex wanted = { .cap = { 4, 4, 1, 1, 16 },
					      .qp_type = IBV_QPT_UD,
					      .comp_mask = IBV_QP_INIT_ATTR_CREATE_FLAGS,
					      .create_flags = IBV_QP_CREATE_BLOCK_SELF_MCAST_LB };
	struct rdma_ud_param group;
	struct ibv_wc done;
	char room[64];

	if (!is_connectx(ids[0]->verbs)) {
		FAILS(rdma_create_qp_ex(ids[0], &wanted), EOPNOTSUPP);
		return;
	}
	OK(rdma_create_qp_ex(ids[0], &wanted));
	give_qp(ids[1]);
	for (int i = 0; i < 2; i++) {
		OK(rdma_post_recv(ids[i], NULL, room, sizeof room, rdma_reg_msgs(ids[i], room, sizeof room)));
		OK(rdma_join_multicast(ids[i], at("239.0.0.11", 0), NULL));
		group = take(ids[i]->channel, RDMA_CM_EVENT_MULTICAST_JOIN).param.ud;
	}
	struct ibv_ah *way = ibv_create_ah(ids[0]->pd, &group.ah_attr);
	for (int i = 0; i < 2; i++) {
		OK(rdma_post_ud_send(ids[i], NULL, "all", 4, NULL, IBV_SEND_INLINE, way, group.qp_num));
		CHECK(rdma_get_recv_comp(ids[!i], &done) == 1 && done.src_qp == ids[i]->qp->qp_num);
	}
}

/* The calls that ask the SA return though its process, in FABRIC, is stopped. */
void outwait_sa(void)
{
	struct rdma_cm_id *joining = member(), *leaving = member(), *resolving = new_id(RDMA_PS_TCP);
	struct sockaddr *address = port_address(1);
	pid_t fabric = atoi(getenv("FABRIC"));

	OK(kill(fabric, SIGSTOP));
	usleep(100000);
	OK(rdma_resolve_addr(resolving, NULL, address, MAX_WAIT_MS));
	OK(rdma_join_multicast(joining, at("239.0.0.12", 0), NULL));
	OK(rdma_join_multicast(leaving, at("239.0.0.13", 0), NULL));
	OK(rdma_leave_multicast(leaving, at("239.0.0.13", 0)));
	CHECK(!is_readable(resolving->channel, 100) && !is_readable(joining->channel, 0));
	OK(kill(fabric, SIGCONT));
	expect(joining, RDMA_CM_EVENT_MULTICAST_JOIN);
	expect(resolving, RDMA_CM_EVENT_ADDR_RESOLVED);
	CHECK(!is_readable(leaving->channel, 100));
}

void test_groups(void)
{
	send_only_member();
	late_member();
	member_that_blocks_loopback();
}
