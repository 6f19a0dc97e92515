/* Stream-ordered pools. A freed block keeps its memory from the device until a synchronization has
   seen the free end, and then until a trim or the release threshold lets it go. */
#include "fake.h"

enum { GRANULE = 2 * MiB };
enum { RELEASE_THRESHOLD = 4, RESERVED = 5, USED = 7 };

typedef struct Pool {
    int device;
    size_t reserved, threshold;
    struct Pool *next;
} Pool;

static Pool *pools, *defaults[MAX_DEVICES];

size_t reserved_by_pools(int device) {
    size_t nbytes = 0;
    EACH (pool, pools) nbytes += pool->device == device ? pool->reserved : 0;
    return nbytes;
}

static size_t bytes_in(const Pool *pool, bool with_freed) {
    size_t nbytes = 0;
    EACH (block, blocks) {
        if (block->pool == pool && (with_freed || !block->free_id)) nbytes += block->nbytes;
    }
    return nbytes;
}

static void trim(Pool *pool, size_t keep) {
    if (keep >= pool->reserved) return;
    size_t held = bytes_in(pool, true), needed = round_up(held > keep ? held : keep, GRANULE);
    if (needed < pool->reserved) pool->reserved = needed;
}

void after_synchronization(void) {
    for (Block *block = blocks, *next; block; block = next) {
        next = block->next;
        if (block->free_id && has_run(block->free_id)) remove_block(block);
    }
    EACH (pool, pools) trim(pool, pool->threshold);
}

/* The fourth word of the properties is the device. */
API(cuMemPoolCreate, STARTED, (Pool **out, const int *properties), (out, properties)) {
    if (properties[3] < 0 || properties[3] >= device_count) return CU_INVALID_VALUE;
    return *out = ADD(pools, .device = properties[3]), 0;
}

API(cuDeviceGetDefaultMemPool, STARTED, (Pool **out, int device), (out, device)) {
    if (device < 0 || device >= device_count) return CU_INVALID_DEVICE;
    if (!defaults[device]) defaults[device] = ADD(pools, .device = device);
    return *out = defaults[device], 0;
}

API(cuDeviceGetMemPool, STARTED, (Pool **out, int device), (out, device)) {
    return cuDeviceGetDefaultMemPool_body(out, device);
}

API(cuMemPoolSetAttribute, STARTED, (Pool *pool, int attribute, const uint64_t *value),
    (pool, attribute, value)) {
    if (!pool || attribute != RELEASE_THRESHOLD) return CU_INVALID_VALUE;
    return pool->threshold = *value, 0;
}

API(cuMemPoolGetAttribute, STARTED, (Pool *pool, int attribute, uint64_t *value),
    (pool, attribute, value)) {
    if (pool && attribute == RELEASE_THRESHOLD) return *value = pool->threshold, 0;
    if (pool && attribute == RESERVED) return *value = pool->reserved, 0;
    if (pool && attribute == USED) return *value = bytes_in(pool, false), 0;
    return CU_INVALID_VALUE;
}

API(cuMemPoolTrimTo, STARTED, (Pool *pool, size_t keep), (pool, keep)) {
    TRY(pool ? check_unsafe_call() : CU_INVALID_VALUE);
    return trim(pool, keep), 0;
}

STREAM_API(cuMemAllocFromPoolAsync, _ptsz, handle,
           (uint64_t *out, size_t nbytes, Pool *pool, void *handle), (out, nbytes, pool, handle)) {
    TRY(out && pool ? check_use(stream) : CU_INVALID_VALUE);
    if (!nbytes) return *out = 0, 0;
    if (nbytes > device_size) return CU_OUT_OF_MEMORY;
    size_t needed = nbytes;
    EACH (block, blocks) {
        bool is_reusable = block->free_id && (block->freed_on == stream || has_run(block->free_id));
        if (block->pool == pool && !is_reusable) needed += block->nbytes;
    }
    needed = round_up(needed, GRANULE);
    if (needed > pool->reserved + free_memory(pool->device)) return CU_OUT_OF_MEMORY;
    if (needed > pool->reserved) pool->reserved = needed;
    *out = add_device_block(nbytes, pool->device)->start;
    blocks->pool = pool;
    return CU_SUCCESS;
}

STREAM_API(cuMemAllocAsync, _ptsz, handle, (uint64_t *out, size_t nbytes, void *handle),
           (out, nbytes, handle)) {
    Pool *pool;
    TRY(cuDeviceGetDefaultMemPool_body(&pool, stream->context->device));
    return cuMemAllocFromPoolAsync_body(stream, out, nbytes, pool, handle);
}

static void nothing(const Work *work) {}

STREAM_API(cuMemFreeAsync, _ptsz, handle, (uint64_t start, void *handle), (start, handle)) {
    TRY(check_not_captured(stream));
    Block *block = block_at(start);
    if (!block || block->start != start || block->free_id || block->kind != DEVICE)
        return start ? misuse(CU_INVALID_VALUE, "memory was freed twice, or never allocated") : 0;
    block->freed_on = stream;
    block->free_id = enqueue(stream, (Work){.run = nothing});
    return CU_SUCCESS;
}
