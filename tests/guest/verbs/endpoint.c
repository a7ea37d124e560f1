#include "endpoint.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

enum {
	PAGE = 4096,
	CACHE_LINE = 64,
	GUARD = 64,
	/* On Ethernet, GID 0 is link-local and GID 1 is the interface's first address. */
	ROCE_GID_INDEX = 1,
};

struct ibv_context *open_device(const char *name)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context = NULL;

	for (size_t i = 0; devices && devices[i]; i++)
		if (!strcmp(ibv_get_device_name(devices[i]), name))
			context = ibv_open_device(devices[i]);
	require(context, "cannot open %s; ibv_devices lists the names", name);
	ibv_free_device_list(devices);
	return context;
}

void endpoint_open(struct endpoint *end, const char *name)
{
	*end = (struct endpoint){ .name = name, .context = open_device(name) };
	must(!ibv_query_port(end->context, PORT, &end->port));
	require(end->port.state == IBV_PORT_ACTIVE, "%s: port %d is not active", name, PORT);
	end->gid_index = end->port.link_layer == IBV_LINK_LAYER_ETHERNET ? ROCE_GID_INDEX : 0;
	must(!ibv_query_gid(end->context, PORT, end->gid_index, &end->gid));
	must(end->channel = ibv_create_comp_channel(end->context));

	must(end->memory = aligned_alloc(PAGE, MEMORY));
	must(end->expected = calloc(1, MEMORY));
	memset(end->memory, 0, MEMORY);
	must(end->pd = ibv_alloc_pd(end->context));
	must(end->mr = ibv_reg_mr(end->pd, end->memory, MEMORY, ALL_ACCESS));
	must(end->grh_mr = ibv_reg_mr(end->pd, &end->grh, sizeof(end->grh), IBV_ACCESS_LOCAL_WRITE));
}

void endpoint_close(struct endpoint *end)
{
	require(!memcmp(end->memory, end->expected, MEMORY),
		"%s: memory changed outside every buffer and guard", end->name);
	must(!ibv_dereg_mr(end->grh_mr));
	must(!ibv_dereg_mr(end->mr));
	must(!ibv_dealloc_pd(end->pd));
	must(!ibv_destroy_comp_channel(end->channel));
	must(!ibv_close_device(end->context));
	free(end->expected);
	free(end->memory);
}

/* A stream that does not repeat within a run, so bytes from a wrong place or time show. */
static uint64_t next_pattern(void)
{
	static uint64_t state = 1;

	state = state * 6364136223846793005u + 1442695040888963407u;
	return state ^ (state >> 32);
}

struct ibv_sge take_buffer(struct endpoint *end, uint32_t length, uint32_t offset)
{
	size_t start = end->used + GUARD + offset;
	size_t stop = roundup(start + length + GUARD, CACHE_LINE);

	require(stop <= MEMORY, "%s: the case needs more than %d bytes at once", end->name, MEMORY);
	for (; end->used < stop; end->used += sizeof(uint64_t)) {
		uint64_t pattern = next_pattern();

		memcpy(end->memory + end->used, &pattern, sizeof(pattern));
		memcpy(end->expected + end->used, &pattern, sizeof(pattern));
	}
	return (struct ibv_sge){ (uintptr_t)(end->memory + start), length, end->mr->lkey };
}

uint8_t *expected_bytes(struct endpoint *end, struct ibv_sge buffer)
{
	return end->expected + (buffer.addr - (uintptr_t)end->memory);
}

void verify_memory(struct endpoint *end)
{
	for (size_t i = 0; i < end->used; i++)
		require(end->memory[i] == end->expected[i],
			"%s: byte %zu of the region is %#04x, not %#04x", end->name, i,
			end->memory[i], end->expected[i]);
	end->used = 0;
}

void abandon_memory(struct endpoint *end)
{
	memcpy(end->expected, end->memory, end->used);
	end->used = 0;
}
