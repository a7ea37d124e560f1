/* librdmacm's waits under stress: for its events, and in rdma_get_send_comp and rdma_get_recv_comp. */

#include "ids.h"

enum { PORT = 2600, MESSAGES = 30 };

static void say(struct rdma_cm_id *id)
{
	struct ibv_wc done;

	OK(rdma_post_sendv(id, NULL, NULL, 0, IBV_SEND_SIGNALED));
	CHECK(rdma_get_send_comp(id, &done) == 1 && done.status == IBV_WC_SUCCESS);
}

static void hear(struct rdma_cm_id *id)
{
	struct ibv_wc done;

	CHECK(rdma_get_recv_comp(id, &done) == 1 && done.status == IBV_WC_SUCCESS);
	OK(rdma_post_recvv(id, NULL, NULL, 0));
}

static void prepare(struct rdma_cm_id *id)
{
	give_qp(id);
	OK(rdma_post_recvv(id, NULL, NULL, 0));
}

static void *echo(void *id)
{
	for (int message = 0; message < MESSAGES; message++) {
		hear(id);
		say(id);
	}
	return NULL;
}

static void converse(struct rdma_cm_id *server)
{
	struct rdma_cm_id *client = routed(RDMA_PS_TCP, PORT), *asked;
	struct rdma_event_channel *clients = client->channel;
	struct rdma_cm_event *event;
	pthread_t thread;

	prepare(client);
	OK(rdma_connect(client, NULL));
	event = next(server->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
	asked = event->id;
	OK(rdma_ack_cm_event(event));
	prepare(asked);
	OK(rdma_accept(asked, NULL));
	expect(client, RDMA_CM_EVENT_ESTABLISHED);
	expect(asked, RDMA_CM_EVENT_ESTABLISHED);

	OK(pthread_create(&thread, NULL, echo, asked));
	for (int message = 0; message < MESSAGES; message++) {
		say(client);
		hear(client);
	}
	OK(pthread_join(thread, NULL));

	OK(rdma_disconnect(client));
	expect(asked, RDMA_CM_EVENT_DISCONNECTED);
	rdma_destroy_ep(asked);
	expect(client, RDMA_CM_EVENT_DISCONNECTED);
	rdma_destroy_ep(client);
	rdma_destroy_event_channel(clients);
}

void wake_ups(void)
{
	struct rdma_cm_id *server = listener(RDMA_PS_TCP, PORT);

	for (long left = 20 * atol(getenv("UHCA_STRESS") ?: "1"); left > 0; left--)
		converse(server);
}
