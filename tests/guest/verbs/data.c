/* RC sends, writes and reads: sizes, lists and rings. */
#include "suite.h"

#include <pthread.h>
#include <stdatomic.h>

static const enum ibv_wr_opcode opcodes[] = {
	IBV_WR_SEND,	      IBV_WR_RDMA_WRITE,	  IBV_WR_RDMA_READ,
	IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE_WITH_IMM,
};

static struct request list[MAX_REQUESTS];

/* Fills `list` with every operation in turn, at lengths and offsets that vary with `seed`. */
static void make_mixed_list(struct connection *link, size_t count, uint32_t seed)
{
	for (size_t i = 0; i < count; i++, seed++)
		list[i] = make_request(link, opcodes[seed % COUNT(opcodes)], 1 + seed * 37 % 700,
				       seed % 7, seed % 11);
}

/* Each size with each operation, aligned and not. The sizes lie around every MTU and the page. */
static void sizes(struct connection *link)
{
	static const uint32_t lengths[] = {
		1,    2,    3,	  4,	5,    63,   64,	  255,	256,  257,  511,   513,
		1023, 1024, 1025, 2047, 2048, 2049, 4095, 4096, 4097, 8192, 12289, 65537,
	};

	for (size_t i = 0; i < COUNT(lengths); i++) {
		for (size_t op = 0; op < COUNT(opcodes); op++) {
			transfer_one(link, make_request(link, opcodes[op], lengths[i], 0, 0));
			transfer_one(link, make_request(link, opcodes[op], lengths[i], 1 + i, 4031));
		}
	}
}

static void large(struct connection *link)
{
	static const enum ibv_wr_opcode plain[] = { IBV_WR_SEND, IBV_WR_RDMA_WRITE,
						    IBV_WR_RDMA_READ };

	for (size_t op = 0; op < COUNT(plain); op++) {
		transfer_one(link, make_request(link, plain[op], 1 << 20, 0, 0));
		transfer_one(link, make_request(link, plain[op], (1 << 20) + 4099, 13, 3001));
	}
}

/* Takes the pieces in reverse, so that list order is not address order. */
static struct buffers take_pieces(struct endpoint *end, const uint32_t lengths[MAX_SGE])
{
	struct buffers pieces = { .count = MAX_SGE };

	for (int i = MAX_SGE; i--;)
		pieces.sge[i] = take_buffer(end, lengths[i], 3 * i);
	return pieces;
}

static void scatter_gather(struct connection *link)
{
	enum { LENGTH = 12000 };
	static const uint32_t local[MAX_SGE] = { 1, 2047, 4099, 7, 5845, 1 };
	/* Cut elsewhere, and longer than the message: it ends within the fifth piece. */
	static const uint32_t remote[MAX_SGE] = { 3000, 1, 1095, 6001, 4000, 64 };

	for (size_t op = 0; op < COUNT(opcodes); op++) {
		struct request request = make_request(link, opcodes[op], LENGTH, 0, 5);

		request.local = take_pieces(link->requester, local);
		if (opcodes[op] == IBV_WR_SEND || opcodes[op] == IBV_WR_SEND_WITH_IMM)
			request.remote = take_pieces(link->responder, remote);
		transfer_one(link, request);
	}
}

static void transfer_inline(struct connection *link, struct request request)
{
	request.flags |= IBV_SEND_INLINE;
	/* Inline data needs no key, so this fails unless the data is in the request itself. */
	for (int i = 0; i < request.local.count; i++)
		request.local.sge[i].lkey = 0;
	transfer_one(link, request);
}

static void inline_data(struct connection *link)
{
	static const uint32_t pieces[MAX_SGE] = { 1, 40, 3, 61, 2, MAX_INLINE - 107 };

	for (size_t op = 0; op < COUNT(opcodes); op++) {
		if (opcodes[op] == IBV_WR_RDMA_READ)
			continue;
		for (uint32_t length = 1; length <= MAX_INLINE; length++)
			transfer_inline(link, make_request(link, opcodes[op], length, 1, 2));

		struct request gathered = make_request(link, opcodes[op], MAX_INLINE, 0, 0);

		gathered.local = take_pieces(link->requester, pieces);
		transfer_inline(link, gathered);
	}
}

/* Several times the queue's depth, so one completion must free the entries before it too. */
static void unsignalled(struct connection *link)
{
	enum { LIST = 14, SIGNAL_EVERY = 7 };

	for (uint32_t round = 0; round < 10; round++) {
		make_mixed_list(link, LIST, round);
		for (size_t i = 0; i < LIST; i++)
			if ((i + 1) % SIGNAL_EVERY)
				list[i].flags = 0;
		transfer(link, list, LIST);
	}
}

/* An InfiniHost doorbell counts at most 255 requests. Both queues get more than that here. */
static void long_list(struct connection *link)
{
	make_mixed_list(link, 600, 0);
	transfer(link, list, 600);
}

