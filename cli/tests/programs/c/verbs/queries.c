/* What the device, its port and a QP say of themselves. */
#include "node.h"

#include <dirent.h>

static int threads(void)
{
	int count = 0;
	DIR *tasks = opendir("/proc/self/task");
	for (struct dirent *task; (task = readdir(tasks));)
		count += task->d_name[0] != '.';
	closedir(tasks);
	return count;
}

/* An open card has a thread. */
static void listing_opens_nothing(void)
{
	int count;
	struct ibv_device **list = ibv_get_device_list(&count);
	expect(count, 1);
	require(!list[1]);
	expect(!strcmp(ibv_get_device_name(list[0]), "uhca0"), is_uhca());
	expect(list[0]->node_type, IBV_NODE_CA);
	expect(threads(), 1);
	ibv_free_device_list(list);
	must(ibv_close_device(open_context()));
	expect(threads() > 1, is_uhca());
}

static void the_device_holds_what_it_says(struct node *node)
{
	struct ibv_device_attr_ex extended;
	must(ibv_query_device_ex(node->context, NULL, &extended));
	struct ibv_device_attr *device = &extended.orig_attr;
	expect(device->node_guid, ibv_get_device_guid(node->context->device));
	expect(be64toh(device->node_guid) >> 40, device->vendor_id);
	expect(extended.phys_port_cnt_ex, device->phys_port_cnt);
	expect(extended.odp_caps.general_caps, 0);

	struct ibv_qp_init_attr wanted = usual_qp(node, IBV_QPT_UD);
	wanted.cap.max_send_sge = wanted.cap.max_recv_sge = device->max_sge;
	must(ibv_destroy_qp(create_qp(node, wanted)));
	wanted.cap = (struct ibv_qp_cap){ device->max_qp_wr, device->max_qp_wr, 1, 1, 0 };
	must(ibv_destroy_qp(create_qp(node, wanted)));
	wanted.cap.max_send_wr++;
	refused(ibv_create_qp(node->pd, &wanted), NULL, EINVAL);
	refused(ibv_create_cq(node->context, device->max_cqe + 1, NULL, NULL, 0), NULL, EINVAL);
	expect(ibv_query_port(node->context, device->phys_port_cnt + 1, &(struct ibv_port_attr){ 0 }),
	       EINVAL);
}

static void the_port_is_active(struct node *node)
{
	struct ibv_port_attr port;
	must(ibv_query_port(node->context, 1, &port));
	expect(port.state, IBV_PORT_ACTIVE);
	expect(port.link_layer, IBV_LINK_LAYER_INFINIBAND);
	/* The code for four lanes. */
	expect(port.active_width, 2);
	require(port.lid && port.sm_lid && port.active_mtu >= IBV_MTU_2048);
	expect(ibv_query_port(node->context, 0, &port), EINVAL);

	/* A program built against an old header has no room for the last field. */
	memset(&port, 0xee, sizeof(port));
	must((ibv_query_port)(node->context, 1, (struct _compat_ibv_port_attr *)&port));
	expect(port.lid, node->lid);
	expect(port.port_cap_flags2, 0xeeee);

	__be16 pkey;
	must(ibv_query_pkey(node->context, 1, 0, &pkey));
	expect(pkey, 0xffff);
	must(ibv_query_pkey(node->context, 1, port.pkey_tbl_len - 1, &pkey));
	refused(ibv_query_pkey(node->context, 1, port.pkey_tbl_len, &pkey), -1, ENOENT);
	refused(ibv_query_pkey(node->context, 1, -1, &pkey), -1, ENOENT);
	expect(ibv_get_pkey_index(node->context, 1, 0xffff), 0);
	expect(ibv_get_pkey_index(node->context, 1, htobe16(0x8123)), -1);

	struct ibv_gid_entry entry, table[256];
	expect(be64toh(node->gid.global.subnet_prefix), 0xfe80ULL << 48);
	refused(ibv_query_gid(node->context, 1, port.gid_tbl_len, &entry.gid), -1, EINVAL);
	must(ibv_query_gid_ex(node->context, 1, 0, &entry, 0));
	must(memcmp(&entry.gid, &node->gid, sizeof(entry.gid)));
	expect(entry.gid_type, IBV_GID_TYPE_IB);
	expect(ibv_query_gid_ex(node->context, 257, 0, &entry, 0), EINVAL);
	struct ibv_device_attr device;
	must(ibv_query_device(node->context, &device));
	expect(port.gid_tbl_len, is_connectx(node->context) ? 128 : 32);
	int entries = port.gid_tbl_len * device.phys_port_cnt;
	expect(ibv_query_gid_table(node->context, table, 256, 0), entries);
	must(memcmp(table, &entry, sizeof(entry)));
	expect(ibv_query_gid_table(node->context, table, entries - 1, 0), -EINVAL);

	/* An entry with no GUID can be read too. */
	must(ibv_query_gid_ex(node->context, 1, port.gid_tbl_len - 1, &entry, 0));
	expect(entry.gid.global.subnet_prefix, node->gid.global.subnet_prefix);
	expect(entry.gid.global.interface_id, 0);
}

static void a_qp_gives_back_its_attributes(struct node *node)
{
	struct ibv_qp_init_attr made_with, wanted = usual_qp(node, IBV_QPT_RC);
	wanted.qp_context = "mine";
	wanted.sq_sig_all = 1;
	struct pair pair = connect_pair(node, wanted);
	expect(pair.from->state, IBV_QPS_RTS);
	/* With no state in the mask, it stays where it is. */
	struct ibv_qp_attr found = { .min_rnr_timer = 9 };
	must(ibv_modify_qp(pair.from, &found, IBV_QP_MIN_RNR_TIMER));

	expect(ibv_query_qp(pair.from, &found, ~0, &made_with), EOPNOTSUPP);
	must(ibv_query_qp(pair.from, &found, EVERY_ATTRIBUTE, &made_with));
	expect(found.qp_state, IBV_QPS_RTS);
	expect(found.dest_qp_num, pair.to->qp_num);
	expect(found.path_mtu, IBV_MTU_1024);
	expect(found.qp_access_flags, REMOTE_ALL);
	require(found.ah_attr.dlid == node->lid && found.ah_attr.sl == 3 && found.port_num == 1);
	require(found.sq_psn == 0xfffffe && found.rq_psn == 0xfffffe);
	require(found.max_rd_atomic == 2 && found.max_dest_rd_atomic == 4);
	require(found.timeout == 19 && found.retry_cnt == 6 && found.rnr_retry == 7);
	expect(found.min_rnr_timer, 9);
	struct ibv_qp_cap cap = cap_of(pair.from);
	must(ibv_destroy_qp(ibv_create_qp(node->pd, &wanted)));
	must(memcmp(&cap, &wanted.cap, sizeof(cap)));
	require(made_with.qp_context == wanted.qp_context && made_with.sq_sig_all);
	require(made_with.send_cq == node->sent && made_with.recv_cq == node->received);
	destroy_pair(pair);
}

void test_queries(void)
{
	listing_opens_nothing();
	struct node node = open_node();
	the_device_holds_what_it_says(&node);
	the_port_is_active(&node);
	a_qp_gives_back_its_attributes(&node);
	close_node(&node);
}
