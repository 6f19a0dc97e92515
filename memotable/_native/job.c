#include "job.h"

#include <stdlib.h>

#include "pages.h"
#include "util.h"

enum {
    BLOCK = 16 << 10, /* This many bytes stay in the first-level cache between two passes. */
    MAX_SIGNAL_DELAY_US = 50000,
};

/* Streaming stores are quicker for a thread, by a third on a slow host, and the device is slow to
   read what is still in a core's own cache. But once the link is the bound, a piece waits a whole
   ring's time for it, and has by then reached the shared cache, which the device reads quicker than
   RAM. */
static bool should_stream(const Job *job, const Piece *piece) {
    size_t released = job->released, waiting = released - (size_t)(piece - job->pieces);
    bool waits_for_link = released < job->count && waiting * piece->nbytes <= 2 * job->tuning.batch;
    return job->tuning.streaming && !waits_for_link;
}

/* Read a piece of the image into its buffer, into the hash, or into both. The host's memory is read
   only once, so the digest is that of the staged bytes even if another thread is writing. */
static void read_piece(const Job *job, const Piece *piece, void *hash) {
    const Image *image = job->image;
    bool streaming = piece->buffer && should_stream(job, piece);
    if (!hash && !streaming) {
        image_gather(image, piece->start, piece->nbytes, piece->buffer);
    } else if (image->dense && !hash) {
        stream_copy(piece->buffer, image->address + piece->start, piece->nbytes);
    } else if (image->dense && !piece->buffer) {
        job->hasher->update(hash, image->address + piece->start, piece->nbytes);
    } else {
        _Alignas(64) char scratch[BLOCK];
        for (size_t done = 0; done < piece->nbytes; done += BLOCK) {
            size_t nbytes = min(BLOCK, piece->nbytes - done);
            char *block = piece->buffer && !streaming ? piece->buffer + done : scratch;
            image_gather(image, piece->start + done, nbytes, block);
            if (hash) job->hasher->update(hash, block, nbytes);
            if (streaming) stream_copy(piece->buffer + done, block, nbytes);
        }
    }
}

/* Casts round as they would on the caller's thread, and leave this thread's flags as they were. */
static void cast_piece(Job *job, const Piece *piece, void *hash) {
    fenv_t own;
    fegetenv(&own);
    fesetenv(&job->float_environment);
    feclearexcept(FE_ALL_EXCEPT);
    read_piece(job, piece, hash);
    job->float_errors |= fetestexcept(FE_OVERFLOW | FE_UNDERFLOW | FE_INVALID);
    fesetenv(&own);
}

static void write_piece(const Job *job, const Piece *piece, void *hash) {
    const Image *image = job->image;
    if (hash) job->hasher->update(hash, piece->buffer, piece->nbytes);
    if (image && image->dense && job->tuning.streaming && job->has_absent_pages)
        stream_copy(image->address + piece->start, piece->buffer, piece->nbytes);
    else if (image)
        image_scatter(image, piece->start, piece->nbytes, piece->buffer);
}

static void *begin_hash(Job *job) {
    void *hash = job->hasher->create();
    if (hash)
        job->hasher->reset(hash);
    else
        job->out_of_memory = true;
    return hash;
}

static void end_hash(const Job *job, void *hash, Digest *digest) {
    *digest = job->hasher->finish(hash);
    job->hasher->destroy(hash);
}

static void hash_parts(Job *job, Piece *first) {
    void *hash = begin_hash(job);
    if (!hash) return;
    for (const Piece *part = first; part < first + first->parts; part++)
        job->hasher->update(hash, part->buffer, part->nbytes);
    end_hash(job, hash, first->digest);
    first->awaits_hash = false;
}

static void do_piece(Job *job, Piece *piece) {
    Piece *first = piece->first_part;
    void *hash = first && first->parts == 1 ? begin_hash(job) : NULL;
    if (job->kind == DOWNLOAD)
        write_piece(job, piece, hash);
    else if (job->image->casts)
        cast_piece(job, piece, hash);
    else
        read_piece(job, piece, hash);
    if (hash) end_hash(job, hash, first->digest);
    stream_fence();
    piece->done = true;
    if (first && first->parts > 1 && --first->unstaged_parts == 0) hash_parts(job, first);
}

/* Map one huge page of a download's destination ahead of the pieces. A fault inside a piece would
   hold up the ring while the kernel clears the page. If the call fails, the pieces take the faults.
 */
static bool populate_next_page(Job *job, size_t next) {
    const Image *image = job->image;
    uintptr_t start = (uintptr_t)image->address, stop = start + image->nbytes;
    uintptr_t horizon = min(stop, start + job->pieces[next].start + job->tuning.prefault);
    size_t page = job->prepared;
    uintptr_t low = (start / HUGE_PAGE + page) * HUGE_PAGE, high = min(low + HUGE_PAGE, stop);
    if (low >= horizon) return false;
    low = max(low, start);
    if (atomic_compare_exchange_strong(&job->prepared, &page, page + 1))
        pages_populate((char *)low, high - low);
    return true;
}

