#include "ring.h"

#include "util.h"

/* A piece has the same alignment in the ring as in the image, up to this many bytes. */
enum { ALIGNMENT = 256 };

typedef struct {
    Ring *ring;
    Job *job;
    Target target;
    size_t queued; /* The copies of this many pieces have been given to the driver. */
    size_t hashed; /* This many pieces of an upload no longer wait for a hash. */
} StagedCopy;

_Thread_local uint64_t stream_wait_ns;

#define TRY(call)                                                                                  \
    do {                                                                                           \
        Status status_ = (call);                                                                   \
        if (status_) return status_;                                                               \
    } while (0)

static Status check(Ring *ring, int result) {
    if (!result) return OK;
    ring->error = result;
    return DRIVER_FAILED;
}

static uint64_t end_of(const Piece *piece) { return piece->position + piece->nbytes; }

static Fence *fence_at(Ring *ring, size_t age) {
    return &ring->fences[(ring->oldest + age) % ring->event_count];
}

static void reset(Ring *ring) {
    ring->oldest = ring->pending = 0;
    ring->tail = ring->head;
    ring->unfenced = false;
}

/* If every event is in use, the newest moves forward to cover the new copies as well. */
static Status add_fence(Ring *ring, void *stream) {
    if (ring->pending < ring->event_count) ring->pending++;
    Fence *fence = fence_at(ring, ring->pending - 1);
    fence->position = ring->head;
    TRY(check(ring, ring->driver.record_event(fence->event, stream)));
    ring->unfenced = false;
    return OK;
}

static void drop_oldest_fence(Ring *ring) {
    ring->tail = fence_at(ring, 0)->position;
    ring->oldest = (ring->oldest + 1) % ring->event_count;
    ring->pending--;
}

static Status drop_passed_fences(Ring *ring) {
    while (ring->pending) {
        int result = ring->driver.query_event(fence_at(ring, 0)->event);
        if (result == NOT_READY) break;
        TRY(check(ring, result));
        drop_oldest_fence(ring);
    }
    return OK;
}

static Status wait_for_oldest_fence(Ring *ring) {
    TRY(check(ring, ring->driver.synchronize_event(fence_at(ring, 0)->event)));
    drop_oldest_fence(ring);
    return OK;
}

static Status drain(Ring *ring, void *stream) {
    ring->unfenced = true;
    TRY(check(ring, ring->driver.synchronize_stream(stream)));
    reset(ring);
    return OK;
}

Status ring_admit(Ring *ring, const Job *job, Target target) {
    for (const Range *range = job->ranges; range < job->ranges + job->range_count; range++)
        if (range->hashed && range->stop - range->start > ring->size / 4) return UNAVAILABLE;
    if (ring->pending && !ring->unfenced) {
        int result = ring->driver.query_event(fence_at(ring, ring->pending - 1)->event);
        if (result != NOT_READY) {
            TRY(check(ring, result));
            ring->pending = 0;
        }
    }
    bool idle = !ring->pending && !ring->unfenced;
    return idle || ring->stream_key == target.stream_key ? OK : UNAVAILABLE;
}

/* Deal with what earlier jobs left in flight. Only an upload on the same stream can follow it. */
static Status take_over(Ring *ring, JobKind kind, Target target) {
    if (!ring->pending && !ring->unfenced)
        reset(ring);
    else if (ring->unfenced || kind == DOWNLOAD)
        TRY(drain(ring, target.stream));
    /* An upload that starts at the beginning wastes no room. A download goes on round the ring,
       since a device writes slowly to memory that is still in a core's cache. */
    if (kind == UPLOAD && !ring->pending) ring->tail = ring->head = 0;
    ring->stream_key = target.stream_key;
    return OK;
}

/* Pieces that are adjacent in the image are adjacent in the ring too, except where it wraps. So
   small pieces, which keep all threads busy, merge into large copies, which keep the link busy. */
static void place_pieces(const Ring *ring, Job *job) {
    uint64_t position = ring->head;
    for (Piece *piece = job->pieces; piece < job->pieces + job->count; piece++) {
        position += (piece->start - position) % ALIGNMENT;
        if (position % ring->size + piece->nbytes > ring->size)
            position += ring->size - position % ring->size + piece->start % ALIGNMENT;
        piece->position = position;
        piece->buffer = ring->memory + position % ring->size;
        position += piece->nbytes;
    }
}

/* Return the first piece from `first` on that ends after `position`. */
static size_t pieces_until(const Job *job, size_t first, uint64_t position) {
    while (first < job->count && end_of(&job->pieces[first]) <= position) first++;
    return first;
}

/* Return where the next batch would end if all of its pieces were ready. */
static size_t end_of_batch(const StagedCopy *copy) {
    const Job *job = copy->job;
    uint64_t limit = job->pieces[copy->queued].position + job->tuning.batch;
    return pieces_until(job, copy->queued + 1, limit);
}

