#include "interposer.h"

#include <pthread.h>
#include <string.h>

#include "allocations.h"
#include "copies.h"
#include "idle.h"
#include "pressure.h"
#include "rebind.h"
#include "registrations.h"
#include "siblings.h"

#define LEGACY ((void *)1)
#define PER_THREAD ((void *)2)

/* Each row is a kind of wrapper, an entry point, and what that kind needs to know of it. Names that
   end in _ptds or _ptsz take the null stream for the calling thread's own. */
#define ENTRY_POINTS(X)                                                                            \
    X(SYNC_COPY, cuMemcpy, EITHER_WAY, LEGACY)                                                     \
    X(SYNC_COPY, cuMemcpy_ptds, EITHER_WAY, PER_THREAD)                                            \
    X(SYNC_COPY, cuMemcpyHtoD_v2, TO_DEVICE, LEGACY)                                               \
    X(SYNC_COPY, cuMemcpyHtoD_v2_ptds, TO_DEVICE, PER_THREAD)                                      \
    X(SYNC_COPY, cuMemcpyDtoH_v2, TO_HOST, LEGACY)                                                 \
    X(SYNC_COPY, cuMemcpyDtoH_v2_ptds, TO_HOST, PER_THREAD)                                        \
    X(ASYNC_COPY, cuMemcpyAsync, EITHER_WAY, LEGACY)                                               \
    X(ASYNC_COPY, cuMemcpyAsync_ptsz, EITHER_WAY, PER_THREAD)                                      \
    X(ASYNC_COPY, cuMemcpyHtoDAsync_v2, TO_DEVICE, LEGACY)                                         \
    X(ASYNC_COPY, cuMemcpyHtoDAsync_v2_ptsz, TO_DEVICE, PER_THREAD)                                \
    X(ASYNC_COPY, cuMemcpyDtoHAsync_v2, TO_HOST, LEGACY)                                           \
    X(ASYNC_COPY, cuMemcpyDtoHAsync_v2_ptsz, TO_HOST, PER_THREAD)                                  \
    X(SYNC_SHAPED, cuMemcpy2D_v2, count_2d)                                                        \
    X(SYNC_SHAPED, cuMemcpy2D_v2_ptds, count_2d)                                                   \
    X(SYNC_SHAPED, cuMemcpy2DUnaligned_v2, count_2d)                                               \
    X(SYNC_SHAPED, cuMemcpy2DUnaligned_v2_ptds, count_2d)                                          \
    X(SYNC_SHAPED, cuMemcpy3D_v2, count_3d)                                                        \
    X(SYNC_SHAPED, cuMemcpy3D_v2_ptds, count_3d)                                                   \
    X(ASYNC_SHAPED, cuMemcpy2DAsync_v2, count_2d)                                                  \
    X(ASYNC_SHAPED, cuMemcpy2DAsync_v2_ptsz, count_2d)                                             \
    X(ASYNC_SHAPED, cuMemcpy3DAsync_v2, count_3d)                                                  \
    X(ASYNC_SHAPED, cuMemcpy3DAsync_v2_ptsz, count_3d)                                             \
    X(BATCH, cuMemcpyBatchAsync, (, size_t *failed, void *stream), (, failed, stream))             \
    X(BATCH, cuMemcpyBatchAsync_ptsz, (, size_t *failed, void *stream), (, failed, stream))        \
    X(BATCH, cuMemcpyBatchAsync_v2, (, void *stream), (, stream))                                  \
    X(BATCH, cuMemcpyBatchAsync_v2_ptsz, (, void *stream), (, stream))                             \
    X(ALLOCATION, cuMemAlloc_v2, (, size_t nbytes), (, nbytes), nbytes, nbytes)                    \
    X(ALLOCATION, cuMemAllocPitch_v2,                                                              \
      (, size_t *pitch, size_t width, size_t height, unsigned item),                               \
      (, pitch, width, height, item), (width * height), (*pitch * height))                         \
    X(ARRAY, cuArrayCreate_v2, (), ())                                                             \
    X(ARRAY, cuArray3DCreate_v2, (), ())                                                           \
    X(ARRAY, cuMipmappedArrayCreate, (, unsigned levels), (, levels))                              \
    X(POOL_ALLOCATION, cuMemAllocAsync, (, void *stream), (, stream))                              \
    X(POOL_ALLOCATION, cuMemAllocAsync_ptsz, (, void *stream), (, stream))                         \
    X(POOL_ALLOCATION, cuMemAllocFromPoolAsync, (, void *pool, void *stream), (, pool, stream))    \
    X(POOL_ALLOCATION, cuMemAllocFromPoolAsync_ptsz, (, void *pool, void *stream),                 \
      (, pool, stream))                                                                            \
    X(FREE, cuMemFree_v2, )                                                                        \
    X(FREE, cuMemRelease, )                                                                        \
    X(BEGIN_CAPTURE, cuStreamBeginCapture_v2, LEGACY)                                              \
    X(BEGIN_CAPTURE, cuStreamBeginCapture_v2_ptsz, PER_THREAD)                                     \
    X(BEGIN_CAPTURE_TO_GRAPH, cuStreamBeginCaptureToGraph, LEGACY)                                 \
    X(BEGIN_CAPTURE_TO_GRAPH, cuStreamBeginCaptureToGraph_ptsz, PER_THREAD)                        \
    X(END_CAPTURE, cuStreamEndCapture, LEGACY)                                                     \
    X(END_CAPTURE, cuStreamEndCapture_ptsz, PER_THREAD)                                            \
    X(WRITTEN_OUT, cuStreamDestroy_v2, )                                                           \
    X(WRITTEN_OUT, cuMemCreate, )                                                                  \
    X(WRITTEN_OUT, cuMemGetInfo_v2, )                                                              \
    X(WRITTEN_OUT, cuMemHostRegister, )                                                            \
    X(WRITTEN_OUT, cuMemHostRegister_v2, )                                                         \
    X(WRITTEN_OUT, cuMemHostUnregister, )                                                          \
    X(WRITTEN_OUT, cuGetProcAddress, )                                                             \
    X(WRITTEN_OUT, cuGetProcAddress_v2, )

