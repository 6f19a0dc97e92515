/* The driver's functions that the scenarios call by linking. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define LEGACY ((void *)1)
#define PER_THREAD ((void *)2)

int cuInit(unsigned flags);
int cuGetProcAddress(const char *name, void **function, int version, uint64_t flags);
int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags,
                        int *status);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuDevicePrimaryCtxReset_v2(int device);
int cuCtxCreate_v2(void **context, unsigned flags, int device);
int cuCtxDestroy_v2(void *context);
int cuCtxSetCurrent(void *context);
int cuCtxSynchronize(void);
int cuStreamCreate(void **stream, unsigned flags);
int cuStreamSynchronize(void *stream);
int cuStreamBeginCapture_v2(void *stream, int mode);
int cuStreamEndCapture(void *stream, void **graph);
int cuThreadExchangeStreamCaptureMode(int *mode);
int cuLaunchHostFunc(void *stream, void (*function)(void *), void *argument);
int cuDeviceGetDefaultMemPool(void **pool, int device);
int cuMemAlloc_v2(uint64_t *pointer, size_t nbytes);
int cuMemAllocManaged(void **pointer, size_t nbytes, unsigned flags);
int cuMemCreate(uint64_t *handle, size_t nbytes, const int *properties, uint64_t flags);
int cuMemFree_v2(uint64_t pointer);
int cuMemGetInfo_v2(size_t *available, size_t *total);
int cuMemHostAlloc(void **memory, size_t nbytes, unsigned flags);
int cuMemHostRegister(void *memory, size_t nbytes, unsigned flags);
int cuMemHostRegister_v2(void *memory, size_t nbytes, unsigned flags);
int cuMemHostUnregister(void *memory);
int cuMemcpy(uint64_t to, uint64_t from, size_t nbytes);
int cuMemcpyHtoD_v2(uint64_t to, const void *from, size_t nbytes);
int cuMemcpyDtoH_v2(void *to, uint64_t from, size_t nbytes);
int cuMemcpyHtoDAsync_v2(uint64_t to, const void *from, size_t nbytes, void *stream);
int cuMemcpyDtoHAsync_v2(void *to, uint64_t from, size_t nbytes, void *stream);
int cuMemsetD8Async(uint64_t to, uint8_t value, size_t nbytes, void *stream);
