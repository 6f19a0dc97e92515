#include "pressure.h"

#include "util.h"

Pressure pressure;

void pressure_note_allocation(Source source, size_t nbytes) {
    bool is_due = (pressure.asked[source] += nbytes) >= pressure.limits[source] ||
                  (source == FROM_DRIVER && now_ns() >= pressure.stale_ns);
    void (*ask)(void) = pressure.ask_for_look;
    if (is_due && ask && !pressure.open_captures) ask();
}

void pressure_note_failure(int device, size_t nbytes) {
    pressure.failed_device = device;
    pressure.failed_bytes = nbytes;
    pressure.failures++;
}

static void *_Atomic capturing_streams[64];

static bool replace_stream(void *old, void *new) {
    for (size_t i = 0; i < sizeof capturing_streams / sizeof *capturing_streams; i++)
        if (atomic_compare_exchange_strong(&capturing_streams[i], &(void *){old}, new)) return true;
    return false;
}

void pressure_note_capture(void *stream) {
    if (replace_stream(NULL, stream)) pressure.open_captures++;
}

void pressure_note_capture_end(void *stream) {
    if (stream && pressure.open_captures && replace_stream(stream, NULL)) pressure.open_captures--;
}
