/* libfabric's reliable datagrams, on top of ours. */
#include <rdma/fi_tagged.h>

#include "node.h"

static struct node open_layered(const char *provider)
{
	struct fi_info *hints = hints_for(FI_EP_RDM, FI_TAGGED | FI_RMA);

	free(hints->fabric_attr->prov_name);
	hints->fabric_attr->prov_name = strdup(provider);
	return open_node(NULL, info_for(hints, NULL, NULL, 0), (struct shape){ 0 });
}

/* These layers progress only when read. */
static void progress(struct node *nodes)
{
	for (int i = 0; i < 2; i++)
		fi_cq_read(nodes[i].rx, NULL, 0);
}

static void await(struct node *nodes, struct fid_cq *cq, uintptr_t context)
{
	struct fi_cq_data_entry entry;
	ssize_t count;

	while ((count = fi_cq_read(cq, &entry, 1)) == -FI_EAGAIN)
		progress(nodes);
	expect(count, 1);
	expect(entry.op_context, context);
}

#define post(nodes, call)                                  \
	do {                                               \
		ssize_t posted;                            \
                                                           \
		while ((posted = (call)) == -FI_EAGAIN)    \
			progress(nodes);                   \
		expect_at(__FILE__, __LINE__, #call, posted, 0); \
	} while (0)

static void tags_and_rma(const char *provider)
{
	struct node nodes[] = { open_layered(provider), open_layered(provider) };
	struct node *us = &nodes[0], *peer = &nodes[1];
	bool is_virtual = peer->info->domain_attr->mr_mode & FI_MR_VIRT_ADDR;
	uint64_t at = is_virtual ? (uintptr_t)peer->memory : 0, key = fi_mr_key(peer->mr);
	size_t sizes[] = { 8, 20000, MEMORY_BYTES };
	fi_addr_t to = insert(us, peer);

	insert(peer, us);
	for (int i = 0; i < 3; i++) {
		fill(us->memory, sizes[i], i);
		must(fi_trecv(peer->ep, peer->memory, sizes[i], peer->desc, FI_ADDR_UNSPEC, i, 0,
			      CONTEXT(1)));
		post(nodes, fi_tsend(us->ep, us->memory, sizes[i], us->desc, to, i, CONTEXT(2)));
		await(nodes, peer->rx, 1);
		await(nodes, us->tx, 2);
		require(is_filled(peer->memory, sizes[i], i));
	}
	fill(us->memory, 50000, 9);
	post(nodes, fi_write(us->ep, us->memory, 50000, us->desc, to, at, key, CONTEXT(3)));
	await(nodes, us->tx, 3);
	memset(us->memory, 0, 50000);
	post(nodes, fi_read(us->ep, us->memory, 50000, us->desc, to, at, key, CONTEXT(4)));
	await(nodes, us->tx, 4);
	require(is_filled(us->memory, 50000, 9) && is_filled(peer->memory, 50000, 9));

	/* The peer closes with a message that it has not looked at. */
	post(nodes, fi_tsend(us->ep, us->memory, 8, us->desc, to, 0, CONTEXT(5)));
	close_node(peer);
	close_node(us);
}

void test_layers(void)
{
	tags_and_rma("uhca;ofi_rxm");
	tags_and_rma("uhca;ofi_rxd");
}
