/* Work requests as data: posting them, and checking all that they must and must not do. */
#pragma once

#include "connection.h"

enum { MAX_REQUESTS = 1024 };

struct buffers {
	int count;
	struct ibv_sge sge[MAX_SGE];
};

struct request {
	uint64_t id;
	enum ibv_wr_opcode opcode;
	unsigned int flags;
	struct buffers local; /* the requester's */
	struct buffers remote; /* the responder's: a receive's list, or one RDMA target */
	uint32_t key; /* the R_Key to use or to invalidate, or a datagram's Q_Key */
	uint64_t compare_add, swap; /* an atomic's operands */
	/* A bind opens `window` onto the `local` part of `region`, under `key`. */
	struct ibv_mw *window;
	struct ibv_mr *region;
	unsigned int access;
	enum ibv_wc_status outcome; /* a request that fails must change no memory */
	bool is_dropped; /* it succeeds, but the responder must ignore it */
};

/* A signalled request with one buffer at each end. */
struct request make_request(struct connection *link, enum ibv_wr_opcode opcode, uint32_t length,
			    uint32_t local_offset, uint32_t remote_offset);

/* Makes `count` sends, notes their effects and posts their receives, but not the sends. */
void prepare_sends(struct connection *link, struct request *requests, size_t count);

/*
 * Posts the receives that the requests need as one list, and the requests as another. Then checks
 * every completion, in order, and the memory of both ends. The last request must be signalled.
 */
void transfer(struct connection *link, struct request *requests, size_t count);
void transfer_one(struct connection *link, struct request request);

/* The steps of `transfer`, in order, for a case that acts between them. */
void expect_effects(struct connection *link, const struct request *requests, size_t count);
void post_receives(struct connection *link, struct request *requests, size_t count);
void post_requests(struct connection *link, struct request *requests, size_t count);
void check_requests(struct connection *link, const struct request *requests, size_t count);
/* Returns the last completion. */
struct ibv_wc check_receives(struct connection *link, const struct request *requests, size_t count);
void check_memory(struct connection *link);

/* The three checks together. */
void check_transfer(struct connection *link, const struct request *requests, size_t count);

/* What was posted last, for the message of a failure. */
extern char last_posted[];
