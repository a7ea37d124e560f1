/* What ibv_reg_mr checks, and what ibv_rereg_mr changes. */
#include "pages.h"

enum {
	TRANSLATION = IBV_REREG_MR_CHANGE_TRANSLATION,
	PD = IBV_REREG_MR_CHANGE_PD,
	ACCESS = IBV_REREG_MR_CHANGE_ACCESS,
	/* It is newer than the headers. */
	ACCESS_FLUSH_GLOBAL = 1 << 8,
};

static void registration_is_checked(struct ibv_pd *pd, char *writable, char *read_only)
{
	refused(ibv_reg_mr(pd, read_only, PAGE, IBV_ACCESS_MW_BIND), NULL, EFAULT);
	refused(ibv_reg_mr(pd, writable, SIZE_MAX, 0), NULL, EINVAL);
	refused(ibv_reg_mr(pd, writable, -(uintptr_t)writable - 1, 0), NULL, EINVAL);
	refused(ibv_reg_mr(pd, writable, 8, ACCESS_FLUSH_GLOBAL), NULL, EOPNOTSUPP);
	/* Of two faults, the earlier check names its own. */
	refused(ibv_reg_mr(pd, writable, 8, IBV_ACCESS_ON_DEMAND | IBV_ACCESS_REMOTE_WRITE), NULL, EINVAL);
	refused(ibv_reg_mr_iova(pd, NULL, 8, 1, 0), NULL, EINVAL);
	/* It is a region of no pages that is refused, not one of no bytes. */
	refused(ibv_reg_mr(pd, writable, 0, 0), NULL, EINVAL);
	struct ibv_mr *mr = ibv_reg_mr(pd, writable + 1, 0, ACCESS_ALL);
	require(mr && mr->length == 0);
	must(ibv_dereg_mr(mr));
	require(mr = ibv_reg_mr_iova(pd, writable, 8, 0, IBV_ACCESS_ZERO_BASED));
	must(ibv_dereg_mr(mr));
}

/* How a write to `address` ends, between new QPs of the node's domain. */
static enum ibv_wc_status write_to(struct node *node, void *address, uint32_t rkey)
{
	struct pair pair = connect_pair(node, usual_qp(node, IBV_QPT_RC));
	struct ibv_sge data = span(node, 0, 1);
	struct ibv_send_wr write = request(node, IBV_WR_RDMA_WRITE, 1, &data);
	write.wr.rdma.remote_addr = (uintptr_t)address;
	write.wr.rdma.rkey = rkey;
	post(pair.from, write);
	enum ibv_wc_status status = await_completion(node->sent).status;
	destroy_pair(pair);
	return status;
}

static void a_region_changes_under_its_key(struct peer *peer, struct ibv_mr *mr)
{
	struct node *node = &peer->node;
	uint32_t key = mr->rkey;
	char *first = mr->addr, *second = map_filled(NULL, 2 * PAGE, OLD);
	expect(write_to(node, first, key), IBV_WC_REM_ACCESS_ERR);
	must(ibv_rereg_mr(mr, ACCESS, NULL, NULL, 0, ACCESS_ALL));
	is_seen_at(peer, mr, 0, first);

	struct ibv_pd *other = ibv_alloc_pd(node->context);
	must(ibv_rereg_mr(mr, PD, other, NULL, 0, 0));
	require(mr->pd == other);
	expect(write_to(node, first, key), IBV_WC_REM_ACCESS_ERR);
	expect(ibv_dealloc_pd(other), EBUSY);

	must(ibv_rereg_mr(mr, PD | TRANSLATION, node->pd, second + 8, PAGE, 0));
	require(mr->addr == second + 8 && mr->length == PAGE && mr->lkey == key && mr->rkey == key);
	must(ibv_dealloc_pd(other));
	is_seen_at(peer, mr, PAGE - 1, second + PAGE + 7);
	expect(write_to(node, first, key), IBV_WC_REM_ACCESS_ERR);

	/* New rights are to the same pages, not to the same addresses. */
	must(munmap(second, 2 * PAGE));
	map_filled(second, 2 * PAGE, NEW);
	must(ibv_rereg_mr(mr, ACCESS, NULL, NULL, 0, ACCESS_ALL & ~IBV_ACCESS_REMOTE_ATOMIC));
	is_apart_from(peer, mr, 0, second + 8);
	must(munmap(second, 2 * PAGE));
}

static void wrong_changes_are_refused(struct ibv_pd *pd, char *writable, char *read_only)
{
	enum { FAILED = IBV_REREG_MR_ERR_CMD };
	struct ibv_mr *mr = ibv_reg_mr(pd, read_only, PAGE, 0);
	refused(ibv_rereg_mr(mr, 0, NULL, NULL, 0, 0), FAILED, EINVAL);
	refused(ibv_rereg_mr(mr, ACCESS, NULL, NULL, 0, IBV_ACCESS_REMOTE_WRITE), FAILED, EINVAL);
	/* Linux releases differ in the errno of this one. */
	expect(ibv_rereg_mr(mr, ACCESS, NULL, NULL, 0, ACCESS_ALL), FAILED);
	must(ibv_dereg_mr(mr));
	mr = ibv_reg_mr(pd, writable, PAGE, ACCESS_ALL);
	refused(ibv_rereg_mr(mr, TRANSLATION, NULL, read_only, PAGE, ACCESS_ALL), IBV_REREG_MR_ERR_INPUT, EINVAL);
	refused(ibv_rereg_mr(mr, TRANSLATION | ACCESS, NULL, read_only, PAGE, ACCESS_ALL), FAILED, EFAULT);
	must(ibv_dereg_mr(mr));
}

void test_regions(void)
{
	struct peer peer = open_peer();
	struct ibv_pd *pd = peer.node.pd;
	char *writable = map_filled(NULL, PAGE, OLD);
	char *read_only = mmap(NULL, PAGE, PROT_READ, PRIVATE, -1, 0);
	registration_is_checked(pd, writable, read_only);

	struct ibv_mr *mr = ibv_reg_mr(pd, writable, PAGE, 0);
	refused(ibv_rereg_mr(mr, 1 << 3, NULL, NULL, 0, 0), IBV_REREG_MR_ERR_INPUT, EINVAL);
	refused(ibv_rereg_mr(mr, TRANSLATION, NULL, writable, 0, 0), IBV_REREG_MR_ERR_INPUT, EINVAL);
	if (!is_connectx(peer.node.context)) {
		refused(ibv_rereg_mr(mr, ACCESS, NULL, NULL, 0, 0), IBV_REREG_MR_ERR_CMD, EOPNOTSUPP);
	} else {
		a_region_changes_under_its_key(&peer, mr);
		wrong_changes_are_refused(pd, writable, read_only);
	}
	must(ibv_dereg_mr(mr));
	must(munmap(writable, PAGE));
	must(munmap(read_only, PAGE));
	close_peer(&peer);
}
