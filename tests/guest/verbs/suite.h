/* What `main.c` runs. A suite is a list of cases that ends with an empty one. */
#pragma once

#include "await.h"
#include "transfer.h"

struct test_case {
	const char *name;
	void (*run)(struct connection *link);
	struct shape shape;
};

extern const struct test_case data_cases[], transport_cases[], queue_cases[], state_cases[],
	window_cases[];

/* Provokes the error that each case names, and prints what both ends saw. */
void provoke_errors(struct endpoint ends[2], char **cases);

/* Uses every object, change of state and opcode, for the comparison with our driver. */
void tour(const char *device);
/* Sends a MAD of each kind from port 1. One has this GRH. */
void send_mads(const char *device, uint16_t sm_lid, struct ibv_global_route grh);

/* Moves data to and from a peer in another process, which talks on stdin and stdout. */
void exchange(struct endpoint *end);
