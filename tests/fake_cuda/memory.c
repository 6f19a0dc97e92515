/* Device, managed and pinned memory, and what can be asked about an address. */
#include <sys/mman.h>

#include "fake.h"

#define FIRST_DEVICE_ADDRESS (1ull << 52) /* The host faults at any access from here on. */

enum { ALIGNMENT = 512 };

Block *blocks;
size_t device_size;

bool is_device_address(uint64_t address) { return address >= FIRST_DEVICE_ADDRESS; }

Block *block_at(uint64_t address) {
    EACH (block, blocks)
        if (address - block->start < block->nbytes) return block;
    return NULL;
}

size_t free_memory(int device) {
    size_t used = reserved_by_pools(device);
    EACH (block, blocks) {
        if (block->kind == DEVICE && !block->pool && block->device == device)
            used += round_up(block->nbytes, ALIGNMENT);
    }
    return device_size - used;
}

static char *map(size_t nbytes) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    char *bytes = mmap(NULL, nbytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (bytes == MAP_FAILED) abort();
    return bytes;
}

static Block *add_host_block(unsigned kind, char *bytes, size_t nbytes) {
    return ADD(blocks, .kind = kind, .start = (uintptr_t)bytes, .id = new_id(), .nbytes = nbytes,
               .bytes = bytes, .device = current()->device, .context = current());
}

Block *add_device_block(size_t nbytes, int device) {
    static uint64_t end = FIRST_DEVICE_ADDRESS;
    Block *block = ADD(blocks, .kind = DEVICE, .start = end, .id = new_id(), .nbytes = nbytes,
                       .bytes = map(nbytes), .device = device);
    end += round_up(nbytes, ALIGNMENT);
    return block;
}

void remove_block(Block *block) {
    Block **link = &blocks;
    while (*link != block) link = &(*link)->next;
    *link = block->next;
    if (block->kind != REGISTERED) munmap(block->bytes, block->nbytes);
    free(block);
}

void free_blocks_of(const Context *context) {
    for (Block *block = blocks, *next; block; block = next) {
        next = block->next;
        if (block->context == context) remove_block(block);
    }
}

static int allocate(uint64_t *out, size_t nbytes, int device) {
    if (!out || !nbytes) return CU_INVALID_VALUE;
    if (nbytes > device_size || round_up(nbytes, ALIGNMENT) > free_memory(device))
        return CU_OUT_OF_MEMORY;
    *out = add_device_block(nbytes, device)->start;
    blocks->context = current();
    return CU_SUCCESS;
}

/* Like the real driver, this waits for all the work of the context, except for a pool's block. */
static int release(uint64_t start, unsigned kinds, int refusal) {
    TRY(check_unsafe_call());
    Block *block = block_at(start);
    if (block && block->context) wait_for_context(block->context->id);
    block = block_at(start);
    if (!block || block->start != start || block->free_id || !(kinds & 1u << block->kind))
        return misuse(refusal, "memory was released twice, or was never acquired");
    remove_block(block);
    return CU_SUCCESS;
}

API(cuMemAlloc_v2, CONTEXT, (uint64_t *out, size_t nbytes), (out, nbytes)) {
    return check_unsafe_call() ?: allocate(out, nbytes, current()->device);
}

API(cuMemAllocPitch_v2, CONTEXT,
    (uint64_t *out, size_t *pitch, size_t width, size_t height, unsigned item),
    (out, pitch, width, height, item)) {
    *pitch = round_up(width, ALIGNMENT);
    return cuMemAlloc_v2_body(out, *pitch * height);
}

API(cuMemFree_v2, STARTED, (uint64_t start), (start)) {
    return start ? release(start, 1 << DEVICE | 1 << MANAGED, CU_INVALID_VALUE) : CU_SUCCESS;
}

/* An array takes a byte for each element. Its handle is an address that cuMemFree takes. */
API(cuArrayCreate_v2, CONTEXT, (uint64_t *out, const size_t *shape), (out, shape)) {
    return cuMemAlloc_v2_body(out, shape[0] * shape[1]);
}

API(cuArray3DCreate_v2, CONTEXT, (uint64_t *out, const size_t *shape), (out, shape)) {
    return cuMemAlloc_v2_body(out, shape[0] * shape[1] * shape[2]);
}

API(cuMipmappedArrayCreate, CONTEXT, (uint64_t *out, const size_t *shape, unsigned levels),
    (out, shape, levels)) {
    return cuArray3DCreate_v2_body(out, shape);
}

/* The fourth word of the properties is the device. */
API(cuMemCreate, STARTED, (uint64_t *out, size_t nbytes, const int *properties, uint64_t flags),
    (out, nbytes, properties, flags)) {
    if (!properties || flags || nbytes % (2 * MiB)) return CU_INVALID_VALUE;
    if (properties[3] < 0 || properties[3] >= device_count) return CU_INVALID_DEVICE;
    return allocate(out, nbytes, properties[3]);
}

