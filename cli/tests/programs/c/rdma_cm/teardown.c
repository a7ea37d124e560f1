/* A teardown of few ids and of four times as many, whose instructions callgrind counts. */

#include "ids.h"

enum { FEW = 100, MANY = 4 * FEW };

/* Callgrind knows this function by name. */
__attribute__((noinline)) void counted(struct rdma_cm_id **ids, int count)
{
	while (count--)
		OK(rdma_destroy_id(ids[count]));
}

static void ids_with_unread_events(int count)
{
	struct rdma_cm_id *ids[MANY];

	for (int i = 0; i < count; i++) {
		OK(rdma_create_id(channel, &ids[i], NULL, RDMA_PS_TCP));
		OK(rdma_resolve_addr(ids[i], NULL, here(AF_INET, 1), MAX_WAIT_MS));
		expect(ids[i], RDMA_CM_EVENT_ADDR_RESOLVED);
	}
	for (int i = 0; i < count; i++)
		OK(rdma_resolve_route(ids[i], MAX_WAIT_MS));
	CHECK(is_readable(channel, MAX_WAIT_MS));
	counted(ids, count);
	CHECK(!is_readable(channel, 0));
}

void tear_down(void)
{
	puts("counting ids_with_unread_events");
	ids_with_unread_events(FEW);
	ids_with_unread_events(MANY);
}
