/*
 * Drives RDMA devices through libibverbs, and checks every byte, completion and event, which the
 * stock programs do not. Each case of a suite runs in both directions, on new queues.
 */
#include "suite.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char usage[] = "usage: verbs-check SUITE DEVICE DEVICE [CASE_TO_LEAVE_OUT]...\n"
			    "       verbs-check errors DEVICE DEVICE CASE...\n"
			    "       verbs-check exchange DEVICE\n"
			    "       verbs-check tour DEVICE\n"
			    "SUITE is data, transports, queues, states or windows";

static const struct {
	const char *name;
	const struct test_case *cases;
} suites[] = {
	{ "data", data_cases },	   { "transports", transport_cases }, { "queues", queue_cases },
	{ "states", state_cases }, { "windows", window_cases },
};

static struct endpoint ends[2];
static struct connection connection;
static const struct test_case *running;

static void name_failed_case(void)
{
	if (running)
		warnx("in \"%s\", from %s to %s; last posted: %s", running->name,
		      connection.requester->name, connection.responder->name, last_posted);
}

static const struct test_case *find_suite(const char *name)
{
	for (size_t i = 0; i < COUNT(suites); i++)
		if (!strcmp(suites[i].name, name))
			return suites[i].cases;
	errx(2, "%s", usage);
}

static bool is_among(const char *name, char **names)
{
	while (*names && strcmp(*names, name))
		names++;
	return *names;
}

static void run_suite(const struct test_case *cases, char **left_out)
{
	atexit(name_failed_case);
	for (running = cases; running->name; running++) {
		if (is_among(running->name, left_out))
			continue;
		for (int from = 0; from < 2; from++) {
			connection = (struct connection){ &ends[from], &ends[!from], running->shape };
			connection_open(&connection);
			running->run(&connection);
			connection_close(&connection);
		}
		printf("ok: %s\n", running->name);
	}
	running = NULL;
	puts("every case passed");
}

int main(int argc, char **argv)
{
	setlinebuf(stdout);
	if (argc == 3 && !strcmp(argv[1], "exchange")) {
		endpoint_open(&ends[0], argv[2]);
		exchange(&ends[0]);
		endpoint_close(&ends[0]);
		return 0;
	}
	if (argc == 3 && !strcmp(argv[1], "tour")) {
		tour(argv[2]);
		return 0;
	}
	if (argc < 4)
		errx(2, "%s", usage);

	endpoint_open(&ends[0], argv[2]);
	endpoint_open(&ends[1], argv[3]);
	if (!strcmp(argv[1], "errors"))
		provoke_errors(ends, &argv[4]);
	else
		run_suite(find_suite(argv[1]), &argv[4]);
	endpoint_close(&ends[1]);
	endpoint_close(&ends[0]);
	return 0;
}
