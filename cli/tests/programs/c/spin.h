/* A random delay, for tests that race a waiter. */
#pragma once

#include <stdlib.h>
#include <time.h>

static long nanoseconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000000 + now.tv_nsec;
}

/* From no time to more than a seeded card puts anything off, each magnitude as likely. */
static void spin(void)
{
	for (long end = nanoseconds() + random() % (1 << random() % 19); nanoseconds() < end;)
		;
}