/* Queue the pieces before `stop` in as few copies as possible, with one event after them. */
static Status queue_batch(StagedCopy *copy, size_t stop) {
    Ring *ring = copy->ring;
    const Piece *pieces = copy->job->pieces;
    ring->unfenced = true;
    ring->head = end_of(&pieces[stop - 1]);
    while (copy->queued < stop) {
        const Piece *first = &pieces[copy->queued++];
        size_t nbytes = first->nbytes;
        while (copy->queued < stop && pieces[copy->queued].start == first->start + nbytes &&
               pieces[copy->queued].buffer == first->buffer + nbytes)
            nbytes += pieces[copy->queued++].nbytes;
        if (!nbytes) continue;
        uint64_t device = copy->target.address + first->start;
        void *stream = copy->target.stream;
        TRY(check(ring, copy->job->kind == UPLOAD
                            ? ring->driver.copy_to_device(device, first->buffer, nbytes, stream)
                            : ring->driver.copy_to_host(first->buffer, device, nbytes, stream)));
    }
    return add_fence(ring, copy->target.stream);
}

/* Each copy has a fixed cost, so staged pieces wait to fill a batch while the link is busy. */
static Status queue_staged_pieces(StagedCopy *copy) {
    const Job *job = copy->job;
    while (copy->queued < job->finished) {
        size_t stop = end_of_batch(copy);
        bool more_are_coming = job->finished < min(stop, job->released);
        if (more_are_coming && copy->ring->pending >= job->tuning.depth) {
            TRY(drop_passed_fences(copy->ring));
            if (copy->ring->pending >= job->tuning.depth) break;
        }
        TRY(queue_batch(copy, min(stop, job->finished)));
    }
    return OK;
}

/* Return the position before which both the device and the hashes have finished with the ring. */
static uint64_t free_until(StagedCopy *copy) {
    const Piece *pieces = copy->job->pieces;
    while (copy->hashed < copy->queued && !pieces[copy->hashed].awaits_hash) copy->hashed++;
    uint64_t tail = copy->ring->tail;
    return copy->hashed < copy->queued ? min(tail, pieces[copy->hashed].position) : tail;
}

/* Until the link has taken the job's first piece, it is the stream's earlier work that holds it up.
 */
static Status wait_for_room(StagedCopy *copy) {
    bool has_begun = copy->ring->tail > copy->job->pieces->position;
    uint64_t began = now_ns();
    Status status = wait_for_oldest_fence(copy->ring);
    if (!has_begun) stream_wait_ns += now_ns() - began;
    return status;
}

static Status upload(StagedCopy *copy) {
    Ring *ring = copy->ring;
    Job *job = copy->job;
    for (;;) {
        job_release(job, pieces_until(job, job->released, free_until(copy) + ring->size));
        if (copy->queued == job->released && ring->pending)
            TRY(wait_for_room(copy));
        else
            job_work(job);
        TRY(job_poll(job));
        TRY(queue_staged_pieces(copy));
        if (copy->queued == job->count) return OK;
        if (job->released < job->count) TRY(drop_passed_fences(ring));
    }
}

static Status queue_free_space(StagedCopy *copy) {
    Ring *ring = copy->ring;
    const Job *job = copy->job;
    uint64_t limit = job->pieces[job->finished].position + ring->size;
    while (copy->queued < job->count && ring->pending < ring->event_count) {
        size_t stop = end_of_batch(copy);
        if (end_of(&job->pieces[stop - 1]) > limit) break;
        TRY(queue_batch(copy, stop));
    }
    return OK;
}

static Status download(StagedCopy *copy) {
    Ring *ring = copy->ring;
    Job *job = copy->job;
    TRY(queue_free_space(copy));
    workers_invite(job->workers, job->count); /* They wake while the first batch is on its way. */
    for (;;) {
        if (job->finished == job->released)
            TRY(wait_for_oldest_fence(ring));
        else
            job_work(job);
        TRY(drop_passed_fences(ring));
        job_release(job, min(pieces_until(job, job->released, ring->tail), copy->queued));
        TRY(job_poll(job));
        if (job->finished == job->count) return OK;
        TRY(queue_free_space(copy));
    }
}

Status ring_run(Ring *ring, Job *job, Target target) {
    /* With these limits the next batch always fits once everything before it has left the ring. */
    size_t largest = ring->size / 4;
    job->tuning.piece = min(job->tuning.piece, largest);
    job->tuning.batch = min(job->tuning.batch, 2 * largest);

    TRY(ring_admit(ring, job, target));
    TRY(take_over(ring, job->kind, target));
    TRY(job_begin(job));
    place_pieces(ring, job);
    StagedCopy copy = {.ring = ring, .job = job, .target = target};
    Status status = !job->count ? OK : job->kind == UPLOAD ? upload(&copy) : download(&copy);
    status = job_end(job, status);
    if (status && status != FORKED && copy.queued) {
        int first_error = ring->error;
        drain(ring, target.stream);
        ring->error = first_error;
    }
    return status;
}
