/* A region keeps the pages that it was made of, whatever becomes of their addresses. */
#include "pages.h"

#include <stdatomic.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <sys/wait.h>

enum { BYTES = 4 * PAGE, LAST = BYTES - 1 };

static int unmap_by_number(void *start, size_t bytes)
{
	return syscall(SYS_munmap, start, bytes);
}

static void unmapping(struct peer *peer, int (*unmap)(void *, size_t))
{
	char *at = map_filled(NULL, BYTES, 0);
	struct ibv_mr *whole = register_old(peer, at, BYTES);
	struct ibv_mr *part = register_old(peer, at + PAGE + 8, PAGE);
	must(unmap(at + PAGE, PAGE));
	map_filled(at + PAGE, PAGE, NEW);
	is_seen_at(peer, whole, PAGE - 1, at + PAGE - 1);
	is_apart_from(peer, whole, PAGE, at + PAGE);
	is_seen_at(peer, whole, 2 * PAGE, at + 2 * PAGE);

	/* The regions still share the page, and a new one has the new page. */
	struct ibv_mr *fresh = ibv_reg_mr(peer->node.pd, at, BYTES, ACCESS_ALL);
	peer_writes(peer, whole, PAGE + 8, 'w');
	expect(peer_reads(peer, fresh, PAGE + 8), NEW);
	must(ibv_dereg_mr(whole));
	expect(peer_reads(peer, part, 0), 'w');

	/* One message has bytes of a page that has gone, and of one that has not. */
	at[2 * PAGE + 7] = 'e';
	struct ibv_sge both = { (uintptr_t)part->addr, PAGE, part->lkey };
	post(peer->pair.from, request(&peer->node, IBV_WR_RDMA_WRITE, 1, &both));
	succeeds(peer->node.sent, 1);
	for (int i = 0; i < PAGE; i++)
		expect(peer->node.memory[HALF + i], i == 0 ? 'w' : i == PAGE - 1 ? 'e' : OLD);

	must(unmap(at, BYTES));
	expect(peer_reads(peer, part, 0), 'w');
	expect(peer_reads(peer, fresh, PAGE + 8), NEW);
	must(ibv_dereg_mr(part));
	must(ibv_dereg_mr(fresh));
}

static void mapping_over_and_emptying(struct peer *peer)
{
	char *at = map_filled(NULL, BYTES, 0);
	struct ibv_mr *mr = register_old(peer, at, BYTES);
	/* Calls that fail take nothing from either side. */
	refused(mmap(at, BYTES, READ_WRITE, MAP_SHARED | MAP_FIXED, -1, 0), MAP_FAILED, EBADF);
	refused(munmap(at + 1, PAGE), -1, EINVAL);
	refused(madvise(at, BYTES, MADV_REMOVE), -1, EINVAL);
	expect(at[LAST], OLD);
	is_seen_at(peer, mr, LAST, at + LAST);

	expect(mmap(at, PAGE, READ_WRITE, PRIVATE | MAP_FIXED, -1, 0), at);
	must(madvise(at + PAGE, PAGE, MADV_DONTNEED));
	require(!at[0] && !at[PAGE]);
	is_apart_from(peer, mr, 0, at);
	is_apart_from(peer, mr, PAGE, at + PAGE);
	is_seen_at(peer, mr, LAST, at + LAST);
	must(munmap(at, BYTES));
	must(ibv_dereg_mr(mr));
}

static void remapping(struct peer *peer)
{
	char *at = map_filled(NULL, BYTES, 0), *to = map_filled(NULL, BYTES, 0);
	struct ibv_mr *moved = register_old(peer, at, BYTES), *replaced = register_old(peer, to, BYTES);
	expect(mremap(at, BYTES, BYTES - PAGE, 0), at);
	expect(mremap(at, BYTES - PAGE, BYTES, MREMAP_MAYMOVE | MREMAP_FIXED, to), to);
	map_filled(at, BYTES, NEW);
	is_seen_at(peer, moved, PAGE, to + PAGE);
	is_apart_from(peer, moved, PAGE, at + PAGE);
	is_apart_from(peer, moved, LAST, to + LAST);
	is_apart_from(peer, replaced, 0, to);

	must(munmap(to, BYTES));
	is_apart_from(peer, moved, PAGE, map_filled(to, BYTES, NEW) + PAGE);
	must(munmap(at, BYTES));
	must(munmap(to, BYTES));
	must(ibv_dereg_mr(moved));
	must(ibv_dereg_mr(replaced));
}

static void protecting(struct peer *peer, int flags)
{
	char *at = map_as(flags, BYTES);
	struct ibv_mr *mr = register_old(peer, at, BYTES);
	must(mprotect(at, BYTES, PROT_READ));
	is_seen_at(peer, mr, PAGE, at + PAGE);
	int zeros = open("/dev/zero", O_RDONLY);
	refused(read(zeros, at, 1), -1, EFAULT);
	must(close(zeros));

	must(mprotect(at, BYTES, PROT_NONE));
	peer_writes(peer, mr, 0, 'w');
	must(mprotect(at, 2 * PAGE, READ_WRITE));
	expect(at[0]++, 'w');
	is_seen_at(peer, mr, 0, at);

	must(munmap(at + 2 * PAGE, PAGE));
	is_apart_from(peer, mr, 2 * PAGE, map_filled(at + 2 * PAGE, PAGE, NEW));
	peer_writes(peer, mr, LAST, 'w');
	must(ibv_dereg_mr(mr));
	must(mprotect(at, BYTES, READ_WRITE));
	expect(at[LAST], 'w');
	must(madvise(at, BYTES, MADV_DONTNEED));
	expect(at[LAST], flags == MAP_SHARED ? 'w' : 0);
	must(munmap(at, BYTES));
}

