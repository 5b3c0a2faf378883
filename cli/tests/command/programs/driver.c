// Uses libcuda as a program of its own would, with no header: there may be no toolkit.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static void *cuda;
#define CALL(name, ...) ((int (*)())dlsym(cuda, #name))(__VA_ARGS__)
#define SHOW(name, ...) printf(#name " %d\n", CALL(name, __VA_ARGS__))

static int from_callback;

static void fill_slowly(void *pinned) {
    usleep(20000);
    strcpy(pinned, "in order");
    from_callback = CALL(cuCtxSynchronize, 0);
}

int main(void) {
    cuda = dlopen("libcuda.so.1", RTLD_NOW);
    if (!cuda || !dlsym(cuda, "softverbs_cuInit")) {
        printf("no stand-in, and cuInit is %s\n", dlsym(RTLD_DEFAULT, "cuInit") ? "taken" : "free");
        return 0;
    }
    int count = 0;
    void *context, *stream, *pinned;
    uint64_t memory;
    char text[16] = "";
    SHOW(cuDeviceGetCount, &count);
    if (CALL(cuInit, 0)) {
        SHOW(cuInit, 0);
        return 0;
    }
    CALL(cuDeviceGetCount, &count);
    SHOW(cuMemAlloc_v2, &memory, sizeof text);
    CALL(cuCtxCreate_v2, &context, 0, count - 1);
    CALL(cuMemAlloc_v2, &memory, sizeof text);
    CALL(cuMemAllocHost_v2, &pinned, sizeof text);
    // The default stream waits for a blocking one, which waits for its host function.
    CALL(cuStreamCreate, &stream, 0);
    CALL(cuLaunchHostFunc, stream, fill_slowly, pinned);
    CALL(cuMemcpyHtoDAsync_v2, memory, pinned, sizeof text, stream);
    CALL(cuMemcpyDtoH_v2, text, memory, sizeof text);
    printf("%d GPUs, %s, callback %d\n", count, text, from_callback);
    // A destroyed stream's work goes on, and is waited for as before.
    for (int non_blocking = 0; non_blocking < 2; non_blocking++) {
        strcpy(pinned, "too early");
        CALL(cuStreamCreate, &stream, non_blocking);
        CALL(cuLaunchHostFunc, stream, fill_slowly, pinned);
        CALL(cuStreamDestroy_v2, stream);
        non_blocking ? CALL(cuCtxSynchronize, 0) : CALL(cuStreamSynchronize, NULL);
        printf("destroyed, %s\n", (char *)pinned);
    }
    SHOW(cuLaunchKernel, NULL);
    return 0;
}
