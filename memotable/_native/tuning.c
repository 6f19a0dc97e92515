/* These were measured with an H100 and an H200, each on 16 cores of an Intel Xeon. */
#include "tuning.h"

#include "util.h"

static Tuning common(size_t nbytes, size_t threads, size_t cores) {
    threads = min(threads, cores);
    size_t piece = nbytes <= 4 * MiB ? 128 * KiB : nbytes <= 64 * MiB ? 256 * KiB : 512 * KiB;
    /* With few threads, the caller's driver calls take time from its pieces. */
    if (threads <= 2 && nbytes > 64 * MiB) piece = 2 * MiB;
    return (Tuning){
        .piece = piece,
        .batch = min(max(nbytes / 4, 256 * KiB), 4 * MiB),
        .depth = nbytes <= MiB ? 1 : 2,
        .threads = threads,
        .pool_size = cores - 1,
        .spin_us = 100,
        /* In a short job with many workers, the caller does more good by supplying the link. */
        .caller_works = threads <= 4 || nbytes > 16 * MiB,
    };
}

static Tuning for_upload(size_t nbytes, bool dense, bool hashed, size_t cores) {
    size_t threads = nbytes <= MiB ? 8 : hashed || !dense || nbytes > 16 * MiB ? 16 : 12;
    Tuning tuning = common(nbytes, threads, cores);
    /* The hash reads the ring through the cache, and would keep the caller from the driver. */
    if (hashed) tuning.caller_works = cores <= 4;
    /* So many workers fill the link, and the caller does more good by keeping it supplied. */
    if (dense && tuning.threads > 12) tuning.caller_works = false;
    tuning.prefault = 64 * MiB;
    tuning.streaming = !hashed && (dense || nbytes <= 16 * MiB);
    return tuning;
}

static Tuning for_download(size_t nbytes, bool dense, bool hashed, size_t cores) {
    size_t threads = 16;
    if (!hashed && dense && nbytes <= 16 * MiB)
        threads = 12;
    else if (!hashed && nbytes <= 4 * MiB)
        threads = 8;
    Tuning tuning = common(nbytes, threads, cores);
    if (hashed) tuning.caller_works = cores <= 4;
    /* Smaller arrays have no huge pages, and threads that take the faults do better on small ones.
     */
    if (!hashed && nbytes >= 8 * MiB && cores > 2) tuning.prefault = 3 * MiB * tuning.threads;
    /* This holds only for new memory, which the kernel has just cleared on another core. */
    tuning.streaming = !hashed && nbytes >= 32 * MiB;
    return tuning;
}

Tuning tune(JobKind kind, size_t nbytes, bool dense, bool hashed, size_t cores) {
    size_t rounded = 1;
    while (rounded < nbytes) rounded *= 2;
    if (kind == UPLOAD) return for_upload(rounded, dense, hashed, cores);
    if (kind == DOWNLOAD) return for_download(rounded, dense, hashed, cores);
    Tuning tuning = common(rounded, 16, cores);
    tuning.caller_works = true;
    return tuning;
}
