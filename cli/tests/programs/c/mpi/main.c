/* Point-to-point, collective and one-sided calls, with every result checked. */
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <mpi.h>

/* Counts of int, which span each library's inline, eager and rendezvous protocols. */
static const int counts[] = { 1, 25, 1000, 20000, 300000 };
enum { MOST = 300000, SIZES = sizeof(counts) / sizeof(*counts), SHARE = 5000, TURNS = 5 };

static int rank, ranks, left, right, *out, *in;

#define require(condition) require_at(__LINE__, #condition, condition)

static void require_at(int line, const char *what, bool holds)
{
	if (holds)
		return;
	fprintf(stderr, "rank %d, line %d: not %s\n", rank, line, what);
	MPI_Abort(MPI_COMM_WORLD, 1);
}

static int value(int seed, int place)
{
	return (unsigned)(seed * 1000003 + place + 1) * 2654435761u >> 8;
}

static void fill(int *values, int count, int seed)
{
	for (int place = 0; place < count; place++)
		values[place] = value(seed, place);
}

static bool is_filled(const int *values, int count, int seed)
{
	for (int place = 0; place < count; place++)
		if (values[place] != value(seed, place))
			return false;
	return true;
}

static void point_to_point(void)
{
	for (int size = 0; size < SIZES; size++) {
		int count = counts[size], arrived;
		MPI_Request request;
		MPI_Status status;

		fill(out, count, rank + 10 * size);
		MPI_Sendrecv(out, count, MPI_INT, right, size, in, MOST, MPI_INT, left, size,
			     MPI_COMM_WORLD, &status);
		MPI_Get_count(&status, MPI_INT, &arrived);
		require(arrived == count && is_filled(in, count, left + 10 * size));

		/* The other way, and there before its receive is. */
		MPI_Issend(out, count, MPI_INT, left, SIZES, MPI_COMM_WORLD, &request);
		MPI_Probe(MPI_ANY_SOURCE, SIZES, MPI_COMM_WORLD, &status);
		require(status.MPI_SOURCE == right);
		MPI_Recv(in, count, MPI_INT, right, SIZES, MPI_COMM_WORLD, &status);
		MPI_Wait(&request, &status);
		require(is_filled(in, count, right + 10 * size));
	}
}

static void collective(void)
{
	fill(in, MOST, rank);
	MPI_Bcast(in, MOST, MPI_INT, ranks - 1, MPI_COMM_WORLD);
	require(is_filled(in, MOST, ranks - 1));

	fill(out, SHARE, rank);
	MPI_Allreduce(out, in, SHARE, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
	for (int place = 0; place < SHARE; place++) {
		for (int peer = 0; peer < ranks; peer++)
			in[place] -= value(peer, place);
		require(in[place] == 0);
	}

	for (int peer = 0; peer < ranks; peer++)
		fill(out + peer * SHARE, SHARE, rank * ranks + peer);
	MPI_Alltoall(out, SHARE, MPI_INT, in, SHARE, MPI_INT, MPI_COMM_WORLD);
	for (int peer = 0; peer < ranks; peer++)
		require(is_filled(in + peer * SHARE, SHARE, peer * ranks + rank));
}

static void puts_and_gets(MPI_Win window, int *exposed)
{
	for (int size = 0; size < SIZES; size++) {
		int count = counts[size];

		fill(out, count, rank + 20 * size);
		MPI_Win_fence(0, window);
		MPI_Put(out, count, MPI_INT, right, 0, count, MPI_INT, window);
		MPI_Win_fence(0, window);
		require(is_filled(exposed, count, left + 20 * size));

		memset(in, 0, count * sizeof(int));
		MPI_Get(in, count, MPI_INT, right, 0, count, MPI_INT, window);
		MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
		require(is_filled(in, count, rank + 20 * size));
	}
}

/* Each ticket is drawn once, whatever the order. */
static void tickets(MPI_Win window, int *exposed)
{
	int one = 1, ticket, sum = 0, all = ranks * TURNS;

	MPI_Win_lock(MPI_LOCK_EXCLUSIVE, rank, 0, window);
	*exposed = 0;
	MPI_Win_unlock(rank, window);
	MPI_Barrier(MPI_COMM_WORLD);
	for (int turn = 0; turn < TURNS; turn++) {
		MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window);
		MPI_Fetch_and_op(&one, &ticket, MPI_INT, 0, 0, MPI_SUM, window);
		MPI_Win_unlock(0, window);
		sum += ticket;
	}
	MPI_Allreduce(&sum, in, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
	require(*in == all * (all - 1) / 2);
}

static void one_sided(void)
{
	int *exposed = calloc(MOST, sizeof(int));
	MPI_Win window;

	MPI_Win_create(exposed, MOST * sizeof(int), sizeof(int), MPI_INFO_NULL, MPI_COMM_WORLD,
		       &window);
	puts_and_gets(window, exposed);
	tickets(window, exposed);
	MPI_Win_free(&window);
	free(exposed);
}

static void run(const char *name, void (*test)(void))
{
	test();
	MPI_Barrier(MPI_COMM_WORLD);
	if (rank == 0)
		printf("%d ranks passed %s\n", ranks, name);
	fflush(stdout);
}

int main(int argc, char **argv)
{
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	require(ranks * SHARE <= MOST);
	left = (rank + ranks - 1) % ranks;
	right = (rank + 1) % ranks;
	out = calloc(MOST, sizeof(int));
	in = calloc(MOST, sizeof(int));

	run("point-to-point", point_to_point);
	run("collective", collective);
	run("one-sided", one_sided);
	return MPI_Finalize();
}
