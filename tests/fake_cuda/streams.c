/* Streams and events. */
#include "fake.h"

typedef struct Event {
    uint64_t context_id, work_id;
    Stream *captured_on;
    bool is_destroyed;
    struct Event *next;
} Event;

Stream *streams;
static Event *events;

uint64_t this_thread(void) {
    static _Thread_local uint64_t id;
    return id ?: (id = new_id());
}

static Stream *add_stream(unsigned kind, uint64_t thread) {
    return ADD(streams, .id = new_id(), .context_id = current()->id, .context = current(),
               .kind = kind, .thread = thread);
}

int find_stream(void *handle, Stream **found) {
    bool is_default = handle == LEGACY || handle == PER_THREAD;
    EACH (stream, streams) {
        bool is_named =
            handle == LEGACY ? stream->kind == IS_LEGACY : stream->thread == this_thread();
        if (is_default ? !is_named || stream->context_id != current()->id : stream != handle)
            continue;
        if (stream->is_destroyed || !is_alive(stream->context_id)) break;
        return *found = stream, 0;
    }
    if (!is_default) return misuse(CU_INVALID_HANDLE, "a stream that does not exist was used");
    *found = handle == LEGACY ? add_stream(IS_LEGACY, 0) : add_stream(BLOCKING, this_thread());
    return CU_SUCCESS;
}

API(cuStreamCreate, CONTEXT, (Stream **out, unsigned flags), (out, flags)) {
    return *out = add_stream(flags & 1 ? NON_BLOCKING : BLOCKING, 0), 0;
}

API(cuStreamCreateWithPriority, CONTEXT, (Stream **out, unsigned flags, int priority),
    (out, flags, priority)) {
    return cuStreamCreate_body(out, flags);
}

API(cuStreamDestroy_v2, STARTED, (Stream *stream), (stream)) {
    if ((uintptr_t)stream <= (uintptr_t)PER_THREAD) return CU_INVALID_HANDLE;
    TRY(find_stream(stream, &stream));
    return stream->is_destroyed = true, 0;
}

STREAM_API(cuStreamGetId, _ptsz, handle, (void *handle, uint64_t *id), (handle, id)) {
    if (stream->capture) return check_not_captured(stream);
    return *id = stream->id, 0;
}

STREAM_API(cuStreamGetCtx, _ptsz, handle, (void *handle, Context **out), (handle, out)) {
    return *out = stream->context, 0;
}

STREAM_API(cuStreamGetCtx_v2, _ptsz, handle, (void *handle, Context **out, void **green),
           (handle, out, green)) {
    if (green) *green = NULL;
    return *out = stream->context, 0;
}

STREAM_API(cuStreamQuery, _ptsz, handle, (void *handle), (handle)) {
    return check_not_captured(stream) ?: check_unsafe_call() ?: query_stream(stream);
}

STREAM_API(cuStreamSynchronize, _ptsz, handle, (void *handle), (handle)) {
    TRY(check_not_captured(stream) ?: check_unsafe_call());
    wait_for_stream(stream);
    after_synchronization();
    return CU_SUCCESS;
}

static void call_host(const Work *work) { ((void (*)(void *))work->to)((void *)work->from); }

/* The function runs on whichever thread waits, and must not call the driver. */
STREAM_API(cuLaunchHostFunc, _ptsz, handle, (void *handle, void *function, void *argument),
           (handle, function, argument)) {
    TRY(check_use(stream));
    Work work = {.run = call_host, .to = (uintptr_t)function, .from = (uintptr_t)argument};
    if (!stream->capture) enqueue(stream, work);
    return CU_SUCCESS;
}

static int check_event(const Event *event) {
    if (!event) return CU_INVALID_HANDLE;
    if (!event->is_destroyed && is_alive(event->context_id)) return CU_SUCCESS;
    return misuse(CU_INVALID_HANDLE, "a destroyed event was used");
}

static int check_waitable(const Event *event) {
    TRY(check_event(event));
    if (!event->captured_on) return check_unsafe_call();
    return check_not_captured(event->captured_on) ? CU_CAPTURED_EVENT : CU_INVALID_VALUE;
}

API(cuEventCreate, CONTEXT, (Event **out, unsigned flags), (out, flags)) {
    return *out = ADD(events, .context_id = current()->id), 0;
}

API(cuEventDestroy_v2, STARTED, (Event *event), (event)) {
    TRY(check_event(event));
    return event->is_destroyed = true, 0;
}

STREAM_API(cuEventRecord, _ptsz, handle, (Event *event, void *handle), (event, handle)) {
    TRY(check_event(event) ?: check_use(stream));
    if (event->context_id != stream->context_id) return CU_INVALID_HANDLE;
    event->captured_on = stream->capture ? stream : NULL;
    if (!stream->capture) event->work_id = enqueue(stream, (Work){0});
    return CU_SUCCESS;
}

API(cuEventQuery, STARTED, (Event *event), (event)) {
    return check_waitable(event) ?: query_work(event->work_id);
}

API(cuEventSynchronize, STARTED, (Event *event), (event)) {
    TRY(check_waitable(event));
    wait_for_work(event->work_id);
    after_synchronization();
    return CU_SUCCESS;
}

STREAM_API(cuStreamWaitEvent, _ptsz, handle, (void *handle, Event *event, unsigned flags),
           (handle, event, flags)) {
    TRY(check_event(event) ?: check_use(stream));
    if (!stream->capture) enqueue(stream, (Work){.after = event->work_id});
    return CU_SUCCESS;
}
