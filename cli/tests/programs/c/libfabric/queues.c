/* Formats of entries, waiting, and threads. */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

#include "node.h"

enum { THREADS = 3, EACH = 200 };

static const struct shape usual;

static void each_format(enum fi_cq_format format, size_t bytes)
{
	struct pair pair = open_pair((struct shape){ .format = format });
	struct node *us = &pair.client, *peer = &pair.server;
	char entries[4 * sizeof(struct fi_cq_tagged_entry)];
	fi_addr_t sources[3] = { 0 };

	for (int i = 0; i < 3; i++) {
		must(fi_recv(peer->ep, peer->memory, 64, peer->desc, 0, CONTEXT(i + 1)));
		must(fi_senddata(us->ep, us->memory, 10 + i, us->desc, 20 + i, 0, NULL));
		expect(fi_cq_sread(us->tx, entries, 1, NULL, MAX_WAIT_MS), 1);
	}
	memset(entries, 0x55, sizeof(entries));
	expect(fi_cq_read(peer->rx, NULL, 0), 0);
	expect(fi_cq_readfrom(peer->rx, entries, 2, sources), 2);
	require(sources[1] == FI_ADDR_NOTAVAIL && sources[2] == 0);
	expect(fi_cq_read(peer->rx, entries + 2 * bytes, 2), 1);
	for (int i = 0; i < 3; i++) {
		struct fi_cq_tagged_entry wanted = {
			CONTEXT(i + 1), FI_MSG | FI_RECV | FI_REMOTE_CQ_DATA, 10 + i, NULL, 20 + i, 0
		};

		must(memcmp(entries + i * bytes, &wanted, bytes));
	}
	expect(entries[3 * bytes], 0x55);
	close_pair(&pair);
}

static void a_descriptor_wakes(struct pair *pair)
{
	struct node *us = &pair->client, *peer = &pair->server;
	fid_t queues[] = { &peer->eq->fid, &peer->rx->fid };
	struct pollfd watched = { .events = POLLIN };
	struct fi_cq_data_entry none;

	must(fi_control(&peer->rx->fid, FI_GETWAIT, &watched.fd));
	for (int round = 0; round < 3; round++) {
		must(fi_recv(peer->ep, peer->memory, 64, peer->desc, 0, CONTEXT(round)));
		must(fi_trywait(pair->listener.fabric, queues, 2));
		if (round == 0)
			expect(poll(&watched, 1, 0), 0);
		must(fi_inject(us->ep, "", 1, 0));
		expect(poll(&watched, 1, MAX_WAIT_MS), 1);
		await_entry(peer->rx, round, FI_MSG | FI_RECV);
	}
	must(fi_recv(peer->ep, peer->memory, 64, peer->desc, 0, CONTEXT(1)));
	must(fi_send(us->ep, NULL, 0, NULL, 0, CONTEXT(2)));
	await_entry(us->tx, 2, FI_MSG | FI_SEND);
	expect(fi_trywait(pair->listener.fabric, queues, 2), -FI_EAGAIN);
	await_entry(peer->rx, 1, FI_MSG | FI_RECV);
	expect(fi_cq_sread(peer->rx, &none, 1, NULL, 0), -FI_EAGAIN);
	expect(fi_cq_sread(peer->rx, &none, 1, NULL, 5), -FI_EAGAIN);
}

static void *sleep_until_signalled(void *cq)
{
	struct fi_cq_data_entry none;

	expect(fi_cq_sread(cq, &none, 1, NULL, -1), -FI_EAGAIN);
	return NULL;
}

