#include "ring_pool.h"

#include <stdlib.h>
#include <sys/mman.h>

enum { EVENTS = 16, PORTABLE = 1 };

typedef enum { EMPTY, BUSY, READY, CLOSED } SlotState;

typedef struct {
    _Atomic SlotState state; /* The thread that sets BUSY has the rest to itself. */
    void *mapping;           /* This is NULL if the memory is the driver's. */
    Ring ring;
} Slot;

/* Pools are never freed, so the list needs no lock. A context's id is never used again. */
typedef struct Pool {
    uint64_t context_id;
    struct Pool *next;
    Slot slots[RING_COUNT];
} Pool;

static Pool *_Atomic pools;

static bool change_state(Slot *slot, SlotState from, SlotState to) {
    return atomic_compare_exchange_strong(&slot->state, &from, to);
}

/* A context's death unpins its rings. */
static bool is_dead(const Slot *slot) {
    return cuda_memory_at((uintptr_t)slot->ring.memory).kind == PAGEABLE;
}

/* A job that outlives its context may still be writing to the ring. No later one can claim it. */
static void unmap_dead_rings(void) {
    for (Pool *pool = pools; pool; pool = pool->next)
        for (Slot *slot = pool->slots; slot < pool->slots + RING_COUNT; slot++)
            if (slot->state == READY && is_dead(slot) && change_state(slot, READY, CLOSED) &&
                !atomic_exchange(&slot->ring.in_use, true) && slot->mapping)
                munmap(slot->mapping, slot->ring.size + HUGE_PAGE);
}

static Pool *pool_of(uint64_t context_id) {
    for (Pool *first = pools, *added = NULL;;) {
        for (Pool *pool = first; pool; pool = pool->next)
            if (pool->context_id == context_id) return free(added), pool;
        if (!added && !(added = calloc(1, sizeof(Pool)))) return NULL;
        added->context_id = context_id;
        added->next = first;
        if (atomic_compare_exchange_strong(&pools, &first, added)) return unmap_dead_rings(), added;
    }
}

/* Pinning huge pages of our own takes half the time of cuMemHostAlloc. */
static char *register_memory(Slot *slot, size_t size) {
    char *mapping =
        mmap(NULL, size + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) return NULL;
    char *memory = mapping + -(uintptr_t)mapping % HUGE_PAGE;
    madvise(mapping, size + HUGE_PAGE, MADV_HUGEPAGE);
    /* After a fork, copy-on-write could part us from the pages that the device has. */
    madvise(mapping, size + HUGE_PAGE, MADV_DONTFORK);
    /* This takes the faults outside the driver's lock. */
    for (size_t offset = 0; offset < size; offset += HUGE_PAGE) memory[offset] = 0;
    if (cuda.cuMemHostRegister_v2(memory, size, PORTABLE)) {
        munmap(mapping, size + HUGE_PAGE);
        return NULL;
    }
    slot->mapping = mapping;
    return memory;
}

static bool make_ring(Slot *slot, size_t size) {
    Ring *ring = &slot->ring;
    for (; ring->event_count < EVENTS; ring->event_count++)
        if (cuda.cuEventCreate(&ring->fences[ring->event_count].event, EVENT_DISABLE_TIMING))
            return false;
    void *memory = register_memory(slot, size);
    /* Under confidential computing, only the driver's own memory will do. */
    if (!memory && cuda.cuMemHostAlloc(&memory, size, PORTABLE)) return false;
    ring->memory = memory;
    ring->size = size;
    ring->driver = (Driver){cuda.cuMemcpyHtoDAsync_v2, cuda.cuMemcpyDtoHAsync_v2,
                            cuda.cuEventRecord,        cuda.cuEventQuery,
                            cuda.cuEventSynchronize,   cuda.cuStreamSynchronize,
                            cuda.cuCtxSetCurrent,      cuda.cuThreadExchangeStreamCaptureMode};
    return true;
}

Ring *pooled_ring(size_t index) {
    uint64_t context_id;
    Pool *pool = cuda.cuCtxGetId(NULL, &context_id) ? NULL : pool_of(context_id);
    if (!pool) return NULL;
    Slot *slot = &pool->slots[index];
    if (slot->state == EMPTY && change_state(slot, EMPTY, BUSY)) /* A refusal is remembered. */
        slot->state = make_ring(slot, ring_size(index)) ? READY : CLOSED;
    return slot->state == READY ? &slot->ring : NULL;
}

size_t pooled_ring_bytes(void) {
    size_t nbytes = 0;
    for (const Pool *pool = pools; pool; pool = pool->next)
        for (const Slot *slot = pool->slots; slot < pool->slots + RING_COUNT; slot++)
            if (slot->state == READY && !is_dead(slot)) nbytes += slot->ring.size;
    return nbytes;
}
