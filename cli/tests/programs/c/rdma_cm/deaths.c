/* A peer that ends without a word. Linux's kernel then ends its connections for it. */

#include <signal.h>

#include "ids.h"

enum { BY_PROGRAM = 28, EXITS = -1, EXITS_AT_ONCE = 0 };

struct peer {
	pid_t process;
	/* Each side writes a byte when the other may go on. */
	int words;
};

static void tell(struct peer peer)
{
	CHECK(write(peer.words, "", 1) == 1);
}

static void hear(struct peer peer)
{
	CHECK(read(peer.words, &(char){ 0 }, 1) == 1);
}

/* Its `process` is 0 in the child. */
static struct peer start_peer(void)
{
	int ends[2];

	OK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
	fflush(NULL);
	pid_t process = fork();
	CHECK(process >= 0);
	close(ends[!process]);
	return (struct peer){ process, ends[!!process] };
}

static void die_when_told(struct peer parent, int how)
{
	hear(parent);
	if (how == EXITS)
		exit(0);
	signal(how, SIG_DFL);
	raise(how);
	_exit(0);
}

static void await_death(struct peer peer, int how)
{
	int status;

	tell(peer);
	CHECK(waitpid(peer.process, &status, 0) == peer.process);
	CHECK(how > 0 ? WTERMSIG(status) == how : status == 0);
	close(peer.words);
}

static struct rdma_cm_id *next_request(struct rdma_cm_id *server)
{
	return take(server->channel, RDMA_CM_EVENT_CONNECT_REQUEST).id;
}

/* One end of a connection to `peer`. */
static struct rdma_cm_id *connected(struct peer peer, int port, int is_server)
{
	struct rdma_cm_id *id;

	if (is_server) {
		struct rdma_cm_id *server = listener(RDMA_PS_TCP, port);
		tell(peer);
		give_qp(id = next_request(server));
		OK(rdma_accept(id, NULL));
	} else {
		hear(peer);
		give_qp(id = routed(RDMA_PS_TCP, port));
		OK(rdma_connect(id, NULL));
	}
	expect(id, RDMA_CM_EVENT_ESTABLISHED);
	return id;
}

static void dies_connected(int port, int as_server, int how)
{
	struct peer peer = start_peer();
	struct rdma_cm_id *id = connected(peer, port, peer.process ? !as_server : as_server);

	if (!peer.process)
		die_when_told(peer, how);
	await_death(peer, how);
	expect(id, RDMA_CM_EVENT_DISCONNECTED);
}

/* Our DREQ is answered only once its program disconnects too, or is gone. */
static void dies_owing_a_drep(int port)
{
	struct peer peer = start_peer();
	struct rdma_cm_id *id = connected(peer, port, !peer.process);

	if (!peer.process) {
		tell(peer);
		CHECK(is_readable(id->channel, MAX_WAIT_MS));
		tell(peer);
		die_when_told(peer, SIGKILL);
	}
	hear(peer);
	OK(rdma_disconnect(id));
	hear(peer);
	await_death(peer, SIGKILL);
	struct rdma_cm_event *event = next(id->channel, RDMA_CM_EVENT_DISCONNECTED);
	CHECK(event->status == 0);
	OK(rdma_ack_cm_event(event));
}

static void is_rejected(struct rdma_cm_id *id)
{
	struct rdma_cm_event *event = next(id->channel, RDMA_CM_EVENT_REJECTED);

	CHECK(event->id == id && event->status == BY_PROGRAM);
	OK(rdma_ack_cm_event(event));
}

static void dies_before_it_accepts(int port)
{
	struct peer peer = start_peer();
	struct rdma_cm_id *id;

	if (!peer.process) {
		id = listener(RDMA_PS_TCP, port);
		tell(peer);
		next_request(id);
		die_when_told(peer, SIGKILL);
	}
	hear(peer);
	give_qp(id = routed(RDMA_PS_TCP, port));
	OK(rdma_connect(id, NULL));
	await_death(peer, SIGKILL);
	is_rejected(id);
}

/* An id without a QP leaves the RTU to its program. */
static void dies_before_it_confirms(int port)
{
	struct peer peer = start_peer();
	struct rdma_cm_id *id;

	if (!peer.process) {
		hear(peer);
		id = routed(RDMA_PS_TCP, port);
		OK(rdma_connect(id, &(struct rdma_conn_param){ .qp_num = 2000 }));
		expect(id, RDMA_CM_EVENT_CONNECT_RESPONSE);
		die_when_told(peer, SIGKILL);
	}
	struct rdma_cm_id *server = listener(RDMA_PS_TCP, port);
	tell(peer);
	give_qp(id = next_request(server));
	OK(rdma_accept(id, NULL));
	await_death(peer, SIGKILL);
	is_rejected(id);
}

void deaths(void)
{
	dies_connected(3600, 0, SIGINT);
	dies_connected(3601, 1, SIGKILL);
	dies_connected(3602, 0, EXITS_AT_ONCE);
	dies_owing_a_drep(3603);
	dies_before_it_accepts(3604);
	dies_before_it_confirms(3605);
}

static void connect_many(int count, int port)
{
	struct rdma_event_channel *shared = rdma_create_event_channel();
	struct rdma_cm_id *id;

	for (int i = 0; i < count; i++) {
		OK(rdma_create_id(shared, &id, NULL, RDMA_PS_TCP));
		OK(rdma_resolve_addr(id, NULL, here(AF_INET, port), MAX_WAIT_MS));
		expect(id, RDMA_CM_EVENT_ADDR_RESOLVED);
		OK(rdma_resolve_route(id, MAX_WAIT_MS));
		expect(id, RDMA_CM_EVENT_ROUTE_RESOLVED);
		OK(rdma_connect(id, &(struct rdma_conn_param){ .qp_num = 10000 + i }));
		expect(id, RDMA_CM_EVENT_CONNECT_RESPONSE);
		OK(rdma_establish(id));
	}
}

/* The server is stopped meanwhile, so that all the DREQs are there at once when it goes on. */
static void ends_with_many(int count, int port, int how)
{
	struct peer server = start_peer();
	int established = 0, status;

	if (server.process) {
		hear(server);
		struct peer client = start_peer();
		if (!client.process) {
			connect_many(count, port);
			die_when_told(client, how);
		}
		CHECK(waitpid(server.process, &status, WUNTRACED) > 0 && WIFSTOPPED(status));
		await_death(client, how);
		OK(kill(server.process, SIGCONT));
		CHECK(waitpid(server.process, &status, 0) > 0 && status == 0);
		return;
	}
	struct rdma_cm_id *id = listener(RDMA_PS_TCP, port);
	tell(server);
	while (established < count) {
		struct rdma_cm_event *event;
		OK(rdma_get_cm_event(id->channel, &event));
		if (event->event == RDMA_CM_EVENT_CONNECT_REQUEST)
			OK(rdma_accept(event->id, &(struct rdma_conn_param){
							  .qp_num = event->param.conn.qp_num + count }));
		else
			CHECK(event->event == RDMA_CM_EVENT_ESTABLISHED && ++established);
		OK(rdma_ack_cm_event(event));
	}
	raise(SIGSTOP);
	while (established--)
		OK(rdma_ack_cm_event(next(id->channel, RDMA_CM_EVENT_DISCONNECTED)));
	exit(0);
}

/* More connections than the fabric's link to a process holds DREQs. */
void many_deaths(void)
{
	ends_with_many(3000, 3610, EXITS);
	ends_with_many(3000, 3611, SIGKILL);
}
