/* Messages and RMA on a connection. */
#include <sys/mman.h>

#include "node.h"

#define SENT (FI_MSG | FI_SEND)
#define RECEIVED (FI_MSG | FI_RECV)
#define WRITTEN (FI_RMA | FI_WRITE)
#define WRITTEN_TO (FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA)

static const struct shape usual;

/* Four uneven pieces that cover `bytes`. */
static void cut(struct iovec *pieces, char *memory, size_t bytes)
{
	size_t ends[] = { 0, 1, bytes / 3, bytes / 3, bytes };

	for (int i = 0; i < 4; i++)
		pieces[i] = (struct iovec){ memory + ends[i], ends[i + 1] - ends[i] };
}

static void every_rma_call(struct node *us, struct node *peer, size_t bytes)
{
	void *desc[] = { us->desc, us->desc, us->desc, us->desc };
	char *here = us->memory + 1, *there = peer->memory + 3;
	uint64_t at = (uintptr_t)there, key = fi_mr_key(peer->mr);
	struct fi_rma_iov place = { at, bytes, key };
	struct iovec iov[4];
	struct fi_msg_rma message = { iov, desc, 4, 0, &place, 1, CONTEXT(1), 0 };

	cut(iov, here, bytes);
	for (unsigned call = 0; call < 3; call++) {
		memset(peer->memory, 0, MEMORY_BYTES);
		fill(here, bytes, call);
		must(call == 0 ? fi_write(us->ep, here, bytes, us->desc, 0, at, key, CONTEXT(1)) :
		     call == 1 ? fi_writev(us->ep, iov, desc, 4, 0, at, key, CONTEXT(1)) :
				 fi_writemsg(us->ep, &message, FI_TRANSMIT_COMPLETE));
		await_entry(us->tx, 1, WRITTEN);
		require(is_filled(there, bytes, call) && !there[-1] && !there[bytes]);

		memset(us->memory, 0, MEMORY_BYTES);
		must(call == 0 ? fi_read(us->ep, here, bytes, us->desc, 0, at, key, CONTEXT(1)) :
		     call == 1 ? fi_readv(us->ep, iov, desc, 4, 0, at, key, CONTEXT(1)) :
				 fi_readmsg(us->ep, &message, FI_DELIVERY_COMPLETE));
		await_entry(us->tx, 1, FI_RMA | FI_READ);
		require(is_filled(here, bytes, call) && !here[-1] && !here[bytes]);
	}
	expect(fi_writemsg(us->ep, &message, FI_MATCH_COMPLETE), -FI_EBADFLAGS);
	expect_empty(peer->rx);
}

static void vectors(struct node *us, struct node *peer, size_t bytes)
{
	void *ours[] = { us->desc, us->desc, us->desc, us->desc };
	void *theirs[] = { peer->desc, peer->desc, peer->desc, peer->desc };
	struct iovec from[4], to[4];

	cut(from, us->memory, bytes);
	cut(to, peer->memory, bytes + 100);
	fill(us->memory, bytes, 9);
	must(fi_recvv(peer->ep, to, theirs, 4, 0, CONTEXT(1)));
	must(fi_sendv(us->ep, from, ours, 4, 0, CONTEXT(2)));
	expect(await_entry(peer->rx, 1, RECEIVED).len, bytes);
	await_entry(us->tx, 2, SENT);
	require(is_filled(peer->memory, bytes, 9));
}

static void cq_data(struct node *us, struct node *peer)
{
	uint64_t at = (uintptr_t)peer->memory + 1000, key = fi_mr_key(peer->mr);
	struct fi_cq_data_entry entry;

	for (int context = 1; context <= 4; context++)
		must(fi_recv(peer->ep, peer->memory, 500, peer->desc, 0, CONTEXT(context)));
	fill(us->memory, 500, 5);
	must(fi_senddata(us->ep, us->memory, 500, us->desc, 0x01020304, 0, CONTEXT(5)));
	must(fi_injectdata(us->ep, NULL, 0, 0xfffffffe, 0));
	must(fi_writedata(us->ep, us->memory, 500, us->desc, 7, 0, at, key, CONTEXT(6)));
	must(fi_inject_writedata(us->ep, "last", 5, 8, 0, at + 500, key));

	expect(await_entry(peer->rx, 1, RECEIVED | FI_REMOTE_CQ_DATA).data, 0x01020304);
	entry = await_entry(peer->rx, 2, RECEIVED | FI_REMOTE_CQ_DATA);
	require(entry.data == 0xfffffffe && entry.len == 0);
	entry = await_entry(peer->rx, 3, WRITTEN_TO);
	require(entry.data == 7 && entry.len == 500 && is_filled((char *)at, 500, 5));
	expect(await_entry(peer->rx, 4, WRITTEN_TO).data, 8);
	must(strcmp((char *)at + 500, "last"));
	await_entry(us->tx, 5, SENT);
	await_entry(us->tx, 6, WRITTEN);
	expect_empty(us->tx);
}

