/* Connections. */

#include "ids.h"

static void refusals(enum rdma_port_space space, enum rdma_cm_event_type type, int reason, int room)
{
	struct rdma_cm_id *server = listener(space, 3100), *client = routed(space, 3100), *asked;
	char said[256] = "may I?";
	struct rdma_conn_param param = { .private_data = said, .private_data_len = room + 1 };
	struct rdma_cm_event *event;

	give_qp(client);
	FAILS(rdma_connect(client, &param), EINVAL);
	param.private_data_len = room;
	OK(rdma_connect(client, &param));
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
static void client_that_gives_up(void)
{
	struct rdma_cm_id *server = listener(RDMA_PS_TCP, 3500), *client = routed(RDMA_PS_TCP, 3500);
	struct rdma_cm_id *observer = routed(RDMA_PS_TCP, 3501);
	struct rdma_conn_param param = { .qp_num = unused_qpn() };
	struct rdma_cm_event *event;

	OK(rdma_connect(client, &param));
	CHECK(is_readable(server->channel, MAX_WAIT_MS));
	OK(rdma_destroy_id(client));
	/* This is answered after the client's last word has arrived. */
	param.qp_num = unused_qpn();
	OK(rdma_connect(observer, &param));
	expect(observer, RDMA_CM_EVENT_REJECTED);

	OK(fcntl(server->channel->fd, F_SETFL, O_NONBLOCK));
	event = next(server->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
	FAILS(rdma_accept(event->id, &param), EINVAL);
	OK(rdma_destroy_id(event->id));
	OK(rdma_ack_cm_event(event));
}

static void listener_that_goes_with_a_request_unread(void)
{
	struct rdma_cm_id *server = listener(RDMA_PS_TCP, 3600), *client = routed(RDMA_PS_TCP, 3600);

	give_qp(client);
	OK(rdma_connect(client, NULL));
	CHECK(is_readable(server->channel, MAX_WAIT_MS));
	OK(rdma_destroy_id(server));
	CHECK(take(client->channel, RDMA_CM_EVENT_REJECTED).status == 28);
}

static void connection_on_an_srq(void)
{
	struct rdma_cm_id *server = listener(RDMA_PS_TCP, 3200), *client = routed(RDMA_PS_TCP, 3200);
	struct rdma_conn_param param = { .initiator_depth = 2, .responder_resources = 254,
					 .retry_count = 6, .rnr_retry_count = 5 };
	struct ibv_srq_init_attr shared = { .attr = { 4, 1, 0 } };
	struct rdma_cm_event *event;
	struct ibv_wc done;
	uint8_t timeout = 21;
	char text[8] = "";

	give_qp(client);
	CHECK(query(client).qp_access_flags == 0);
	OK(rdma_set_option(client, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, 1));
	FAILS(rdma_connect(client, &param), EINVAL);
	param.responder_resources = 1;
	OK(rdma_connect(client, &param));

	event = next(server->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
	struct rdma_cm_id *asked = event->id;
	param = event->param.conn;
	CHECK(param.responder_resources == 2 && param.initiator_depth == 1);
	CHECK(param.qp_num == client->qp->qp_num && asked->context == &channel);
	CHECK(rdma_get_dst_port(asked) == rdma_get_src_port(client));
	CHECK(rdma_get_src_port(asked) == htons(3200));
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
}

void test_connections(void)
{
	refusals(RDMA_PS_TCP, RDMA_CM_EVENT_REJECTED, 28, 56);
	refusals(RDMA_PS_UDP, RDMA_CM_EVENT_UNREACHABLE, 2, 180);
	client_that_gives_up();
	listener_that_goes_with_a_request_unread();
	connection_on_an_srq();
}
