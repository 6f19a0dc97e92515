/* Each device has a list of its IDLE and TAKEN blocks, in order of use. `list_lock` guards all the
   lists and every change of state, and is never held across a call to the driver. A device's
   `free_lock` is held across the waits, so only `idle_free` takes it. */
#include "idle.h"

#include <pthread.h>

#include "cuda.h"
#include "util.h"

/* The wait for a TAKEN block must end: its owner may need the GIL, which the waiter may hold. */
enum { TAKEN_TIMEOUT_US = 100000 };

typedef struct {
    IdleBlock *oldest, *newest;
    _Atomic size_t nbytes; /* This counts FREEING blocks too, until the driver has their memory. */
    _Atomic size_t freed_bytes;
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
        if (block->state == WITHDRAWN)
            list->nbytes += block->nbytes;
        else
            detach(list, block);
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

static bool is_device(int device) { return device >= 0 && device < MAX_DEVICES; }

size_t idle_bytes(int device) { return is_device(device) ? lists[device].nbytes : 0; }

size_t idle_freed_bytes(int device) { return is_device(device) ? lists[device].freed_bytes : 0; }

/* Move the oldest IDLE blocks to `batch`, until it has `nbytes`. They are of one context and pool.
 */
static void claim(List *list, List *batch, size_t nbytes) {
    lock_lists();
    for (IdleBlock *block = list->oldest, *next; block && nbytes; block = next) {
        const IdleBlock *first = batch->oldest ? batch->oldest : block;
        next = block->newer;
        if (block->state != IDLE || block->stream != first->stream ||
            block->anchor_id != first->anchor_id || block->pool != first->pool)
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

static bool has_live_context(const IdleBlock *block) {
    enum { BUFFER_ID = 7 };
    uint64_t id = 0;
    return !cuda.cuPointerGetAttributes(1, (int[]){BUFFER_ID}, (void *[]){&id}, block->anchor) &&
           id == block->anchor_id;
}

/* The host waits, since a wait on the stream would hold up all that is queued there later. */
static bool wait_and_free(const IdleBlock *block) {
    for (size_t i = 0; i < block->fence_count; i++)
        if (cuda.cuEventSynchronize(block->fences[i])) return false;
    return !cuda.cuMemFreeAsync(block->pointer, block->stream);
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
        /* A trim gives back only the blocks whose frees a wait has seen end. */
        cuda.cuStreamSynchronize(first->stream);
        cuda.cuMemPoolTrimTo(first->pool, 0);
        cuda.cuCtxPopCurrent_v2(&(void *){NULL});
    }
    finish(list, &freed, FREED);
    finish(list, batch, WITHDRAWN);
}

size_t idle_free(int device, size_t nbytes) {
    if (!idle_bytes(device)) return 0;
    List *list = &lists[device];
    size_t before = list->freed_bytes, freed;
    int mode = RELAXED_CAPTURE;
    cuda.cuThreadExchangeStreamCaptureMode(&mode);
    pthread_mutex_lock(&list->free_lock);
    uint64_t deadline = now_us() + TAKEN_TIMEOUT_US, since = 0;
    while ((freed = list->freed_bytes - before) < nbytes && list->nbytes) {
        List batch = {0};
        claim(list, &batch, nbytes - freed);
        if (batch.oldest)
            free_batch(list, &batch);
        else if (freed || now_us() > deadline)
            break;
        else
            back_off(&since);
    }
    pthread_mutex_unlock(&list->free_lock);
    cuda.cuThreadExchangeStreamCaptureMode(&mode);
    return freed;
}
