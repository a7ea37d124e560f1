/* Making queues, and taking QPs through their states. */
#pragma once

#include "endpoint.h"

enum {
	MAX_SGE = 6,
	MAX_INLINE = 128,
	READS_IN_FLIGHT = 4,
	QKEY = 0x1badcafe,
	/* Close to the end of the 24-bit range, so that every connection wraps it. */
	FIRST_PSN = 0xfffffd,
};

/* What both ends' queues are like. A field that is zero has its default. */
struct shape {
	enum ibv_qp_type type; /* RC */
	uint32_t depth; /* 16 */
	uint32_t cq_depth; /* the same as `depth` */
	enum ibv_mtu mtu; /* 1024, and never more than the port's */
	bool uses_srq;
	uint8_t rnr_retries;
};

struct connection {
	struct endpoint *requester, *responder;
	struct shape shape;
};

/* Gives both ends new queues, ready to send to each other. */
void connection_open(struct connection *link);
/* Destroys the queues, which must hold no completion. */
void connection_close(struct connection *link);

/* The same connection, used in the other direction. */
struct connection reversed(const struct connection *link);
/* Takes both QPs from reset to ready to send. */
void connect_both(struct connection *link);

void create_queues(struct endpoint *end, struct shape shape);
void destroy_queues(struct endpoint *end);

/* All the attributes with which `end` would connect to `peer`. */
struct ibv_qp_attr attributes_for(const struct endpoint *end, const struct endpoint *peer,
				  struct shape shape);
/* Takes a QP from reset through each state up to `last`. */
void bring_up(struct ibv_qp *qp, struct ibv_qp_attr attr, enum ibv_qp_state last);
/* Makes a change of state that needs no attribute. */
void move_to(struct endpoint *end, enum ibv_qp_state state);
/* Moves to SQD, and asks for the event that says when the send queue has drained. */
void start_draining(struct ibv_qp *qp);

struct ibv_qp_attr query(struct endpoint *end);
enum ibv_qp_state state_of(struct endpoint *end);
