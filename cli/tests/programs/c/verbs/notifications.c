/* Completion channels. */
#include "node.h"

#include <signal.h>
#include <sys/epoll.h>

/* Long enough that what must not happen mostly would have. */
enum { WHILE_MS = 30 };

static int take(struct node *node, struct ibv_cq *wanted)
{
	struct ibv_cq *cq;
	void *context;
	if (ibv_get_cq_event(node->channel, &cq, &context))
		return -1;
	require(cq == wanted && context == wanted->cq_context);
	return 0;
}

static void one_event_for_each_arming(struct node *node, struct pair pair)
{
	int descriptor = node->channel->fd;
	must(fcntl(descriptor, F_SETFL, O_NONBLOCK));
	refused(take(node, NULL), -1, EAGAIN);
	must(ibv_req_notify_cq(node->received, 1));
	send_message(node, pair, 1, 0);
	succeeds(node->received, 1);
	require(!is_readable(descriptor, WHILE_MS));
	send_message(node, pair, 2, IBV_SEND_SOLICITED);
	require(is_readable(descriptor, MAX_WAIT_MS));
	must(take(node, node->received));
	send_message(node, pair, 3, IBV_SEND_SOLICITED);
	succeeds(node->received, 2);
	succeeds(node->received, 3);
	require(!is_readable(descriptor, WHILE_MS));
	ibv_ack_cq_events(node->received, 1);
	must(fcntl(descriptor, F_SETFL, 0));
}

/* The kernel wakes an edge-triggered waiter for each event, though others are waiting. */
static void each_event_is_an_edge(struct node *node, struct pair pair)
{
	int set = epoll_create1(0);
	struct epoll_event edge = { .events = EPOLLIN | EPOLLET };
	must(epoll_ctl(set, EPOLL_CTL_ADD, node->channel->fd, &edge));
	struct ibv_sge data = span(node, 0, 8);
	for (int id = 1; id <= 3; id++)
		succeeds(node->sent, id);
	must(ibv_req_notify_cq(node->received, 0));
	post_receive(pair.to, 1, span(node, HALF, 8));
	post(pair.from, (struct ibv_send_wr){ .opcode = IBV_WR_SEND });
	expect(epoll_wait(set, &edge, 1, MAX_WAIT_MS), 1);
	succeeds(node->received, 1);
	must(ibv_req_notify_cq(node->sent, 0));
	post(pair.from, request(node, IBV_WR_RDMA_WRITE, 2, &data));
	expect(epoll_wait(set, &edge, 1, MAX_WAIT_MS), 1);

	/* To arm a CQ does nothing until its last event has been taken. */
	must(ibv_req_notify_cq(node->received, 0));
	send_message(node, pair, 3, 0);
	succeeds(node->received, 3);
	expect(epoll_wait(set, &edge, 1, WHILE_MS), 0);
	must(take(node, node->received));
	must(take(node, node->sent));
	require(!is_readable(node->channel->fd, 0));
	ibv_ack_cq_events(node->received, 1);
	ibv_ack_cq_events(node->sent, 1);
	close(set);
}

static void arm(struct node *node, bool ends_a_qp, bool solicited_only)
{
	if (ends_a_qp)
		must(ibv_destroy_qp(create_qp(node, usual_qp(node, IBV_QPT_RC))));
	must(ibv_req_notify_cq(node->received, solicited_only));
}

/* Another QP's end, before either arming, neither hides the completion nor makes it new. */
static void an_unread_completion_is_reported_once(void)
{
	for (int variant = 0; variant < 8; variant++) {
		bool ends_first = variant & 1, ends_later = variant & 2, solicited_only = variant & 4;
		struct node node = open_node();
		struct pair pair = connect_pair(&node, usual_qp(&node, IBV_QPT_RC));
		send_message(&node, pair, 1, IBV_SEND_SOLICITED);
		succeeds(node.sent, 1);
		arm(&node, ends_first, solicited_only);
		require(is_readable(node.channel->fd, MAX_WAIT_MS));
		must(take(&node, node.received));
		ibv_ack_cq_events(node.received, 1);

		arm(&node, ends_later, solicited_only);
		require(!is_readable(node.channel->fd, WHILE_MS));
		succeeds(node.received, 1);
		destroy_pair(pair);
		close_node(&node);
	}
}

