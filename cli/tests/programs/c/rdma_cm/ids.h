/* What the cases share. */

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <rdma/rdma_verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition)                                                                \
	do {                                                                            \
		if (!(condition)) {                                                     \
			fprintf(stderr, "line %d: %s (%m)\n", __LINE__, #condition);    \
			exit(1);                                                        \
		}                                                                       \
	} while (0)
#define OK(call) CHECK((call) == 0)
#define FAILS(call, code) CHECK((errno = 0, (call)) == -1 && errno == (code))
#define PATIENCE_MS 60000

extern struct rdma_event_channel *channel;

struct sockaddr *at(const char *host, int port);
int is_readable(struct rdma_event_channel *on, int wait_ms);
struct rdma_cm_event *next(struct rdma_event_channel *on, enum rdma_cm_event_type type);
void expect(struct rdma_cm_id *id, enum rdma_cm_event_type type);
struct rdma_cm_id *new_id(enum rdma_port_space space);
struct rdma_cm_id *listener(enum rdma_port_space space, int port);
struct rdma_cm_id *routed(enum rdma_port_space space, int port);
void give_qp(struct rdma_cm_id *id);
struct ibv_qp_attr query(struct rdma_cm_id *id);

/* The cases. */
void cancellation(void);
void channels(void);
void wrong_calls(void);
void refusals(enum rdma_port_space space, enum rdma_cm_event_type type, int reason, int room);
void client_that_gives_up(void);
void connection_on_an_srq(void);
void multicast(void);
void late_member(void);
void late_server_that_exits(void);
void deaths(void);
void many_deaths(void);
void wake_ups(void);