API(cuMemRelease, STARTED, (uint64_t handle), (handle)) { return cuMemFree_v2_body(handle); }

API(cuMemGetInfo_v2, CONTEXT, (size_t *available, size_t *total), (available, total)) {
    if (available) *available = free_memory(current()->device);
    if (total) *total = device_size;
    return CU_SUCCESS;
}

API(cuMemAllocManaged, CONTEXT, (uint64_t *out, size_t nbytes, unsigned flags),
    (out, nbytes, flags)) {
    TRY(nbytes ? check_unsafe_call() : CU_INVALID_VALUE);
    return *out = add_host_block(MANAGED, map(nbytes), nbytes)->start, 0;
}

API(cuMemHostAlloc, CONTEXT, (uint64_t *out, size_t nbytes, unsigned flags), (out, nbytes, flags)) {
    TRY(nbytes ? check_unsafe_call() : CU_INVALID_VALUE);
    return *out = add_host_block(HOST_ALLOCATED, map(nbytes), nbytes)->start, 0;
}

API(cuMemFreeHost, STARTED, (uint64_t start), (start)) {
    return release(start, 1 << HOST_ALLOCATED, CU_INVALID_VALUE);
}

API(cuMemHostRegister_v2, CONTEXT, (char *bytes, size_t nbytes, unsigned flags),
    (bytes, nbytes, flags)) {
    uint64_t start = (uintptr_t)bytes;
    TRY(bytes && nbytes && !is_device_address(start) ? check_unsafe_call() : CU_INVALID_VALUE);
    EACH (block, blocks) {
        if (block->start < start + nbytes && start < block->start + block->nbytes)
            return block->kind == REGISTERED ? CU_HOST_MEMORY_ALREADY_REGISTERED : CU_INVALID_VALUE;
    }
    return add_host_block(REGISTERED, bytes, nbytes), 0;
}

API(cuMemHostRegister, CONTEXT, (char *bytes, size_t nbytes, unsigned flags),
    (bytes, nbytes, flags)) {
    return cuMemHostRegister_v2_body(bytes, nbytes, flags);
}

API(cuMemHostUnregister, STARTED, (uint64_t start), (start)) {
    if (!block_at(start)) return CU_HOST_MEMORY_NOT_REGISTERED;
    return release(start, 1 << REGISTERED, CU_INVALID_VALUE);
}

API(cuMemHostGetDevicePointer_v2, CONTEXT, (uint64_t *out, uint64_t address, unsigned flags),
    (out, address, flags)) {
    return block_at(address) ? (*out = address, 0) : CU_INVALID_VALUE;
}

API(cuMemGetAddressRange_v2, CONTEXT, (uint64_t *start, size_t *nbytes, uint64_t address),
    (start, nbytes, address)) {
    const Block *block = block_at(address);
    if (!block) return CU_NOT_FOUND;
    if (start) *start = block->start;
    if (nbytes) *nbytes = block->nbytes;
    return CU_SUCCESS;
}

/* Each answer has the width that the real driver writes. */
static int describe(void *out, int attribute, const Block *block, uint64_t address) {
    enum { OWNER = 1, TYPE, ON_DEVICE, ON_HOST, BUFFER_ID = 7, IS_MANAGED, ORDINAL };
    enum { START = 11, SIZE, POOL = 17, BLOCK_ID = 20 };
    Block known = block ? *block : (Block){.device = -2};
    uint64_t *word = out;
    switch (attribute) {
    case OWNER:
        return *word = (uintptr_t)known.context, 0;
    case TYPE:
        return *(int *)out = !block ? 0 : known.kind <= MANAGED ? 2 : 1, 0;
    case ON_DEVICE:
        return *word = block ? address : 0, 0;
    case ON_HOST:
        return *word = known.kind == DEVICE ? 0 : address, 0;
    case BUFFER_ID:
    case BLOCK_ID:
        return *word = known.id, 0;
    case IS_MANAGED:
        return *(int *)out = known.kind == MANAGED, 0;
    case ORDINAL:
        return *(int *)out = known.device, 0;
    case START:
        return *word = known.start, 0;
    case SIZE:
        return *word = known.nbytes, 0;
    case POOL:
        return *word = (uintptr_t)known.pool, 0;
    default:
        return CU_INVALID_VALUE;
    }
}

API(cuPointerGetAttribute, STARTED, (void *out, int attribute, uint64_t address),
    (out, attribute, address)) {
    const Block *block = block_at(address);
    return block ? describe(out, attribute, block, address) : CU_INVALID_VALUE;
}

API(cuPointerGetAttributes, STARTED,
    (unsigned count, int *attributes, void **out, uint64_t address),
    (count, attributes, out, address)) {
    for (unsigned i = 0; i < count; i++)
        TRY(describe(out[i], attributes[i], block_at(address), address));
    return CU_SUCCESS;
}

size_t fake_free_memory(int device) {
    pthread_mutex_lock(&lock);
    size_t nbytes = free_memory(device);
    pthread_mutex_unlock(&lock);
    return nbytes;
}
