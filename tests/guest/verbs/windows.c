/* Type 2 memory windows. The responder binds them, and the requester uses them. */
#include "suite.h"

enum {
	START = 1000,
	LENGTH = 5000,
	READ_AND_WRITE = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
};

struct window {
	struct connection from_owner;
	uintptr_t memory;
	/* All the owner's memory, with no remote right: only the window lets a peer in. */
	struct ibv_mr *mr;
	struct ibv_mw *mw;
	uint32_t key;
};

static struct window window_open(struct connection *link, int region_access)
{
	struct endpoint *owner = link->responder;
	struct window window = { .from_owner = reversed(link), .memory = (uintptr_t)owner->memory };

	must(window.mr = ibv_reg_mr(owner->pd, owner->memory, MEMORY,
				    IBV_ACCESS_LOCAL_WRITE | region_access));
	must(window.mw = ibv_alloc_mw(owner->pd, IBV_MW_TYPE_2));
	window.key = window.mw->rkey;
	return window;
}

static void window_close(struct window *window)
{
	must(!ibv_dealloc_mw(window->mw));
	must(!ibv_dereg_mr(window->mr));
}

static void run_locally(struct window *window, struct request request)
{
	request.flags = IBV_SEND_SIGNALED;
	request.key = window->key;
	post_requests(&window->from_owner, &request, 1);
	check_requests(&window->from_owner, &request, 1);
}

/* Binds under a new key. */
static void bind_at(struct window *window, size_t start, int access, enum ibv_wc_status outcome)
{
	struct request request = {
		.opcode = IBV_WR_BIND_MW,
		.window = window->mw,
		.region = window->mr,
		.local = { 1, { { .addr = window->memory + start, .length = LENGTH } } },
		.access = access,
		.outcome = outcome,
	};

	window->key = ibv_inc_rkey(window->key);
	run_locally(window, request);
}

static struct window bound_window(struct connection *link, int access)
{
	struct window window = window_open(link, IBV_ACCESS_MW_BIND);

	bind_at(&window, START, access, IBV_WC_SUCCESS);
	return window;
}

static void invalidate(struct window *window)
{
	run_locally(window, (struct request){ .opcode = IBV_WR_LOCAL_INV });
}

/* Reads or writes `length` bytes that begin `offset` into the window. */
static void use(struct connection *link, const struct window *window, enum ibv_wr_opcode opcode,
		int offset, uint32_t length, enum ibv_wc_status outcome)
{
	/* Puts the window and its surroundings under watch. */
	take_buffer(link->responder, 2 * START + LENGTH, 0);

	struct request request = make_request(link, opcode, length, 0, 0);

	request.remote.sge[0].addr = window->memory + START + offset;
	request.key = window->key;
	request.outcome = outcome;
	transfer_one(link, request);
}

static void expect_open(struct connection *link, const struct window *window)
{
	use(link, window, IBV_WR_RDMA_WRITE, 0, LENGTH, IBV_WC_SUCCESS);
	use(link, window, IBV_WR_RDMA_READ, 0, LENGTH, IBV_WC_SUCCESS);
	use(link, window, IBV_WR_RDMA_WRITE, LENGTH - 1, 1, IBV_WC_SUCCESS);
}

static void expect_shut(struct connection *link, const struct window *window)
{
	use(link, window, IBV_WR_RDMA_WRITE, 0, 1, IBV_WC_REM_ACCESS_ERR);
}

static void before_the_start(struct connection *link)
{
	struct window window = bound_window(link, READ_AND_WRITE);

	expect_open(link, &window);
	use(link, &window, IBV_WR_RDMA_WRITE, -1, 2, IBV_WC_REM_ACCESS_ERR);
	window_close(&window);
}

static void past_the_end(struct connection *link)
{
	struct window window = bound_window(link, READ_AND_WRITE);

	use(link, &window, IBV_WR_RDMA_READ, LENGTH - 1, 2, IBV_WC_REM_ACCESS_ERR);
	window_close(&window);
}

static void without_the_right(struct connection *link)
{
	struct window window = bound_window(link, IBV_ACCESS_REMOTE_READ);

	use(link, &window, IBV_WR_RDMA_READ, 0, LENGTH, IBV_WC_SUCCESS);
	expect_shut(link, &window);
	window_close(&window);
}

static void from_another_qp(struct connection *link)
{
	struct window window = bound_window(link, READ_AND_WRITE);
	/* The same domains and memory, with queues of their own. */
	struct endpoint requester = *link->requester, responder = *link->responder;
	struct connection other = { &requester, &responder, link->shape };

	connection_open(&other);
	expect_shut(&other, &window);
	connection_close(&other);
	expect_open(link, &window);
	window_close(&window);
}

static void invalidate_by_send(struct connection *link, const struct window *window)
{
	struct request request = make_request(link, IBV_WR_SEND_WITH_INV, 3000, 0, 0);

	request.key = window->key;
	transfer_one(link, request);
}

static void invalidated_locally(struct connection *link)
{
	struct window window = bound_window(link, READ_AND_WRITE);

	expect_open(link, &window);
	invalidate(&window);
	expect_shut(link, &window);
	window_close(&window);
}

static void invalidated_remotely(struct connection *link)
{
	struct window window = bound_window(link, READ_AND_WRITE);

	expect_open(link, &window);
	invalidate_by_send(link, &window);
	expect_shut(link, &window);
	window_close(&window);
}

static void bound_again(struct connection *link)
{
	struct window window = bound_window(link, READ_AND_WRITE);

	invalidate(&window);
	bind_at(&window, START, READ_AND_WRITE, IBV_WC_SUCCESS);
	expect_open(link, &window);

	struct window stale = window;

	invalidate_by_send(link, &window);
	bind_at(&window, START, READ_AND_WRITE, IBV_WC_SUCCESS);
	expect_open(link, &window);
	expect_shut(link, &stale);
	window_close(&window);
}

static void expect_bind_error(struct window window, size_t start)
{
	bind_at(&window, start, READ_AND_WRITE, IBV_WC_MW_BIND_ERR);
	expect_equal(state_of(window.from_owner.requester), IBV_QPS_ERR);
	window_close(&window);
}

static void bind_without_the_right(struct connection *link)
{
	expect_bind_error(window_open(link, 0), START);
}

static void bind_past_the_region(struct connection *link)
{
	expect_bind_error(window_open(link, IBV_ACCESS_MW_BIND), MEMORY - LENGTH + 1);
}

static void bind_twice(struct connection *link)
{
	expect_bind_error(bound_window(link, READ_AND_WRITE), START);
}

const struct test_case window_cases[] = {
	{ "access inside a window, and before it", before_the_start, {} },
	{ "access past a window", past_the_end, {} },
	{ "access without the right", without_the_right, {} },
	{ "access from another QP", from_another_qp, {} },
	{ "local invalidate", invalidated_locally, {} },
	{ "send with invalidate", invalidated_remotely, {} },
	{ "binding again", bound_again, {} },
	{ "a bind to a region that allows none", bind_without_the_right, {} },
	{ "a bind past the region", bind_past_the_region, {} },
	{ "a bind of a bound window", bind_twice, {} },
	{},
};
