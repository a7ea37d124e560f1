/* How programs and their threads end. It is linked with ../rdma_cm/ids.c. */

#include <signal.h>

#include "../rdma_cm/ids.h"

static struct rdma_cm_id *client, *accepted;
static int races;

static void connect_to_ourselves(void)
{
	struct rdma_cm_id *server = listener(RDMA_PS_TCP, 0);

	accepted = establish(server, client = routed(RDMA_PS_TCP, ntohs(rdma_get_src_port(server))));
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

	*(int *)came_through = !rdma_resolve_addr(id, NULL, here(AF_INET, 1), MAX_WAIT_MS);
	CHECK(is_readable(id->channel, MAX_WAIT_MS));
	OK(pthread_cancel(pthread_self()));
	rdma_get_cm_event(id->channel, &event);
	return NULL;
}

static void *post_and_poll(void *came_through)
{
	struct ibv_wc done;

	OK(pthread_cancel(pthread_self()));
	for (int round = 0; round < 100; round++) {
		CHECK(!ibv_poll_cq(client->send_cq, 1, &done));
		OK(ibv_req_notify_cq(client->send_cq, 0));
		OK(rdma_post_writev(client, NULL, NULL, 0, IBV_SEND_SIGNALED, 0, 0));
		while (!ibv_poll_cq(client->send_cq, 1, &done))
			sched_yield();
	}
	*(int *)came_through = 1;
	pthread_testcancel();
	return NULL;
}

static void *outlive_main(void *main_thread)
{
	OK(pthread_join(*(pthread_t *)main_thread, NULL));
	usleep(100 * 1000);
	if (!client)
		connect_to_ourselves();
	printf("the last thread ends\n");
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
		/* Linux's library is cancelled part-way, and keeps its lock. */
		if (is_uhca())
			is_cancelled(open_and_close);
		is_cancelled(take_a_waiting_event);
		return 0;
	}
	if (!strcmp(way, "cancelled-posting")) {
		connect_to_ourselves();
		is_cancelled(post_and_poll);
		return 0;
	}
	/* The process ends with its last thread, whichever has opened the card. */
	if (!strncmp(way, "main-ends", 9)) {
		static pthread_t main_thread;

		main_thread = pthread_self();
		if (!strcmp(way, "main-ends-after-opening"))
			connect_to_ourselves();
		OK(pthread_create(&rival, NULL, outlive_main, &main_thread));
		pthread_exit(NULL);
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
