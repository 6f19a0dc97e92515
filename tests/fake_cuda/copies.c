/* Copies and fills, which return when the real driver's do. */
#include "fake.h"
#include "shapes.h"

enum { STAGING = MiB }; /* An upload from pageable memory leaves this much in flight. */

typedef enum { EITHER, ON_HOST, ON_DEVICE } Side;

static atomic_size_t pageable_copies, pinned_copies;

/* The bytes behind an address that the driver knows, or NULL if they are gone or too few. */
static char *bytes_at(uint64_t address, size_t nbytes) {
    const Block *block = block_at(address);
    if (!block || (block->free_id && has_run(block->free_id))) return NULL;
    size_t offset = address - block->start;
    return nbytes <= block->nbytes - offset ? block->bytes + offset : NULL;
}

static void move(char *to, const char *from, size_t nbytes) {
    if (to && from)
        memmove(to, from, nbytes);
    else
        misuse(0, "memory was freed or unpinned before a copy that uses it ran");
}

static void run_copy(const Work *work) {
    size_t nbytes = work->nbytes;
    move(bytes_at(work->to, nbytes), work->staged ?: bytes_at(work->from, nbytes), nbytes);
}

static int check(uint64_t address, size_t nbytes, Side side) {
    const Block *block = block_at(address);
    if (is_device_address(address) && (!block || block->free_id))
        return misuse(CU_INVALID_VALUE, "device memory was used after its free");
    if (!block && block_at(address + nbytes - 1)) return CU_INVALID_VALUE;
    if (!block) return address && side != ON_DEVICE ? CU_SUCCESS : CU_INVALID_VALUE;
    if (side == ON_HOST && block->kind == DEVICE) return CU_INVALID_VALUE;
    return bytes_at(address, nbytes) ? CU_SUCCESS : CU_INVALID_VALUE;
}

static void upload_pageable(Stream *stream, uint64_t to, const char *from, size_t nbytes) {
    size_t tail = nbytes < STAGING ? nbytes : STAGING, head = nbytes - tail;
    if (head) wait_for_stream(stream);
    if (head) move(bytes_at(to, head), from, head);
    void *staged = memcpy(malloc(tail), from + head, tail);
    enqueue(stream, (Work){.run = run_copy, .to = to + head, .nbytes = tail, .staged = staged});
}

static int copy(Stream *stream, uint64_t to, Side to_side, uint64_t from, Side from_side,
                size_t nbytes, bool is_synchronous) {
    TRY(is_synchronous ? check_not_captured(stream) : check_use(stream));
    if (!nbytes) return CU_SUCCESS;
    TRY(check(to, nbytes, to_side) ?: check(from, nbytes, from_side));
    if (stream->capture) return CU_SUCCESS;
    bool knows_to = block_at(to), knows_from = block_at(from);
    if (is_device_address(to) != is_device_address(from))
        ++*(knows_to && knows_from ? &pinned_copies : &pageable_copies);
    if (!knows_to || (!knows_from && is_synchronous)) wait_for_stream(stream);
    if (!knows_to)
        move((char *)to, knows_from ? bytes_at(from, nbytes) : (char *)from, nbytes);
    else if (!knows_from)
        upload_pageable(stream, to, (char *)from, nbytes);
    else
        enqueue(stream, (Work){.run = run_copy, .to = to, .from = from, .nbytes = nbytes});
    if (is_synchronous && !(is_device_address(to) && is_device_address(from)))
        wait_for_stream(stream);
    return CU_SUCCESS;
}

#define LINEAR(synchronous, asynchronous, to_side, from_side)                                      \
    STREAM_API(synchronous, _ptds, NULL, (uint64_t to, uint64_t from, size_t n), (to, from, n)) {  \
        return copy(stream, to, to_side, from, from_side, n, true);                                \
    }                                                                                              \
    STREAM_API(asynchronous, _ptsz, handle, (uint64_t to, uint64_t from, size_t n, void *handle),  \
               (to, from, n, handle)) {                                                            \
        return copy(stream, to, to_side, from, from_side, n, false);                               \
    }

LINEAR(cuMemcpy, cuMemcpyAsync, EITHER, EITHER)
LINEAR(cuMemcpyHtoD_v2, cuMemcpyHtoDAsync_v2, ON_DEVICE, ON_HOST)
LINEAR(cuMemcpyDtoH_v2, cuMemcpyDtoHAsync_v2, ON_HOST, ON_DEVICE)
LINEAR(cuMemcpyDtoD_v2, cuMemcpyDtoDAsync_v2, ON_DEVICE, ON_DEVICE)

