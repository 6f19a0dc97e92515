#include "allocations.h"

#include <pthread.h>
#include <stdlib.h>
#include <unwind.h>

#include "cuda.h"
#include "idle.h"

enum { BUCKET_BITS = 12 };

typedef struct Record {
    Allocation allocation;
    struct Record *next;
} Record;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Record *buckets[1 << BUCKET_BITS];
static size_t record_count;
static _Atomic size_t totals[MAX_DEVICES];

static void lock_records(void) { pthread_mutex_lock(&lock); }
static void unlock_records(void) { pthread_mutex_unlock(&lock); }
static void watch_forks(void) { pthread_atfork(lock_records, unlock_records, unlock_records); }

static void take_lock(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    lock_records();
}

typedef struct {
    uint64_t *addresses;
    size_t count, limit;
} Stack;

static _Unwind_Reason_Code add_frame(struct _Unwind_Context *frame, void *argument) {
    Stack *stack = argument;
    stack->addresses[stack->count++] = _Unwind_GetIP(frame);
    return stack->count < stack->limit ? _URC_NO_REASON : _URC_END_OF_STACK;
}

size_t read_stack(uint64_t *addresses, size_t limit) {
    Stack stack = {addresses, 0, limit};
    _Unwind_Backtrace(add_frame, &stack);
    return stack.count;
}

/* The link that leads to the key's record, or else the null one that ends its bucket. */
static Record **link_to(uint64_t key) {
    Record **link = &buckets[key * 0x9e3779b97f4a7c15 >> (64 - BUCKET_BITS)];
    while (*link && (*link)->allocation.key != key) link = &(*link)->next;
    return link;
}

static void drop(Record **link) {
    Record *record = *link;
    if (!record) return;
    *link = record->next;
    totals[record->allocation.device] -= record->allocation.nbytes;
    record_count--;
    free(record);
}

void allocation_add(uint64_t key, bool is_handle, int device, size_t nbytes) {
    Record *record = is_device(device) ? malloc(sizeof *record) : NULL;
    if (!record) return;
    *record = (Record){.allocation = {key, is_handle, (uint64_t)device, nbytes, {0}}};
    read_stack(record->allocation.callers, CALLER_COUNT);
    take_lock();
    drop(link_to(key)); /* Memory also ends with its context, which leaves its record behind. */
    *link_to(key) = record;
    totals[device] += nbytes;
    record_count++;
    unlock_records();
}

void allocation_remove(uint64_t key) {
    take_lock();
    drop(link_to(key));
    unlock_records();
}

size_t allocated_bytes(int device) { return is_device(device) ? totals[device] : 0; }

static bool still_exists(const Allocation *allocation) {
    if (allocation->is_handle) return true;
    Memory memory = cuda_memory_at(allocation->key);
    return memory.kind == DEVICE && memory.start == allocation->key;
}

Allocation *allocations_list(size_t *count) {
    size_t copied = 0;
    take_lock();
    Allocation *list = malloc((record_count + 1) * sizeof *list);
    for (size_t i = 0; list && i < 1 << BUCKET_BITS; i++)
        for (Record *each = buckets[i]; each; each = each->next) list[copied++] = each->allocation;
    unlock_records();
    *count = 0;
    for (size_t i = 0; i < copied; i++)
        if (still_exists(&list[i])) list[(*count)++] = list[i];
    return list;
}
