/* The rings of each CUDA context, which the interposer and the explicit calls share. They are made
   as copies need them, and stay pinned until their context dies, since unpinning waits for all
   kernels and blocks launches. Together they take at most 128 MiB for each context. */
#pragma once

#include "ring.h"
#include "util.h"

/* Pinning takes time, so a program that makes only small uploads gets only small rings. */
enum { SMALL_RINGS = 4, RING_COUNT = 7, SMALL_RING_SIZE = 8 * MiB, LARGE_RING_SIZE = 32 * MiB };

static inline size_t ring_size(size_t index) {
    return index < SMALL_RINGS ? SMALL_RING_SIZE : LARGE_RING_SIZE;
}

/* The ring that a copy should try at its nth attempt. A small one stays in the workers' caches,
   which slows the device's writes to it, so a download of any size begins with the large ones. */
static inline size_t ring_index(JobKind kind, size_t nbytes, size_t attempt) {
    bool wants_large = kind == DOWNLOAD || nbytes > SMALL_RING_SIZE;
    return (attempt + (wants_large ? SMALL_RINGS : 0)) % RING_COUNT;
}

/* A ring of the current context, or NULL if it cannot be had now. Call this in relaxed mode. */
Ring *pooled_ring(size_t index);

/* The size of all living contexts' rings. */
size_t pooled_ring_bytes(void);
