/* What contexts and completion channels cost a process. */
#include "node.h"

#include <malloc.h>
#include <sys/resource.h>

/* The usual soft limit, and more than the process has open besides. */
enum { DESCRIPTORS = 1024, OTHERS = 64 };

static void a_channel_takes_one_descriptor(void)
{
	static struct ibv_comp_channel *channels[DESCRIPTORS];
	struct ibv_context *context = open_context();
	struct rlimit before;
	must(getrlimit(RLIMIT_NOFILE, &before));
	must(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ DESCRIPTORS, before.rlim_max }));
	for (int round = 0; round < 2; round++) {
		int made = 0;
		while ((channels[made] = ibv_create_comp_channel(context)))
			made++;
		expect(errno, EMFILE);
		require(made > DESCRIPTORS - OTHERS);
		while (made--)
			must(ibv_destroy_comp_channel(channels[made]));
	}
	must(setrlimit(RLIMIT_NOFILE, &before));
	must(ibv_close_device(context));
}

static void *take_event(void *channel)
{
	struct ibv_cq *cq;
	void *context;
	must(ibv_get_cq_event(channel, &cq, &context));
	ibv_ack_cq_events(cq, 1);
	return cq;
}

static void each_event_wakes_a_thread(void)
{
	struct node node = open_node();
	struct pair pair = connect_pair(&node, usual_qp(&node, IBV_QPT_RC));
	pthread_t threads[2];
	void *woken_by[2];
	for (int i = 0; i < 2; i++)
		must(pthread_create(&threads[i], NULL, take_event, node.channel));
	must(ibv_req_notify_cq(node.sent, 0));
	must(ibv_req_notify_cq(node.received, 0));
	/* So that both are likely to be asleep. */
	usleep(30000);
	send_message(&node, pair, 1, 0);
	for (int i = 0; i < 2; i++)
		must(pthread_join(threads[i], &woken_by[i]));
	require(woken_by[0] != woken_by[1]);
	require(!is_readable(node.channel->fd, 0));
	destroy_pair(pair);
	close_node(&node);
}

static long heap_after_opening(int times)
{
	while (times--)
		must(ibv_close_device(open_context()));
	return mallinfo2().uordblks;
}

/* No allocation is smaller than 32 bytes, so a leak of one for each context shows. */
static void a_closed_context_leaves_nothing(void)
{
	enum { TIMES = 500 };
	long before = heap_after_opening(20);
	require(heap_after_opening(TIMES) - before < 16 * TIMES);
}

void test_descriptors(void)
{
	a_channel_takes_one_descriptor();
	each_event_wakes_a_thread();
	a_closed_context_leaves_nothing();
}