#define INDEX(kind, name, ...) name##_index,
enum { ENTRY_POINTS(INDEX) ENTRY_POINT_COUNT };

static EntryPoint points[ENTRY_POINT_COUNT];
static atomic_bool is_on;

/* The driver's function has the type of its wrapper. */
#define REAL(name) ((typeof(wrap_##name) *)points[name##_index].real)
#define LIST(...) __VA_ARGS__

/* Copies */

#define COPY(call, ...)                                                                            \
    Copy copy = {.to = to, .from = from, .nbytes = nbytes, __VA_ARGS__};                           \
    bool is_timed = is_on && is_noticed(nbytes);                                                   \
    if (is_timed && !copy_begin(&copy)) return call;                                               \
    int result = is_timed && copy_take(&copy) ? 0 : call;                                          \
    if (!result && is_timed) copy_end(&copy);                                                      \
    if (!result && !is_timed && is_on) count_untimed(&copy);                                       \
    return result;

#define SYNC_COPY(name, way, null_stream)                                                          \
    static int wrap_##name(uint64_t to, uint64_t from, size_t nbytes) {                            \
        COPY(REAL(name)(to, from, nbytes), .direction = way, .stream = null_stream,                \
             .is_synchronous = true)                                                               \
    }

#define ASYNC_COPY(name, way, null_stream)                                                         \
    static int wrap_##name(uint64_t to, uint64_t from, size_t nbytes, void *stream) {              \
        COPY(REAL(name)(to, from, nbytes, stream), .direction = way,                               \
             .stream = stream ? stream : null_stream)                                              \
    }

#define SYNC_SHAPED(name, count)                                                                   \
    static int wrap_##name(const void *shape) {                                                    \
        int result = REAL(name)(shape);                                                            \
        if (is_on && !result) count(shape);                                                        \
        return result;                                                                             \
    }

#define ASYNC_SHAPED(name, count)                                                                  \
    static int wrap_##name(const void *shape, void *stream) {                                      \
        int result = REAL(name)(shape, stream);                                                    \
        if (is_on && !result) count(shape);                                                        \
        return result;                                                                             \
    }

#define BATCH(name, parameters, arguments)                                                         \
    static int wrap_##name(uint64_t *to, uint64_t *from, size_t *sizes, size_t count,              \
                           void *attributes, size_t *firsts,                                       \
                           size_t attribute_count LIST parameters) {                               \
        int result = REAL(name)(to, from, sizes, count, attributes, firsts,                        \
                                attribute_count LIST arguments);                                   \
        if (is_on && !result) count_batch(to, from, sizes, count);                                 \
        return result;                                                                             \
    }

/* Allocations */

/* Asking for the device with no context would be an error, which a sanitizer would report. */
static int current_device(void) {
    void *context;
    int device;
    return cuda.cuCtxGetCurrent(&context) || !context || cuda.cuCtxGetDevice(&device) ? -1 : device;
}

/* One thread gives way at a time. Another that fails meanwhile may find nothing idle, though the
   room that it needs is on its way. */
static pthread_mutex_t giving_way = PTHREAD_MUTEX_INITIALIZER;
static atomic_size_t times_given_way;

