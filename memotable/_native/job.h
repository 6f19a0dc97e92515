/* The host's side of one copy or one digest: cutting it into pieces, and sharing those between the
   caller and the workers. Nothing here talks to the driver. */
#pragma once

#include <fenv.h>
#include <stdatomic.h>
#include <stdint.h>

#include "image.h"
#include "tuning.h"
#include "workers.h"

typedef enum { OK, UNAVAILABLE, NO_MEMORY, INTERRUPTED, FORKED, DRIVER_FAILED } Status;

typedef struct {
    uint64_t low, high;
} Digest;

/* The streaming interface of XXH3-128. */
typedef struct {
    void *(*create)(void);
    int (*destroy)(void *state);
    int (*reset)(void *state);
    int (*update)(void *state, const void *bytes, size_t nbytes);
    Digest (*finish)(const void *state);
} Hasher;

typedef struct {
    size_t start, stop;
    bool hashed;
    Digest digest;
} Range;

typedef struct Piece {
    size_t start, nbytes;
    char *buffer;      /* This is its place in the ring, or NULL in a DIGEST job. */
    uint64_t position; /* This is the same place, counted without wrapping. */
    atomic_bool done;

    /* An upload stages a long hashed range as several parts, and the thread that finishes the last
       hashes them all in the ring. The first part keeps the state of the range. */
    struct Piece *first_part; /* This is NULL unless the range is hashed. */
    Digest *digest;
    size_t parts;
    atomic_size_t unstaged_parts;
    atomic_bool awaits_hash; /* While this is set, the parts must stay in the ring. */
} Piece;

typedef struct {
    /* The caller sets these, and zeroes the rest. */
    JobKind kind;
    const Image *image; /* A download without an image only takes digests. */
    Range *ranges;
    size_t range_count;
    Tuning tuning;
    const Hasher *hasher;
    bool (*interrupted)(void); /* The caller's thread asks this every `signal_us`. */

    atomic_bool cancelled;   /* Any thread may set this, and the job then ends as INTERRUPTED. */
    atomic_int float_errors; /* These are the FE_ flags that casts raised. */

    /* Pieces pass in order through the counters: finished <= taken <= released <= count. */
    Piece *pieces;
    size_t count, finished;
    atomic_size_t taken, released;
    bool has_absent_pages;  /* The host's memory is new, or a file that is not cached. */
    atomic_size_t prepared; /* This counts a download's huge pages, or an upload's pieces. */
    atomic_bool stopped, out_of_memory;
    WorkerGroup *workers;
    unsigned generation;
    uint64_t next_signal_check, idle_since;
    fenv_t float_environment;
} Job;

/* Cut the ranges into pieces. If this succeeds, job_end must follow. */
Status job_begin(Job *job);

/* Let any thread take the pieces before `count`. */
void job_release(Job *job, size_t count);

/* Update `finished`, and return whether the job may go on. */
Status job_poll(Job *job);

/* Do one piece on the caller's thread, or wait a moment for the workers. */
void job_work(Job *job);

/* Wait until no worker is using the job or its memory, and return its final status. */
Status job_end(Job *job, Status status);

/* Run a DIGEST job from beginning to end. */
Status job_digest(Job *job);
