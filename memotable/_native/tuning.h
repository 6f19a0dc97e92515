/* The choices that decide the speed of a job, and never its result. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef enum { UPLOAD, DOWNLOAD, DIGEST } JobKind;

typedef struct {
    size_t piece;     /* A thread takes this many bytes at a time. */
    size_t batch;     /* Adjacent pieces are merged into driver copies of up to this many bytes. */
    size_t depth;     /* An upload queues a partial batch only while fewer copies are in flight. */
    size_t threads;   /* This counts the caller. */
    size_t pool_size; /* All jobs together start at most this many workers. */
    size_t spin_us;   /* A worker waits this long for its next piece before it sleeps. */
    size_t signal_us; /* Signal handlers run this often during a job, or never if it is zero. */
    size_t prefault;  /* Workers map or read absent host pages this many bytes ahead. */
    int streaming;    /* Stores bypass the CPU's cache. */
    int caller_works; /* The caller takes pieces too, even when workers have come. */
} Tuning;

/* A job is dense if it copies the host's bytes as they lie, and hashed if it takes digests. */
Tuning tune(JobKind kind, size_t nbytes, bool dense, bool hashed, size_t cores);
