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

/* A capture that began before the wrappers were bound was never counted. */
void pressure_note_capture_end(void) {
    int count = pressure.open_captures;
    while (count && !atomic_compare_exchange_weak(&pressure.open_captures, &count, count - 1))
        continue;
}