static long milliseconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static void a_signal_wakes(struct fid_cq *cq)
{
	struct fi_cq_data_entry none;
	pthread_t sleeper;
	long start;

	must(pthread_create(&sleeper, NULL, sleep_until_signalled, cq));
	must(fi_cq_signal(cq));
	must(pthread_join(sleeper, NULL));

	/* Signals that find nobody end one wait between them, and the next takes its time. */
	must(fi_cq_signal(cq));
	must(fi_cq_signal(cq));
	sleep_until_signalled(cq);
	start = milliseconds();
	expect(fi_cq_sread(cq, &none, 1, NULL, 20), -FI_EAGAIN);
	require(milliseconds() - start >= 20);
}

static void a_program_writes_events(struct fid_eq *eq)
{
	struct fi_eq_entry written = { NULL, CONTEXT(1), 2 }, read;
	uint32_t kind;

	expect(fi_eq_sread(eq, &kind, &read, sizeof(read), 5, 0), -FI_EAGAIN);
	expect(fi_eq_write(eq, FI_NOTIFY, &written, sizeof(written), 0), sizeof(written));
	expect(fi_eq_readerr(eq, &(struct fi_eq_err_entry){ 0 }, 0), -FI_EAGAIN);
	expect(fi_eq_read(eq, &kind, &read, sizeof(read), 0), sizeof(read));
	require(kind == FI_NOTIFY && !memcmp(&read, &written, sizeof(read)));
}

static void *await_no_event(void *eq)
{
	struct fi_eq_entry none;
	uint32_t kind;

	fi_eq_sread(eq, &kind, &none, sizeof(none), -1, 0);
	return NULL;
}

static void a_wait_for_events_can_be_cancelled(struct fid_eq *eq)
{
	pthread_t sleeper;
	void *outcome;

	must(pthread_create(&sleeper, NULL, await_no_event, eq));
	must(pthread_cancel(sleeper));
	must(pthread_join(sleeper, &outcome));
	require(outcome == PTHREAD_CANCELED);
}

static atomic_int next_number, arrivals[THREADS * EACH];

static void *send_numbers(void *argument)
{
	struct node *node = argument;
	ssize_t posted;

	for (int i = 0; i < EACH; i++) {
		int number = next_number++;

		while ((posted = fi_injectdata(node->ep, NULL, 0, number, 0)) == -FI_EAGAIN)
			sched_yield();
		must(posted);
	}
	return NULL;
}

static void *receive_numbers(void *argument)
{
	struct node *node = argument;

	for (int i = 0; i < EACH; i++) {
		must(fi_recv(node->ep, NULL, 0, NULL, 0, NULL));
		arrivals[await_entry(node->rx, 0, FI_MSG | FI_RECV | FI_REMOTE_CQ_DATA).data]++;
	}
	return NULL;
}

/* A lost wake-up would leave a receiver asleep. */
static void threads_share_an_endpoint(struct pair *pair)
{
	pthread_t threads[2 * THREADS];

	for (int i = 0; i < THREADS; i++) {
		must(pthread_create(&threads[2 * i], NULL, receive_numbers, &pair->server));
		must(pthread_create(&threads[2 * i + 1], NULL, send_numbers, &pair->client));
	}
	for (int i = 0; i < 2 * THREADS; i++)
		must(pthread_join(threads[i], NULL));
	for (int i = 0; i < THREADS * EACH; i++)
		expect(arrivals[i], 1);
}

void test_queues(void)
{
	struct pair pair = open_pair(usual);

	each_format(FI_CQ_FORMAT_CONTEXT, sizeof(struct fi_cq_entry));
	each_format(FI_CQ_FORMAT_MSG, sizeof(struct fi_cq_msg_entry));
	each_format(FI_CQ_FORMAT_DATA, sizeof(struct fi_cq_data_entry));
	each_format(FI_CQ_FORMAT_TAGGED, sizeof(struct fi_cq_tagged_entry));
	a_descriptor_wakes(&pair);
	a_signal_wakes(pair.server.rx);
	a_wait_for_events_can_be_cancelled(pair.server.eq);
	a_program_writes_events(pair.server.eq);
	threads_share_an_endpoint(&pair);
	close_pair(&pair);
}
