/* The device memory that the program has from the driver, and the native code that asked for it.
   Stream-ordered pools are left out: they serve most calls faster than a stack can be read. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { CALLER_COUNT = 12 }; /* This many reach past the wrapper and the CUDA runtime. */

typedef struct {
    uint64_t key; /* This is the address, or the handle from cuMemCreate. */
    uint64_t is_handle, device, nbytes;
    uint64_t callers[CALLER_COUNT];
} Allocation;

/* Store the calling thread's return addresses, innermost first. Return how many there were. */
size_t read_stack(uint64_t *addresses, size_t limit);

void allocation_add(uint64_t key, bool is_handle, int device, size_t nbytes);

/* Call this before the free, since another thread may be given the same key right after it. */
void allocation_remove(uint64_t key);

size_t allocated_bytes(int device);

/* A copy of the records, for the caller to free, or NULL. */
Allocation *allocations_list(size_t *count);
