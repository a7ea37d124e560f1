/* mprotect does to registered memory what it does to any other, and the card does not notice. */
#include "pages.h"

#include <stdatomic.h>
#include <sys/shm.h>
#include <sys/wait.h>

enum { PAGES = 64, BYTES = PAGES * PAGE, LAST = BYTES - 1 };

/* How many of the process's mappings have a part of the range. */
static int mappings_in(const char *at, size_t bytes)
{
	FILE *maps = fopen("/proc/self/maps", "r");
	int count = 0;
	for (uintptr_t start, end; fscanf(maps, "%lx-%lx%*[^\n]", &start, &end) == 2;)
		count += start < (uintptr_t)at + bytes && (uintptr_t)at < end;
	fclose(maps);
	return count;
}

static bool can_write(char *at)
{
	int zeros = open("/dev/zero", O_RDONLY);
	bool could = read(zeros, at, 1) == 1;
	must(close(zeros));
	return could;
}

/* Takes every `step`th page, downwards if that is negative. */
static void protect_each(char *at, long pages, long step, int protection)
{
	for (long page = step > 0 ? 0 : pages - 1; 0 <= page && page < pages; page += step)
		must(mprotect(at + page * PAGE, PAGE, protection));
}

/* As a program does that looks for the pages that it has written. */
static void tracking_writes(struct peer *peer, int sharing, int protection)
{
	char *at = map_as(sharing, BYTES);
	struct ibv_mr *mr = register_old(peer, at, BYTES);
	must(mprotect(at, BYTES, protection));
	peer_writes(peer, mr, PAGE, 'w');
	protect_each(at, PAGES, 1, READ_WRITE);
	expect(mappings_in(at, BYTES), 1);

	for (int step = -1; step <= 1; step += 2) {
		int before = mappings_in(NULL, SIZE_MAX);
		protect_each(at, PAGES, step, protection);
		require(mappings_in(NULL, SIZE_MAX) < before + PAGES / 2);
		require(!can_write(at) && !can_write(at + LAST));
		protect_each(at, PAGES, step, READ_WRITE);
	}
	protect_each(at, PAGES, 2, protection);
	must(ibv_dereg_mr(mr));
	require(!can_write(at));
	must(mprotect(at, BYTES, READ_WRITE));
	expect(mappings_in(at, BYTES), 1);
	at = mremap(at, BYTES, 2 * BYTES, MREMAP_MAYMOVE);
	require(at != MAP_FAILED && at[PAGE] == 'w' && at[LAST] == OLD);
	must(munmap(at, 2 * BYTES));
}

static void unmapping_downwards(struct peer *peer)
{
	char *at = map_as(MAP_PRIVATE, BYTES);
	struct ibv_mr *mr = register_old(peer, at, BYTES);
	int before = mappings_in(NULL, SIZE_MAX);
	for (int page = PAGES - 1; page >= 0; page--)
		must(munmap(at + page * PAGE, PAGE));
	require(mappings_in(NULL, SIZE_MAX) < before + PAGES / 2);
	expect(peer_reads(peer, mr, 0), OLD);
	must(ibv_dereg_mr(mr));
}

static void growing_and_emptying(struct peer *peer)
{
	char *at = map_filled(NULL, BYTES, OLD), *in_the_way = map_as(MAP_SHARED, PAGE);
	struct ibv_mr *mr = register_old(peer, at + PAGE, BYTES - PAGE);
	must(mprotect(at, BYTES, PROT_READ));
	at = mremap(at, BYTES, 2 * BYTES, MREMAP_MAYMOVE);
	require(at != MAP_FAILED && at[LAST] == OLD && !at[BYTES] && !can_write(at + PAGE));
	is_seen_at(peer, mr, 0, at + PAGE);

	must(madvise(at + PAGE, PAGE, MADV_DONTNEED));
	require(!at[PAGE] && !can_write(at + PAGE));
	is_apart_from(peer, mr, 0, at + PAGE);
	refused(madvise(at, BYTES, MADV_REMOVE), -1, EINVAL);
	is_seen_at(peer, mr, PAGE, at + 2 * PAGE);
	must(ibv_dereg_mr(mr));
	expect(mappings_in(at, 2 * BYTES), 1);
	must(munmap(in_the_way, PAGE));
	must(munmap(at, 2 * BYTES));
}