static long microseconds(void)
{
	struct timespec now;
	must(clock_gettime(CLOCK_MONOTONIC, &now));
	return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static void moderation_works_where_it_is_offered(struct node *node, struct pair pair)
{
	struct ibv_device_attr_ex device;
	must(ibv_query_device_ex(node->context, NULL, &device));
	struct ibv_modify_cq_attr wanted = { IBV_CQ_ATTR_MODERATE, { 100, UINT16_MAX } };
	if (!device.cq_mod_caps.max_cq_count) {
		expect(ibv_modify_cq(node->received, &wanted), EOPNOTSUPP);
		return;
	}
	must(ibv_modify_cq(node->received, &wanted));
	must(ibv_req_notify_cq(node->received, 0));
	long start = microseconds();
	send_message(node, pair, 1, 0);
	must(take(node, node->received));
	require(microseconds() - start > UINT16_MAX / 2);
	ibv_ack_cq_events(node->received, 1);
	succeeds(node->received, 1);
	wanted.attr_mask = IBV_CQ_ATTR_RESERVED;
	expect(ibv_modify_cq(node->received, &wanted), EINVAL);
}

static void *destroy(void *cq)
{
	must(ibv_destroy_cq(cq));
	return NULL;
}

/* Of two events, one is taken and holds the CQ. The other goes with it. */
static void a_cq_stays_until_its_events_are_acknowledged(struct node *node)
{
	struct ibv_qp_init_attr wanted = usual_qp(node, IBV_QPT_RC);
	struct ibv_cq *cq = wanted.recv_cq = ibv_create_cq(node->context, 4, NULL, node->channel, 0);
	struct pair pair = connect_pair(node, wanted);
	for (int id = 0; id < 2; id++) {
		must(ibv_req_notify_cq(cq, 0));
		send_message(node, pair, id, 0);
		succeeds(cq, id);
		if (id == 0)
			must(take(node, cq));
	}
	require(is_readable(node->channel->fd, MAX_WAIT_MS));
	destroy_pair(pair);

	pthread_t thread;
	must(pthread_create(&thread, NULL, destroy, cq));
	usleep(1000 * WHILE_MS);
	expect(pthread_tryjoin_np(thread, NULL), EBUSY);
	ibv_ack_cq_events(cq, 1);
	must(pthread_join(thread, NULL));
	require(!is_readable(node->channel->fd, 0));
}

static void *be_interrupted(void *node)
{
	refused(take(node, NULL), -1, EINTR);
	return NULL;
}

static void ignore(int signal)
{
	(void)signal;
}

static void a_wait_can_be_interrupted_or_cancelled(struct node *node)
{
	pthread_t thread;
	must(sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = ignore }, NULL));
	must(pthread_create(&thread, NULL, be_interrupted, node));
	for (; pthread_tryjoin_np(thread, NULL); usleep(1000))
		pthread_kill(thread, SIGUSR1);

	void *result;
	must(pthread_create(&thread, NULL, be_interrupted, node));
	must(pthread_cancel(thread));
	must(pthread_join(thread, &result));
	require(result == PTHREAD_CANCELED);
}

void test_notifications(void)
{
	struct node node = open_node();
	struct pair pair = connect_pair(&node, usual_qp(&node, IBV_QPT_RC));
	a_wait_can_be_interrupted_or_cancelled(&node);
	an_unread_completion_is_reported_once();
	one_event_for_each_arming(&node, pair);
	each_event_is_an_edge(&node, pair);
	a_cq_stays_until_its_events_are_acknowledged(&node);
	moderation_works_where_it_is_offered(&node, pair);
	destroy_pair(pair);
	close_node(&node);
}
