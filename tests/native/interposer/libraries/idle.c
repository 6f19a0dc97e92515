/* The least that stands for idle.h: blocks of device 0, in a queue. */
#include "idle.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "cuda.h"
#include "interposer.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct {
    uint64_t pointer;
    size_t nbytes;
} blocks[1024];
static size_t oldest, count;
static atomic_size_t total;

void add_idle_block(size_t nbytes) {
    int (*allocate)(uint64_t *, size_t) = interposer_original("cuMemAlloc_v2");
    pthread_mutex_lock(&lock);
    if (allocate(&blocks[count].pointer, nbytes)) abort();
    total += blocks[count++].nbytes = nbytes;
    pthread_mutex_unlock(&lock);
}

size_t idle_bytes(int device) { return device ? 0 : total; }

size_t idle_free(int device, size_t nbytes, bool may_wait) {
    (void)may_wait;
    size_t freed = 0;
    pthread_mutex_lock(&lock);
    for (; !device && freed < nbytes && oldest < count; oldest++) {
        if (cuda.cuMemFree_v2(blocks[oldest].pointer)) abort();
        freed += blocks[oldest].nbytes;
    }
    total -= freed;
    pthread_mutex_unlock(&lock);
    return freed;
}
