/* Channels, and calls that are wrong. */

#include "ids.h"

static void *take_events(void *unused)
{
	struct rdma_cm_event *event;
	rdma_get_cm_event(channel, &event);
	return unused;
}

static void *take_request(void *server)
{
	struct rdma_cm_id *asked;
	rdma_get_request(server, &asked);
	return NULL;
}

static void cancel(void *(*waiter)(void *), void *argument)
{
	pthread_t thread;
	void *outcome;

	OK(pthread_create(&thread, NULL, waiter, argument));
	OK(pthread_cancel(thread));
	OK(pthread_join(thread, &outcome));
	CHECK(outcome == PTHREAD_CANCELED);
}

static void *connect_in_vain(void *client)
{
	rdma_connect(client, &(struct rdma_conn_param){ .qp_num = unused_qpn() });
	return NULL;
}

static void cancellation(void)
{
	struct rdma_cm_id *server = listener(RDMA_PS_TCP, 2400), *client = routed(RDMA_PS_TCP, 2400);

	cancel(take_events, NULL);
	OK(rdma_migrate_id(server, NULL));
	cancel(take_request, server);
	OK(rdma_migrate_id(client, NULL));
	cancel(connect_in_vain, client);
	OK(rdma_destroy_id(server));
}

/* A synchronous id gives the peer's status for a lookup as if it were an error's number. */
static void synchronous_failures(void)
{
	struct rdma_cm_id *client = routed(RDMA_PS_TCP, 2401), *asker = routed(RDMA_PS_UDP, 2401);
	struct rdma_conn_param param = { .qp_num = unused_qpn() };

	OK(rdma_migrate_id(client, NULL));
	FAILS(rdma_connect(client, &param), ECONNREFUSED);
	CHECK(client->event->event == RDMA_CM_EVENT_REJECTED);
	OK(rdma_migrate_id(asker, NULL));
	FAILS(rdma_connect(asker, &param), 1);
	CHECK(asker->event->event == RDMA_CM_EVENT_UNREACHABLE);
}

static void channels(void)
{
	struct rdma_cm_event *event;
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
	struct rdma_event_channel *first = id->channel;
	struct sockaddr no_source = { 0 };

	OK(fcntl(channel->fd, F_SETFL, O_NONBLOCK));
	FAILS(rdma_get_cm_event(channel, &event), EAGAIN);
	OK(rdma_resolve_addr(id, NULL, at("192.0.2.1", 1), 200));
	CHECK(is_readable(first, MAX_WAIT_MS));
	OK(rdma_migrate_id(id, channel));
	CHECK(id->channel == channel && !is_readable(first, 0));
	event = next(channel, RDMA_CM_EVENT_ADDR_ERROR);
	CHECK(event->status == (is_uhca() ? -EHOSTUNREACH : -ETIMEDOUT) && !is_readable(channel, 0));
	OK(rdma_ack_cm_event(event));

	FAILS(rdma_resolve_addr(id, &no_source, here(AF_INET, 1), MAX_WAIT_MS), EINVAL);
	OK(rdma_resolve_addr(id, NULL, here(AF_INET, 1), MAX_WAIT_MS));
	CHECK(is_readable(channel, MAX_WAIT_MS));
	OK(rdma_destroy_id(id));
	CHECK(!is_readable(channel, 0));
}

static void wrong_calls(void)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP), *none;
	struct sockaddr local = { .sa_family = AF_UNIX };
	struct sockaddr_in6 any_v6 = { .sin6_family = AF_INET6 };
	struct rdma_addrinfo hints = { .ai_flags = RAI_NUMERICHOST }, *found;
	struct ibv_qp_init_attr wanted = { .qp_type = IBV_QPT_RC };
	struct ibv_ece ece = { 0 };
	int number = 1;

	FAILS(rdma_bind_addr(id, &local), EINVAL);
	FAILS(rdma_bind_addr(id, at("192.0.2.1", 0)), EADDRNOTAVAIL);
	FAILS(rdma_resolve_addr(id, (struct sockaddr *)&any_v6, here(AF_INET, 1), 1), EINVAL);
	FAILS(rdma_connect(id, NULL), EINVAL);
	/* The real library crashes at these. */
	if (is_uhca()) {
		FAILS(rdma_resolve_route(id, MAX_WAIT_MS), EINVAL);
		FAILS(rdma_create_qp(id, NULL, &wanted), EINVAL);
		FAILS(rdma_accept(id, NULL), EINVAL);
	}
	FAILS(rdma_disconnect(id), EINVAL);
	FAILS(rdma_get_request(id, &none), EINVAL);
	FAILS(rdma_leave_multicast(id, at("239.0.0.1", 0)), EADDRNOTAVAIL);
	FAILS(rdma_set_option(id, RDMA_OPTION_ID, 99, &number, sizeof number), ENOSYS);
	FAILS(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &number, 4), EINVAL);
	if (is_uhca())
		FAILS(rdma_set_local_ece(id, &ece), EOPNOTSUPP);
	FAILS(rdma_ack_cm_event(NULL), EINVAL);
	CHECK(rdma_getaddrinfo("no.number", "1", &hints, &found) == EAI_NONAME);
	OK(rdma_getaddrinfo("::1", "1", &hints, &found));
	CHECK(found->ai_dst_len == sizeof any_v6 && found->ai_src_len == 0);
	rdma_freeaddrinfo(found);

	FAILS(rdma_join_multicast(routed(RDMA_PS_UDP, 1), at("239.0.0.1", 0), NULL), EINVAL);
	FAILS(rdma_join_multicast(resolved(RDMA_PS_TCP, here(AF_INET, 1)), at("239.0.0.1", 0), NULL), EINVAL);

	struct ibv_context **devices = rdma_get_devices(&number);
	CHECK(number == 1 && devices[0] == routed(RDMA_PS_TCP, 1)->verbs && !devices[1]);
	rdma_free_devices(devices);
}

static void *destroy(void *id)
{
	OK(rdma_destroy_id(id));
	return NULL;
}

/* A request's event is the listener's, and a synchronous id keeps it until its next call. */
static void a_listener_stays_until_its_request_is_answered(void)
{
	struct rdma_cm_id *server = listener(RDMA_PS_TCP, 2402), *client = routed(RDMA_PS_TCP, 2402);
	struct rdma_cm_id *asked;
	pthread_t thread;

	OK(rdma_migrate_id(server, NULL));
	OK(rdma_connect(client, &(struct rdma_conn_param){ .qp_num = unused_qpn() }));
	OK(rdma_get_request(server, &asked));
	OK(pthread_create(&thread, NULL, destroy, server));
	usleep(30 * 1000);
	CHECK(pthread_tryjoin_np(thread, NULL) == EBUSY);
	OK(rdma_destroy_id(asked));
	OK(pthread_join(thread, NULL));
}

void test_calls(void)
{
	cancellation();
	synchronous_failures();
	a_listener_stays_until_its_request_is_answered();
	channels();
	wrong_calls();
}
