/* The device's side of a copy: passing its pieces through a ring of pinned memory. Only the calling
   thread talks to the driver, and it waits for no stream but the one that it was given. */
#pragma once

#include "cuda.h"
#include "job.h"

enum { MAX_EVENTS = 64, MIN_RING_SIZE = 4096 };

/* These have the signatures and the result codes of the CUDA driver's functions. Workers never call
   them, and so need no context. The emulator fills the table with its own methods. */
typedef struct {
    int (*copy_to_device)(uint64_t to, const void *from, size_t nbytes, void *stream);
    int (*copy_to_host)(void *to, uint64_t from, size_t nbytes, void *stream);
    int (*record_event)(void *event, void *stream);
    int (*query_event)(void *event);
    int (*synchronize_event)(void *event);
    int (*synchronize_stream)(void *stream);
    /* Only the thread of a task calls these. */
    int (*set_context)(void *context);
    int (*exchange_capture_mode)(int *mode);
} Driver;

/* When its event has passed, the device has finished with the ring up to `position`. */
typedef struct {
    void *event;
    uint64_t position;
} Fence;

/* A ring serves one job at a time. An upload leaves copies in flight, so its state outlives jobs.
 */
typedef struct {
    /* The owner sets these, and zeroes the rest. The size is a multiple of MIN_RING_SIZE. */
    char *memory;
    size_t size;
    Driver driver;
    size_t event_count;
    Fence fences[MAX_EVENTS]; /* This is a circular queue of `pending` fences, from `oldest` on. */

    atomic_bool in_use; /* Whoever sets this has the ring to itself. */
    size_t oldest, pending;
    uint64_t tail, head; /* Copies are in flight between these positions, which never wrap. */
    uint64_t stream_key; /* All of those copies are on this stream. */
    bool unfenced;       /* A failure has left a copy that no event follows. */
    int error;           /* This is the result of the driver call that failed. */
} Ring;

/* Byte i of the image belongs at `address + i`. Handles of streams are reused, but keys are not. */
typedef struct {
    uint64_t address;
    void *stream;
    uint64_t stream_key;
} Target;

/* The time that this thread's copies have spent waiting for earlier work on their streams. */
extern _Thread_local uint64_t stream_wait_ns;

/* Return OK if `ring_run` will not find the ring UNAVAILABLE for this job. This never waits. */
Status ring_admit(Ring *ring, const Job *job, Target target);

/* Run an UPLOAD or a DOWNLOAD, and return when the host's memory is no longer in use. After a
   failure, also wait for the copies that were queued.

   UNAVAILABLE means that nothing was done, because another stream is still using the ring or a
   hashed range is larger than a quarter of it. */
Status ring_run(Ring *ring, Job *job, Target target);