void test_pages(void)
{
	struct peer peer = open_peer();
	unmapping(&peer, munmap);
	unmapping(&peer, unmap_by_number);
	mapping_over_and_emptying(&peer);
	protecting(&peer, MAP_PRIVATE);
	close_peer(&peer);
}

/* Apart from the rest, as UCX 1.13's hook and valgrind both mishandle a fixed target. */
void test_remapped_pages(void)
{
	struct peer peer = open_peer();
	remapping(&peer);
	close_peer(&peer);
}

static void other_mappings_see_the_card_write(struct peer *peer)
{
	int segment = shmget(IPC_PRIVATE, BYTES, 0600);
	char *at = shmat(segment, map_as(MAP_PRIVATE, BYTES), SHM_REMAP);
	char *other = shmat(segment, NULL, 0);
	must(shmctl(segment, IPC_RMID, NULL));
	struct ibv_mr *mr = register_old(peer, at, BYTES);
	must(shmdt(at));
	is_apart_from(peer, mr, LAST, map_filled(at, BYTES, NEW) + LAST);
	is_seen_at(peer, mr, LAST, other + LAST);

	struct ibv_mr *replaced = register_old(peer, at, BYTES);
	expect(shmat(segment, at, SHM_REMAP), at);
	is_apart_from(peer, replaced, LAST, at + LAST);
	must(shmdt(at));
	must(shmdt(other));
	must(ibv_dereg_mr(mr));
	must(ibv_dereg_mr(replaced));
}

static void a_hole_in_the_file_is_none_in_the_region(struct peer *peer)
{
	char *at = map_as(MAP_SHARED, BYTES);
	struct ibv_mr *mr = register_old(peer, at, BYTES);
	must(madvise(at, BYTES, MADV_REMOVE));
	expect(at[0], 0);
	is_apart_from(peer, mr, 0, at);
	must(munmap(at, BYTES));
	must(ibv_dereg_mr(mr));
}

static void a_child_has_its_own_copy(struct peer *peer)
{
	char *at = map_filled(NULL, BYTES, 0);
	struct ibv_mr *mr = register_old(peer, at, BYTES);
	must(mprotect(at, PAGE, PROT_READ));
	pid_t child = fork();
	if (!child) {
		must(mprotect(at, PAGE, READ_WRITE));
		expect(at[0], OLD);
		_exit(munmap(memset(at, NEW, BYTES), BYTES));
	}
	int status;
	expect(waitpid(child, &status, 0), child);
	expect(status, 0);
	require(at[0] == OLD && at[LAST] == OLD);
	is_seen_at(peer, mr, 0, at);
	is_seen_at(peer, mr, LAST, at + LAST);
	must(ibv_dereg_mr(mr));
	must(munmap(at, BYTES));
}

void test_shared_pages(void)
{
	struct peer peer = open_peer();
	protecting(&peer, MAP_SHARED);
	other_mappings_see_the_card_write(&peer);
	a_hole_in_the_file_is_none_in_the_region(&peer);
	a_child_has_its_own_copy(&peer);
	close_peer(&peer);
}

struct stream {
	struct peer *peer;
	struct ibv_mr *mr;
	atomic_bool is_over;
};

/* Writes the whole region again and again, and reads back what it wrote. */
static void *write_on(void *given)
{
	struct stream *stream = given;
	struct node *node = &stream->peer->node;
	for (int round = 1; !stream->is_over; round++) {
		memset(node->memory, round | 0x80, HALF);
		for (int is_read = 0; is_read < 2; is_read++) {
			struct ibv_sge data = span(node, is_read * HALF, HALF);
			struct ibv_send_wr move =
				request(node, is_read ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, 1, &data);
			move.wr.rdma.remote_addr = (uintptr_t)stream->mr->addr;
			move.wr.rdma.rkey = stream->mr->rkey;
			post(stream->peer->pair.from, move);
			succeeds(node->sent, 1);
		}
		must(memcmp(node->memory, node->memory + HALF, HALF));
	}
	return NULL;
}

/* Pages go one by one while the card is busy with them. */
void test_pages_in_use(void)
{
	struct peer peer = open_peer();
	for (int round = 0; round < 10; round++) {
		char *at = map_filled(NULL, HALF, 0);
		struct stream stream = { &peer, register_old(&peer, at, HALF), false };
		pthread_t writer;
		must(pthread_create(&writer, NULL, write_on, &stream));
		for (char *page = at; page < at + HALF; page += PAGE) {
			usleep(200);
			expect(mmap(page, PAGE, READ_WRITE, PRIVATE | MAP_FIXED, -1, 0), page);
		}
		stream.is_over = true;
		must(pthread_join(writer, NULL));
		for (int i = 0; i < HALF; i++)
			expect(at[i], 0);
		must(munmap(at, HALF));
		must(ibv_dereg_mr(stream.mr));
	}
	close_peer(&peer);
}
