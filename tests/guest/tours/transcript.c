/*
 * What a tour prints, and the marks by which the lab finds each call in the card's trace.
 *
 *   tour SEED
 *   guid HEX                      of each port
 *   N VERB ARGUMENTS -> RESULT    for each call. The object that call N makes is named N
 *   qpn HEX                       after a call that has made a QP
 *   end
 */
#include "tour.h"

#include <endian.h>
#include <inttypes.h>
#include <stdarg.h>
#include <unistd.h>

/* The sizes of the regions that mark a tour's ends, and a new domain. */
enum { MARKER_BYTES = 0x5eed, NEW_PD = 0x5eee };

static struct transcript {
	struct ibv_pd *pd;
	struct ibv_mr *marker_region;
	struct ibv_srq *marker;
	int calls;
	uint32_t new_qpn;
	struct {
		uint32_t number;
		int name;
	} qps[256];
	size_t qps_made;
} transcript;

static FILE *output;

/* The vendors' libraries print some failed completions there. */
void take_over_stdout(void)
{
	must(output = fdopen(dup(STDOUT_FILENO), "w"));
	must(freopen("/dev/null", "w", stdout));
}

void say(const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	vfprintf(output, format, arguments);
	va_end(arguments);
}

void open_transcript(uint64_t seed)
{
	struct ibv_srq_init_attr smallest = { .attr = { .max_wr = 1, .max_sge = 1 } };

	transcript = (struct transcript){};
	say("tour %" PRIu64, seed);
	for (int port = 1; port <= tour.card.phys_port_cnt; port++)
		say("\nguid %" PRIx64, be64toh(tour.ports[port].gid.global.interface_id));
	must(transcript.pd = ibv_alloc_pd(tour.context));
	must(transcript.marker_region = ibv_reg_mr(transcript.pd, (void *)MEMORY, MARKER_BYTES, 0));
	must(transcript.marker = ibv_create_srq(transcript.pd, &smallest));
}

static void end_line(void)
{
	say("\n");
	if (transcript.new_qpn)
		say("qpn %x\n", transcript.new_qpn);
	transcript.new_qpn = 0;
}

void close_transcript(void)
{
	end_line();
	must(!ibv_dereg_mr(transcript.marker_region));
	must(!ibv_destroy_srq(transcript.marker) && !ibv_dealloc_pd(transcript.pd));
}

/* Begins a call, which ARM_SRQ on the marker shows to the card. Returns its number. */
int call(const char *format, ...)
{
	va_list arguments;

	end_line();
	must(!ibv_modify_srq(transcript.marker, &(struct ibv_srq_attr){}, IBV_SRQ_LIMIT));
	say("%d ", ++transcript.calls);
	va_start(arguments, format);
	vfprintf(output, format, arguments);
	va_end(arguments);
	fflush(output);
	/* libmthca refuses some sizes without setting it. */
	errno = EINVAL;
	return transcript.calls;
}

bool returned(int error)
{
	if (error)
		say(" -> refused with errno %d", error);
	else
		say(" -> ok");
	return !error;
}

bool made(const void *object)
{
	return returned(object ? 0 : errno);
}

/* No command makes a domain, and its number may have been another's. */
void note_pd(struct ibv_pd *pd)
{
	struct ibv_mr *mark;

	must(mark = ibv_reg_mr(pd, (void *)MEMORY, NEW_PD, 0));
	must(!ibv_dereg_mr(mark));
}

/* No command makes a QP either, and another may name it while it is in reset. */
void note_qp(struct ibv_qp *qp, int name)
{
	must(transcript.qps_made < COUNT(transcript.qps));
	transcript.qps[transcript.qps_made].number = transcript.new_qpn = qp->qp_num;
	transcript.qps[transcript.qps_made++].name = name;
}

int name_of_qp(uint32_t number)
{
	for (size_t i = transcript.qps_made; i--;)
		if (transcript.qps[i].number == number)
			return transcript.qps[i].name;
	return 0;
}

int port_of_lid(uint16_t lid)
{
	for (int port = 1; port <= tour.card.phys_port_cnt; port++)
		if (tour.ports[port].lid == lid)
			return port;
	return 0;
}
