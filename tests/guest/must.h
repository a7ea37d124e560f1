#pragma once

#include <err.h>

/* Stops at a call that fails, naming it. */
#define must(succeeded)                                                      \
	do {                                                                 \
		if (!(succeeded))                                            \
			err(1, "%s:%d: %s", __func__, __LINE__, #succeeded); \
	} while (0)
