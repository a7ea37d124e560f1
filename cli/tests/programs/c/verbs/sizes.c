/* As many objects, and as large, as ibv_query_device says. */
#include "node.h"

#include <sys/mman.h>

static struct node node;
static struct ibv_device_attr device;

static void begin(void)
{
	node = open_node();
	must(ibv_query_device(node.context, &device));
}

static int least(int a, int b)
{
	return a < b ? a : b;
}

static struct ibv_qp *small_qp(enum ibv_qp_type type)
{
	struct ibv_qp_init_attr wanted = usual_qp(&node, type);
	wanted.cap = (struct ibv_qp_cap){ 1, 1, 1, 1, 0 };
	return ibv_create_qp(node.pd, &wanted);
}

static void *make_pd(void)
{
	return ibv_alloc_pd(node.context);
}

static void *make_cq(void)
{
	return ibv_create_cq(node.context, 1, NULL, NULL, 0);
}

static void *make_srq(void)
{
	return ibv_create_srq(node.pd, &(struct ibv_srq_init_attr){ .attr = { 1, 1, 0 } });
}

/* The card hears of a QP only as it leaves reset. */
static void *make_qp(void)
{
	struct ibv_qp *qp = small_qp(IBV_QPT_UC);
	if (qp)
		bring_up(&node, qp, NULL, IBV_QPS_INIT);
	return qp;
}

static void *make_mr(void)
{
	return ibv_reg_mr(node.pd, node.memory, 64, 0);
}

static void *make_ah(void)
{
	return ibv_create_ah(node.pd, &(struct ibv_ah_attr){ .dlid = node.lid, .port_num = 1 });
}

/* Makes `count` objects and destroys them. If that `is_all`, one more is refused. */
#define fit(make, destroy, count, is_all)                          \
	do {                                                       \
		int wanted = count, made = 0;                      \
		void **objects = calloc(wanted, sizeof(*objects)); \
		while (made < wanted && (objects[made] = make()))  \
			made++;                                    \
		expect(made, wanted);                              \
		if (is_all)                                        \
			refused(make(), NULL, ENOMEM);             \
		for (int i = 0; i < made; i++)                     \
			must(destroy(objects[i]));                 \
		free(objects);                                     \
		printf("%d of %s\n", made, #make);                 \
	} while (0)

typedef int change_group(struct ibv_qp *qp, const union ibv_gid *mgid, uint16_t mlid);

static int on_group(change_group *change, struct ibv_qp *qp, int group)
{
	union ibv_gid mgid = { .raw = { 0xff, 0x12, [14] = group >> 8, group } };
	return change(qp, &mgid, 0xc000 + group);
}

static void fit_groups(int groups, int members, bool is_all)
{
	struct ibv_qp *qps[members + 1];
	for (int i = 0; i <= members; i++)
		require(qps[i] = small_qp(IBV_QPT_UD));
	for (int i = 0; i < groups * members; i++)
		must(on_group(ibv_attach_mcast, qps[i % members], i / members));
	if (is_all) {
		expect(on_group(ibv_attach_mcast, qps[members], 0), ENOMEM);
		expect(on_group(ibv_attach_mcast, qps[members], groups), ENOMEM);
	}
	for (int i = 0; i < groups * members; i++)
		must(on_group(ibv_detach_mcast, qps[i % members], i / members));
	for (int i = 0; i <= members; i++)
		must(ibv_destroy_qp(qps[i]));
	printf("%d groups of %d\n", groups, members);
}

/* They cost no memory, as each is the same zero pages, at an address that is barely aligned. */
static void fit_large_regions(size_t bytes, int count)
{
	enum { PAGE = 4096 };
	char *mapped = mmap(NULL, bytes + PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	require(mapped != MAP_FAILED);
	char *start = (char *)((uintptr_t)mapped | PAGE);
	struct ibv_mr *mrs[count];
	for (int i = 0; i < count; i++)
		require(mrs[i] = ibv_reg_mr(node.pd, start, bytes, IBV_ACCESS_REMOTE_READ));
	for (int i = 0; i < count; i++)
		must(ibv_dereg_mr(mrs[i]));
	must(munmap(mapped, bytes + PAGE));
}

/* Linux's defaults allow all this. */
void fit_many(void)
{
	begin();
	fit(make_cq, ibv_destroy_cq, 5000, false);
	fit(make_srq, ibv_destroy_srq, least(1000, device.max_srq), false);
	fit(make_mr, ibv_dereg_mr, 70000, false);
	fit_groups(500, 1, false);
	fit_groups(1, device.max_mcast_qp_attach, false);
	close_node(&node);
}

/* On ConnectX, Linux allows this only where the host has over 4 GiB. */
void fit_10_gib(void)
{
	begin();
	fit_large_regions(256 << 20, 40);
	close_node(&node);
}

/* Linux reports some counts that it cannot reach. */
void fit_all(void)
{
	begin();
	/* The node has a PD, two CQs and a region. On InfiniHost each CQ takes a region too. */
	int regions = device.vendor_part_id > 0x6000 && device.vendor_part_id < 0x6300 ? 3 : 1;
	fit(make_pd, ibv_dealloc_pd, device.max_pd - 1, true);
	fit(make_mr, ibv_dereg_mr, device.max_mr - regions, true);
	fit(make_cq, ibv_destroy_cq, device.max_cq - 2, true);
	fit(make_srq, ibv_destroy_srq, device.max_srq, true);
	fit(make_qp, ibv_destroy_qp, device.max_qp, true);
	/* Only the host's memory limits these. */
	fit(make_ah, ibv_destroy_ah, 1 << 20, false);
	close_node(&node);
}

void fit_all_groups(void)
{
	begin();
	expect(device.max_mcast_grp * device.max_mcast_qp_attach, device.max_total_mcast_qp_attach);
	fit_groups(device.max_mcast_grp, device.max_mcast_qp_attach, true);
	close_node(&node);
}
