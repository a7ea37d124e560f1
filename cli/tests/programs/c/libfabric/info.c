/* fi_getinfo and its hints. */
#include "node.h"

/* Hints for a connected endpoint that `change` makes impossible to meet. */
#define refuse(change)                                                           \
	do {                                                                     \
		struct fi_info *hints = hints_for(FI_EP_MSG, FI_MSG | FI_RMA), *none; \
                                                                                 \
		change;                                                          \
		expect_at(__FILE__, __LINE__, #change,                           \
			  fi_getinfo(API, NULL, NULL, 0, hints, &none), -FI_ENODATA); \
		fi_freeinfo(hints);                                              \
	} while (0)

static void hints_that_cannot_be_met(void)
{
	refuse(hints->caps |= FI_TAGGED);
	refuse(hints->caps |= FI_ATOMIC);
	refuse(hints->caps |= FI_MULTICAST);
	refuse(hints->caps |= FI_MULTI_RECV);
	refuse(hints->rx_attr->caps = FI_SOURCE);
	refuse(hints->ep_attr->type = FI_EP_DGRAM);
	refuse(hints->addr_format = FI_SOCKADDR_IB);
	refuse(hints->tx_attr->size = 8193);
	refuse(hints->tx_attr->inject_size = 129);
	refuse(hints->tx_attr->op_flags = FI_MATCH_COMPLETE);
	refuse(hints->tx_attr->msg_order = FI_ORDER_WAR);
	refuse(hints->rx_attr->iov_limit = 5);
	refuse(hints->ep_attr->rx_ctx_cnt = FI_SHARED_CONTEXT);
	refuse(hints->ep_attr->protocol = FI_PROTO_IWARP);
	refuse(hints->domain_attr->mr_mode &= ~FI_MR_LOCAL);
	refuse(hints->domain_attr->mr_mode &= ~FI_MR_PROV_KEY);
	refuse(hints->domain_attr->cq_cnt = 1 << 16);
	refuse(hints->domain_attr->ep_cnt = 1 << 16);
	refuse(hints->domain_attr->mr_cnt = 1 << 17);
	refuse(hints->domain_attr->cq_data_size = 8);
	refuse((hints->mode = 0, hints->domain_attr->cq_data_size = 4));
	refuse(hints->domain_attr->name = strdup("mlx4_0"));
}

static void only_what_is_asked_for(void)
{
	uint64_t reach = FI_LOCAL_COMM | FI_REMOTE_COMM;
	struct fi_info *hints = hints_for(FI_EP_MSG, FI_MSG | FI_SEND), *info;

	hints->domain_attr->mr_mode = FI_MR_LOCAL;
	hints->domain_attr->threading = FI_THREAD_DOMAIN;
	hints->tx_attr->size = 1000;
	info = info_for(hints, NULL, NULL, 0);
	require(!info->next);
	expect(info->caps, FI_MSG | FI_SEND | reach);
	expect(info->mode, 0);
	expect(info->domain_attr->mr_mode, FI_MR_LOCAL);
	expect(info->domain_attr->threading, FI_THREAD_DOMAIN);
	expect(info->tx_attr->size, 1000);
	fi_freeinfo(info);

	info = info_for(hints_for(FI_EP_MSG, FI_RMA | FI_READ), NULL, NULL, 0);
	expect(info->caps, FI_RMA | FI_READ | reach);
	expect(info->mode, FI_RX_CQ_DATA);
	expect(info->domain_attr->mr_mode, MR_MODE);
	fi_freeinfo(info);
}

static void expect_address(void *address, const char *ip, int port)
{
	struct sockaddr_in6 *v6 = address;
	struct sockaddr_in *v4 = address;
	void *bits = v4->sin_family == AF_INET ? (void *)&v4->sin_addr : &v6->sin6_addr;
	char text[INET6_ADDRSTRLEN];

	must(strcmp(inet_ntop(v4->sin_family, bits, text, sizeof(text)), ip));
	expect(ntohs(v4->sin_port), port);
}

static void nodes_and_services(void)
{
	struct fi_info *info = info_for(hints_for(FI_EP_MSG, FI_MSG), NULL, "7471", FI_SOURCE);

	expect_address(info->src_addr, "0.0.0.0", 7471);
	require(!info->dest_addr);
	fi_freeinfo(info);

	info = info_for(hints_for(FI_EP_DGRAM, FI_MSG), "198.18.0.7", "9", FI_NUMERICHOST);
	expect(info->addr_format, FI_SOCKADDR_IN);
	expect_address(info->dest_addr, "198.18.0.7", 9);
	fi_freeinfo(info);

	info = info_for(hints_for(FI_EP_MSG, FI_MSG), "fi_sockaddr_in6://[fe80::1]:9", NULL, 0);
	expect(info->addr_format, FI_SOCKADDR_IN6);
	expect(info->dest_addrlen, sizeof(struct sockaddr_in6));
	expect_address(info->dest_addr, "fe80::1", 9);
	fi_freeinfo(info);
}

/* The limits are given without a look at the card, so each card must meet them. */
static void the_deepest_queues_open(void)
{
	struct pair pair = open_pair((struct shape){ .depth = 8192 });

	close_pair(&pair);
}

void test_info(void)
{
	hints_that_cannot_be_met();
	only_what_is_asked_for();
	nodes_and_services();
	the_deepest_queues_open();
}
