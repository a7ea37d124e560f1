/* ibv_alloc_buf and its kin, which are newer than the headers. */
#include "node.h"

#include <dlfcn.h>

struct ibv_buf;

enum { IOVA = 1 << 0, ADDR = 1 << 1, FD = 1 << 2, FD_OFFSET = 1 << 3, DMAH = 1 << 4, BUF = 1 << 5 };

struct attributes {
	size_t length;
	int access;
	uint64_t comp_mask, iova;
	void *addr;
	int fd;
	uint64_t fd_offset;
	void *dmah;
	struct ibv_buf *buf;
};

static void *(*alloc_buf)(struct ibv_pd *, size_t, struct ibv_buf **);
static void (*free_buf)(struct ibv_buf *);
static int (*export_buf_dmabuf_fd)(struct ibv_buf *);
static struct ibv_mr *(*reg_buf_mr)(struct ibv_pd *, struct ibv_buf *, void *, size_t, int);
static struct ibv_mr *(*reg_mr_ex)(struct ibv_pd *, struct attributes *);

#define find(name) (name = dlsym(RTLD_DEFAULT, "ibv_" #name))

enum { BYTES = 10000 };

/* Writes 8 bytes to `address` in `mr`, checks that they came to `place`, and deregisters it. */
static void is_written(struct node *node, struct ibv_mr *mr, uint64_t address, char *place)
{
	require(mr);
	struct pair pair = connect_pair(node, usual_qp(node, IBV_QPT_RC));
	struct ibv_sge data = span(node, 0, 8);
	struct ibv_send_wr write = request(node, IBV_WR_RDMA_WRITE, 1, &data);
	write.wr.rdma.remote_addr = address;
	write.wr.rdma.rkey = mr->rkey;
	memset(place, 0, 8);
	post(pair.from, write);
	succeeds(node->sent, 1);
	must(memcmp(place, node->memory, 8));
	destroy_pair(pair);
	must(ibv_dereg_mr(mr));
}

static void a_buffer_is_registered_within_its_bounds(struct node *node, struct ibv_buf *buf, char *at)
{
	char *last = at + BYTES - 8;
	is_written(node, reg_buf_mr(node->pd, buf, at, BYTES, ACCESS_ALL), (uintptr_t)last, last);
	is_written(node, reg_buf_mr(node->pd, buf, last, 8, ACCESS_ALL), (uintptr_t)last, last);
	refused(reg_buf_mr(node->pd, buf, last, 9, 0), NULL, EINVAL);
	refused(reg_buf_mr(node->pd, buf, at - 1, 8, 0), NULL, EINVAL);
	struct ibv_pd *other = ibv_alloc_pd(node->context);
	refused(reg_buf_mr(other, buf, at, 8, 0), NULL, EINVAL);
	must(ibv_dealloc_pd(other));
}

static void the_mask_says_what_to_register(struct node *node, struct ibv_buf *buf, char *at)
{
	struct attributes wanted = { BYTES, ACCESS_ALL, ADDR, .iova = 1 << 20, .addr = at, .buf = buf };
	is_written(node, reg_mr_ex(node->pd, &wanted), (uintptr_t)at, at);
	wanted.comp_mask = ADDR | IOVA | BUF;
	is_written(node, reg_mr_ex(node->pd, &wanted), wanted.iova + 8, at + 8);

	static const int wrong[][2] = {
		{ 0, EINVAL },
		{ BUF, EINVAL },
		{ ADDR | FD_OFFSET, EINVAL },
		{ ADDR | FD | FD_OFFSET | IOVA, EINVAL },
		{ FD | FD_OFFSET | IOVA, EOPNOTSUPP },
		{ ADDR | DMAH, EOPNOTSUPP },
	};
	for (size_t i = 0; i < sizeof(wrong) / sizeof(*wrong); i++) {
		wanted.comp_mask = wrong[i][0];
		refused(reg_mr_ex(node->pd, &wanted), NULL, wrong[i][1]);
	}
}

void test_buffers(void)
{
	struct node node = open_node();
	if (find(alloc_buf) && find(free_buf) && find(export_buf_dmabuf_fd) && find(reg_buf_mr) &&
	    find(reg_mr_ex)) {
		struct ibv_buf *buf;
		refused(alloc_buf(node.pd, SIZE_MAX / 2, &buf), NULL, ENOMEM);
		char *at = alloc_buf(node.pd, BYTES, &buf);
		require(at && (uintptr_t)at % getpagesize() == 0);
		refused(export_buf_dmabuf_fd(buf), -1, ENODATA);
		a_buffer_is_registered_within_its_bounds(&node, buf, at);
		the_mask_says_what_to_register(&node, buf, at);
		free_buf(buf);
	} else {
		/* Only an older rdma-core may lack them. */
		require(strcmp(node.context->device->name, "uhca0"));
	}
	close_node(&node);
}
