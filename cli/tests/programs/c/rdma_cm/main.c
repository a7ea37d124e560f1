/* What librdmacm's manual pages promise, and its examples do not try. */

#include "ids.h"

int main(int argc, char **argv)
{
	CHECK((channel = rdma_create_event_channel()));
	if (argc > 1 && !strcmp(argv[1], "wake-ups")) {
		wake_ups();
		return 0;
	}
	if (argc > 1 && !strcmp(argv[1], "many-deaths")) {
		many_deaths();
		return 0;
	}
	cancellation();
	channels();
	wrong_calls();
	refusals(RDMA_PS_TCP, RDMA_CM_EVENT_REJECTED, 28, 56);
	refusals(RDMA_PS_UDP, RDMA_CM_EVENT_UNREACHABLE, 2, 180);
	client_that_gives_up();
	connection_on_an_srq();
	multicast();
	late_member();
	late_server_that_exits();
	deaths();
	return 0;
}
