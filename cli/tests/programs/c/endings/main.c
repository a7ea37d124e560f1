/* How programs and their threads end. It is linked with ../rdma_cm/ids.c. */

#include <signal.h>

#include "../rdma_cm/ids.h"

static struct rdma_cm_id *client, *accepted;
static int races;

static void connect_to_ourselves(void)
{
	struct rdma_cm_id *server = listener(RDMA_PS_TCP, 0);
	struct rdma_cm_event *event;

	give_qp(client = routed(RDMA_PS_TCP, ntohs(rdma_get_src_port(server))));
	OK(rdma_connect(client, NULL));
	event = next(server->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
	give_qp(accepted = event->id);
	OK(rdma_ack_cm_event(event));
	OK(rdma_accept(accepted, NULL));
	expect(client, RDMA_CM_EVENT_ESTABLISHED);
	expect(accepted, RDMA_CM_EVENT_ESTABLISHED);
}

static void take_leave(void)
{
	OK(rdma_disconnect(client));
	expect(accepted, RDMA_CM_EVENT_DISCONNECTED);
	rdma_destroy_ep(accepted);
	expect(client, RDMA_CM_EVENT_DISCONNECTED);
	rdma_destroy_ep(client);
	OK(rdma_destroy_id(new_id(RDMA_PS_TCP)));
	puts("took leave");
}

/* Each body starts with its thread's cancellation pending, and ends where that must take effect. */
static void *open_and_close(void *came_through)
{
	OK(pthread_cancel(pthread_self()));
	struct ibv_context *context = ibv_open_device(*ibv_get_device_list(NULL));
	*(int *)came_through = context && !ibv_close_device(context);
	pthread_testcancel();
	return NULL;
}

static void *take_a_waiting_event(void *came_through)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
	struct rdma_cm_event *event;

	OK(pthread_cancel(pthread_self()));
	*(int *)came_through = !rdma_resolve_addr(id, NULL, at("127.0.0.1", 1), PATIENCE_MS);
	rdma_get_cm_event(id->channel, &event);
	return NULL;
}

static void is_cancelled(void *(*body)(void *))
{
	pthread_t thread;
	int came_through = 0;
	void *outcome;

	OK(pthread_create(&thread, NULL, body, &came_through));
	OK(pthread_join(thread, &outcome));
	CHECK(came_through && outcome == PTHREAD_CANCELED);
}

/* Nearly all of this loop's time is spent holding the card's command lock. */
static void exit_from_within_a_call(void)
{
	struct ibv_port_attr port;

	signal(SIGALRM, exit);
	ualarm(50 * 1000, 0);
	for (;;)
		OK(ibv_query_port(client->verbs, 1, &port));
}

static void *race(void *unused)
{
	races++;
	return unused;
}

int main(int argc, char **argv)
{
	const char *way = argc > 1 ? argv[1] : "";
	pthread_t rival;

	if (!strcmp(way, "cancelled")) {
		is_cancelled(open_and_close);
		is_cancelled(take_a_waiting_event);
		return 0;
	}
	/* Before the card is open, as for a static destructor. */
	if (!strcmp(way, "in-a-handler"))
		OK(atexit(take_leave));
	connect_to_ourselves();
	if (!strcmp(way, "interrupted"))
		exit_from_within_a_call();
	if (!strcmp(way, "racing")) {
		OK(pthread_create(&rival, NULL, race, NULL));
		race(NULL);
		OK(pthread_join(rival, NULL));
	}
	return 0;
}
