/* What fi_pingpong does not reach. But for a group's members, one process plays every end. */
#include "node.h"

static const struct {
	const char *name;
	void (*run)(void);
} suites[] = {
	{ "info", test_info },		 { "connections", test_connections },
	{ "transfers", test_transfers }, { "queues", test_queues },
	{ "datagrams", test_datagrams }, { "refusals", test_refusals },
	{ "layers", test_layers },
};

int main(int argc, char **argv)
{
	setlinebuf(stdout);
	if (argc == 3 && !strcmp(argv[1], "listen"))
		return listen_to_group(argv[2]), 0;
	if (argc == 3 && !strcmp(argv[1], "send"))
		return send_to_group(argv[2]), 0;
	if (argc == 3 && !strcmp(argv[1], "fail"))
		return fail_to_join(argv[2]), 0;
	if (argc == 2 && !strcmp(argv[1], "ports"))
		return use_both_ports(), 0;
	for (size_t i = 0; i < sizeof(suites) / sizeof(*suites); i++) {
		if (argc > 1 && strcmp(argv[1], suites[i].name))
			continue;
		suites[i].run();
		printf("passed %s\n", suites[i].name);
	}
	return 0;
}
