/* Takes the tour of each seed in a range. */
#include "tour.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { STEPS = 160, TEARDOWN_STEPS = 50 };

struct tour tour;

struct step {
	void (*take)(void);
	uint32_t weight;
};

static const struct step steps[] = {
	{ alloc_pd, 1 },     { dealloc_pd, 1 },   { reg_mr, 4 },     { dereg_mr, 2 },
	{ create_ah, 3 },    { destroy_ah, 1 },   { create_cq, 3 },  { resize_cq, 2 },
	{ modify_cq, 1 },    { destroy_cq, 1 },   { create_srq, 2 }, { modify_srq, 1 },
	{ query_srq, 1 },    { destroy_srq, 1 },  { create_qp, 9 },  { destroy_qp, 4 },
	{ attach_mcast, 5 }, { detach_mcast, 3 }, { modify_qp, 20 }, { query_qp, 3 },
	{ post_send, 6 },    { post_recv, 4 },    { poll_cq, 4 },    { post_srq_recv, 2 },
	{ converse, 12 },
};

static const struct step teardown[] = {
	{ dealloc_pd, 2 },  { dereg_mr, 3 },   { destroy_ah, 2 },   { destroy_cq, 3 },
	{ destroy_srq, 2 }, { destroy_qp, 5 }, { detach_mcast, 3 }, { poll_cq, 2 },
};

static void wander(const struct step *choices, size_t count, uint32_t length)
{
	uint32_t total = 0;

	for (size_t i = 0; i < count; i++)
		total += choices[i].weight;
	while (length--) {
		const struct step *step = choices;

		for (uint32_t roll = below(total); roll >= step->weight; step++)
			roll -= step->weight;
		step->take();
	}
}

static void take_tour(struct ibv_device *device, uint64_t seed)
{
	struct ibv_port_attr about;

	seed_random(seed);
	tour = (struct tour){};
	must(tour.context = ibv_open_device(device));
	must(!ibv_query_device(tour.context, &tour.card));
	for (int port = 1; port <= tour.card.phys_port_cnt; port++) {
		must(!ibv_query_port(tour.context, port, &about));
		must(!ibv_query_gid(tour.context, port, 0, &tour.ports[port].gid));
		tour.ports[port].lid = about.lid;
	}

	open_transcript(seed);
	alloc_pd();
	reg_mr();
	create_cq();
	wander(steps, COUNT(steps), STEPS);
	tour.is_ending = true;
	wander(teardown, COUNT(teardown), TEARDOWN_STEPS);
	close_transcript();
	/* This destroys whatever is left. */
	must(!ibv_close_device(tour.context));
	say("end\n");
}

static void map_memory(void)
{
	const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
	uint8_t *memory = mmap((void *)MEMORY, BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);

	must(memory == (void *)MEMORY);
	for (int i = 0; i < BYTES; i++)
		memory[i] = i % 251;
}

int main(int argc, char **argv)
{
	struct ibv_device **device;

	if (argc != 4)
		errx(2, "usage: verbs-tour DEVICE FIRST_SEED END");
	must(device = ibv_get_device_list(NULL));
	while (*device && strcmp(ibv_get_device_name(*device), argv[1]))
		device++;
	if (!*device)
		errx(2, "there is no %s; ibv_devices lists the names", argv[1]);

	map_memory();
	take_over_stdout();
	for (uint64_t seed = strtoull(argv[2], NULL, 10); seed < strtoull(argv[3], NULL, 10); seed++)
		take_tour(*device, seed);
	return 0;
}
