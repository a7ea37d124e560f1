/* Writes with FI_DELIVERY_COMPLETE, each of which is two requests and one entry. */
#include "node.h"

#define WRITTEN (FI_RMA | FI_WRITE)

enum { BYTES = 9000, WRITES = 20 };

/* The peer allows no read, at its endpoint or in its region. */
static struct pair open_writers(size_t depth, struct fid_mr **target)
{
	struct fi_info *hints = hints_for(FI_EP_MSG, FI_MSG | FI_RMA | FI_WRITE | FI_REMOTE_WRITE);
	struct pair pair;

	hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
	pair = connect_pair(info_for(hints, NULL, NULL, 0), (struct shape){ .depth = depth });
	must(fi_mr_reg(pair.server.domain, pair.server.memory, MEMORY_BYTES, FI_REMOTE_WRITE, 0, 0,
		       0, target, NULL));
	return pair;
}

static ssize_t write_piece(struct pair *pair, uint64_t key, uintptr_t number)
{
	struct node *us = &pair->client;

	fill(us->memory + number * BYTES, BYTES, number);
	return fi_write(us->ep, us->memory + number * BYTES, BYTES, us->desc, 0,
			(uintptr_t)pair->server.memory + number * BYTES, key, CONTEXT(number));
}

static void each_write_ends_once(size_t depth)
{
	struct fid_mr *target;
	struct pair pair = open_writers(depth, &target);
	struct node *us = &pair.client, *peer = &pair.server;
	uint64_t key = fi_mr_key(target);

	for (uintptr_t posted = 0, ended = 0; ended < WRITES; ended++) {
		while (posted < WRITES && write_piece(&pair, key, posted) == 0)
			posted++;
		await_entry(us->tx, ended, WRITTEN);
		require(is_filled(peer->memory + ended * BYTES, BYTES, ended));
	}
	must(fi_recv(peer->ep, NULL, 0, NULL, 0, CONTEXT(1)));
	must(fi_writedata(us->ep, "", 1, NULL, 77, 0, (uintptr_t)peer->memory, key, CONTEXT(2)));
	await_entry(us->tx, 2, WRITTEN);
	expect(await_entry(peer->rx, 1, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA).data, 77);

	must(write_piece(&pair, key ^ 1, 3));
	await_error(us->tx, 3, FI_EACCES);
	await_event(us->eq, FI_SHUTDOWN);
	expect_empty(us->tx);
	must(fi_close(&target->fid));
	close_pair(&pair);
}

void test_delivery(void)
{
	each_write_ends_once(1);
	each_write_ends_once(7);
}
