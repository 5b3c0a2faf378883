/* Loads libibverbs at run time, as NCCL and TensorPipe do, and says what it finds. It needs no
 * RDMA headers. Its arguments: the library's name, then `twice` to free a domain twice, and
 * `crash` to crash after that. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <sys/resource.h>

static void *library;

static void *verb(const char *name)
{
	return dlvsym(library, name, "IBVERBS_1.1");
}

#define CALL(result, name, argument) ((result (*)(void *))verb(name))(argument)

int main(int argc, char **argv)
{
	struct rlimit memlock;
	int count = -1;

	if (!(library = dlopen(argv[1], RTLD_NOW)))
		return printf("%s\n", dlerror()), 1;
	void **list = CALL(void **, "ibv_get_device_list", &count);
	if (!list)
		return printf("errno %d\n", errno), 1;
	printf("%d devices:", count);
	for (void **device = list; *device; device++)
		printf(" %s", CALL(char *, "ibv_get_device_name", *device));
	getrlimit(RLIMIT_MEMLOCK, &memlock);
	printf("; memlock %lld\n", (long long)memlock.rlim_cur);
	if (argc > 2) {
		void *domain = CALL(void *, "ibv_alloc_pd", CALL(void *, "ibv_open_device", list[0]));
		CALL(int, "ibv_dealloc_pd", domain);
		CALL(int, "ibv_dealloc_pd", domain);
	}
	if (argc > 3)
		raise(SIGSEGV);
	return 0;
}