/* `before` is that count from when the caller found too little room. */
static void give_way(int device, size_t nbytes, size_t before, bool may_wait) {
    if ((may_wait ? pthread_mutex_lock : pthread_mutex_trylock)(&giving_way)) return;
    if (before == times_given_way && idle_free(device, nbytes, may_wait)) times_given_way++;
    pthread_mutex_unlock(&giving_way);
}

static size_t missing_bytes(int device, size_t nbytes) {
    size_t available = 0, total;
    if (device >= 0 && device == current_device()) cuda.cuMemGetInfo_v2(&available, &total);
    return max(nbytes - min(nbytes, available), 64 * MiB);
}

/* How far one allocation has got in making room. */
typedef struct {
    size_t times_given_way;
    bool has_asked_siblings;
} Attempt;

/* Return whether an allocation that has failed is worth trying again. It is if any thread has freed
   idle entries since it began, or else, once, if another process of the run may have. */
static bool make_room(Attempt *attempt, int device, size_t nbytes) {
    size_t before = attempt->times_given_way, missing = missing_bytes(device, nbytes);
    give_way(device, missing, before, true);
    if (before != (attempt->times_given_way = times_given_way)) return true;
    /* A pool rounds up what it takes from the driver. */
    if (!attempt->has_asked_siblings && siblings_ask(device, missing + 64 * MiB))
        return attempt->has_asked_siblings = true;
    pressure_note_failure(device, nbytes);
    return false;
}

/* The driver's own allocations, as for a kernel's code or stacks, cannot be seen or tried again. So
   when under a twentieth of the device is free, idle entries go until a tenth is. The
   allocation has succeeded, so it must not wait for a kernel. */
static void keep_headroom(void) {
    size_t available, total, before = times_given_way;
    int device = current_device();
    if (idle_bytes(device) && !cuda.cuMemGetInfo_v2(&available, &total) && available < total / 20)
        give_way(device, total / 10 - available, before, false);
}

#define RETRY(call, device, nbytes)                                                                \
    int result;                                                                                    \
    Attempt attempt = {.times_given_way = times_given_way};                                        \
    while ((result = call) == OUT_OF_MEMORY && is_on && make_room(&attempt, device, nbytes))       \
        continue;

static void note_allocation(uint64_t key, bool is_handle, int device, size_t nbytes) {
    allocation_add(key, is_handle, device, nbytes);
    keep_headroom();
    pressure_note_allocation(FROM_DRIVER, nbytes);
}

#define ALLOCATION(name, parameters, arguments, asked, given)                                      \
    static int wrap_##name(uint64_t *out LIST parameters) {                                        \
        RETRY(REAL(name)(out LIST arguments), current_device(), asked);                            \
        if (!result && is_on) note_allocation(*out, false, current_device(), given);               \
        return result;                                                                             \
    }

/* Only the driver knows an array's size. */
#define ARRAY(name, parameters, arguments)                                                         \
    static int wrap_##name(void *out, void *shape LIST parameters) {                               \
        RETRY(REAL(name)(out, shape LIST arguments), current_device(), 0);                         \
        if (!result && is_on) keep_headroom();                                                     \
        return result;                                                                             \
    }

/* A pool serves most of these in a microsecond, far less than a look at free memory takes. */
#define POOL_ALLOCATION(name, parameters, arguments)                                               \
    static int wrap_##name(void *out, size_t nbytes LIST parameters) {                             \
        RETRY(REAL(name)(out, nbytes LIST arguments), current_device(), nbytes);                   \
        if (!result && is_on) pressure_note_allocation(FROM_POOL, nbytes);                         \
        return result;                                                                             \
    }

/* Frees and captures are noted even while the wrappers are off, so that the counts stay right. */

#define FREE(name, ...)                                                                            \
    static int wrap_##name(uint64_t key) {                                                         \
        allocation_remove(key);                                                                    \
        return REAL(name)(key);                                                                    \
    }

#define CAPTURE(call, stream)                                                                      \
    pressure_note_capture(stream);                                                                 \
    int result = call;                                                                             \
    if (result) pressure_note_capture_end(stream);                                                 \
    return result;

#define BEGIN_CAPTURE(name, null_stream)                                                           \
    static int wrap_##name(void *stream, int mode) {                                               \
        CAPTURE(REAL(name)(stream, mode), stream ? stream : null_stream)                           \
    }

#define BEGIN_CAPTURE_TO_GRAPH(name, null_stream)                                                  \
    static int wrap_##name(void *stream, void *graph, void *nodes, void *edges, size_t count,      \
                           int mode) {                                                             \
        CAPTURE(REAL(name)(stream, graph, nodes, edges, count, mode),                              \
                stream ? stream : null_stream)                                                     \
    }

