/* Who may bind what, and whose requests a listener takes. */

#include "ids.h"

enum { NO_LISTENER = 8, BY_PROGRAM = 28 };

static void fields_come_with_their_events(void)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);

	OK(rdma_resolve_addr(id, NULL, here(AF_INET, 2000), MAX_WAIT_MS));
	CHECK(is_readable(id->channel, MAX_WAIT_MS) && !id->verbs);
	expect(id, RDMA_CM_EVENT_ADDR_RESOLVED);
	CHECK(id->verbs && id->pd && id->port_num == 1 && rdma_get_src_port(id));
	FAILS(set_flag(id, RDMA_OPTION_ID_AFONLY, 1), EINVAL);

	uint8_t tos = 32;
	OK(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &tos, 1));
	OK(rdma_resolve_route(id, MAX_WAIT_MS));
	CHECK(is_readable(id->channel, MAX_WAIT_MS) && !id->route.num_paths);
	expect(id, RDMA_CM_EVENT_ROUTE_RESOLVED);
	CHECK(id->route.num_paths == 1 && id->route.path_rec->dlid == id->route.path_rec->slid);
}

static void only_a_ports_address_chooses_the_device(void)
{
	const char *every_ports[] = { "0.0.0.0", "127.0.0.1", "::", "::1" };
	struct rdma_cm_id *id;

	for (int i = 0; i < 4; i++) {
		OK(rdma_bind_addr(id = new_id(RDMA_PS_TCP), at(every_ports[i], 0)));
		CHECK(rdma_get_src_port(id) && !id->verbs && !id->port_num);
		FAILS(rdma_bind_addr(id, at(every_ports[i], 0)), EINVAL);
	}
	OK(rdma_bind_addr(id = new_id(RDMA_PS_TCP), port_address(0)));
	CHECK(id->verbs && id->port_num == 1);
	FAILS(rdma_bind_addr(new_id(RDMA_PS_TCP), at("0.0.0.0", 1023)), EACCES);
}

static void a_number_has_one_holder(void)
{
	struct rdma_cm_id *first = new_id(RDMA_PS_TCP), *second = new_id(RDMA_PS_TCP);

	OK(rdma_bind_addr(first, port_address(2001)));
	FAILS(rdma_bind_addr(second, port_address(2001)), EADDRINUSE);
	FAILS(rdma_bind_addr(second, at("0.0.0.0", 2001)), EADDRNOTAVAIL);
	FAILS(rdma_bind_addr(second, at("::", 2001)), EADDRNOTAVAIL);
	OK(rdma_bind_addr(new_id(RDMA_PS_UDP), at("0.0.0.0", 2001)));
	OK(rdma_destroy_id(first));
	OK(rdma_bind_addr(second, at("0.0.0.0", 2001)));
}

static void a_number_is_reused_until_one_listens(void)
{
	struct rdma_cm_id *ids[2];

	for (int i = 0; i < 2; i++) {
		OK(set_flag(ids[i] = new_id(RDMA_PS_TCP), RDMA_OPTION_ID_REUSEADDR, 1));
		OK(rdma_bind_addr(ids[i], port_address(2002)));
	}
	FAILS(set_flag(ids[0], RDMA_OPTION_ID_REUSEADDR, 0), EINVAL);
	FAILS(rdma_bind_addr(new_id(RDMA_PS_TCP), port_address(2002)), EADDRINUSE);
	FAILS(rdma_listen(ids[0], 0), EADDRINUSE);
	OK(rdma_destroy_id(ids[1]));
	OK(rdma_listen(ids[0], 0));
	FAILS(set_flag(ids[0], RDMA_OPTION_ID_REUSEADDR, 1), EINVAL);
	OK(set_flag(ids[1] = new_id(RDMA_PS_TCP), RDMA_OPTION_ID_REUSEADDR, 1));
	FAILS(rdma_bind_addr(ids[1], port_address(2002)), EADDRINUSE);
}

static struct rdma_cm_id *listener_at(struct sockaddr *address, bool afonly)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);

	if (afonly)
		OK(set_flag(id, RDMA_OPTION_ID_AFONLY, 1));
	OK(rdma_bind_addr(id, address));
	OK(rdma_listen(id, 0));
	return id;
}

static void is_refused(struct sockaddr *address, int reason)
{
	struct rdma_cm_id *client = routed_to(RDMA_PS_TCP, address);

	OK(rdma_connect(client, &(struct rdma_conn_param){ .qp_num = unused_qpn() }));
	CHECK(take(client->channel, RDMA_CM_EVENT_REJECTED).status == reason);
}

static void reaches(int family, int port, struct rdma_cm_id *server)
{
	struct rdma_cm_id *asked = establish(server, routed_to(RDMA_PS_TCP, here(family, port)));

	CHECK(rdma_get_local_addr(asked)->sa_family == family);
}

static void each_family_has_its_listener(void)
{
	struct rdma_cm_id *v4 = listener_at(at("0.0.0.0", 2003), false), *v6, *both;

	is_refused(here(AF_INET6, 2003), BY_PROGRAM);
	FAILS(rdma_bind_addr(new_id(RDMA_PS_TCP), at("::", 2003)), EADDRNOTAVAIL);
	v6 = listener_at(at("::", 2003), true);
	reaches(AF_INET, 2003, v4);
	reaches(AF_INET6, 2003, v6);
	OK(rdma_destroy_id(v4));
	is_refused(here(AF_INET, 2003), BY_PROGRAM);
	OK(rdma_destroy_id(v6));
	is_refused(here(AF_INET, 2003), NO_LISTENER);

	both = listener_at(at("::", 2003), false);
	reaches(AF_INET, 2003, both);
	reaches(AF_INET6, 2003, both);
}

static void a_listener_takes_only_its_own_address(void)
{
	struct rdma_cm_id *server = listener_at(port_address(2004), false);

	is_refused(here(AF_INET6, 2004), BY_PROGRAM);
	establish(server, routed_to(RDMA_PS_TCP, port_address(2004)));
}

void test_addresses(void)
{
	fields_come_with_their_events();
	only_a_ports_address_chooses_the_device();
	a_number_has_one_holder();
	a_number_is_reused_until_one_listens();
	each_family_has_its_listener();
	a_listener_takes_only_its_own_address();
}
