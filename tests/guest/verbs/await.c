#include "await.h"

#include <inttypes.h>
#include <poll.h>
#include <time.h>

enum { MAX_WAIT_SECONDS = 20, SILENCE_MS = 100 };

static const char *kind_of(struct endpoint *end, struct ibv_cq *cq)
{
	return cq == end->send_cq ? "request" : "receive";
}

struct ibv_wc await_completion(struct endpoint *end, struct ibv_cq *cq)
{
	time_t deadline = time(NULL) + MAX_WAIT_SECONDS;
	struct ibv_wc wc;
	int polled;

	while (!(polled = ibv_poll_cq(cq, 1, &wc)))
		require(time(NULL) < deadline, "%s: a %s did not complete", end->name,
			kind_of(end, cq));
	require(polled == 1, "%s: ibv_poll_cq returned %d", end->name, polled);
	return wc;
}

struct ibv_wc expect_completion(struct endpoint *end, struct ibv_cq *cq, uint64_t id,
				enum ibv_wc_status status)
{
	struct ibv_wc wc = await_completion(end, cq);

	require(wc.wr_id == id && wc.status == status,
		"%s: %s %" PRIu64 " ended with \"%s\"; expected %" PRIu64 " with \"%s\"", end->name,
		kind_of(end, cq), wc.wr_id, ibv_wc_status_str(wc.status), id,
		ibv_wc_status_str(status));
	expect_equal(wc.qp_num, end->qp->qp_num);
	return wc;
}

static bool is_readable_within(int fd, int milliseconds)
{
	int ready = poll(&(struct pollfd){ .fd = fd, .events = POLLIN }, 1, milliseconds);

	must(ready >= 0);
	return ready;
}

struct ibv_async_event await_event(struct endpoint *end)
{
	struct ibv_async_event event;

	require(is_readable_within(end->context->async_fd, MAX_WAIT_SECONDS * 1000),
		"%s: no asynchronous event came", end->name);
	must(!ibv_get_async_event(end->context, &event));
	ibv_ack_async_event(&event);
	return event;
}

void expect_event(struct endpoint *end, enum ibv_event_type type, const void *object)
{
	struct ibv_async_event event = await_event(end);

	require(event.event_type == type, "%s: the event was \"%s\", not \"%s\"", end->name,
		ibv_event_type_str(event.event_type), ibv_event_type_str(type));
	/* The three kinds of pointer share a union. */
	require(event.element.qp == object, "%s: \"%s\" was about another object", end->name,
		ibv_event_type_str(type));
}

void expect_notification(struct endpoint *end, struct ibv_cq *cq)
{
	struct ibv_cq *source;
	void *context;

	require(is_readable_within(end->channel->fd, MAX_WAIT_SECONDS * 1000),
		"%s: no completion event came", end->name);
	must(!ibv_get_cq_event(end->channel, &source, &context));
	ibv_ack_cq_events(source, 1);
	require(source == cq, "%s: the completion event was from another CQ", end->name);
}

void expect_silence(struct endpoint *end)
{
	struct ibv_wc wc;

	require(!is_readable_within(end->context->async_fd, SILENCE_MS),
		"%s: an unexpected event, \"%s\"", end->name,
		ibv_event_type_str(await_event(end).event_type));
	require(!is_readable_within(end->channel->fd, 0), "%s: an unexpected completion event",
		end->name);
	require(!ibv_poll_cq(end->send_cq, 1, &wc) && !ibv_poll_cq(end->recv_cq, 1, &wc),
		"%s: an unexpected completion, with \"%s\"", end->name, ibv_wc_status_str(wc.status));
}