static bool is_capturing(void *stream) {
    int status = 0;
    return !cuda.cuStreamIsCapturing(stream, &status) && status;
}

/* An error may or may not have ended the capture. */
#define END_CAPTURE(name, null_stream)                                                             \
    static int wrap_##name(void *stream, void *graph) {                                            \
        void *origin = stream ? stream : null_stream;                                              \
        bool was_capturing = is_capturing(origin);                                                 \
        int result = REAL(name)(stream, graph);                                                    \
        if (was_capturing && !is_capturing(origin)) pressure_note_capture_end(origin);             \
        return result;                                                                             \
    }

#define WRITTEN_OUT(...)
#define DEFINE(kind, ...) kind(__VA_ARGS__)
ENTRY_POINTS(DEFINE)

static int wrap_cuStreamDestroy_v2(void *stream) {
    pressure_note_capture_end(stream);
    return REAL(cuStreamDestroy_v2)(stream);
}

/* This is the start of CUmemAllocationProp. */
typedef struct {
    int type, handle_types, location_type, location;
} Placement;

static int device_of(const Placement *place) {
    enum { ON_DEVICE = 1 };
    return place->location_type == ON_DEVICE ? place->location : -1;
}

static int wrap_cuMemCreate(uint64_t *out, size_t nbytes, const Placement *place, uint64_t flags) {
    RETRY(REAL(cuMemCreate)(out, nbytes, place, flags), device_of(place), nbytes);
    if (!result && is_on) note_allocation(*out, true, device_of(place), nbytes);
    return result;
}

static int wrap_cuMemGetInfo_v2(size_t *available, size_t *total) {
    int result = REAL(cuMemGetInfo_v2)(available, total);
    if (is_on && !result && available) *available += idle_bytes(current_device());
    return result;
}

/* Registrations are noted even while the wrappers are off, so that the list stays whole. */

#define REGISTRATION(name)                                                                         \
    static int wrap_##name(void *memory, size_t nbytes, unsigned flags) {                          \
        Registration *registration = registration_begin((uintptr_t)memory, nbytes);                \
        int result = REAL(name)(memory, nbytes, flags);                                            \
        registration_end(registration, !result);                                                   \
        return result;                                                                             \
    }

REGISTRATION(cuMemHostRegister)
REGISTRATION(cuMemHostRegister_v2)

static int wrap_cuMemHostUnregister(void *memory) {
    int result = REAL(cuMemHostUnregister)(memory);
    if (!result) registration_remove((uintptr_t)memory);
    return result;
}

/* Look-ups. An answer is replaced only if it is the very function that a wrapper was written for,
   so no signature is ever guessed from a name and a version. */

static int with_wrapper(int result, void **function) {
    for (size_t i = 0; !result && function && *function && i < ENTRY_POINT_COUNT; i++)
        if (*function == points[i].real) *function = points[i].wrapper;
    return result;
}

static int wrap_cuGetProcAddress(const char *name, void **function, int version, uint64_t flags) {
    return with_wrapper(REAL(cuGetProcAddress)(name, function, version, flags), function);
}

static int wrap_cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags,
                                    void *status) {
    return with_wrapper(REAL(cuGetProcAddress_v2)(name, function, version, flags, status),
                        function);
}

#define ROW(kind, name, ...) {#name, wrap_##name, NULL},
static EntryPoint points[ENTRY_POINT_COUNT] = {ENTRY_POINTS(ROW)};

static const char *failure;

/* A driver may answer look-ups with other functions than it exports, which then get no wrapper. */
static bool sees_every_registration(void) {
    void *context, *function = NULL;
    if (REAL(cuGetProcAddress_v2))
        wrap_cuGetProcAddress_v2("cuMemHostRegister", &function, 12000, 0, NULL);
    return function == wrap_cuMemHostRegister_v2 &&
           cuda.cuCtxGetCurrent(&context) == NOT_INITIALIZED;
}

static void bind_wrappers(void) {
    if (!(failure = cuda_load())) failure = rebind(cuda.library, points, ENTRY_POINT_COUNT);
}

const char *interposer_start(size_t core_limit) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, bind_wrappers);
    copy_settings.core_limit = core_limit;
    is_on = !failure;
    return failure;
}

void interposer_is_first(void) {
    if (is_on && sees_every_registration()) registrations_are_all_seen();
}

void interposer_stop(void) {
    copy_settings.stops++;
    is_on = false;
}

void *interposer_original(const char *name) {
    for (size_t i = 0; i < ENTRY_POINT_COUNT; i++)
        if (!strcmp(points[i].name, name)) return points[i].real;
    return NULL;
}
