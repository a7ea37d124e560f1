/* Linux's end of the exchange that `tests/examples/exchange.rs` describes. */
#include "suite.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum { SLOT = 128 << 10, OFFSET = 5, LENGTH = 100003 };
/* A message goes from the slot with its operation's number to the slot `OPERATIONS` further on. */
enum operation { WRITE, READ, SEND, OPERATIONS };
enum { REGION = 2 * OPERATIONS * SLOT };

struct peer {
	uint32_t lid, qpn, psn, mtu, responder_depth, rkey;
	uint64_t address;
};

static uint8_t pattern(uint32_t lid, uint32_t position)
{
	return (position + lid * REGION) * 2654435761u >> 24;
}

static uint32_t source_of(enum operation operation)
{
	return operation * SLOT + OFFSET;
}

static uint32_t target_of(enum operation operation)
{
	return source_of(operation) + OPERATIONS * SLOT;
}

static struct ibv_sge message_at(struct endpoint *end, uint32_t position)
{
	return (struct ibv_sge){ (uintptr_t)end->memory + position, LENGTH, end->mr->lkey };
}

static struct peer introduce(struct endpoint *end)
{
	struct peer peer;

	printf("%u %u %u %u %u %u %" PRIuPTR "\n", end->port.lid, end->qp->qp_num, FIRST_PSN,
	       end->port.active_mtu, READS_IN_FLIGHT, end->mr->rkey, (uintptr_t)end->memory);
	require(scanf("%u %u %u %u %u %u %" SCNu64, &peer.lid, &peer.qpn, &peer.psn, &peer.mtu,
		      &peer.responder_depth, &peer.rkey, &peer.address) == 7,
		"the peer did not introduce itself");
	return peer;
}

static void barrier(const char *word)
{
	char heard[16];

	puts(word);
	require(scanf("%15s", heard) == 1 && !strcmp(heard, word), "the peer did not say %s", word);
}

static void connect_to(struct endpoint *end, const struct peer *peer)
{
	struct ibv_qp_attr attr = attributes_for(end, end, (struct shape){ .mtu = peer->mtu });

	attr.ah_attr.dlid = peer->lid;
	attr.dest_qp_num = peer->qpn;
	attr.rq_psn = peer->psn;
	bring_up(end->qp, attr, IBV_QPS_RTS);
}

static void request(struct endpoint *end, const struct peer *peer, enum operation operation)
{
	static const enum ibv_wr_opcode opcodes[] = { IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ,
						      IBV_WR_SEND };
	uint32_t source = source_of(operation), target = target_of(operation);
	struct ibv_sge local = message_at(end, operation == READ ? target : source);
	struct ibv_send_wr *refused, wr = {
		.wr_id = operation,
		.sg_list = &local,
		.num_sge = 1,
		.opcode = opcodes[operation],
		.send_flags = IBV_SEND_SIGNALED,
		.wr.rdma = { peer->address + (operation == READ ? source : target), peer->rkey },
	};

	must(!ibv_post_send(end->qp, &wr, &refused));
	expect_completion(end, end->send_cq, operation, IBV_WC_SUCCESS);
}

void exchange(struct endpoint *end)
{
	struct ibv_sge inbox = message_at(end, target_of(SEND));
	struct ibv_recv_wr *refused, receive = { .wr_id = SEND, .sg_list = &inbox, .num_sge = 1 };

	create_queues(end, (struct shape){});

	struct peer peer = introduce(end);

	for (end->used = 0; end->used < REGION; end->used++)
		end->memory[end->used] = end->expected[end->used] = pattern(end->port.lid, end->used);
	for (enum operation operation = 0; operation < OPERATIONS; operation++)
		for (uint32_t i = 0; i < LENGTH; i++)
			end->expected[target_of(operation) + i] =
				pattern(peer.lid, source_of(operation) + i);
	connect_to(end, &peer);
	must(!ibv_post_recv(end->qp, &receive, &refused));
	barrier("ready");

	for (enum operation operation = 0; operation < OPERATIONS; operation++)
		request(end, &peer, operation);
	expect_equal(expect_completion(end, end->recv_cq, SEND, IBV_WC_SUCCESS).byte_len, LENGTH);
	verify_memory(end);
	barrier("verified");
	destroy_queues(end);
}
