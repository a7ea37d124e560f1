/* What a program finds in /sys and /dev, and through dlopen. */
#include "node.h"

#include <dirent.h>
#include <dlfcn.h>
#include <endian.h>
#include <sys/stat.h>

#define text(...) ({ static char room[512]; snprintf(room, sizeof(room), __VA_ARGS__); room; })

static bool lists(const char *directory, const char *name)
{
	DIR *stream = opendir(directory);
	require(stream);
	int found = 0;
	for (int round = 0; round < 2; round++) {
		for (struct dirent *entry; (entry = readdir(stream));)
			found += !strcmp(entry->d_name, name);
		rewinddir(stream);
	}
	must(closedir(stream));
	return found == 2;
}

static bool says(struct ibv_device *device, const char *attribute, const char *wanted)
{
	char line[128] = "";
	FILE *file = fopen(text("%s/%s", device->ibdev_path, attribute), "r");
	require(file && fgets(line, sizeof(line), file));
	must(fclose(file));
	return !strcmp(line, text("%s\n", wanted));
}

static const char *groups(const void *bytes, int count)
{
	static char room[48];
	const unsigned char *byte = bytes;
	for (int i = 0; i < count; i++)
		sprintf(room + 5 * i, "%02x%02x:", byte[2 * i], byte[2 * i + 1]);
	room[5 * count - 1] = 0;
	return room;
}

static void the_device_file(struct ibv_device *device)
{
	struct stat status;
	const char *path = text("/dev/infiniband/%s", device->dev_name);
	must(stat(path, &status));
	require(S_ISCHR(status.st_mode));
	must(access(path, R_OK | W_OK));
	require(lists("/dev/infiniband", device->dev_name));
	refused(stat("/dev/infiniband/none", &status), -1, ENOENT);
}

static void sysfs_agrees_with_the_queries(struct node *node)
{
	struct ibv_device *device = node->context->device;
	struct ibv_device_attr card;
	struct stat status;
	uint16_t pkey;
	must(ibv_query_device(node->context, &card));
	must(ibv_query_pkey(node->context, 1, 0, &pkey));

	require(lists("/sys/class/infiniband", device->name));
	require(!lists("/sys/class/infiniband", "self"));
	require(lists(text("%s/ports/", device->ibdev_path), "1"));
	require(lists(device->ibdev_path, "board_id"));
	must(stat(device->dev_path, &status));
	require(S_ISDIR(status.st_mode));
	must(lstat(text("%s/node_guid", device->ibdev_path), &status));
	expect(status.st_mode, S_IFREG | 0444);
	refused(open(text("%s/ports/3/lid", device->ibdev_path), O_RDONLY), -1, ENOENT);
	refused(opendir(text("%s/node_guid", device->ibdev_path)), NULL, ENOTDIR);

	require(says(device, "node_type", "1: CA"));
	require(says(device, "fw_ver", card.fw_ver));
	require(says(device, "node_guid", groups(&card.node_guid, 4)));
	require(says(device, "device/vendor", "0x15b3"));
	require(says(device, "device/device", text("0x%04x", card.vendor_part_id)));
	require(says(device, "ports/1/state", "4: ACTIVE"));
	require(says(device, "ports/1/link_layer", "InfiniBand"));
	require(says(device, "ports/1/lid", text("0x%x", node->lid)));
	require(says(device, "ports/1/gids/0", groups(&node->gid, 8)));
	require(says(device, "ports/1/pkeys/0", text("0x%04x", be16toh(pkey))));
}

static void a_librarys_handle_gives_what_linking_does(void)
{
	void *verbs = dlopen("libibverbs.so.1", RTLD_NOW), *cm = dlopen("librdmacm.so.1", RTLD_LAZY);
	require(verbs && cm);
	require(dlsym(verbs, "ibv_open_device") == ibv_open_device);
	require(dlvsym(verbs, "ibv_open_device", "IBVERBS_1.1") == ibv_open_device);
	require(dlsym(verbs, "ibv_event_type_str") == ibv_event_type_str);
	require(!dlsym(verbs, "ibv_no_such_call"));

	const char *(*event_name)(int) = dlsym(cm, "rdma_event_str");
	must(strcmp(event_name(0), "RDMA_CM_EVENT_ADDR_RESOLVED"));
	must(dlclose(cm));
	must(dlclose(verbs));
	require(!dlopen("/nowhere/libibverbs.so.1", RTLD_NOW));
	require(strstr(dlerror(), "/nowhere"));
}

void test_discovery(void)
{
	struct node node = open_node();
	expect(fcntl(node.context->cmd_fd, F_GETFD), FD_CLOEXEC);
	the_device_file(node.context->device);
	sysfs_agrees_with_the_queries(&node);
	a_librarys_handle_gives_what_linking_does();
	close_node(&node);
}
