/* Small helpers for arithmetic and for waiting. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <time.h>

enum { KiB = 1 << 10, MiB = 1 << 20, HUGE_PAGE = 2 * MiB };

static inline size_t min(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t max(size_t a, size_t b) { return a > b ? a : b; }

static inline uint64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

static inline uint64_t now_us(void) { return now_ns() / 1000; }

/* Pause for a moment, or return false if `limit_us` have passed since the first call. The caller
   sets `*since` to zero to begin a new wait. */
static inline bool spin(uint64_t *since, uint64_t limit_us) {
    uint64_t now = now_us();
    if (!*since) *since = now;
    if (now - *since >= limit_us) return false;
    for (int i = 0; i < 8; i++) {
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("yield");
#endif
    }
    return true;
}

/* Wait for another thread to finish a piece. It may need this core, or be reading from a disk. */
static inline void back_off(uint64_t *since) {
    if (!spin(since, 500)) nanosleep(&(struct timespec){.tv_nsec = 20000}, NULL);
}