/* Lists of every length up to a full queue, which meet the ring's end at every position. */
static void ring_wrap(struct connection *link)
{
	for (uint32_t round = 0; round < 128; round++) {
		size_t count = 1 + (round + round / 8) % 8;

		make_mixed_list(link, count, round);
		transfer(link, list, count);
	}
}

/* Both families count the entries of a work queue in 16 bits. */
static void counter_wrap(struct connection *link)
{
	enum { LIST = 500 };

	for (uint32_t posted = 0; posted <= UINT16_MAX + LIST; posted += LIST) {
		for (size_t i = 0; i < LIST; i++)
			list[i] = make_request(link, IBV_WR_SEND, 8, 0, 0);
		transfer(link, list, LIST);
	}
}

struct race {
	volatile uint64_t *source, *target;
	atomic_bool is_over;
	unsigned long torn;
};

/* Keeps every byte of the source alike, and counts how often those of the target are not. */
static void *use_words(void *argument)
{
	struct race *race = argument;

	while (!race->is_over) {
		uint64_t seen = *race->target;

		race->torn += seen && ~seen;
		*race->source = ~*race->source;
	}
	return NULL;
}

static void move_word(struct connection *link, enum ibv_wr_opcode opcode)
{
	enum { LIST = 500, ROUNDS = 4 };
	struct request request = make_request(link, opcode, sizeof(uint64_t), 0, 0);
	uint64_t *local = (void *)request.local.sge->addr, *remote = (void *)request.remote.sge->addr;
	bool is_read = opcode == IBV_WR_RDMA_READ;
	struct race race = { .source = is_read ? remote : local, .target = is_read ? local : remote };
	pthread_t thread;

	*local = *remote = 0;
	for (size_t i = 0; i < LIST; i++) {
		list[i] = request;
		list[i].flags = i + 1 < LIST ? 0 : IBV_SEND_SIGNALED;
	}
	must(!pthread_create(&thread, NULL, use_words, &race));
	for (int round = 0; round < ROUNDS; round++) {
		post_requests(link, list, LIST);
		expect_completion(link->requester, link->requester->send_cq, request.id,
				  IBV_WC_SUCCESS);
	}
	race.is_over = true;
	must(!pthread_join(thread, NULL));
	expect_equal(race.torn, 0);
	abandon_memory(link->requester);
	abandon_memory(link->responder);
}

static void word_in_use(struct connection *link)
{
	move_word(link, IBV_WR_RDMA_WRITE);
	move_word(link, IBV_WR_RDMA_READ);
}

static void wrong_rkey(struct connection *link, enum ibv_wr_opcode opcode)
{
	list[0] = make_request(link, IBV_WR_SEND, 100, 0, 0);
	list[1] = make_request(link, opcode, 100, 0, 0);
	list[1].key ^= 0xff; /* the same region, but not its key */
	list[1].outcome = IBV_WC_REM_ACCESS_ERR;
	list[2] = make_request(link, IBV_WR_RDMA_WRITE, 100, 0, 0);
	list[2].flags = 0;
	list[2].outcome = IBV_WC_WR_FLUSH_ERR;
	list[3] = make_request(link, IBV_WR_SEND, 100, 0, 0);
	list[3].outcome = IBV_WC_WR_FLUSH_ERR;
	transfer(link, list, 4);

	expect_equal(state_of(link->requester), IBV_QPS_ERR);
	expect_equal(state_of(link->responder), IBV_QPS_ERR);

	/* A request posted now is flushed too. Not a send: a late receive rings no doorbell. */
	list[0] = make_request(link, IBV_WR_RDMA_WRITE, 100, 0, 0);
	list[0].outcome = IBV_WC_WR_FLUSH_ERR;
	transfer(link, list, 1);
}

static void write_with_wrong_rkey(struct connection *link)
{
	wrong_rkey(link, IBV_WR_RDMA_WRITE);
}

static void read_with_wrong_rkey(struct connection *link)
{
	wrong_rkey(link, IBV_WR_RDMA_READ);
}

const struct test_case data_cases[] = {
	{ "sizes", sizes, { .mtu = IBV_MTU_4096 } },
	{ "sizes at the smallest MTU", sizes, { .mtu = IBV_MTU_256 } },
	{ "large messages", large, { .mtu = IBV_MTU_4096 } },
	{ "scatter and gather", scatter_gather, {} },
	{ "inline data", inline_data, {} },
	{ "unsignalled requests", unsignalled, {} },
	{ "a long list", long_list, { .depth = 600, .mtu = IBV_MTU_512 } },
	{ "ring wrap-around", ring_wrap, { .depth = 8, .mtu = IBV_MTU_512 } },
	{ "counter wrap-around", counter_wrap, { .depth = 512 } },
	{ "a word that another thread uses", word_in_use, { .depth = 512 } },
	{ "a write with a wrong R_Key", write_with_wrong_rkey, {} },
	{ "a read with a wrong R_Key", read_with_wrong_rkey, {} },
	{},
};
