/* The tour's only source of chance. */
#include "tour.h"

static uint64_t state;

void seed_random(uint64_t seed)
{
	state = seed * 0x9e3779b97f4a7c15u;
}

uint32_t below(uint32_t end)
{
	state = state * 6364136223846793005u + 1442695040888963407u;
	return (state >> 32) * end >> 32;
}

bool one_in(uint32_t count)
{
	return !below(count);
}

void *any_place(void *places, size_t count, size_t size, bool is_taken)
{
	void *chosen = NULL;
	uint32_t seen = 0;

	for (char *place = places; count--; place += size)
		if ((*(int *)place != 0) == is_taken && one_in(++seen))
			chosen = place;
	return chosen;
}
