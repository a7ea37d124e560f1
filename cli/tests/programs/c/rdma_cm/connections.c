/* Connections and groups. */

#include "ids.h"

void refusals(enum rdma_port_space space, enum rdma_cm_event_type type, int reason, int room)
{
	struct rdma_cm_id *server = listener(space, 100), *client = routed(space, 100), *asked;
	char said[256] = "may I?";
	struct rdma_conn_param terms = { .private_data = said, .private_data_len = room + 1 };
	struct rdma_cm_event *event;

	give_qp(client);
	FAILS(rdma_connect(client, &terms), EINVAL);
	terms.private_data_len = room;
	OK(rdma_connect(client, &terms));
	event = next(server->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
	CHECK(event->listen_id == server && event->param.conn.private_data_len == room);
	OK(memcmp(event->param.conn.private_data, said, room));
	asked = event->id;
	OK(rdma_ack_cm_event(event));

	OK(rdma_reject(asked, "no", 3));
	event = next(client->channel, type);
	CHECK(event->status == reason);
	OK(strcmp(event->param.conn.private_data, "no"));
	OK(rdma_ack_cm_event(event));
}

/* A channel that has been readable must have its event, or the program's next call would hang. */
void client_that_gives_up(void)
{
	struct rdma_cm_id *server = listener(RDMA_PS_TCP, 500), *client = routed(RDMA_PS_TCP, 500);
	struct rdma_cm_id *witness = routed(RDMA_PS_TCP, 501);
	struct rdma_conn_param terms = { .qp_num = 1000 };
	struct rdma_cm_event *event;

	OK(rdma_connect(client, &terms));
	CHECK(is_readable(server->channel, PATIENCE_MS));
	OK(rdma_destroy_id(client));
	/* This is answered after the client's last word has arrived. */
	terms.qp_num++;
	OK(rdma_connect(witness, &terms));
	expect(witness, RDMA_CM_EVENT_REJECTED);

	OK(fcntl(server->channel->fd, F_SETFL, O_NONBLOCK));
	event = next(server->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
	FAILS(rdma_accept(event->id, &terms), EINVAL);
	OK(rdma_destroy_id(event->id));
	OK(rdma_ack_cm_event(event));
}

void connection_on_an_srq(void)
{
	struct rdma_cm_id *server = listener(RDMA_PS_TCP, 200), *client = routed(RDMA_PS_TCP, 200);
	struct rdma_conn_param terms = { .initiator_depth = 2, .responder_resources = 254,
					 .retry_count = 6, .rnr_retry_count = 5 };
	struct ibv_srq_init_attr shared = { .attr = { 4, 1, 0 } };
	struct rdma_cm_event *event;
	struct ibv_wc done;
	uint8_t timeout = 21;
	char text[8] = "";

	give_qp(client);
	CHECK(query(client).qp_access_flags == 0);
	OK(rdma_set_option(client, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, 1));
	FAILS(rdma_connect(client, &terms), EINVAL);
	terms.responder_resources = 1;
	OK(rdma_connect(client, &terms));

	event = next(server->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
	struct rdma_cm_id *asked = event->id;
	terms = event->param.conn;
	CHECK(terms.responder_resources == 2 && terms.initiator_depth == 1);
	CHECK(terms.qp_num == client->qp->qp_num && asked->context == &channel);
	CHECK(rdma_get_dst_port(asked) == rdma_get_src_port(client));
	CHECK(rdma_get_src_port(asked) == htons(200));
	CHECK(asked->route.path_rec->mtu == client->route.path_rec->mtu);
	OK(rdma_ack_cm_event(event));
	OK(rdma_create_srq(asked, NULL, &shared));
	give_qp(asked);
	struct ibv_mr *region = rdma_reg_msgs(asked, text, sizeof text);
	OK(rdma_post_recv(asked, NULL, text, sizeof text, region));
	OK(rdma_accept(asked, NULL));

	event = next(client->channel, RDMA_CM_EVENT_ESTABLISHED);
	CHECK(event->param.conn.srq && event->param.conn.qp_num == asked->qp->qp_num);
	OK(rdma_ack_cm_event(event));
	expect(asked, RDMA_CM_EVENT_ESTABLISHED);
	FAILS(rdma_notify(asked, IBV_EVENT_COMM_EST), EISCONN);
	CHECK(query(client).timeout == 21 && query(client).max_rd_atomic == 2);
	CHECK(query(asked).retry_cnt == 6 && query(asked).rnr_retry == 5);
	OK(rdma_post_send(client, NULL, "hello", 6, NULL, IBV_SEND_INLINE));
	CHECK(rdma_get_recv_comp(asked, &done) == 1 && done.status == IBV_WC_SUCCESS);
	OK(strcmp(text, "hello"));

	OK(rdma_disconnect(client));
	CHECK(query(client).qp_state == IBV_QPS_ERR);
	expect(asked, RDMA_CM_EVENT_DISCONNECTED);
	rdma_destroy_ep(asked);
	expect(client, RDMA_CM_EVENT_DISCONNECTED);
	expect(client, RDMA_CM_EVENT_TIMEWAIT_EXIT);
	CHECK(!is_readable(client->channel, 0));
}

/* A full member's QP gets its own datagram, and a send-only member's does not. */
void multicast(void)
{
	struct rdma_cm_id *ids[] = { routed(RDMA_PS_UDP, 1), routed(RDMA_PS_UDP, 1) };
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
void late_member(void)
{
	struct rdma_cm_id *id = routed(RDMA_PS_UDP, 1);

	OK(rdma_join_multicast(id, at("239.0.0.10", 0), NULL));
	struct rdma_cm_event *event = next(id->channel, RDMA_CM_EVENT_MULTICAST_JOIN);
	struct ibv_ah_attr *group = &event->param.ud.ah_attr;
	give_qp(id);
	OK(ibv_attach_mcast(id->qp, &group->grh.dgid, group->dlid));
	OK(rdma_ack_cm_event(event));
	OK(rdma_leave_multicast(id, at("239.0.0.10", 0)));
	OK(ibv_destroy_qp(id->qp));
}

static void serve_once(int port, int listening)
{
	struct rdma_cm_id *server, *asked;

	OK(rdma_create_id(NULL, &server, NULL, RDMA_PS_TCP));
	OK(rdma_bind_addr(server, at("127.0.0.1", port)));
	OK(rdma_listen(server, 1));
	CHECK(write(listening, "", 1) == 1);
	OK(rdma_get_request(server, &asked));
	OK(rdma_destroy_id(server));
	give_qp(asked);
	OK(rdma_accept(asked, NULL));
}

/* The child is a card of its own. It listens only after we have resolved its address, is late to
 * listen for the second time, and exits with its connections open. */
void late_server_that_exits(void)
{
	struct rdma_cm_id *clients[] = { routed(RDMA_PS_TCP, 300), routed(RDMA_PS_TCP, 300) };
	int listening[2], status;
	char byte;

	OK(pipe(listening));
	if (fork() == 0) {
		FAILS(rdma_destroy_id(clients[0]), EINVAL);
		serve_once(300, listening[1]);
		usleep(100 * 1000);
		serve_once(300, listening[1]);
		exit(0);
	}
	close(listening[1]);
	CHECK(read(listening[0], &byte, 1) == 1);
	for (int i = 0; i < 2; i++) {
		give_qp(clients[i]);
		OK(rdma_connect(clients[i], NULL));
		expect(clients[i], RDMA_CM_EVENT_ESTABLISHED);
		CHECK(clients[i]->route.path_rec->dlid != clients[i]->route.path_rec->slid);
	}
	for (int i = 0; i < 2; i++)
		expect(clients[i], RDMA_CM_EVENT_DISCONNECTED);
	CHECK(wait(&status) > 0 && status == 0);
}
