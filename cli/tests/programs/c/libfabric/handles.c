/* The handle in an fi_info. */
#include "node.h"

static const struct shape usual;

static struct fi_info *info_with(fid_t handle, enum fi_ep_type type)
{
	struct fi_info *hints = hints_for(type, FI_MSG), *info;

	hints->handle = handle;
	info = info_for(hints, NULL, NULL, 0);
	expect(info->handle, handle);
	return info;
}

static void expect_refusal(struct node *node, fid_t handle, enum fi_ep_type type, int error)
{
	struct fi_info *info = info_with(handle, type);
	struct fid_ep *none;

	expect(fi_endpoint(node->domain, info, &none, NULL), -error);
	fi_freeinfo(info);
}

/* As a socket is bound before it is known whether it will listen or connect. */
void test_handles(void)
{
	struct listener listener = open_listener(info_with(NULL, FI_EP_MSG));
	struct sockaddr_in reserved, seen;
	size_t bytes = sizeof(reserved);
	struct node client, server;
	struct fi_info *request;
	struct fid_pep *bound;

	must(fi_passive_ep(listener.fabric, listener.info, &bound, NULL));
	must(fi_getname(&bound->fid, &reserved, &bytes));
	client = open_node(listener.fabric, info_with(&bound->fid, FI_EP_MSG), usual);
	expect_refusal(&client, &bound->fid, FI_EP_MSG, FI_EOPBADSTATE);
	expect_refusal(&client, &listener.pep->fid, FI_EP_DGRAM, FI_EINVAL);
	expect_refusal(&client, &client.ep->fid, FI_EP_MSG, FI_ENOSYS);
	must(fi_close(&bound->fid));
	must(fi_connect(client.ep, &listener.name, NULL, 0));

	request = await_event(listener.eq, FI_CONNREQ).info;
	server = open_node(listener.fabric, info_with(request->handle, FI_EP_MSG), usual);
	fi_freeinfo(request);
	must(fi_accept(server.ep, NULL, 0));
	await_event(server.eq, FI_CONNECTED);
	await_event(client.eq, FI_CONNECTED);
	must(fi_getpeer(server.ep, &seen, &bytes));
	must(memcmp(&seen, &reserved, sizeof(seen)));

	close_node(&client);
	close_node(&server);
	close_listener(&listener);
}
