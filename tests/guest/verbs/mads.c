/* The tour's management datagrams. Linux builds their WQEs in the kernel. */
#include "suite.h"

#include <endian.h>
#include <fcntl.h>
#include <glob.h>
#include <rdma/ib_user_mad.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

enum { ROUTED = 0x01, SA = 0x03, MAKERS = 0x09, DIRECTED = 0x81 };
enum { GET = 1, CLASS_PORT_INFO = 1, PERMISSIVE = 0xffff, NOBODY = 0x1234 };

/* Names sort by number while there are fewer than ten, so a device's first is its port 1. */
static int open_port(const char *device)
{
	char path[256];
	glob_t found;
	int fd;

	snprintf(path, sizeof(path), "/sys/class/infiniband/%s/device/infiniband_mad/umad*", device);
	must(!glob(path, 0, NULL, &found));
	snprintf(path, sizeof(path), "/dev/infiniband%s", strrchr(found.gl_pathv[0], '/'));
	globfree(&found);
	must((fd = open(path, O_RDWR)) >= 0);
	must(!ioctl(fd, IB_USER_MAD_ENABLE_PKEY));
	return fd;
}

static void send_mad(int fd, uint8_t class, uint16_t lid, uint8_t level,
		     const struct ibv_global_route *grh)
{
	struct ib_user_mad_reg_req agent = { .qpn = class != ROUTED && class != DIRECTED };
	struct {
		struct ib_user_mad_hdr to;
		uint8_t mad[256];
	} message = { .mad = { 1, class, class == SA ? 2 : 1, GET, [17] = CLASS_PORT_INFO } };

	must(!ioctl(fd, IB_USER_MAD_REGISTER_AGENT, &agent));
	message.to = (struct ib_user_mad_hdr){
		.id = agent.id,
		.qpn = htobe32(agent.qpn),
		.qkey = htobe32(agent.qpn ? 0x80010000 : 0),
		.lid = htobe16(lid),
		.sl = level,
	};
	if (class == DIRECTED) {
		message.mad[7] = 3; /* hops */
		memset(&message.mad[32], 0xff, 4); /* both LIDs are permissive */
		memcpy(&message.mad[129], (uint8_t[]){ 1, 99, 1 }, 3);
	}
	if (grh) {
		message.to.grh_present = 1;
		message.to.hop_limit = grh->hop_limit;
		message.to.traffic_class = grh->traffic_class;
		message.to.flow_label = htobe32(grh->flow_label);
		memcpy(message.to.gid, grh->dgid.raw, sizeof(message.to.gid));
	}
	must(write(fd, &message, sizeof(message)) == sizeof(message));
}

void send_mads(const char *device, uint16_t sm_lid, struct ibv_global_route grh)
{
	int fd = open_port(device);

	/* Only this is answered, which uses a receive of QP1. */
	send_mad(fd, SA, sm_lid, 0, NULL);
	send_mad(fd, DIRECTED, PERMISSIVE, 0, NULL);
	send_mad(fd, ROUTED, NOBODY, 0, NULL);
	send_mad(fd, MAKERS, NOBODY, 0, NULL);
	send_mad(fd, MAKERS, NOBODY, 2, NULL);
	send_mad(fd, MAKERS, NOBODY, 0, &grh);
	/* This waits for the sends to complete. */
	must(!close(fd));
}