static uint64_t row_of(const Side3D *side, size_t y, size_t z) {
    uint64_t start = side->type == IN_HOST ? side->host : side->device;
    return start + ((side->z + z) * side->height + side->y + y) * side->pitch + side->x;
}

/* Each row counts as one copy. */
static int copy_3d(Stream *stream, const Copy3D *shape, bool is_synchronous) {
    if (!shape) return CU_INVALID_VALUE;
    for (size_t z = 0; z < shape->depth; z++)
        for (size_t y = 0; y < shape->height; y++)
            TRY(copy(stream, row_of(&shape->to, y, z), EITHER, row_of(&shape->from, y, z), EITHER,
                     shape->width, is_synchronous));
    return CU_SUCCESS;
}

static Side3D widen(Side2D side) {
    return (Side3D){side.x, side.y, .type = side.type, side.host, side.device, .pitch = side.pitch};
}

static int copy_2d(Stream *stream, const Copy2D *shape, bool is_synchronous) {
    if (!shape) return CU_INVALID_VALUE;
    Copy3D wide = {widen(shape->from), widen(shape->to), shape->width, shape->height, 1};
    return copy_3d(stream, &wide, is_synchronous);
}

STREAM_API(cuMemcpy2D_v2, _ptds, NULL, (const Copy2D *shape), (shape)) {
    return copy_2d(stream, shape, true);
}

STREAM_API(cuMemcpy2DUnaligned_v2, _ptds, NULL, (const Copy2D *shape), (shape)) {
    return copy_2d(stream, shape, true);
}

STREAM_API(cuMemcpy2DAsync_v2, _ptsz, handle, (const Copy2D *shape, void *handle),
           (shape, handle)) {
    return copy_2d(stream, shape, false);
}

STREAM_API(cuMemcpy3D_v2, _ptds, NULL, (const Copy3D *shape), (shape)) {
    return copy_3d(stream, shape, true);
}

STREAM_API(cuMemcpy3DAsync_v2, _ptsz, handle, (const Copy3D *shape, void *handle),
           (shape, handle)) {
    return copy_3d(stream, shape, false);
}

STREAM_API(cuMemcpyBatchAsync_v2, _ptsz, handle,
           (uint64_t *to, uint64_t *from, size_t *sizes, size_t count, void *attributes,
            size_t *firsts, size_t attribute_count, void *handle),
           (to, from, sizes, count, attributes, firsts, attribute_count, handle)) {
    if (stream->kind == IS_LEGACY) return CU_INVALID_VALUE;
    for (size_t i = 0; i < count; i++)
        TRY(copy(stream, to[i], EITHER, from[i], EITHER, sizes[i], false));
    return CU_SUCCESS;
}

STREAM_API(cuMemcpyBatchAsync, _ptsz, handle,
           (uint64_t *to, uint64_t *from, size_t *sizes, size_t count, void *attributes,
            size_t *firsts, size_t attribute_count, size_t *failed, void *handle),
           (to, from, sizes, count, attributes, firsts, attribute_count, failed, handle)) {
    if (failed) *failed = SIZE_MAX;
    return cuMemcpyBatchAsync_v2_body(stream, to, from, sizes, count, NULL, NULL, 0, handle);
}

static void run_fill(const Work *work) {
    char *bytes = bytes_at(work->to, work->nbytes);
    if (bytes)
        memset(bytes, (int)work->from, work->nbytes);
    else
        misuse(0, "memory was freed before a fill of it ran");
}

/* A test can use this in place of a kernel. */
STREAM_API(cuMemsetD8Async, _ptsz, handle,
           (uint64_t to, uint8_t value, size_t nbytes, void *handle), (to, value, nbytes, handle)) {
    TRY(check_use(stream) ?: check(to, nbytes, ON_DEVICE));
    Work work = {.run = run_fill, .to = to, .from = value, .nbytes = nbytes};
    if (!stream->capture) enqueue(stream, work);
    return CU_SUCCESS;
}

STREAM_API(cuMemsetD8_v2, _ptds, NULL, (uint64_t to, uint8_t value, size_t nbytes),
           (to, value, nbytes)) {
    return cuMemsetD8Async_body(stream, to, value, nbytes, NULL);
}

size_t fake_pageable_copies(void) { return pageable_copies; }

size_t fake_pinned_copies(void) { return pinned_copies; }

void fake_peek(void *to, uint64_t from, size_t nbytes) {
    pthread_mutex_lock(&lock);
    move(to, bytes_at(from, nbytes), nbytes);
    pthread_mutex_unlock(&lock);
}
