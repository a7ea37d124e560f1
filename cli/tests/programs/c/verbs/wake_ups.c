/* Each way of using ibv_get_cq_event, under stress. A thread sends one message at a time. */
#include "../spin.h"
#include "node.h"

#include <semaphore.h>

static struct node node;
static struct pair pair;
static sem_t wanted;

static void *send_each(void *rounds)
{
	for (long id = 0; id < *(long *)rounds; id++) {
		must(sem_wait(&wanted));
		spin();
		send_message(&node, pair, id, IBV_SEND_SOLICITED);
		succeeds(node.sent, id);
	}
	return NULL;
}

/* A QP's end takes the other QPs' completions out of the card's ring. */
static void be_disturbed(void)
{
	spin();
	if (random() % 4 == 0)
		must(ibv_destroy_qp(create_qp(&node, usual_qp(&node, IBV_QPT_UD))));
}

static void arm(bool solicited_only)
{
	be_disturbed();
	must(ibv_req_notify_cq(node.received, solicited_only));
}

static void sleep_until_notified(void)
{
	struct ibv_cq *cq;
	void *context;
	be_disturbed();
	require(is_readable(node.channel->fd, MAX_WAIT_MS));
	must(ibv_get_cq_event(node.channel, &cq, &context));
	ibv_ack_cq_events(cq, 1);
}

/* As perftest's latency programs do, which take each event for one new completion. */
static void count_events(void)
{
	sleep_until_notified();
	arm(false);
	require(!is_empty(node.received));
}

/* As ibv_get_cq_event(3) says. */
static void poll_after_arming(void)
{
	for (arm(false); is_empty(node.received); arm(false))
		sleep_until_notified();
}

/* These cards report what came between the poll and the arming. */
static void poll_before_arming(void)
{
	for (; is_empty(node.received); sleep_until_notified())
		arm(random() % 2);
}

static void wakes_for_each_message(void (*take_one)(void), long rounds)
{
	pthread_t sender;
	node = open_node();
	pair = connect_pair(&node, usual_qp(&node, IBV_QPT_RC));
	must(sem_init(&wanted, 0, 0));
	must(pthread_create(&sender, NULL, send_each, &rounds));
	arm(false);
	for (long round = 0; round < rounds; round++) {
		must(sem_post(&wanted));
		take_one();
	}
	must(pthread_join(sender, NULL));
	destroy_pair(pair);
	close_node(&node);
}

void test_wake_ups(void)
{
	long rounds = 300 * atol(getenv("UHCA_STRESS") ?: "1");
	wakes_for_each_message(count_events, rounds);
	wakes_for_each_message(poll_after_arming, rounds);
	wakes_for_each_message(poll_before_arming, rounds);
}
