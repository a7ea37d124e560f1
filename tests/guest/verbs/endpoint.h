/* One end of a connection: a device, its registered memory, and its queues. */
#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdint.h>

#include "../must.h"

#define require(condition, ...)               \
	do {                                  \
		if (!(condition))             \
			errx(1, __VA_ARGS__); \
	} while (0)

#define expect_equal(actual, expected)                                                        \
	do {                                                                                  \
		unsigned long long is = (actual), wanted = (expected);                        \
		require(is == wanted, "%s:%d: %s is %#llx, not %#llx", __func__, __LINE__,    \
			#actual, is, wanted);                                                 \
	} while (0)

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

enum {
	PORT = 1,
	MEMORY = 2 << 20,
	REMOTE_ACCESS = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC,
	ALL_ACCESS = IBV_ACCESS_LOCAL_WRITE | REMOTE_ACCESS,
};

struct endpoint {
	const char *name;
	struct ibv_context *context;
	struct ibv_comp_channel *channel;
	struct ibv_port_attr port;
	union ibv_gid gid;
	uint8_t gid_index;
	struct ibv_pd *pd;
	struct ibv_mr *mr;

	uint8_t *memory; /* what the card reads and writes */
	uint8_t *expected; /* what `memory` must hold once all work is complete */
	size_t used; /* how much of both is handed out */

	/* Where every datagram's first 40 bytes go, which are undefined unless it has a GRH. */
	struct ibv_grh grh;
	struct ibv_mr *grh_mr;

	struct ibv_cq *send_cq, *recv_cq;
	struct ibv_srq *srq;
	struct ibv_qp *qp;
	struct ibv_ah *ah; /* UD: the way to the peer */
};

struct ibv_context *open_device(const char *name);
void endpoint_open(struct endpoint *end, const char *name);
void endpoint_close(struct endpoint *end);

/* Hands out `length` bytes that start `offset` past a cache line, with guard bytes around. */
struct ibv_sge take_buffer(struct endpoint *end, uint32_t length, uint32_t offset);

/* Where `expected` holds the bytes of this buffer. */
uint8_t *expected_bytes(struct endpoint *end, struct ibv_sge buffer);

/* Compares every buffer and guard with `expected`, then takes all buffers back. */
void verify_memory(struct endpoint *end);

/* Takes all buffers back after a failure that leaves their contents undefined. */
void abandon_memory(struct endpoint *end);