/* Two shared mappings with a private one between them, which one call protects. */
static void several_mappings(struct peer *peer)
{
	char *at = map_filled(NULL, BYTES, 0), *shared[] = { at, at + 7 * PAGE }, *other[2];
	for (int i = 0; i < 2; i++) {
		other[i] = map_as(MAP_SHARED, 3 * PAGE);
		expect(mremap(other[i], 0, 3 * PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, shared[i]), shared[i]);
	}
	struct ibv_mr *mr = register_old(peer, at, BYTES);
	must(mprotect(at, BYTES, PROT_READ));
	for (int page = 0; page < 12; page++)
		is_seen_at(peer, mr, page * PAGE, at + page * PAGE);
	for (int i = 0; i < 2; i++) {
		is_seen_at(peer, mr, shared[i] - at + 2 * PAGE, other[i] + 2 * PAGE);
		must(munmap(other[i], 3 * PAGE));
	}
	must(ibv_dereg_mr(mr));
	must(munmap(at, BYTES));
}

/* The pages before a hole are changed, and those after it are not. */
static void failing_half_way(struct peer *peer, int sharing)
{
	char *at = map_as(sharing, BYTES);
	struct ibv_mr *mr = register_old(peer, at, BYTES);
	must(munmap(at + PAGE, PAGE));
	refused(mprotect(at, BYTES, PROT_READ), -1, ENOMEM);
	is_seen_at(peer, mr, 0, at);
	require(!can_write(at) && can_write(at + LAST));

	must(mprotect(at + 2 * PAGE, BYTES - 2 * PAGE, PROT_READ));
	refused(mprotect(at, BYTES, READ_WRITE), -1, ENOMEM);
	require(can_write(at) && !can_write(at + LAST));
	is_seen_at(peer, mr, 0, at);
	is_seen_at(peer, mr, LAST, at + LAST);
	must(ibv_dereg_mr(mr));
	must(munmap(at, BYTES));
}

static void registering_with_more_rights(struct peer *peer, int sharing)
{
	char *at = memset(map_as(sharing, BYTES), OLD, BYTES);
	must(mprotect(at, BYTES, PROT_READ));
	struct ibv_mr *reader = ibv_reg_mr(peer->node.pd, at, BYTES, IBV_ACCESS_REMOTE_READ);
	must(mprotect(at, BYTES, PROT_NONE));
	expect(peer_reads(peer, reader, LAST), OLD);
	must(mprotect(at, BYTES, READ_WRITE));
	struct ibv_mr *writer = register_old(peer, at, BYTES);
	peer_writes(peer, writer, LAST, 'w');
	require(at[LAST] == 'w' && peer_reads(peer, reader, LAST) == 'w');
	must(ibv_dereg_mr(reader));
	must(ibv_dereg_mr(writer));
	must(munmap(at, BYTES));
}

static void a_hole_in_a_protected_file(struct peer *peer)
{
	char *at = map_as(MAP_SHARED, BYTES);
	struct ibv_mr *mr = register_old(peer, at, BYTES);
	must(mprotect(at, BYTES, PROT_READ));
	/* Before Linux 6.7, this takes a mapping that is writable. */
	if (!madvise(at, BYTES, MADV_REMOVE))
		is_apart_from(peer, mr, 0, at);
	must(ibv_dereg_mr(mr));
	must(munmap(at, BYTES));
}

/* As a checkpoint is taken: the child keeps the bytes that the parent goes on to change. */
static void a_child_keeps_its_bytes(struct peer *peer)
{
	char *at = map_as(MAP_PRIVATE, BYTES), byte;
	struct ibv_mr *mr = register_old(peer, at, BYTES);
	must(mprotect(at, BYTES, PROT_READ));
	int changed[2], status;
	must(pipe(changed));
	pid_t child = fork();
	if (!child)
		_exit(read(changed[0], &byte, 1) != 1 || at[0] != OLD || at[LAST] != OLD);
	must(mprotect(at, BYTES, READ_WRITE));
	must(mprotect(memset(at, NEW, PAGE), PAGE, PROT_READ));
	expect(write(changed[1], "", 1), 1);
	expect(waitpid(child, &status, 0), child);
	must(status | close(changed[0]) | close(changed[1]));
	must(ibv_dereg_mr(mr));
	must(munmap(at, BYTES));
}

static atomic_long reads;
static atomic_bool is_over;

static void *read_on(void *at)
{
	for (; !is_over; reads++)
		expect(((volatile char *)at)[reads % PAGES * PAGE], OLD);
	return NULL;
}

