/*
 * A random tour: a seeded sequence of verbs calls, of which many are refused. It prints a line for
 * each call, which is the same on any two stacks that behave alike. So a line has no address or
 * number that a stack chooses, and no call has an outcome that depends on time or is undefined.
 */
#pragma once

#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

#include "../must.h"

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

/* The memory has the same address on each stack. Its first half is only read, so never changes. */
#define MEMORY 0x5eed00000000
enum { BYTES = 1 << 16, HALF = BYTES / 2 };

enum {
	GROUPS = 3,
	GROUP_LID = 0xc123,
	QKEY = 0x1234,
	REMOTE_ACCESS = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC,
};

/* Each object starts with its name in the transcript, which is 0 while its place is vacant. */
struct pd {
	int name;
	struct ibv_pd *it;
};

struct mr {
	int name;
	struct ibv_mr *it;
	int pd;
	bool allows_all, is_posted;
};

struct ah {
	int name;
	struct ibv_ah *it;
	int pd;
	uint8_t port;
	bool is_multicast;
};

struct cq {
	int name;
	struct ibv_cq *it;
	int depth;
	int reserved; /* the most completions that its QPs can leave unread */
};

struct srq {
	int name;
	struct ibv_srq *it;
	int pd;
	struct ibv_srq_attr asked, granted;
};

struct qp {
	int name;
	struct ibv_qp *it;
	int pd;
	struct cq *send_cq, *recv_cq;
	struct srq *srq;
	struct ibv_qp_cap asked, granted;
	bool is_attached[GROUPS];

	/* Since its last reset. */
	struct {
		enum ibv_qp_state state;
		int mask;
		uint8_t port;
		int peer, peer_pd;
		uint32_t sends_posted, sends_done;
	} now;
};

extern struct tour {
	struct ibv_context *context;
	struct ibv_device_attr card;
	struct {
		uint16_t lid;
		union ibv_gid gid;
	} ports[3];
	bool is_ending;

	struct pd pds[2];
	struct mr mrs[6];
	struct ah ahs[4];
	struct cq cqs[3];
	struct srq srqs[2];
	struct qp qps[5];
} tour;

/* random.c */
void seed_random(uint64_t seed);
uint32_t below(uint32_t end);
bool one_in(uint32_t count);
void *any_place(void *places, size_t count, size_t size, bool is_taken);

#define one_of(...) ((int[]){ __VA_ARGS__ }[below(COUNT(((int[]){ __VA_ARGS__ })))])
/* A random object of an array, and a random vacant place there. Each is NULL if there is none. */
#define any(array) any_place(array, COUNT(array), sizeof((array)[0]), true)
#define vacancy(array) any_place(array, COUNT(array), sizeof((array)[0]), false)
#define each(object, array)                                                             \
	for (typeof(&(array)[0]) object = array; object < array + COUNT(array); object++) \
		if (object->name)

/* transcript.c */
void take_over_stdout(void);
__attribute__((format(printf, 1, 2))) void say(const char *format, ...);
void open_transcript(uint64_t seed);
void close_transcript(void);
__attribute__((format(printf, 1, 2))) int call(const char *format, ...);
bool returned(int error);
bool made(const void *object);
void note_pd(struct ibv_pd *pd);
void note_qp(struct ibv_qp *qp, int name);
int name_of_qp(uint32_t number);
int port_of_lid(uint16_t lid);

/* The steps. Each makes no call if it lacks an object that it needs. */
void alloc_pd(void), dealloc_pd(void), reg_mr(void), dereg_mr(void);
void create_ah(void), destroy_ah(void);
void create_cq(void), resize_cq(void), modify_cq(void), destroy_cq(void);
void create_srq(void), modify_srq(void), query_srq(void), destroy_srq(void);
void create_qp(void), destroy_qp(void), attach_mcast(void), detach_mcast(void);
void modify_qp(void), query_qp(void);
void converse(void), post_send(void), post_recv(void), post_srq_recv(void), poll_cq(void);

struct ibv_ah_attr path(uint8_t from, uint8_t to);
union ibv_gid group(int index);
uint8_t any_port(void);
bool may_hold_a_shared_receive(const struct qp *qp);
const char *state_name(enum ibv_qp_state state);
void connect_qp(struct qp *qp);
void settle(void);
