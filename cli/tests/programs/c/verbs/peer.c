#include "pages.h"

struct peer open_peer(void)
{
	struct peer peer = { .node = open_node() };
	peer.pair = connect_pair(&peer.node, usual_qp(&peer.node, IBV_QPT_RC));
	return peer;
}

void close_peer(struct peer *peer)
{
	destroy_pair(peer->pair);
	close_node(&peer->node);
}

char *map_as(int sharing, size_t bytes)
{
	/* Far below where the kernel looks first, so that no other thread maps into a test's holes. */
	static char *next = (char *)(1 << 30);
	char *at = mmap(next, bytes, READ_WRITE, sharing | MAP_ANONYMOUS, -1, 0);
	require(at != MAP_FAILED);
	next += bytes;
	return at;
}

char *map_filled(char *at, size_t bytes, char fill)
{
	if (at)
		expect(mmap(at, bytes, READ_WRITE, PRIVATE | MAP_FIXED_NOREPLACE, -1, 0), at);
	return memset(at ? at : map_as(MAP_PRIVATE, bytes), fill, bytes);
}

struct ibv_mr *register_old(struct peer *peer, char *start, size_t bytes)
{
	struct ibv_mr *mr = ibv_reg_mr(peer->node.pd, memset(start, OLD, bytes), bytes, ACCESS_ALL);
	require(mr);
	return mr;
}

/* Between the region and the node's first byte. */
static void move_byte(struct peer *peer, enum ibv_wr_opcode opcode, struct ibv_mr *mr, size_t offset)
{
	struct ibv_sge data = span(&peer->node, 0, 1);
	struct ibv_send_wr move = request(&peer->node, opcode, offset, &data);
	move.wr.rdma.remote_addr = (uintptr_t)mr->addr + offset;
	move.wr.rdma.rkey = mr->rkey;
	post(peer->pair.from, move);
	succeeds(peer->node.sent, offset);
}

char peer_reads(struct peer *peer, struct ibv_mr *mr, size_t offset)
{
	move_byte(peer, IBV_WR_RDMA_READ, mr, offset);
	return peer->node.memory[0];
}

void peer_writes(struct peer *peer, struct ibv_mr *mr, size_t offset, char byte)
{
	peer->node.memory[0] = byte;
	move_byte(peer, IBV_WR_RDMA_WRITE, mr, offset);
}

void check_byte(const char *file, int line, struct peer *peer, struct ibv_mr *mr, size_t offset,
		volatile char *view, bool is_seen)
{
	char before = *view, own = is_seen ? before : OLD;
	expect_at(file, line, "the region's byte", peer_reads(peer, mr, offset), own);
	peer_writes(peer, mr, offset, '!');
	expect_at(file, line, "the written byte", peer_reads(peer, mr, offset), '!');
	expect_at(file, line, "the program's byte", *view, is_seen ? '!' : before);
	peer_writes(peer, mr, offset, own);
}
