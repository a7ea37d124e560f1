/* A program that is linked with no RDMA library, and has a RUNPATH with two libraries in it. */
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

static void *found(void *address)
{
	if (!address) {
		puts(dlerror());
		exit(1);
	}
	return address;
}

#define call(library, name) ((typeof(name) *)found(dlsym(library, #name)))

static void *open_for_ever(void *path)
{
	return (void *)(long)open(path, O_RDONLY);
}

/* The calls that we stand in front of do to other paths what they always did. */
static void check_the_c_library(void)
{
	pthread_t thread;
	void *outcome;

	if (dlopen("no-such-library", RTLD_NOW) || eaccess("/", F_OK) || !dlerror())
		exit(2);
	if (mkfifo("fifo", 0600) || pthread_create(&thread, NULL, open_for_ever, "fifo") ||
	    pthread_cancel(thread) || pthread_join(thread, &outcome) || outcome != PTHREAD_CANCELED)
		exit(3);
}

int main(void)
{
	check_the_c_library();

	void *verbs = found(dlopen("libibverbs.so.1", RTLD_NOW | RTLD_DEEPBIND));
	void *cm = found(dlopen("librdmacm.so.1", RTLD_NOW));
	/* These two depend on who calls. */
	found(dlopen("later_library", RTLD_NOW));
	if (found(dlvsym(cm, "rdma_listen", "RDMACM_1.0")) != dlsym(RTLD_NEXT, "rdma_listen"))
		return 1;

	struct ibv_device *listed = call(verbs, ibv_get_device_list)(NULL)[0];
	struct ibv_device *reached = call(cm, rdma_get_devices)(NULL)[0]->device;
	printf("%s %s %s\n", listed->name, reached->name,
	       call(verbs, ibv_node_type_str)(listed->node_type));

	/* A copy of the program's own is found, and our calls still come before its. */
	void *own = found(dlopen("libibverbs.so.77", RTLD_NOW));
	found(dlsym(own, "ibv_teleport"));
	return call(own, ibv_alloc_pd) != call(verbs, ibv_alloc_pd);
}
