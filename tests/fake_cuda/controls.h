/* What a test can ask of the fake driver. FAKE_CUDA_MEMORY gives the bytes of each device (1 GiB),
   FAKE_CUDA_DEVICES their number (1), and FAKE_CUDA_TRACE=1 prints each call and its result. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(default)

/* Work that is queued after a hold waits for the release. A wait of 20 seconds is a misuse. */
void fake_hold(void *stream);
void fake_release(void *stream);
size_t fake_waiters(void); /* This many threads are waiting for a hold. */

/* A prefix such as "cuMemcpy" stands for all the entry points whose names start with it. */
size_t fake_calls(const char *prefix);
/* Fail the nth such call from now, or all if `nth` is 0. A result of 0 cancels that. */
void fake_fail(const char *prefix, size_t nth, int result);
/* Run `callback` as each such call begins, with no lock held. NULL cancels that. */
void fake_before(const char *prefix, void (*callback)(void));

/* These count copies between the host and a device, by the kind of the host's memory. */
size_t fake_pageable_copies(void);
size_t fake_pinned_copies(void);

size_t fake_errors(void);  /* This counts every result but success and NOT_READY. */
size_t fake_misuses(void); /* Each is also printed, after "fake CUDA misuse: ". */

size_t fake_free_memory(int device);
void fake_set_attribute(int attribute, int value);
/* Make cuGetProcAddress answer for cuMemHostRegister with an address that is not exported. */
void fake_hide_exports(void);
/* Read device memory as it is now, without running any queued work. */
void fake_peek(void *to, uint64_t from, size_t nbytes);

#pragma GCC visibility pop
