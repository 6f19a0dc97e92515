/* Telling Python that the program has allocated enough to be worth another look at free memory.
   The rules are in memotable/pressure/. */
#pragma once

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

typedef enum { FROM_DRIVER, FROM_POOL, SOURCE_COUNT } Source;

typedef struct {
    _Atomic uint64_t asked[SOURCE_COUNT]; /* These are all the bytes ever allocated. */
    _Atomic uint64_t limits[SOURCE_COUNT];
    /* Other processes take memory too, so from this time on any call to the driver asks. */
    _Atomic uint64_t stale_ns;
    /* This is called inside a library's allocator, on any thread, and without the GIL. */
    void (*_Atomic ask_for_look)(void);
    atomic_int open_captures; /* These are of all the process's streams. */
    atomic_int failed_device;
    _Atomic uint64_t failed_bytes, failures;
} Pressure;

extern Pressure pressure;

void pressure_note_allocation(Source source, size_t nbytes);
void pressure_note_failure(int device, size_t nbytes);

/* Each takes the stream that a capture begins on. Any other stream changes nothing at the end. */
void pressure_note_capture(void *stream);
void pressure_note_capture_end(void *stream);