static void read_only_memory(struct node *us, struct node *peer)
{
	char *page = mmap(NULL, 4096, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct fid_mr *mr;

	fill(page, 4096, 6);
	must(mprotect(page, 4096, PROT_READ));
	expect(fi_mr_reg(us->domain, page, 4096, FI_RECV, 0, 0, 0, &mr, NULL), -FI_EFAULT);
	must(fi_mr_reg(us->domain, page, 4096, FI_SEND, 0, 0, 0, &mr, NULL));
	must(fi_recv(peer->ep, peer->memory, 4096, peer->desc, 0, CONTEXT(1)));
	must(fi_send(us->ep, page, 4096, fi_mr_desc(mr), 0, CONTEXT(2)));
	await_entry(peer->rx, 1, RECEIVED);
	await_entry(us->tx, 2, SENT);
	require(is_filled(peer->memory, 4096, 6));
	must(fi_close(&mr->fid));
	must(munmap(page, 4096));
}

static void a_region_keeps_its_pages(struct node *us, struct node *peer)
{
	enum { USE = PROT_READ | PROT_WRITE, KIND = MAP_PRIVATE | MAP_ANONYMOUS };
	char *page = mmap(NULL, 4096, USE, KIND, -1, 0);
	struct fid_mr *mr;

	fill(page, 4096, 7);
	must(fi_mr_reg(peer->domain, page, 4096, FI_REMOTE_READ, 0, 0, 0, &mr, NULL));
	expect(mmap(page, 4096, USE, KIND | MAP_FIXED, -1, 0), page);
	must(fi_read(us->ep, us->memory, 4096, us->desc, 0, (uintptr_t)page, fi_mr_key(mr), CONTEXT(1)));
	await_entry(us->tx, 1, FI_RMA | FI_READ);
	require(is_filled(us->memory, 4096, 7));
	must(fi_close(&mr->fid));
	must(munmap(page, 4096));
}

static void bad_requests(struct node *us)
{
	struct iovec iov[5] = { { us->memory, 200 } };
	struct fi_msg message = { .msg_iov = iov, .desc = &us->desc, .iov_count = 1 };

	expect(fi_inject(us->ep, us->memory, 129, 0), -FI_EMSGSIZE);
	expect(fi_sendmsg(us->ep, &message, FI_INJECT), -FI_EMSGSIZE);
	expect(fi_send(us->ep, us->memory, (1 << 30) + 1, us->desc, 0, NULL), -FI_EMSGSIZE);
	expect(fi_send(us->ep, us->memory, 129, NULL, 0, NULL), -FI_EINVAL);
	expect(fi_recv(us->ep, us->memory, 1, NULL, 0, NULL), -FI_EINVAL);
	expect(fi_sendv(us->ep, iov, NULL, 5, 0, NULL), -FI_EINVAL);
	expect(fi_sendmsg(us->ep, &message, FI_FENCE), -FI_EBADFLAGS);
	expect(fi_recvmsg(us->ep, &message, FI_MULTI_RECV), -FI_EBADFLAGS);
	expect_empty(us->tx);
}

/* The sender never reads its CQ, and its buffer is its own again after each call. */
static void injecting_goes_round_the_queue(void)
{
	struct pair pair = open_pair((struct shape){ .depth = 5 });
	struct node *us = &pair.client, *peer = &pair.server;
	char bytes[128];
	ssize_t posted;

	for (int i = 0; i < 5; i++)
		must(fi_recv(peer->ep, peer->memory, 128, peer->desc, 0, CONTEXT(i)));
	expect(fi_recv(peer->ep, peer->memory, 128, peer->desc, 0, NULL), -FI_EAGAIN);
	for (int i = 0; i < 23; i++) {
		fill(bytes, sizeof(bytes), i);
		while ((posted = fi_inject(us->ep, bytes, sizeof(bytes), 0)) == -FI_EAGAIN)
			;
		must(posted);
		memset(bytes, 0, sizeof(bytes));
		await_entry(peer->rx, i, RECEIVED);
		require(is_filled(peer->memory, sizeof(bytes), i));
		must(fi_recv(peer->ep, peer->memory, 128, peer->desc, 0, CONTEXT(i + 5)));
	}
	expect_empty(us->tx);
	close_pair(&pair);
}

static void selective_completion(void)
{
	struct pair pair = open_pair((struct shape){ .bind_flags = FI_SELECTIVE_COMPLETION });
	struct node *us = &pair.client, *peer = &pair.server;
	struct iovec iov = { peer->memory, 8 };
	struct fi_msg message = { &iov, &peer->desc, 1, 0, CONTEXT(2), 0 };
	uint64_t flags = FI_TRANSMIT | FI_COMPLETION;

	must(fi_recv(peer->ep, peer->memory, 8, peer->desc, 0, CONTEXT(1)));
	must(fi_recvmsg(peer->ep, &message, FI_COMPLETION));
	must(fi_send(us->ep, us->memory, 8, us->desc, 0, CONTEXT(3)));
	must(fi_control(&us->ep->fid, FI_SETOPSFLAG, &flags));
	must(fi_send(us->ep, us->memory, 8, us->desc, 0, CONTEXT(4)));
	await_entry(peer->rx, 2, RECEIVED);
	await_entry(us->tx, 4, SENT);
	expect_empty(peer->rx);
	expect_empty(us->tx);

	/* A failure is reported unasked. */
	must(fi_write(peer->ep, peer->memory, 8, peer->desc, 0, 0, fi_mr_key(us->mr), CONTEXT(5)));
	await_error(peer->tx, 5, FI_EACCES);
	close_pair(&pair);
}

static void an_unreported_success_is_not_cancelled(void)
{
	struct pair pair = open_pair((struct shape){ .bind_flags = FI_SELECTIVE_COMPLETION });
	struct node *us = &pair.client, *peer = &pair.server;
	struct iovec ours = { us->memory, 8 }, theirs = { peer->memory, 8 };
	struct fi_msg answer = { &ours, &us->desc, 1, 0, CONTEXT(1), 0 };
	struct fi_msg question = { &theirs, &peer->desc, 1, 0, CONTEXT(2), 0 };

	must(fi_recvmsg(us->ep, &answer, FI_COMPLETION));
	must(fi_recvmsg(peer->ep, &question, FI_COMPLETION));
	must(fi_sendmsg(us->ep, &answer, FI_DELIVERY_COMPLETE));
	await_entry(peer->rx, 2, RECEIVED);
	must(fi_inject(peer->ep, "", 1, 0));
	await_entry(us->rx, 1, RECEIVED);
	must(fi_shutdown(us->ep, 0));
	expect_empty(us->tx);
	close_pair(&pair);
}

static void a_region_keeps_its_rights(void)
{
	struct pair pair = open_pair(usual);
	struct node *us = &pair.client, *peer = &pair.server;
	uint64_t at = (uintptr_t)peer->memory;
	struct fi_cq_err_entry error;
	struct fid_mr *readable;
	char text[13];

	must(fi_mr_reg(peer->domain, peer->memory, 64, FI_REMOTE_READ, 0, 0, 0, &readable, NULL));
	fill(us->memory, 64, 1);
	must(fi_recv(us->ep, us->memory, 8, us->desc, 0, CONTEXT(2)));
	must(fi_write(us->ep, us->memory, 64, us->desc, 0, at, fi_mr_key(readable), CONTEXT(1)));
	error = await_error(us->tx, 1, FI_EACCES);
	expect(error.flags, WRITTEN);
	fi_cq_strerror(us->tx, error.prov_errno, error.err_data, text, sizeof(text));
	must(strcmp(text, "remote acces"));
	require(!peer->memory[0]);

	await_error(us->rx, 2, FI_ECANCELED);
	await_event(us->eq, FI_SHUTDOWN);
	await_event(peer->eq, FI_SHUTDOWN);
	must(fi_close(&readable->fid));
	close_pair(&pair);
}

static void a_long_message_fails_both_ends(void)
{
	struct pair pair = open_pair(usual);
	struct node *us = &pair.client, *peer = &pair.server;

	must(fi_recv(peer->ep, peer->memory, 8, peer->desc, 0, CONTEXT(1)));
	must(fi_send(us->ep, us->memory, 9, us->desc, 0, CONTEXT(2)));
	await_error(peer->rx, 1, FI_ETRUNC);
	await_event(us->eq, FI_SHUTDOWN);
	await_error(us->tx, 2, FI_EREMOTEIO);
	close_pair(&pair);
}

void test_transfers(void)
{
	struct pair pair = open_pair(usual);
	size_t sizes[] = { 7, 128, 129, 4097, MEMORY_BYTES - 200 };

	for (size_t i = 0; i < sizeof(sizes) / sizeof(*sizes); i++) {
		every_rma_call(&pair.client, &pair.server, sizes[i]);
		vectors(&pair.server, &pair.client, sizes[i]);
	}
	every_rma_call(&pair.server, &pair.client, 1000);
	cq_data(&pair.client, &pair.server);
	read_only_memory(&pair.client, &pair.server);
	a_region_keeps_its_pages(&pair.client, &pair.server);
	bad_requests(&pair.client);
	close_pair(&pair);

	injecting_goes_round_the_queue();
	selective_completion();
	an_unreported_success_is_not_cancelled();
	a_region_keeps_its_rights();
	a_long_message_fails_both_ends();
}
