/* Every opcode on connections, with the bytes compared. */
#include "node.h"

enum { IMMEDIATE = 0x01020304 };

/* Gathers two pieces, which a receive scatters into two others. */
static void carry(struct node *node, struct pair pair, enum ibv_wr_opcode opcode, unsigned flags)
{
	bool is_write = opcode == IBV_WR_RDMA_WRITE || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
	bool has_immediate = opcode == IBV_WR_SEND_WITH_IMM || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
	uint32_t bytes = flags & IBV_SEND_INLINE ? INLINE_BYTES : 5000;
	unsigned char *arrived = memset(node->memory + HALF, 0, HALF);
	struct ibv_sge gather[] = { span(node, 9000, 7), span(node, 0, bytes - 7) };
	struct ibv_sge scatter[] = { span(node, HALF, 33), span(node, HALF + 33, bytes) };
	struct ibv_recv_wr *bad, receive = { .wr_id = 2, .sg_list = scatter, .num_sge = 2 };
	if (opcode != IBV_WR_RDMA_WRITE)
		must(ibv_post_recv(pair.to, &receive, &bad));

	struct ibv_send_wr send = request(node, opcode, 1, gather);
	send.num_sge = 2;
	send.send_flags |= flags;
	send.imm_data = IMMEDIATE;
	if (flags & IBV_SEND_INLINE)
		gather[0].lkey = gather[1].lkey = 0;
	post(pair.from, send);
	struct ibv_wc done = succeeds(node->sent, 1);
	expect(done.opcode, is_write ? IBV_WC_RDMA_WRITE : IBV_WC_SEND);
	expect(done.qp_num, pair.from->qp_num);

	if (opcode == IBV_WR_RDMA_WRITE) {
		/* On UC a write may complete before it has arrived. An empty send follows it. */
		must(ibv_post_recv(pair.to, &receive, &bad));
		post(pair.from, (struct ibv_send_wr){ .opcode = IBV_WR_SEND });
	}
	done = succeeds(node->received, 2);
	expect(done.opcode, is_write && has_immediate ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV);
	expect(done.byte_len, opcode == IBV_WR_RDMA_WRITE ? 0 : bytes);
	expect(done.qp_num, pair.to->qp_num);
	expect(done.wc_flags, has_immediate ? IBV_WC_WITH_IMM : 0);
	require(!has_immediate || done.imm_data == IMMEDIATE);
	must(memcmp(arrived, node->memory + 9000, 7));
	must(memcmp(arrived + 7, node->memory, bytes - 7));
	expect(arrived[bytes], 0);
}

static void sends_and_writes(struct node *node, enum ibv_qp_type type)
{
	struct pair pair = connect_pair(node, usual_qp(node, type));
	for (int opcode = IBV_WR_RDMA_WRITE; opcode <= IBV_WR_SEND_WITH_IMM; opcode++) {
		carry(node, pair, opcode, 0);
		carry(node, pair, opcode, IBV_SEND_INLINE | IBV_SEND_FENCE);
	}
	destroy_pair(pair);
}

static void reads_and_atomics(struct node *node)
{
	struct pair pair = connect_pair(node, usual_qp(node, IBV_QPT_RC));
	struct ibv_sge room = span(node, HALF, 3000);
	struct ibv_send_wr send = request(node, IBV_WR_RDMA_READ, 1, &room);
	send.wr.rdma.remote_addr = (uintptr_t)node->memory + 5;
	post(pair.from, send);
	struct ibv_wc done = succeeds(node->sent, 1);
	require(done.opcode == IBV_WC_RDMA_READ && done.byte_len == 3000);
	must(memcmp(node->memory + HALF, node->memory + 5, 3000));

	uint64_t *original = (uint64_t *)(node->memory + HALF), *word = original + 1;
	const uint64_t first = 0x01020304050607ff;
	const struct {
		enum ibv_wr_opcode opcode;
		enum ibv_wc_opcode reported;
		uint64_t compare_add, swap, after;
	} steps[] = {
		{ IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WC_FETCH_ADD, 2, 0, first + 2 },
		{ IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WC_COMP_SWAP, first, 77, first + 2 },
		{ IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WC_COMP_SWAP, first + 2, 77, 77 },
	};
	*word = first;
	room.length = 8;
	for (int i = 0; i < 3; i++) {
		uint64_t before = *word;
		send = request(node, steps[i].opcode, i, &room);
		send.wr.atomic.remote_addr = (uintptr_t)word;
		send.wr.atomic.rkey = node->mr->rkey;
		send.wr.atomic.compare_add = steps[i].compare_add;
		send.wr.atomic.swap = steps[i].swap;
		post(pair.from, send);
		expect(succeeds(node->sent, i).opcode, steps[i].reported);
		expect(*original, before);
		expect(*word, steps[i].after);
	}
	destroy_pair(pair);
}

static void constants_go_to_a_chosen_address(struct node *node)
{
	static const char text[] = "in a page that cannot be written";
	unsigned char *target = node->memory + HALF;
	/* Linux's mlx4 picks a page size by the address alone, so the low bits must agree. */
	uint64_t address = (7ULL << 48) + (uintptr_t)target;
	struct ibv_mr *from = ibv_reg_mr(node->pd, (void *)text, sizeof(text), 0);
	struct ibv_mr *to = ibv_reg_mr_iova(node->pd, target, sizeof(text), address, ACCESS_ALL);
	require(from && to);
	struct pair pair = connect_pair(node, usual_qp(node, IBV_QPT_RC));
	struct ibv_sge data = { (uintptr_t)text, sizeof(text), from->lkey };
	struct ibv_send_wr send = request(node, IBV_WR_RDMA_WRITE, 1, &data);
	send.wr.rdma.remote_addr = address;
	send.wr.rdma.rkey = to->rkey;
	post(pair.from, send);
	succeeds(node->sent, 1);
	must(memcmp(target, text, sizeof(text)));

	/* The card may not write there, and what follows a failure is flushed, signalled or not. */
	struct ibv_send_wr read = request(node, IBV_WR_RDMA_READ, 2, &data);
	read.next = &send;
	read.send_flags = send.send_flags = 0;
	post(pair.from, read);
	completes(node->sent, 2, IBV_WC_LOC_PROT_ERR);
	completes(node->sent, 1, IBV_WC_WR_FLUSH_ERR);
	expect(state_of(pair.from), IBV_QPS_ERR);
	destroy_pair(pair);
	must(ibv_dereg_mr(from));
	must(ibv_dereg_mr(to));
}

void test_transfers(void)
{
	struct node node = open_node();
	sends_and_writes(&node, IBV_QPT_RC);
	sends_and_writes(&node, IBV_QPT_UC);
	reads_and_atomics(&node);
	constants_go_to_a_chosen_address(&node);
	close_node(&node);
}
