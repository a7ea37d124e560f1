/* Many processes in a ring, each of which exchanges messages with its two neighbours. Then all are
 * stopped, and a second ring starts beside them. It is linked with ../verbs/node.c. */

#include "../verbs/node.h"

#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>

enum { MOST = 256, NEWCOMERS = 8, ROUNDS = 20, BYTES = 4096 };

struct member {
	pid_t process;
	uint16_t lid;
	/* To the one before it, and to the one after. */
	uint32_t qps[2];
	long links, shared_kib;
};

/* It is in shared memory. */
struct ring {
	int size;
	/* Whether its first member ends early, and leaves a child. */
	bool has_orphan;
	pthread_barrier_t barrier;
	struct member members[MOST];
};

static struct ibv_wc sleep_until_complete(struct node *node, struct ibv_cq *cq)
{
	struct ibv_cq *woken;
	struct ibv_wc done;

	for (;;) {
		must(ibv_req_notify_cq(cq, 0));
		if (ibv_poll_cq(cq, 1, &done))
			break;
		must(ibv_get_cq_event(node->channel, &woken, &(void *){ NULL }));
		ibv_ack_cq_events(woken, 1);
	}
	expect(done.status, IBV_WC_SUCCESS);
	return done;
}

/* Its links, and its share of their memory. */
static void measure(struct member *member)
{
	FILE *maps = fopen("/proc/self/smaps", "r");
	bool is_link = false;
	char line[512];
	long number;

	member->links = member->shared_kib = 0;
	while (fgets(line, sizeof line, maps)) {
		if (sscanf(line, "%lx-%lx", &number, &number) == 2)
			member->links += is_link = strstr(line, "uhca-link");
		else if (is_link && sscanf(line, "Pss: %ld", &number) == 1)
			member->shared_kib += number;
	}
	fclose(maps);
}

/* A child has its parent's descriptors, and must not keep the parent's links in being. */
static void outlive_the_first(struct ring *ring, int rank)
{
	struct member *self = &ring->members[rank];

	if (rank == 0 && fork())
		_exit(0);
	/* All have links to the fabric and to each other. */
	for (; rank != 0 && self->links == 3; usleep(1000))
		measure(self);
	pthread_barrier_wait(&ring->barrier);
	_exit(0);
}

static void take_part(struct ring *ring, int rank, const struct ring *stopped)
{
	const int ranks[] = { (rank + ring->size - 1) % ring->size, (rank + 1) % ring->size };
	struct member *self = &ring->members[rank];
	struct node node = open_node();
	struct ibv_qp *qps[2], *datagrams = create_qp(&node, usual_qp(&node, IBV_QPT_UD));
	struct ibv_sge data = span(&node, 0, BYTES), word = span(&node, 0, 8);

	self->lid = node.lid;
	for (int side = 0; side < 2; side++) {
		qps[side] = create_qp(&node, usual_qp(&node, IBV_QPT_RC));
		self->qps[side] = qps[side]->qp_num;
	}
	pthread_barrier_wait(&ring->barrier);
	for (int side = 0; side < 2; side++) {
		const struct member *other = &ring->members[ranks[side]];
		bring_up(&(struct node){ .lid = other->lid }, qps[side],
			 &(struct ibv_qp){ .qp_num = other->qps[!side] }, IBV_QPS_RTS);
	}
	pthread_barrier_wait(&ring->barrier);

	for (int round = 0; round < ROUNDS; round++) {
		memset(node.memory, rank + round, BYTES);
		for (int side = 0; side < 2; side++)
			post_receive(qps[side], side, span(&node, HALF + side * BYTES, BYTES));
		for (int side = 0; side < 2; side++)
			post(qps[side], request(&node, IBV_WR_SEND, side, &data));
		for (int each = 0; each < 2; each++) {
			int side = sleep_until_complete(&node, node.received).wr_id;
			for (int i = 0; i < BYTES; i++)
				expect(node.memory[HALF + side * BYTES + i], (ranks[side] + round) % 256);
			sleep_until_complete(&node, node.sent);
		}
	}
	/* Each of these calls for a link that its other end cannot open. */
	bring_up(&node, datagrams, NULL, IBV_QPS_RTS);
	for (int i = 0; stopped && i < stopped->size; i++) {
		struct ibv_ah_attr to = { .dlid = stopped->members[i].lid, .port_num = 1 };
		struct ibv_send_wr send = request(&node, IBV_WR_SEND, 0, &word);
		require(send.wr.ud.ah = ibv_create_ah(node.pd, &to));
		send.wr.ud.remote_qpn = stopped->members[i].qps[0];
		post(datagrams, send);
		sleep_until_complete(&node, node.sent);
	}
	pthread_barrier_wait(&ring->barrier);
	measure(self);
	raise(SIGSTOP);
	if (ring->has_orphan)
		outlive_the_first(ring, rank);
	exit(0);
}

/* Returns once all of its members have stopped. */
static struct ring *run_ring(int size, const struct ring *stopped)
{
	struct ring *ring = mmap(NULL, sizeof *ring, PROT_READ | PROT_WRITE,
				 MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	pthread_barrierattr_t shared;
	int status;

	ring->size = size;
	must(pthread_barrierattr_init(&shared));
	must(pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED));
	must(pthread_barrier_init(&ring->barrier, &shared, size));
	for (int rank = 0; rank < size; rank++) {
		pid_t process = fork();
		require(process >= 0);
		if (!process)
			take_part(ring, rank, stopped);
		ring->members[rank].process = process;
	}
	for (int rank = 0; rank < size; rank++)
		require(waitpid(-1, &status, WUNTRACED) > 0 && WIFSTOPPED(status));
	return ring;
}

static void end_ring(const struct ring *ring)
{
	int status;

	for (int rank = 0; rank < ring->size; rank++)
		must(kill(ring->members[rank].process, SIGCONT));
	for (int rank = 0; rank < ring->size; rank++)
		require(waitpid(ring->members[rank].process, &status, 0) > 0 && status == 0);
}

int main(int argc, char **argv)
{
	int size = argc > 1 ? atoi(argv[1]) : 0;
	long links = 0, shared_kib = 0;

	setbuf(stdout, NULL);
	require(size >= 3 && size <= MOST - NEWCOMERS);
	struct ring *first = run_ring(size, NULL);
	for (int rank = 0; rank < size; rank++) {
		/* To the fabric, and to its neighbours. */
		require(first->members[rank].links <= 3);
		links += first->members[rank].links;
		shared_kib += first->members[rank].shared_kib;
	}
	printf("%d processes map %ld links, and their share is %ld KiB\n", size, links, shared_kib);
	end_ring(run_ring(NEWCOMERS, first));
	end_ring(first);

	struct ring *last = run_ring(3, NULL);
	last->has_orphan = true;
	end_ring(last);
	return 0;
}
