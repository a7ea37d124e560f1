/* Threads that share one QP and its CQs, while another makes and destroys QPs on those CQs. */
#include "node.h"

#include <sched.h>
#include <stdatomic.h>

enum { EACH = 2, MESSAGES = 1000, TOTAL = EACH * MESSAGES };

static struct node node;
static struct pair pair;
static atomic_int next_id, sends_done, receives_done;
static atomic_char sent[TOTAL], received[TOTAL];

static uint64_t *place(uint64_t number)
{
	return (uint64_t *)(node.memory + HALF) + number;
}

static void give_place(uint64_t number)
{
	post_receive(pair.to, number, span(&node, HALF + 8 * number, 8));
}

static void *send_some(void *unused)
{
	for (int i = 0; i < MESSAGES; i++) {
		uint64_t id = next_id++;
		struct ibv_sge data = { (uintptr_t)&id, 8, 0 };
		struct ibv_send_wr *bad, send = request(&node, IBV_WR_SEND, id, &data);
		send.send_flags |= IBV_SEND_INLINE;
		for (int code; (code = ibv_post_send(pair.from, &send, &bad)); sched_yield())
			require(code == ENOMEM || code == -1);
	}
	return unused;
}

static void *poll_some(void *unused)
{
	while (sends_done < TOTAL || receives_done < TOTAL) {
		struct ibv_wc done[4];
		int sends = ibv_poll_cq(node.sent, 4, done);
		for (int i = 0; i < sends; i++, sends_done++)
			require(done[i].status == IBV_WC_SUCCESS && !sent[done[i].wr_id]++);
		int receives = ibv_poll_cq(node.received, 4, done);
		for (int i = 0; i < receives; i++, receives_done++) {
			require(done[i].status == IBV_WC_SUCCESS && done[i].qp_num == pair.to->qp_num);
			require(!received[*place(done[i].wr_id)]++);
			give_place(done[i].wr_id);
		}
		require(sends >= 0 && receives >= 0);
		if (!sends && !receives)
			usleep(50);
	}
	return unused;
}

void test_threads(void)
{
	node = open_node();
	pair = connect_pair(&node, usual_qp(&node, IBV_QPT_RC));
	for (int number = 0; number < DEPTH; number++)
		give_place(number);
	pthread_t threads[2 * EACH];
	for (int i = 0; i < 2 * EACH; i++)
		must(pthread_create(&threads[i], NULL, i % 2 ? send_some : poll_some, NULL));
	for (; receives_done < TOTAL; usleep(500)) {
		struct ibv_qp *passing = create_qp(&node, usual_qp(&node, IBV_QPT_UD));
		bring_up(&node, passing, NULL, IBV_QPS_INIT);
		post_receive(passing, TOTAL, span(&node, 0, 8));
		must(ibv_destroy_qp(passing));
	}
	for (int i = 0; i < 2 * EACH; i++)
		must(pthread_join(threads[i], NULL));
	require(is_empty(node.sent) && is_empty(node.received));
	destroy_pair(pair);
	close_node(&node);
}
