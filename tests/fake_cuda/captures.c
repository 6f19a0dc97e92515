/* Stream captures. What is captured is thrown away: only what breaks a capture matters here. */
#include "fake.h"

enum { GLOBAL, THREAD_LOCAL, RELAXED };

static _Thread_local int thread_mode;

int check_unsafe_call(void) {
    int result = CU_SUCCESS;
    EACH (stream, streams) {
        if (!stream->capture || thread_mode == RELAXED || stream->capture_mode == RELAXED) continue;
        bool are_global = thread_mode == GLOBAL && stream->capture_mode == GLOBAL;
        if (!are_global && stream->capturing_thread != this_thread()) continue;
        stream->capture = BROKEN;
        result = CU_STREAM_CAPTURE_UNSUPPORTED;
    }
    return result;
}

/* The legacy stream waits for every blocking one, so it cannot be used while one is captured. */
static Stream *capture_in_the_way(const Stream *used) {
    if (used->kind != IS_LEGACY) return NULL;
    EACH (stream, streams) {
        if (stream->capture && stream->kind == BLOCKING && stream->context_id == used->context_id)
            return stream;
    }
    return NULL;
}

int check_use(Stream *stream) {
    Stream *other = capture_in_the_way(stream);
    if (other) return other->capture = BROKEN, CU_STREAM_CAPTURE_IMPLICIT;
    return stream->capture == BROKEN ? CU_STREAM_CAPTURE_INVALIDATED : CU_SUCCESS;
}

int check_not_captured(Stream *stream) {
    if (!stream->capture) return check_use(stream);
    return stream->capture = BROKEN, CU_STREAM_CAPTURE_UNSUPPORTED;
}

API(cuThreadExchangeStreamCaptureMode, STARTED, (int *mode), (mode)) {
    if (*mode < GLOBAL || *mode > RELAXED) return CU_INVALID_VALUE;
    int previous = thread_mode;
    thread_mode = *mode;
    return *mode = previous, 0;
}

STREAM_API(cuStreamBeginCapture_v2, _ptsz, handle, (void *handle, int mode), (handle, mode)) {
    if (stream->kind == IS_LEGACY) return CU_STREAM_CAPTURE_UNSUPPORTED;
    if (stream->capture) return CU_ILLEGAL_STATE;
    stream->capture = CAPTURING;
    stream->capture_mode = mode;
    stream->capturing_thread = this_thread();
    return CU_SUCCESS;
}

STREAM_API(cuStreamEndCapture, _ptsz, handle, (void *handle, void **graph), (handle, graph)) {
    if (!stream->capture) return CU_ILLEGAL_STATE;
    *graph = stream->capture == BROKEN ? NULL : stream;
    stream->capture = NOT_CAPTURING;
    return *graph ? CU_SUCCESS : CU_STREAM_CAPTURE_INVALIDATED;
}

STREAM_API(cuStreamIsCapturing, _ptsz, handle, (void *handle, int *status), (handle, status)) {
    if (capture_in_the_way(stream)) return CU_STREAM_CAPTURE_IMPLICIT;
    return *status = (int)stream->capture, 0;
}
