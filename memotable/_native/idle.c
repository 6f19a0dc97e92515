/* Each device has a list of its IDLE and TAKEN blocks, in order of use. `list_lock` guards all the
   lists and every change of state, and is never held across a wait for the device. A device's
   `free_lock` is held across the waits, so only `idle_free` takes it. */
#include "idle.h"

#include <pthread.h>
#include <stdatomic.h>

#include "cuda.h"
#include "util.h"

/* The wait for a TAKEN block must end: its owner may need the GIL, which the waiter may hold. */
enum { TAKEN_TIMEOUT_US = 100000 };

typedef struct {
    IdleBlock *oldest, *newest;
    IdleBlock latest;      /* This copy of the last block to be listed names the pool. */
    _Atomic size_t nbytes; /* This counts FREEING blocks too, until the driver has their memory. */
    _Atomic size_t freed_bytes;
    atomic_bool has_pool;
    pthread_mutex_t free_lock;
} List;

static List lists[MAX_DEVICES];
static pthread_mutex_t list_lock = PTHREAD_MUTEX_INITIALIZER;

static void lock_lists(void) { pthread_mutex_lock(&list_lock); }
static void unlock_lists(void) { pthread_mutex_unlock(&list_lock); }

static void append(List *list, IdleBlock *block) {
    block->older = list->newest;
    block->newer = NULL;
    *(list->newest ? &list->newest->newer : &list->oldest) = block;
    list->newest = block;
}

static void detach(List *list, IdleBlock *block) {
    *(block->older ? &block->older->newer : &list->oldest) = block->newer;
    *(block->newer ? &block->newer->older : &list->newest) = block->older;
}

/* A forked child must leave its parent's memory alone. */
static void empty_lists(void) {
    for (List *list = lists; list < lists + MAX_DEVICES; list++) {
        for (IdleBlock *block = list->oldest; block; block = block->newer) block->state = WITHDRAWN;
        *list = (List){.free_lock = PTHREAD_MUTEX_INITIALIZER};
    }
    unlock_lists();
}

static void set_up(void) {
    for (List *list = lists; list < lists + MAX_DEVICES; list++)
        pthread_mutex_init(&list->free_lock, NULL);
    pthread_atfork(lock_lists, unlock_lists, empty_lists);
}

bool idle_take(IdleBlock *block) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, set_up);
    List *list = &lists[block->device];
    lock_lists();
    bool is_there = block->state < FREEING;
    if (is_there) {
        if (block->state == WITHDRAWN) {
            list->nbytes += block->nbytes;
            list->latest = *block;
            list->has_pool = true;
        } else {
            detach(list, block);
        }
        append(list, block);
        block->state = TAKEN;
    }
    unlock_lists();
    return is_there;
}

void idle_give_back(IdleBlock *block) {
    lock_lists();
    if (block->state == TAKEN) block->state = IDLE;
    unlock_lists();
}

bool idle_withdraw(IdleBlock *block) {
    List *list = &lists[block->device];
    lock_lists();
    if (block->state == IDLE || block->state == TAKEN) {
        detach(list, block);
        list->nbytes -= block->nbytes;
        block->state = WITHDRAWN;
    }
    bool is_there = block->state == WITHDRAWN;
    unlock_lists();
    return is_there;
}

static bool has_live_context(const IdleBlock *block) {
    enum { BUFFER_ID = 7 };
    uint64_t id = 0;
    return !cuda.cuPointerGetAttributes(1, (int[]){BUFFER_ID}, (void *[]){&id}, block->anchor) &&
           id == block->anchor_id;
}

/* What the pool has beyond its live blocks. `latest` receives a block that names that pool. */
static size_t spare_bytes(const List *list, IdleBlock *latest) {
    enum { RESERVED = 5, USED = 7 };
    uint64_t reserved, used;
    lock_lists();
    *latest = list->latest;
    unlock_lists();
    if (!latest->pool || !has_live_context(latest) ||
        cuda.cuMemPoolGetAttribute(latest->pool, RESERVED, &reserved) ||
        cuda.cuMemPoolGetAttribute(latest->pool, USED, &used))
        return 0;
    return reserved - min(reserved, used);
}

size_t idle_bytes(int device) {
    if (!is_device(device) || !lists[device].has_pool) return 0;
    int mode = RELAXED_CAPTURE;
    cuda.cuThreadExchangeStreamCaptureMode(&mode);
    size_t nbytes = lists[device].nbytes + spare_bytes(&lists[device], &(IdleBlock){0});
    cuda.cuThreadExchangeStreamCaptureMode(&mode);
    return nbytes;
}

