/* What a copy waits for, what it must not wait for, and threads that copy at once. */
#include "harness.h"
#include "ring_pool.h"

enum { SIZE = 2 * MiB, THREADS = RING_COUNT };

static void fill_with_sevens(void *host) { memset(host, 7, SIZE); }

static bool is_all_sevens(const char *host) {
    return host[0] == 7 && !memcmp(host, host + 1, SIZE - 1);
}

/* The fake runs the earlier work only if the copy waits for it, or is queued behind it. */
static void check_follows(const Form *form, void *stream, void *earlier) {
    char *host = new_host(SIZE);
    uint64_t device = new_device(SIZE);
    bool is_upload = form->direction == TO_DEVICE;
    if (is_upload && form->is_synchronous) {
        MUST(cuLaunchHostFunc(earlier, fill_with_sevens, host));
    } else {
        /* Like the driver's, an async upload reads its source at once. */
        if (is_upload) fill_with_sevens(host);
        MUST(cuMemsetD8Async(device, is_upload ? 9 : 7, SIZE, earlier));
    }
    MUST(copy_by(form, host, device, SIZE, stream));
    CHECK(is_all_sevens(host));
    if (!form->is_synchronous) MUST(cuStreamSynchronize(stream ? stream : form->null_stream));
    CHECK(device_holds(device, host, SIZE));
}

SCENARIO(copies_follow_earlier_work) {
    void *blocking;
    start();
    void *stream = new_stream();
    MUST(cuStreamCreate(&blocking, 0));
    FOR (form, forms) {
        check_follows(form, NULL, form->null_stream);
        check_follows(form, NULL, form->null_stream == LEGACY ? blocking : LEGACY);
        if (!form->is_synchronous) check_follows(form, stream, stream);
    }
    EQUAL(fake_pageable_copies(), 0);
}

SCENARIO(a_source_may_change_once_its_upload_returns) {
    enum { COUNT = 12 };
    start();
    void *stream = new_stream();
    uint64_t device = new_device(COUNT * MiB);
    char *host = new_host(COUNT * MiB),
         *expected = memcpy(new_host(COUNT * MiB), host, COUNT * MiB);
    for (size_t at = 0; at < COUNT * MiB; at += MiB) {
        MUST(cuMemcpyHtoDAsync_v2(device + at, host + at, MiB, stream));
        memset(host + at, 0, MiB);
    }
    MUST(cuStreamSynchronize(stream));
    CHECK(device_holds(device, expected, COUNT * MiB));
    EQUAL(counted(TO_DEVICE, STAGED)->calls, COUNT);
}

/* A wait for a hold would be a misuse. */
SCENARIO(no_copy_waits_for_another_stream) {
    void *blocking;
    start();
    void *held = new_stream(), *stream = new_stream();
    uint64_t behind = new_device(MiB), device = new_device(SIZE);
    char *host = new_host(MiB);
    fake_hold(held);
    MUST(cuMemcpyHtoDAsync_v2(behind, host, MiB, held));
    FOR (form, forms) MUST(copy_by(form, new_host(SIZE), device, SIZE, stream));
    MUST(cuStreamCreate(&blocking, 0));
    fake_hold(blocking);
    FOR (form, forms) {
        if (form->null_stream == PER_THREAD)
            MUST(copy_by(form, new_host(SIZE), device, SIZE, NULL));
    }
    CHECK(!device_holds(behind, host, MiB));
    fake_release(held), fake_release(blocking);
    MUST(cuStreamSynchronize(held));
    CHECK(device_holds(behind, host, MiB));
    EQUAL(fake_pageable_copies(), 0);
}

SCENARIO(the_driver_copies_while_held_streams_have_every_ring) {
    void *streams[RING_COUNT];
    start();
    uint64_t device = new_device(MiB);
    FOR (stream, streams) {
        fake_hold(*stream = new_stream());
        MUST(cuMemcpyHtoDAsync_v2(device, new_host(MiB), MiB, *stream));
    }
    MUST(cuMemcpyHtoD_v2(device, new_host(MiB), MiB));
    EQUAL(counted(TO_DEVICE, STAGED)->calls, RING_COUNT);
    EQUAL(counted(TO_DEVICE, UNAVAILABLE_NOW)->calls, 1);
    FOR (stream, streams) fake_release(*stream);
    MUST(cuCtxSynchronize());
    MUST(cuMemcpyHtoD_v2(device, new_host(MiB), MiB));
    EQUAL(counted(TO_DEVICE, STAGED)->calls, RING_COUNT + 1);
}

static void *download(void *stream) {
    MUST(cuMemcpyDtoHAsync_v2(new_host(SIZE), new_device(SIZE), SIZE, stream));
    return NULL;
}

SCENARIO(downloads_wait_without_a_ring) {
    pthread_t threads[THREADS];
    start();
    void *held = new_stream();
    fake_hold(held);
    FOR (thread, threads) *thread = spawn(download, held);
    UNTIL(fake_waiters() == THREADS);
    download(new_stream());
    EQUAL(all_counted(), 1);
    EQUAL(counted(TO_HOST, STAGED)->calls, 1);
    fake_release(held);
    FOR (thread, threads) pthread_join(*thread, NULL);
}

static atomic_size_t arrived;

static void wait_for_the_others(void) {
    static _Thread_local bool has_arrived;
    arrived += !has_arrived;
    has_arrived = true;
    UNTIL(arrived == THREADS);
}

static void *round_trips(void *count) {
    uint64_t device = new_device(SIZE);
    char *to = new_host(SIZE);
    for (size_t i = 0; i < (size_t)count; i++) {
        char *from = new_host(SIZE);
        MUST(cuMemcpyHtoDAsync_v2(device, from, SIZE, PER_THREAD));
        MUST(cuMemcpyDtoHAsync_v2(to, device, SIZE, PER_THREAD));
        CHECK(!memcmp(to, from, SIZE));
    }
    return NULL;
}

SCENARIO(threads_at_once_all_get_rings) {
    pthread_t threads[THREADS];
    start();
    fake_before("cuEventRecord", wait_for_the_others);
    FOR (thread, threads) *thread = spawn(round_trips, (void *)1);
    FOR (thread, threads) pthread_join(*thread, NULL);
    EQUAL(counted(TO_DEVICE, STAGED)->calls, THREADS);
}

SCENARIO(more_threads_than_rings) {
    pthread_t threads[THREADS + 3];
    start();
    FOR (thread, threads) *thread = spawn(round_trips, (void *)4);
    FOR (thread, threads) pthread_join(*thread, NULL);
    EQUAL(all_counted(), LENGTH(threads) * 8);
    EQUAL(new_errors(), 0);
}
