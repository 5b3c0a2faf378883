/* The least that passes for libibverbs. LIST_ERRNO makes listing fail; otherwise it lists DEVICES
 * devices, and opening one fails with OPEN_ERRNO. */
#include <errno.h>
#include <stddef.h>

struct device {
    void *ops[2];
    int types[2];
    char name[64], dev_name[64], dev_path[256], ibdev_path[256];
};

static struct device nic = {.name = "mlx5_0", .dev_name = "uverbs3"};
static struct device *list[] = {&nic, NULL};

struct device **ibv_get_device_list(int *count)
{
    errno = LIST_ERRNO;
    *count = DEVICES;
    return LIST_ERRNO ? NULL : list + 1 - DEVICES;
}

void ibv_free_device_list(struct device **freed) { (void)freed; }

unsigned long long ibv_get_device_guid(void) { return __builtin_bswap64(0x1122); }

void *ibv_open_device(void)
{
    errno = OPEN_ERRNO;
    return NULL;
}