/* Have the disk read one more of an upload's pieces. Faults alone would keep too few reads in
   flight. */
static bool read_next_piece_ahead(Job *job, size_t next) {
    size_t index = job->prepared;
    if (index >= min(job->count, next + job->tuning.prefault / job->tuning.piece)) return false;
    const Piece *piece = &job->pieces[index];
    if (atomic_compare_exchange_strong(&job->prepared, &index, index + 1))
        pages_read_ahead(job->image->address + piece->start, piece->nbytes);
    return true;
}

static bool prepare_absent_pages(Job *job) {
    size_t next = job->taken;
    if (!job->has_absent_pages || !job->tuning.prefault || next == job->count) return false;
    return job->kind == DOWNLOAD ? populate_next_page(job, next) : read_next_piece_ahead(job, next);
}

static bool do_next_piece(Job *job) {
    size_t next = job->taken;
    while (next < job->released) {
        if (atomic_compare_exchange_weak(&job->taken, &next, next + 1)) {
            do_piece(job, &job->pieces[next]);
            return true;
        }
    }
    return false;
}

/* A worker that runs out of pieces spins briefly, since waking it again would take longer. */
static void help(void *argument) {
    Job *job = argument;
    for (uint64_t idle_since = 0; !job->stopped && job->taken < job->count;) {
        if (prepare_absent_pages(job) || do_next_piece(job))
            idle_since = 0;
        else if (!spin(&idle_since, job->tuning.spin_us))
            return;
    }
}

/* Return the number of pieces in a range, and write them out unless `pieces` is NULL. */
static size_t cut_range(const Job *job, Range *range, Piece *pieces) {
    if (!range->hashed && (job->kind == DIGEST || range->start == range->stop)) return 0;
    size_t count = 0, start = range->start, size = job->tuning.piece;
    if (range->hashed && job->kind != UPLOAD) size = SIZE_MAX;
    do {
        size_t nbytes = min(size, range->stop - start);
        if (pieces)
            pieces[count] = (Piece){
                .start = start, .nbytes = nbytes, .first_part = range->hashed ? pieces : NULL};
        count++;
        start += nbytes;
    } while (start < range->stop);
    if (pieces && range->hashed) {
        pieces->digest = &range->digest;
        pieces->unstaged_parts = pieces->parts = count;
        pieces->awaits_hash = count > 1;
    }
    return count;
}

static size_t cut(const Job *job, Piece *pieces) {
    size_t count = 0;
    for (size_t i = 0; i < job->range_count; i++)
        count += cut_range(job, &job->ranges[i], pieces ? pieces + count : NULL);
    return count;
}

Status job_begin(Job *job) {
    const Tuning *tuning = &job->tuning;
    job->count = cut(job, NULL);
    if (!(job->pieces = calloc(job->count + 1, sizeof(Piece)))) return NO_MEMORY;
    cut(job, job->pieces);
    if (job->count && job->image && job->image->dense) {
        const Range *last = &job->ranges[job->range_count - 1];
        job->has_absent_pages =
            pages_are_absent(job->image->address + last->start, last->stop - last->start);
    }
    if (job->image && job->image->casts) fegetenv(&job->float_environment);
    job->next_signal_check = now_us() + tuning->signal_us;
    size_t threads = min(tuning->threads, job->count);
    job->workers = workers_open(help, job, threads ? threads - 1 : 0, tuning->pool_size);
    job->generation = workers_generation();
    return OK;
}

void job_release(Job *job, size_t count) {
    if (count == job->released) return;
    job->released = count;
    workers_invite(job->workers, count - job->finished);
}

/* Asking can mean a wait for the GIL, so a slow answer puts the next question off. */
static bool is_interrupted(Job *job) {
    uint64_t before = now_us();
    if (!job->tuning.signal_us || before < job->next_signal_check) return false;
    bool interrupted = job->interrupted();
    uint64_t after = now_us();
    job->next_signal_check =
        after + job->tuning.signal_us + min(10 * (after - before), MAX_SIGNAL_DELAY_US);
    return interrupted;
}

Status job_poll(Job *job) {
    if (job->cancelled || is_interrupted(job)) return INTERRUPTED;
    if (job->generation != workers_generation()) return FORKED;
    if (job->out_of_memory) return NO_MEMORY;
    while (job->finished < job->count && job->pieces[job->finished].done) {
        job->finished++;
        job->idle_since = 0;
    }
    return OK;
}

void job_work(Job *job) {
    bool needed = job->tuning.caller_works || !workers_present(job->workers);
    if (needed && do_next_piece(job))
        job->idle_since = 0;
    else
        back_off(&job->idle_since);
}

Status job_end(Job *job, Status status) {
    job->stopped = true;
    if (job->generation == workers_generation()) workers_close(job->workers);
    free(job->pieces);
    return !status && job->out_of_memory ? NO_MEMORY : status;
}

Status job_digest(Job *job) {
    Status status = job_begin(job);
    if (status) return status;
    job_release(job, job->count);
    while (!(status = job_poll(job)) && job->finished < job->count) job_work(job);
    return job_end(job, status);
}
