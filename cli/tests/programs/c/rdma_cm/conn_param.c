/* What the two ends of a connection tell each other, and what their QPs get from it. */

#include "ids.h"

enum { PORT = 2100, BY_PROGRAM = 28, MARK = 0xab };
enum { READS = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC };

static struct rdma_cm_id *server;

/* A message always carries its whole field. */
static void holds(struct rdma_cm_event event, int given, int whole)
{
	const unsigned char *data = event.param.conn.private_data;

	CHECK(event.param.conn.private_data_len == whole);
	for (int i = 0; i < whole; i++)
		CHECK(data[i] == (i < given ? MARK : 0));
}

static struct rdma_cm_id *asking(struct rdma_conn_param *param)
{
	struct rdma_cm_id *client = routed(RDMA_PS_TCP, PORT);

	give_qp(client);
	OK(rdma_connect(client, param));
	return client;
}

static void private_data_is_checked_before_it_is_sent(void)
{
	unsigned char data[255];
	struct rdma_conn_param param = { .private_data = memset(data, MARK, sizeof data),
					 .private_data_len = 40 };
	struct rdma_cm_id *client = asking(&param);
	struct rdma_cm_event event = take(server->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
	struct rdma_cm_id *asked = event.id;

	holds(event, 40, 56);
	FAILS(rdma_reject(asked, data, 149), EINVAL);
	OK(rdma_reject(asked, data, 10));
	FAILS(rdma_reject(asked, data, 10), EINVAL);
	holds(take(client->channel, RDMA_CM_EVENT_REJECTED), 10, 148);

	/* Linux does refuse the client for a reply that is too long. */
	client = asking(NULL);
	give_qp(asked = take(server->channel, RDMA_CM_EVENT_CONNECT_REQUEST).id);
	param.private_data_len = 197;
	FAILS(rdma_accept(asked, &param), EINVAL);
	CHECK(query(asked).qp_state == IBV_QPS_ERR);
	CHECK(take(client->channel, RDMA_CM_EVENT_REJECTED).status == BY_PROGRAM);
}

static void the_reply_decides_the_depths(void)
{
	struct rdma_conn_param reply = { .responder_resources = 2, .initiator_depth = 3,
					 .flow_control = 1, .retry_count = 3, .rnr_retry_count = 4 };
	struct rdma_cm_id *client = asking(&(struct rdma_conn_param){ .retry_count = 200 }), *asked;
	struct rdma_cm_event event = take(server->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
	struct rdma_conn_param told = event.param.conn;

	CHECK(!told.responder_resources && !told.initiator_depth && !told.flow_control);
	CHECK(told.retry_count == 7);
	give_qp(asked = event.id);
	OK(rdma_accept(asked, &reply));
	event = take(client->channel, RDMA_CM_EVENT_ESTABLISHED);
	expect(asked, RDMA_CM_EVENT_ESTABLISHED);
	holds(event, 0, 196);
	told = event.param.conn;
	CHECK(told.responder_resources == 3 && told.initiator_depth == 2 && told.flow_control);
	CHECK(told.retry_count == 0 && told.rnr_retry_count == 4);

	struct ibv_qp_attr ours = query(client), theirs = query(asked);
	/* The card rounds a depth up to a power of two. */
	CHECK(ours.max_dest_rd_atomic == 4 && ours.max_rd_atomic == 2);
	CHECK(theirs.max_dest_rd_atomic == 2 && theirs.max_rd_atomic == 4);
	CHECK(ours.qp_access_flags == (IBV_ACCESS_REMOTE_WRITE | READS));
	/* The server's rights are from the request, which asked for no reads. */
	CHECK(theirs.qp_access_flags == IBV_ACCESS_REMOTE_WRITE);
	/* That stands for 655 ms. */
	CHECK(ours.min_rnr_timer == 0 && theirs.min_rnr_timer == 0);
}

static void a_time_out_is_one_ids(void)
{
	uint8_t code = 25;
	struct rdma_cm_id *client = asking(NULL), *asked;

	OK(rdma_set_option(server, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &code, 1));
	OK(rdma_set_option(client, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &code, 1));
	asked = accept_next(server, client, NULL);
	CHECK(query(client).timeout == code && query(asked).timeout != code);
}

/* A server that is too quick to disconnect tells its client nothing. */
static void only_an_established_connection_is_ended(void)
{
	struct rdma_cm_id *client = routed(RDMA_PS_TCP, PORT), *asked;

	OK(rdma_connect(client, &(struct rdma_conn_param){ .qp_num = unused_qpn() }));
	give_qp(asked = take(server->channel, RDMA_CM_EVENT_CONNECT_REQUEST).id);
	OK(rdma_accept(asked, NULL));
	expect(client, RDMA_CM_EVENT_CONNECT_RESPONSE);
	OK(rdma_disconnect(asked));
	CHECK(query(asked).qp_state == IBV_QPS_ERR);
	OK(rdma_establish(client));
	expect(asked, RDMA_CM_EVENT_ESTABLISHED);
	FAILS(rdma_reject(asked, NULL, 0), EINVAL);
	CHECK(!is_readable(client->channel, 0));
}

/* The refusal comes first, so its time-wait would too. */
static void only_a_disconnection_has_a_time_wait(void)
{
	struct rdma_cm_id *refused = asking(NULL), *client, *asked;

	OK(rdma_destroy_id(take(server->channel, RDMA_CM_EVENT_CONNECT_REQUEST).id));
	expect(refused, RDMA_CM_EVENT_REJECTED);
	asked = accept_next(server, client = asking(NULL), NULL);
	OK(rdma_disconnect(client));
	expect(asked, RDMA_CM_EVENT_DISCONNECTED);
	rdma_destroy_ep(asked);
	expect(client, RDMA_CM_EVENT_DISCONNECTED);
	expect(client, RDMA_CM_EVENT_TIMEWAIT_EXIT);
	CHECK(!is_readable(client->channel, 0) && !is_readable(refused->channel, 0));
}

void test_conn_param(void)
{
	server = listener(RDMA_PS_TCP, PORT);
	private_data_is_checked_before_it_is_sent();
	the_reply_decides_the_depths();
	a_time_out_is_one_ids();
	only_an_established_connection_is_ended();
	only_a_disconnection_has_a_time_wait();
}
