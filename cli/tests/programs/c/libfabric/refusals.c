/* What is not served, what is in use, and calls out of order. */
#include <sys/wait.h>
#include <unistd.h>

#include <rdma/fi_collective.h>
#include <rdma/fi_tagged.h>

#include "node.h"

/* A table is its size, and then pointers to functions. */
#define expect_full(table) expect_full_at(__LINE__, #table, &(table)->size)

static void expect_full_at(int line, const char *name, const size_t *table)
{
	expect_at(__FILE__, line, name, table[0] > sizeof(size_t), true);
	for (size_t i = 1; i < table[0] / sizeof(size_t); i++)
		expect_at(__FILE__, line, name, table[i] != 0, true);
}

static void no_table_has_a_gap(struct node *node, struct fid_pep *pep)
{
	expect_full(node->ep->fid.ops);
	expect_full(node->fabric->ops);
	expect_full(node->domain->ops);
	expect_full(node->domain->mr);
	expect_full(node->av->ops);
	expect_full(node->eq->ops);
	expect_full(node->tx->ops);
	expect_full(node->ep->ops);
	expect_full(node->ep->cm);
	expect_full(node->ep->msg);
	expect_full(node->ep->rma);
	expect_full(node->ep->tagged);
	expect_full(node->ep->atomic);
	expect_full(node->ep->collective);
	expect_full(pep->ops);
	expect_full(pep->cm);
}

#define unserved(call) expect(call, -FI_ENOSYS)

static void the_rest_is_unserved(struct node *node)
{
	struct fi_cq_attr mutex = { .wait_obj = FI_WAIT_MUTEX_COND };
	struct fid_cntr *counter;
	struct fid_ep *ep;
	struct fid_cq *cq;
	struct fid_av *av;
	void *ops;

	unserved(fi_tsend(node->ep, NULL, 0, NULL, 0, 0, NULL));
	unserved(fi_atomic(node->ep, NULL, 0, NULL, 0, 0, 0, FI_UINT64, FI_SUM, NULL));
	unserved(fi_barrier(node->ep, 0, NULL));
	unserved(fi_write(node->ep, NULL, 0, NULL, 0, 0, 0, NULL));
	unserved(fi_connect(node->ep, node->info->src_addr, NULL, 0));
	unserved(fi_cancel(&node->ep->fid, NULL));
	unserved(fi_ep_alias(node->ep, &ep, FI_TRANSMIT));
	unserved(fi_cntr_open(node->domain, &(struct fi_cntr_attr){ 0 }, &counter, NULL));
	unserved(fi_scalable_ep(node->domain, node->info, &ep, NULL));
	unserved(fi_srx_context(node->domain, node->info->rx_attr, &ep, NULL));
	unserved(fi_open_ops(&node->domain->fid, "anything", 0, &ops, NULL));
	unserved(fi_domain_bind(node->domain, &node->eq->fid, 0));
	unserved(fi_cq_open(node->domain, &mutex, &cq, NULL));
	unserved(fi_av_open(node->domain, &(struct fi_av_attr){ .name = "shared" }, &av, NULL));
	unserved(fi_av_insertsym(node->av, "198.18.0.1", 1, "1", 1, NULL, 0, NULL));
	expect(fi_setopt(&node->ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &ops, sizeof(ops)),
	       -FI_ENOPROTOOPT);

	must(fi_cq_open(node->domain, &(struct fi_cq_attr){ 0 }, &cq, NULL));
	unserved(fi_cq_sread(cq, &ops, 1, NULL, 0));
	must(fi_close(&cq->fid));
}

static void what_is_in_use_stays(struct node *node)
{
	fid_t used[] = { &node->fabric->fid, &node->domain->fid, &node->eq->fid,
			 &node->tx->fid,     &node->rx->fid,	 &node->av->fid };
	fi_addr_t itself;

	for (size_t i = 0; i < sizeof(used) / sizeof(*used); i++)
		expect(fi_close(used[i]), -FI_EBUSY);
	itself = insert(node, node);
	must(fi_recv(node->ep, node->memory, 8, node->desc, FI_ADDR_UNSPEC, CONTEXT(1)));
	must(fi_inject(node->ep, "", 1, itself));
	await_entry(node->rx, 1, FI_MSG | FI_RECV);
}

static void an_endpoint_needs_its_parts(struct node *node, struct node *other)
{
	struct fid_ep *ep;

	must(fi_endpoint(node->domain, node->info, &ep, NULL));
	expect(fi_enable(ep), -FI_ENOAV);
	must(fi_ep_bind(ep, &node->av->fid, 0));
	expect(fi_ep_bind(ep, &other->tx->fid, FI_TRANSMIT), -FI_EDOMAIN);
	expect(fi_ep_bind(ep, &node->tx->fid, 0), -FI_EBADFLAGS);
	expect(fi_ep_bind(ep, &node->mr->fid, 0), -FI_EINVAL);
	must(fi_ep_bind(ep, &node->tx->fid, FI_TRANSMIT));
	expect(fi_ep_bind(ep, &node->rx->fid, FI_TRANSMIT | FI_RECV), -FI_EINVAL);
	expect(fi_inject(ep, "", 1, 0), -FI_EOPBADSTATE);
	expect(fi_enable(ep), -FI_ENOCQ);
	must(fi_ep_bind(ep, &node->tx->fid, FI_RECV));
	must(fi_enable(ep));
	expect(fi_ep_bind(ep, &node->av->fid, 0), -FI_EOPBADSTATE);
	must(fi_close(&ep->fid));

	expect(fi_endpoint(node->domain, NULL, &ep, NULL), -FI_EINVAL);
	expect(fi_endpoint(node->domain, node->info, NULL, NULL), -FI_EINVAL);
}

static void a_child_cannot_disturb(struct pair *pair)
{
	struct node *us = &pair->client, *peer = &pair->server;
	pid_t child;
	int status;

	must(fi_recv(peer->ep, peer->memory, 8, peer->desc, 0, CONTEXT(1)));
	if (!(child = fork())) {
		expect(fi_inject(us->ep, "child", 6, 0), -FI_ENODEV);
		expect(fi_close(&us->ep->fid), -FI_ENODEV);
		exit(0);
	}
	expect(waitpid(child, &status, 0), child);
	expect(status, 0);
	must(fi_inject(us->ep, "parent", 7, 0));
	await_entry(peer->rx, 1, FI_MSG | FI_RECV);
	must(strcmp(peer->memory, "parent"));
}

void test_refusals(void)
{
	struct fi_info *info = info_for(hints_for(FI_EP_DGRAM, FI_MSG), NULL, NULL, 0);
	struct node node = open_node(NULL, info, (struct shape){ 0 });
	struct pair pair = open_pair((struct shape){ 0 });

	no_table_has_a_gap(&node, pair.listener.pep);
	the_rest_is_unserved(&node);
	what_is_in_use_stays(&node);
	an_endpoint_needs_its_parts(&node, &pair.client);
	a_child_cannot_disturb(&pair);
	close_pair(&pair);
	close_node(&node);
}