size_t idle_freed_bytes(int device) { return is_device(device) ? lists[device].freed_bytes : 0; }

static bool has_work_queued(const IdleBlock *block) {
    if (!has_live_context(block)) return false;
    for (size_t i = 0; i < block->fence_count; i++)
        if (cuda.cuEventQuery(block->fences[i]) == NOT_READY) return true;
    return false;
}

/* Move the oldest IDLE blocks of one context and pool to `batch`, until it has `nbytes`. */
static void claim(List *list, List *batch, size_t nbytes, bool may_wait) {
    lock_lists();
    for (IdleBlock *block = list->oldest, *next; block && nbytes; block = next) {
        const IdleBlock *first = batch->oldest ? batch->oldest : block;
        next = block->newer;
        if (block->state != IDLE || block->stream != first->stream ||
            block->anchor_id != first->anchor_id || block->pool != first->pool ||
            (!may_wait && has_work_queued(block)))
            continue;
        detach(list, block);
        append(batch, block);
        block->state = FREEING;
        nbytes -= min(nbytes, block->nbytes);
    }
    unlock_lists();
}

static void finish(List *list, const List *batch, BlockState state) {
    lock_lists();
    for (IdleBlock *block = batch->oldest, *next; block; block = next) {
        size_t nbytes = block->nbytes;
        next = block->newer;
        block->state = state; /* Its owner may drop it from here on. */
        if (state == FREED) list->freed_bytes += nbytes;
        list->nbytes -= nbytes;
    }
    unlock_lists();
}

/* The host waits, since a wait on the stream would hold up all that is queued there later. */
static bool wait_and_free(const IdleBlock *block) {
    for (size_t i = 0; i < block->fence_count; i++)
        if (cuda.cuEventSynchronize(block->fences[i])) return false;
    return !cuda.cuMemFreeAsync(block->pointer, block->stream);
}

/* With the context current. A trim gives back only the blocks whose frees a wait has seen end.
   Only after the trim can every kind of allocator, and other processes, have the memory. */
static void trim(const IdleBlock *block) {
    cuda.cuStreamSynchronize(block->stream);
    cuda.cuMemPoolTrimTo(block->pool, 0);
}

static size_t trim_spare_bytes(const List *list) {
    IdleBlock latest;
    size_t before = spare_bytes(list, &latest);
    if (!before || cuda.cuCtxPushCurrent_v2(latest.context)) return 0;
    trim(&latest);
    cuda.cuCtxPopCurrent_v2(&(void *){NULL});
    return before - min(before, spare_bytes(list, &latest));
}

/* What cannot be freed, as in a dead or broken context, is left to its owner. */
static void free_batch(List *list, List *batch) {
    const IdleBlock *first = batch->oldest;
    List freed = {0};
    if (has_live_context(first) && !cuda.cuCtxPushCurrent_v2(first->context)) {
        for (IdleBlock *block; (block = batch->oldest) && wait_and_free(block);) {
            detach(batch, block);
            append(&freed, block);
        }
        trim(first);
        cuda.cuCtxPopCurrent_v2(&(void *){NULL});
    }
    finish(list, &freed, FREED);
    finish(list, batch, WITHDRAWN);
}

size_t idle_free(int device, size_t nbytes, bool may_wait) {
    if (!idle_bytes(device)) return 0;
    List *list = &lists[device];
    size_t before = list->freed_bytes, freed;
    int mode = RELAXED_CAPTURE;
    cuda.cuThreadExchangeStreamCaptureMode(&mode);
    pthread_mutex_lock(&list->free_lock);
    size_t trimmed = trim_spare_bytes(list);
    uint64_t deadline = now_us() + TAKEN_TIMEOUT_US, since = 0;
    while ((freed = trimmed + list->freed_bytes - before) < nbytes && list->nbytes) {
        List batch = {0};
        claim(list, &batch, nbytes - freed, may_wait);
        if (batch.oldest)
            free_batch(list, &batch);
        else if (freed || !may_wait || now_us() > deadline)
            break;
        else
            back_off(&since);
    }
    pthread_mutex_unlock(&list->free_lock);
    cuda.cuThreadExchangeStreamCaptureMode(&mode);
    return freed;
}
