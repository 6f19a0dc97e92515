#include "cuda.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

enum { MEMORY_TYPE = 2, IS_MANAGED = 8, RANGE_START = 11, RANGE_SIZE = 12 };
enum { ON_HOST = 1, ON_DEVICE = 2 };

Cuda cuda;
static char failure[256];

static void *find(const char *name) {
    void *function = dlsym(cuda.library, name);
    if (!function) snprintf(failure, sizeof failure, "the CUDA driver has no %s", name);
    return function;
}

static void load(void) {
    if (!(cuda.library = dlopen("libcuda.so.1", RTLD_LAZY))) {
        snprintf(failure, sizeof failure, "the CUDA driver did not load: %s", dlerror());
        return;
    }
#define FIND(name, ...) cuda.name = find(#name);
    CUDA_FUNCTIONS(FIND)
}

const char *cuda_load(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    return *failure ? failure : NULL;
}

bool cuda_is_pageable(uint64_t address) {
    uint64_t type = 0;
    int result = cuda.cuPointerGetAttributes(1, (int[]){MEMORY_TYPE}, (void *[]){&type}, address);
    return result ? result == NOT_INITIALIZED : !type;
}

Memory cuda_memory_at(uint64_t address) {
    uint64_t type = 0, is_managed = 0, start = 0, size = 0;
    int attributes[] = {MEMORY_TYPE, IS_MANAGED, RANGE_START, RANGE_SIZE};
    void *values[] = {&type, &is_managed, &start, &size};
    if (!address) return (Memory){.kind = UNKNOWN};
    int result = cuda.cuPointerGetAttributes(4, attributes, values, address);
    if (result) return (Memory){.kind = result == NOT_INITIALIZED ? PAGEABLE : UNKNOWN};
    MemoryKind kind = is_managed          ? MANAGED
                      : type == ON_DEVICE ? DEVICE
                      : type == ON_HOST   ? PINNED
                      : type              ? UNKNOWN
                                          : PAGEABLE;
    return (Memory){kind, start, start + size};
}
