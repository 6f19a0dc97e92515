#include "copies.h"

#include <sched.h>
#include <sys/mman.h>

#include "probe.h"
#include "ring_pool.h"

enum {
    LARGEST_REFILL = 16 * MiB,
    RECENT_SOURCES = 8, /* An allocator hands a loop's temporaries fewer addresses than this. */
    SAMPLES = 8,
    INTEGRATED = 18,
    USES_HOST_PAGE_TABLES = 100,
};

static Counts private_counts;
CopySettings copy_settings = {.smallest = MiB, .counts = &private_counts};
Counts *first_counts = &private_counts;
_Thread_local Caller *copy_caller;

void share_counts_with_forks(void) {
    Counts *shared =
        mmap(NULL, sizeof(Counts), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (shared != MAP_FAILED) copy_settings.counts = first_counts = shared;
}

static uint64_t host_of(const Copy *copy) {
    return copy->direction == TO_DEVICE ? copy->from : copy->to;
}

static uint64_t device_of(const Copy *copy) {
    return copy->direction == TO_DEVICE ? copy->to : copy->from;
}

/* Managed memory stands for the host beside device memory, and for the device otherwise. */
static Direction direction_of(MemoryKind to, MemoryKind from) {
    if (to == UNKNOWN || from == UNKNOWN || to == from || (to < MANAGED && from < MANAGED))
        return EITHER_WAY;
    return to > from ? TO_DEVICE : TO_HOST;
}

bool copy_begin(Copy *copy) {
    Memory to = cuda_memory_at(copy->to), from = cuda_memory_at(copy->from);
    Direction found = direction_of(to.kind, from.kind);
    if (found == EITHER_WAY || (copy->direction != EITHER_WAY && copy->direction != found))
        return false;
    copy->direction = found;
    copy->host = found == TO_DEVICE ? from : to;
    copy->device = found == TO_DEVICE ? to : from;
    copy->waited_ns = stream_wait_ns;
    copy->began_ns = now_ns();
    return true;
}

/* A few words are enough to tell, since a wrong guess costs only time. */
bool is_refilled(uint64_t from, size_t nbytes) {
    if (nbytes < copy_settings.smallest || nbytes >= LARGEST_REFILL) return false;
    static _Thread_local struct {
        uint64_t address, stops, sample;
    } recent[RECENT_SOURCES];
    static _Thread_local size_t oldest;
    /* All the copies from one address share these words, whatever their sizes. */
    size_t step = copy_settings.smallest / SAMPLES;
    uint64_t sample = 0;
    for (size_t i = 0; i < SAMPLES; i++) {
        uint64_t word;
        __builtin_memcpy(&word, (char *)(uintptr_t)from + step * i, 8);
        sample = sample * 31 + word;
    }
    size_t i = 0;
    while (i < RECENT_SOURCES && recent[i].address != from) i++;
    size_t stops = copy_settings.stops;
    bool differs = i < RECENT_SOURCES && recent[i].stops == stops && recent[i].sample != sample;
    if (i == RECENT_SOURCES) i = oldest++ % RECENT_SOURCES;
    recent[i].address = from;
    recent[i].stops = stops;
    recent[i].sample = sample;
    return differs;
}

/* A device that shares the host's memory or its page tables needs no staging. */
static bool reads_host_memory(void) {
    int device, is_integrated, shares_tables;
    return cuda.cuCtxGetDevice(&device) ||
           cuda.cuDeviceGetAttribute(&is_integrated, INTEGRATED, device) || is_integrated ||
           cuda.cuDeviceGetAttribute(&shares_tables, USES_HOST_PAGE_TABLES, device) ||
           shares_tables;
}

/* Return STAGED, or why the copy is the driver's. That includes every copy that it may refuse. */
static Outcome examine(Copy *copy) {
    size_t last = copy->nbytes - 1;
    void *current, *streams;
    int is_capturing;
    if (copy->host.kind != PAGEABLE || copy->device.kind != DEVICE) return NOT_PAGEABLE;
    if (cuda.cuCtxGetCurrent(&current) || !current) return UNAVAILABLE_NOW;
    /* This comes first, since most other questions about a stream break its capture. */
    if (cuda.cuStreamIsCapturing(copy->stream, &is_capturing) || is_capturing) return CAPTURED;
    if (copy->nbytes < copy_settings.smallest) return SMALL;
    if (last >= copy->device.stop - device_of(copy) ||
        cuda_memory_at(device_of(copy) + last).kind != DEVICE)
        return UNAVAILABLE_NOW;
    if (cuda_memory_at(host_of(copy) + last).kind != PAGEABLE) return NOT_PAGEABLE;
    /* A device pointer that has been freed looks like pageable memory. */
    if (!is_readable(host_of(copy))) return UNAVAILABLE_NOW;
    if (cuda.cuStreamGetCtx(copy->stream, &streams) || streams != current ||
        cuda.cuStreamGetId(copy->stream, &copy->stream_id) || reads_host_memory())
        return UNAVAILABLE_NOW;
    return copy->direction == TO_DEVICE && is_refilled(copy->from, copy->nbytes) ? REFILLED
                                                                                 : STAGED;
}

static size_t usable_cores(void) {
    cpu_set_t cpus;
    if (sched_getaffinity(0, sizeof cpus, &cpus)) return copy_settings.core_limit;
    return min((size_t)CPU_COUNT(&cpus), copy_settings.core_limit);
}

/* New memory then faults in 2 MiB at a time. Any other is left as it is, since the advice splits
   its mapping, which `mremap` can then refuse. */
static void ask_for_huge_pages(uintptr_t start, uintptr_t stop) {
    start += -start % HUGE_PAGE;
    stop -= stop % HUGE_PAGE;
    /* While one thread clears a small array's only huge page, all the others would wait. */
    if (start + HUGE_PAGE < stop) madvise((void *)start, stop - start, MADV_HUGEPAGE);
}

static bool stage(Copy *copy) {
    size_t cores = usable_cores();
    if (cores < 2) return false; /* One thread stages no faster than the driver. */
    JobKind kind = copy->direction == TO_DEVICE ? UPLOAD : DOWNLOAD;
    if (kind == DOWNLOAD && copy_caller && copy_caller->downloads_to_new_memory)
        ask_for_huge_pages(copy->to, copy->to + copy->nbytes);
    Image image = {
        .address = (char *)(uintptr_t)host_of(copy), .nbytes = copy->nbytes, .dense = true};
    Range all = {.stop = copy->nbytes};
    Target target = {device_of(copy), copy->stream, copy->stream_id};
    Status status = UNAVAILABLE;
    for (size_t attempt = 0; status == UNAVAILABLE && attempt < RING_COUNT; attempt++) {
        Ring *ring = pooled_ring(ring_index(kind, copy->nbytes, attempt));
        if (!ring || atomic_exchange(&ring->in_use, true)) continue;
        Job job = {.kind = kind,
                   .image = &image,
                   .ranges = &all,
                   .range_count = 1,
                   .tuning = tune(kind, copy->nbytes, true, false, cores)};
        status = ring_run(ring, &job, target);
        ring->in_use = false;
        copy->fills_new_memory = kind == DOWNLOAD && status == OK && job.has_absent_pages;
    }
    return status == OK;
}

/* Wait where the driver does. It starts to read an async upload's source at once. A download waits
   first, so that it does not hold a ring for as long as the stream's work takes. */
static bool wait_for_stream(const Copy *copy) {
    if (copy->direction == TO_DEVICE && !copy->is_synchronous) return true;
    uint64_t began = now_ns();
    int result = cuda.cuStreamSynchronize(copy->stream);
    stream_wait_ns += now_ns() - began;
    return !result;
}

static Outcome make(Copy *copy) {
    bool is_upload = copy->direction == TO_DEVICE;
    if (!wait_for_stream(copy)) return UNAVAILABLE_NOW;
    static atomic_uint under_way;
    copy->twice_concurrency = ++under_way;
    Caller *caller = copy_caller;
    bool is_served = is_upload && caller && caller->ask_table && caller->ask_table(caller, copy);
    bool is_made = is_served || stage(copy);
    copy->twice_concurrency += under_way--;
    if (!is_made) return UNAVAILABLE_NOW;
    /* The driver's synchronous upload leaves next to nothing in flight, and programs rely on it. */
    if (is_upload && copy->is_synchronous && cuda.cuStreamSynchronize(copy->stream))
        return UNAVAILABLE_NOW;
    return is_served ? SERVED : STAGED;
}

bool copy_take(Copy *copy) {
    copy->outcome = examine(copy);
    bool is_ours = copy->outcome == STAGED;
    bool is_small_download = copy->outcome == SMALL && copy->direction == TO_HOST && copy->nbytes;
    if (!is_ours && (!is_small_download || reads_host_memory())) return false;
    int mode = RELAXED_CAPTURE; /* Our waits must not break a capture on another stream. */
    cuda.cuThreadExchangeStreamCaptureMode(&mode);
    if (is_ours)
        copy->outcome = make(copy);
    else /* The driver would wait too, and a profile must not take that for copying. */
        wait_for_stream(copy);
    cuda.cuThreadExchangeStreamCaptureMode(&mode);
    return copy->outcome == STAGED || copy->outcome == SERVED;
}

static void count(const Copy *copy) {
    if (copy_caller) {
        copy_caller->count(copy_caller, copy);
        return;
    }
    Count *total = &copy_settings.counts->by_outcome[copy->direction][copy->outcome];
    total->calls++;
    total->nbytes += copy->nbytes;
    total->nanoseconds += copy->nanoseconds;
    total->waited_ns += copy->waited_ns;
    if (copy->fills_new_memory) total->new_bytes += copy->nbytes;
}

void copy_end(Copy *copy) {
    copy->waited_ns = stream_wait_ns - copy->waited_ns;
    copy->nanoseconds = now_ns() - copy->began_ns - copy->waited_ns;
    /* Copies that run side by side share the link, and so share the time that has passed. */
    if (copy->twice_concurrency)
        copy->nanoseconds = copy->nanoseconds * 2 / copy->twice_concurrency;
    count(copy);
}

static void add_untimed(Direction direction, size_t nbytes) {
    if (direction == EITHER_WAY || !nbytes) return;
    Count *total = &copy_settings.counts->by_outcome[direction][UNTIMED];
    total->calls++;
    total->nbytes += nbytes;
}

void count_untimed(const Copy *copy) {
    Direction direction = copy->direction;
    if (direction == EITHER_WAY)
        direction = direction_of(cuda_memory_at(copy->to).kind, cuda_memory_at(copy->from).kind);
    add_untimed(direction, copy->nbytes);
}

/* One side of a CUDA_MEMCPY2D or a CUDA_MEMCPY3D. */
typedef struct {
    enum { IN_HOST = 1, IN_DEVICE, IN_ARRAY, IN_EITHER } type;
    uint64_t host, device, array;
} Side;

static MemoryKind kind_of(Side side) {
    if (side.type == IN_EITHER) return cuda_memory_at(side.device).kind;
    return side.type == IN_HOST ? PAGEABLE : DEVICE;
}

static void count_not_linear(Side to, Side from, size_t nbytes) {
    Direction direction = direction_of(kind_of(to), kind_of(from));
    if (!is_noticed(nbytes))
        add_untimed(direction, nbytes);
    else if (direction != EITHER_WAY)
        count(&(Copy){.nbytes = nbytes, .direction = direction, .outcome = NOT_LINEAR});
}

void count_2d(const void *shape) {
    const struct {
        struct {
            size_t x, y;
            Side side;
            size_t pitch;
        } from, to;
        size_t width, height;
    } *copy = shape;
    count_not_linear(copy->to.side, copy->from.side, copy->width * copy->height);
}

void count_3d(const void *shape) {
    const struct {
        struct {
            size_t x, y, z, level;
            Side side;
            size_t reserved, pitch, height;
        } from, to;
        size_t width, height, depth;
    } *copy = shape;
    count_not_linear(copy->to.side, copy->from.side, copy->width * copy->height * copy->depth);
}

void count_batch(const uint64_t *to, const uint64_t *from, const size_t *sizes, size_t count) {
    for (size_t i = 0; i < count; i++)
        count_not_linear((Side){.type = IN_EITHER, .device = to[i]},
                         (Side){.type = IN_EITHER, .device = from[i]}, sizes[i]);
}
