/* Waiting for completions and events, and for their absence. */
#pragma once

#include "endpoint.h"

/* The next completion, whatever its status. */
struct ibv_wc await_completion(struct endpoint *end, struct ibv_cq *cq);
/* The next completion, which must be the QP's and have this id and status. */
struct ibv_wc expect_completion(struct endpoint *end, struct ibv_cq *cq, uint64_t id,
				enum ibv_wc_status status);

/* The next asynchronous event, already acknowledged. */
struct ibv_async_event await_event(struct endpoint *end);
/* The next asynchronous event must have this type, and be about this QP, CQ or SRQ. */
void expect_event(struct endpoint *end, enum ibv_event_type type, const void *object);

/* The next notification on the completion channel must be from `cq`. */
void expect_notification(struct endpoint *end, struct ibv_cq *cq);

/* For a while, there must be no event, notification or completion. */
void expect_silence(struct endpoint *end);
