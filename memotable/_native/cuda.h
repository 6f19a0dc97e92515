/* The functions of the CUDA driver that the native code calls. These are always the driver's own,
   and never the interposer's wrappers. No CUDA header is needed to build them. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, NOT_READY = 600 }; /* These are result codes. */
enum { RELAXED_CAPTURE = 2, EVENT_DISABLE_TIMING = 2 };

#define CUDA_FUNCTIONS(X)                                                                          \
    X(cuCtxGetCurrent, void **context)                                                             \
    X(cuCtxGetDevice, int *device)                                                                 \
    X(cuCtxGetId, void *context, uint64_t *id)                                                     \
    X(cuCtxPopCurrent_v2, void **context)                                                          \
    X(cuCtxPushCurrent_v2, void *context)                                                          \
    X(cuCtxSetCurrent, void *context)                                                              \
    X(cuDeviceGetAttribute, int *value, int attribute, int device)                                 \
    X(cuDeviceGetCount, int *count)                                                                \
    X(cuDeviceGetUuid_v2, char *uuid, int device)                                                  \
    X(cuDevicePrimaryCtxGetState, int device, unsigned *flags, int *is_active)                     \
    X(cuDevicePrimaryCtxRelease_v2, int device)                                                    \
    X(cuDevicePrimaryCtxRetain, void **context, int device)                                        \
    X(cuEventCreate, void **event, unsigned flags)                                                 \
    X(cuEventQuery, void *event)                                                                   \
    X(cuEventRecord, void *event, void *stream)                                                    \
    X(cuEventSynchronize, void *event)                                                             \
    X(cuMemFreeAsync, uint64_t pointer, void *stream)                                              \
    X(cuMemFree_v2, uint64_t pointer)                                                              \
    X(cuMemGetInfo_v2, size_t *available, size_t *total)                                           \
    X(cuMemHostAlloc, void **memory, size_t nbytes, unsigned flags)                                \
    X(cuMemHostRegister_v2, void *memory, size_t nbytes, unsigned flags)                           \
    X(cuMemPoolGetAttribute, void *pool, int attribute, uint64_t *value)                           \
    X(cuMemPoolTrimTo, void *pool, size_t keep)                                                    \
    X(cuMemcpyDtoHAsync_v2, void *to, uint64_t from, size_t nbytes, void *stream)                  \
    X(cuMemcpyHtoDAsync_v2, uint64_t to, const void *from, size_t nbytes, void *stream)            \
    X(cuPointerGetAttributes, unsigned count, int *attributes, void **values, uint64_t pointer)    \
    X(cuStreamGetCtx, void *stream, void **context)                                                \
    X(cuStreamGetId, void *stream, uint64_t *id)                                                   \
    X(cuStreamIsCapturing, void *stream, int *status)                                              \
    X(cuStreamSynchronize, void *stream)                                                           \
    X(cuThreadExchangeStreamCaptureMode, int *mode)

#define DECLARE(name, ...) int (*name)(__VA_ARGS__);
typedef struct {
    void *library; /* This is the handle from dlopen. */
    CUDA_FUNCTIONS(DECLARE)
} Cuda;
#undef DECLARE

extern Cuda cuda;

/* Fill in `cuda`, once. This does not start the driver. Return NULL, or why it failed. */
const char *cuda_load(void);

typedef enum { PAGEABLE, PINNED, MANAGED, DEVICE, UNKNOWN } MemoryKind;

typedef struct {
    MemoryKind kind;
    uint64_t start, stop; /* For device memory, this is the allocation. */
} Memory;

/* Whether the driver knows nothing of an address. This is quicker than the next. */
bool cuda_is_pageable(uint64_t address);

/* What lies at an address. Asking is never an error, so a sanitizer has nothing to report. */
Memory cuda_memory_at(uint64_t address);
