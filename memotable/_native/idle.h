/* The device memory of idle entries, which any thread can free without the GIL. An allocation can
   fail on any thread, and under a library's lock, where waiting for the GIL could deadlock. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { MAX_DEVICES = 256 };

static inline bool is_device(int device) { return device >= 0 && device < MAX_DEVICES; }

typedef enum {
    WITHDRAWN, /* It is not listed, and only its owner frees it. */
    IDLE,
    TAKEN, /* Its owner is queueing work on it, and will give it back in a moment. */
    FREEING,
    FREED,
} BlockState;

/* A live allocation from a stream-ordered pool. */
typedef struct IdleBlock {
    uint64_t pointer;
    size_t nbytes;
    int device;
    void *pool, *context;
    void *stream; /* This one of the context's streams never waits for a kernel of the program's. */
    uint64_t anchor, anchor_id; /* The context lives while this address has this buffer id. */
    /* These events follow all work on the block. Its owner may change them while it is TAKEN. */
    void **fences;
    size_t fence_count;
    _Atomic BlockState state;
    struct IdleBlock *older, *newer;
} IdleBlock;

/* The bytes that `idle_free` could free on a device: those of the listed blocks, and those that
   their pool has kept of blocks that were freed lately. This gives 0 for -1. */
size_t idle_bytes(int device);

/* Trim the pool, and then free idle blocks, oldest first, until `nbytes` have gone back to the
   driver or none is left. Return how many bytes that was, with those that other threads have freed
   meanwhile. Unless it `may_wait`, it passes over the blocks that are in use or have work queued.
 */
size_t idle_free(int device, size_t nbytes, bool may_wait);

/* The size of all the blocks that `idle_free` has ever freed on a device. */
size_t idle_freed_bytes(int device);

/* These three are for a block's owner, and never wait for the device. Those that return false do so
   because the block is FREEING or FREED. */
bool idle_take(IdleBlock *block);
void idle_give_back(IdleBlock *block);
bool idle_withdraw(IdleBlock *block);