static void another_thread_reads_throughout(struct peer *peer)
{
	char *at = map_as(MAP_PRIVATE, BYTES);
	struct ibv_mr *mr = register_old(peer, at, BYTES);
	pthread_t reader;
	must(pthread_create(&reader, NULL, read_on, at));
	for (int round = 0; round < 100 || !reads; round++) {
		must(mprotect(at, BYTES, PROT_READ));
		must(mprotect(at, BYTES, READ_WRITE));
	}
	is_over = true;
	must(pthread_join(reader, NULL));
	must(ibv_dereg_mr(mr));
	must(munmap(at, BYTES));
}

struct cancelled {
	char *private, *segment;
	bool has_returned;
};

static void *call_while_cancelled(void *given)
{
	struct cancelled *thread = given;
	pthread_cancel(pthread_self());
	must(mprotect(thread->private, BYTES, PROT_READ));
	must(mprotect(thread->segment, BYTES, PROT_READ));
	must(shmdt(thread->segment));
	must(munmap(thread->private + PAGE, PAGE));
	refused(mprotect(thread->private, BYTES, PROT_NONE), -1, ENOMEM);
	thread->has_returned = true;
	pthread_testcancel();
	return NULL;
}

static void no_call_is_a_cancellation_point(struct peer *peer)
{
	int segment = shmget(IPC_PRIVATE, BYTES, 0600);
	struct cancelled calls = { map_as(MAP_PRIVATE, BYTES), shmat(segment, NULL, 0), false };
	must(shmctl(segment, IPC_RMID, NULL));
	struct ibv_mr *private = register_old(peer, calls.private, BYTES);
	struct ibv_mr *shared = register_old(peer, calls.segment, BYTES);
	pthread_t thread;
	void *result;
	must(pthread_create(&thread, NULL, call_while_cancelled, &calls));
	must(pthread_join(thread, &result));
	require(calls.has_returned && result == PTHREAD_CANCELED);
	must(ibv_dereg_mr(private));
	must(ibv_dereg_mr(shared));
	must(munmap(calls.private, BYTES));
}

void test_protection(void)
{
	struct peer peer = open_peer();
	for (int sharing = MAP_SHARED; sharing <= MAP_PRIVATE; sharing++) {
		tracking_writes(&peer, sharing, PROT_READ);
		tracking_writes(&peer, sharing, PROT_NONE);
		failing_half_way(&peer, sharing);
		registering_with_more_rights(&peer, sharing);
	}
	unmapping_downwards(&peer);
	growing_and_emptying(&peer);
	several_mappings(&peer);
	a_hole_in_a_protected_file(&peer);
	a_child_keeps_its_bytes(&peer);
	another_thread_reads_throughout(&peer);
	no_call_is_a_cancellation_point(&peer);
	close_peer(&peer);
}

static long bytes_read(void)
{
	long bytes;
	FILE *counts = fopen("/proc/thread-self/io", "r");
	require(counts && fscanf(counts, "rchar: %ld", &bytes) == 1);
	fclose(counts);
	return bytes;
}

/* No call reads the list of mappings, which each of them makes longer. */
static void scattering(struct peer *peer, int sharing)
{
	enum { SCATTERED = 2000 };
	char *at = map_as(sharing, SCATTERED * PAGE);
	struct ibv_mr *mr = register_old(peer, at, SCATTERED * PAGE);
	long before = bytes_read();
	protect_each(at, SCATTERED, 2, PROT_READ);
	require(bytes_read() - before < SCATTERED);
	must(ibv_dereg_mr(mr));
	must(munmap(at, SCATTERED * PAGE));
}

void test_many_pages(void)
{
	/* More than a process may have mappings. */
	enum { MANY = 70000 };
	struct peer peer = open_peer();
	scattering(&peer, MAP_SHARED);
	scattering(&peer, MAP_PRIVATE);
	char *at = map_as(MAP_PRIVATE, MANY * PAGE);
	struct ibv_mr *mr = register_old(&peer, at, MANY * PAGE);
	protect_each(at, MANY, -1, PROT_READ);
	require(!can_write(at));
	is_seen_at(&peer, mr, 0, at);
	protect_each(at, MANY, 1, READ_WRITE);
	must(ibv_dereg_mr(mr));
	must(munmap(at, MANY * PAGE));
	close_peer(&peer);
}
