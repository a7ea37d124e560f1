/* Each way of waiting for a CQ, under stress. A thread sends one message at a time. */
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "../spin.h"
#include "node.h"

static struct pair pair;
static sem_t wanted;
static atomic_long asked, sent;
static int descriptor, edges;

static void *send_each(void *rounds)
{
	while (sent < *(long *)rounds) {
		must(sem_wait(&wanted));
		spin();
		must(fi_send(pair.client.ep, NULL, 0, NULL, 0, NULL));
		await_entry(pair.client.tx, 0, FI_MSG | FI_SEND);
		sent++;
	}
	return NULL;
}

static bool has_read(int timeout)
{
	struct fi_cq_data_entry entry;
	ssize_t count = timeout ? fi_cq_sread(pair.server.rx, &entry, 1, NULL, timeout) :
				  fi_cq_read(pair.server.rx, &entry, 1);

	require(count == 1 || count == -FI_EAGAIN);
	return count == 1;
}

/* As in an event loop that its other descriptors keep waking, until the message has gone. */
static bool may_sleep(void)
{
	int status;

	do
		status = fi_trywait(pair.listener.fabric, &(fid_t){ &pair.server.rx->fid }, 1);
	while (!status && sent < asked && random() % 512);
	require(!status || status == -FI_EAGAIN);
	return !status;
}

static void sleep_in_poll(void)
{
	do
		if (may_sleep())
			expect(poll(&(struct pollfd){ descriptor, POLLIN, 0 }, 1, MAX_WAIT_MS), 1);
	while (!has_read(0));
}

static void sleep_until_an_edge(void)
{
	do
		if (may_sleep())
			expect(epoll_wait(edges, &(struct epoll_event){ 0 }, 1, MAX_WAIT_MS), 1);
	while (!has_read(0));
}

static void sleep_in_sread(void)
{
	may_sleep();
	require(has_read(MAX_WAIT_MS));
}

static void wakes_for_each_message(void (*take_one)(void), long rounds)
{
	pthread_t sender;

	pair = open_pair((struct shape){ 0 });
	asked = sent = 0;
	must(fi_control(&pair.server.rx->fid, FI_GETWAIT, &descriptor));
	edges = epoll_create1(0);
	must(epoll_ctl(edges, EPOLL_CTL_ADD, descriptor,
		       &(struct epoll_event){ .events = EPOLLIN | EPOLLET }));
	must(sem_init(&wanted, 0, 0));
	must(pthread_create(&sender, NULL, send_each, &rounds));
	while (asked < rounds) {
		must(fi_recv(pair.server.ep, NULL, 0, NULL, 0, NULL));
		asked++;
		must(sem_post(&wanted));
		take_one();
	}
	must(pthread_join(sender, NULL));
	close(edges);
	close_pair(&pair);
}

void stress_wake_ups(void)
{
	long rounds = 300 * atol(getenv("UHCA_STRESS") ?: "1");

	wakes_for_each_message(sleep_in_poll, rounds);
	wakes_for_each_message(sleep_until_an_edge, rounds);
	wakes_for_each_message(sleep_in_sread, rounds);
	puts("passed wake-ups");
}
