/* Protection domains, and the regions and address handles in them. */
#include "tour.h"

enum { PAGE = 4096, NOBODYS_LID = 0x7000 };

void alloc_pd(void)
{
	struct pd *pd = vacancy(tour.pds);

	if (!pd)
		return;
	int name = call("alloc_pd");

	if (made(pd->it = ibv_alloc_pd(tour.context))) {
		pd->name = name;
		note_pd(pd->it);
	}
}

void dealloc_pd(void)
{
	struct pd *pd = any(tour.pds);

	if (!pd)
		return;
	call("dealloc_pd pd%d", pd->name);
	if (returned(ibv_dealloc_pd(pd->it)))
		pd->name = 0;
}

void reg_mr(void)
{
	struct mr *mr = vacancy(tour.mrs);
	struct pd *pd = any(tour.pds);
	const uint32_t all = IBV_ACCESS_LOCAL_WRITE | REMOTE_ACCESS;
	uint32_t start = 0, length = BYTES, access = all;

	if (!mr || !pd)
		return;
	if (one_in(4))
		access &= below(access + 1);
	if (one_in(6)) {
		start = below(HALF);
		length = 1 + below(BYTES - start);
	} else if (one_in(10)) {
		/* Empty, or with a page that is not mapped. */
		length = one_of(0, BYTES + PAGE);
	}
	int name = call("reg_mr pd%d start=%#x length=%#x access=%#x", pd->name, start, length, access);
	struct ibv_mr *it = ibv_reg_mr(pd->it, (char *)MEMORY + start, length, access);

	if (made(it))
		*mr = (struct mr){ name, it, pd->name, length == BYTES && access == all, false };
}

void dereg_mr(void)
{
	struct mr *mr = any(tour.mrs);

	/* A later region could get the key that a request still has, on one stack and not another. */
	if (!mr || (mr->is_posted && !tour.is_ending))
		return;
	call("dereg_mr mr%d", mr->name);
	if (returned(ibv_dereg_mr(mr->it)))
		mr->name = 0;
}

uint8_t any_port(void)
{
	return one_in(4) ? tour.card.phys_port_cnt : 1;
}

/* The model's hash is a sum of words, and for these it is the same in a table of any size. */
union ibv_gid group(int index)
{
	return (union ibv_gid){ { 0xff, 0x12, [13] = 0xee, [15] = 1 + index } };
}

/* A way between two of the card's ports. */
struct ibv_ah_attr path(uint8_t from, uint8_t to)
{
	struct ibv_ah_attr path = { .port_num = from, .dlid = tour.ports[to].lid };

	path.sl = below(16);
	path.src_path_bits = below(128);
	if (one_in(30))
		path.dlid = NOBODYS_LID;
	if (one_in(3)) {
		path.is_global = true;
		path.grh.dgid = tour.ports[to].gid;
		path.grh.flow_label = below(1 << 20);
		path.grh.hop_limit = below(256);
		path.grh.traffic_class = below(256);
	}
	return path;
}

void create_ah(void)
{
	struct ah *ah = vacancy(tour.ahs);
	struct pd *pd = any(tour.pds);

	if (!ah || !pd)
		return;
	const uint8_t from = any_port();
	const bool is_multicast = one_in(3);
	struct ibv_ah_attr way = path(from, any_port());

	if (is_multicast) {
		way.dlid = GROUP_LID;
		way.is_global = true;
		way.grh.dgid = group(below(GROUPS));
	}
	int name = call("create_ah pd%d port=%d to=%d global=%d multicast=%d", pd->name, from,
			port_of_lid(way.dlid), way.is_global, is_multicast);
	struct ibv_ah *it = ibv_create_ah(pd->it, &way);

	if (made(it))
		*ah = (struct ah){ name, it, pd->name, from, is_multicast };
}

void destroy_ah(void)
{
	struct ah *ah = any(tour.ahs);

	if (!ah)
		return;
	call("destroy_ah ah%d", ah->name);
	if (returned(ibv_destroy_ah(ah->it)))
		ah->name = 0;
}
