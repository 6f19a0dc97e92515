/* What becomes of a copy that reaches the driver: the table serves it, the engine makes it, or the
   driver does. */
#pragma once

#include <stdatomic.h>

#include "cuda.h"
#include "util.h"

typedef enum { TO_DEVICE, TO_HOST, EITHER_WAY } Direction;

/* These are in the order of OUTCOMES in memotable/diagnostics/traffic.py. */
typedef enum {
    STAGED, /* The engine made it. */
    SERVED, /* The table did. The driver made the rest. */
    SMALL,
    REFILLED,
    NOT_PAGEABLE,
    CAPTURED,
    NOT_LINEAR,
    UNAVAILABLE_NOW,
    UNTIMED, /* It was small, and has only been counted. */
    OUTCOME_COUNT
} Outcome;

typedef struct {
    /* The wrapper sets these. The stream is never null. */
    uint64_t to, from;
    size_t nbytes;
    Direction direction;
    void *stream;
    bool is_synchronous;

    Memory host, device;
    uint64_t stream_id, began_ns;
    uint64_t nanoseconds, waited_ns; /* The first leaves out the wait for the stream's work. */
    unsigned twice_concurrency;      /* The copies under way as it began, plus those as it ended. */
    bool fills_new_memory;
    Outcome outcome;
} Copy;

/* A thread has one of these while it is inside a wrapped function of a library. */
typedef struct Caller {
    /* Queue an upload from the table, and return whether that was done. This may be NULL. */
    bool (*ask_table)(struct Caller *caller, const Copy *copy);
    /* Count a copy that has been made, in place of `copy_settings.counts`. */
    void (*count)(struct Caller *caller, const Copy *copy);
    bool downloads_to_new_memory;
} Caller;

extern _Thread_local Caller *copy_caller;

typedef struct {
    _Atomic uint64_t calls, nbytes, nanoseconds, waited_ns, new_bytes;
} Count;

typedef struct {
    Count by_outcome[2][OUTCOME_COUNT]; /* The first index is the direction. */
} Counts;

typedef struct {
    atomic_size_t smallest; /* A smaller copy is over before a worker could wake. */
    atomic_size_t core_limit;
    atomic_size_t stops; /* Each stop of the interposer forgets the buffers that it has seen. */
    atomic_bool times_small_copies;
    Counts *_Atomic counts; /* These are of the copies that have no caller. */
} CopySettings;

extern CopySettings copy_settings;

/* These are in use until Python names others. */
extern Counts *first_counts;

/* Call this before any copy. Forked children then add to this process's counts, however they end.
 */
void share_counts_with_forks(void);

static inline bool is_noticed(size_t nbytes) {
    return nbytes >= copy_settings.smallest || copy_settings.times_small_copies;
}

/* Note an upload, and return whether this thread has lately uploaded other values from the same
   small buffer. Such a buffer is in this core's cache, and other cores' reads would slow the
   program's next write to it by more than they save. */
bool is_refilled(uint64_t from, size_t nbytes);

/* Return whether the copy is between the host and a device. Only then may the next two follow. */
bool copy_begin(Copy *copy);

/* Make the copy, or return false, and the driver must make all of it. So any error is its own. */
bool copy_take(Copy *copy);

/* Count a copy that has succeeded. */
void copy_end(Copy *copy);

/* Count a copy that is not `is_noticed`, at the least cost. */
void count_untimed(const Copy *copy);

/* These count copies that are always the driver's: a CUDA_MEMCPY2D, a CUDA_MEMCPY3D, a batch. */
void count_2d(const void *shape);
void count_3d(const void *shape);
void count_batch(const uint64_t *to, const uint64_t *from, const size_t *sizes, size_t count);
