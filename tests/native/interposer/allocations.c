/* Idle entries give way to allocations, and count as free. */
#include "idle.h"

#include "harness.h"

enum { BLOCK = 32 * MiB, WANTED = 100 * MiB };

/* Leave nothing free, and half of the device idle. */
static void fill_device(void) {
    while (idle_bytes(0) < DEVICE_SIZE / 2) add_idle_block(BLOCK);
    interposer_stop();
    new_device(fake_free_memory(0));
    hook();
}

SCENARIO(every_allocation_is_tried_again) {
    uint64_t out, pitch, shape[] = {MiB, 100, 1};
    int place[8] = {1, 0, 1, 0};
    void *pool;
    start();
    MUST(cuDeviceGetDefaultMemPool(&pool, 0));
    const struct {
        const char *name;
        uint64_t words[9];
    } calls[] = {
        {"cuMemAlloc_v2", {AT(&out), WANTED}},
        {"cuMemAllocPitch_v2", {AT(&out), AT(&pitch), MiB, 100, 4}},
        {"cuArrayCreate_v2", {AT(&out), AT(shape)}},
        {"cuArray3DCreate_v2", {AT(&out), AT(shape)}},
        {"cuMipmappedArrayCreate", {AT(&out), AT(shape), 1}},
        {"cuMemCreate", {AT(&out), WANTED, AT(place)}},
        {"cuMemAllocAsync", {AT(&out), WANTED}},
        {"cuMemAllocAsync_ptsz", {AT(&out), WANTED}},
        {"cuMemAllocFromPoolAsync", {AT(&out), WANTED, AT(pool)}},
        {"cuMemAllocFromPoolAsync_ptsz", {AT(&out), WANTED, AT(pool)}},
    };
    fill_device();
    FOR (call, calls) {
        MUST(call_words(call->name, call->words));
        EQUAL(idle_bytes(0), DEVICE_SIZE / 2 - 4 * BLOCK);
        MUST(cuMemFree_v2(out));
        MUST(cuCtxSynchronize());
        while (fake_free_memory(0)) add_idle_block(BLOCK);
    }
}

SCENARIO(an_allocation_fails_once_nothing_is_idle) {
    uint64_t out;
    start();
    fill_device();
    EQUAL(cuMemAlloc_v2(&out, DEVICE_SIZE / 2 + 1), CU_OUT_OF_MEMORY);
    EQUAL(idle_bytes(0), 0);
    MUST(cuMemAlloc_v2(&out, DEVICE_SIZE / 2));
}

SCENARIO(other_failures_free_nothing) {
    uint64_t out;
    int on_other_device[8] = {1, 0, 1, 1};
    start();
    fill_device();
    EQUAL(cuMemAlloc_v2(&out, 0), CU_INVALID_VALUE);
    EQUAL(cuMemCreate(&out, WANTED, NULL, 0), CU_INVALID_VALUE);
    EQUAL(cuMemCreate(&out, 2 * DEVICE_SIZE, on_other_device, 0), CU_OUT_OF_MEMORY);
    fake_fail("cuMemAlloc", 1, CU_ILLEGAL_ADDRESS);
    EQUAL(cuMemAlloc_v2(&out, WANTED), CU_ILLEGAL_ADDRESS);
    EQUAL(idle_bytes(0), DEVICE_SIZE / 2);
}

SCENARIO(an_allocation_with_no_context_causes_no_error) {
    uint64_t out;
    int place[8] = {1, 0, 1, 0};
    start();
    fill_device();
    MUST(cuCtxSetCurrent(NULL));
    MUST(cuMemCreate(&out, WANTED, place, 0));
    EQUAL(new_errors(), 1); /* That is the first try. */
}

SCENARIO(idle_entries_leave_headroom) {
    start();
    for (int i = 0; i < 16; i++) add_idle_block(8 * MiB);
    new_device(fake_free_memory(0) - 26 * MiB);
    EQUAL(fake_free_memory(0), 26 * MiB);
    new_device(MiB);
    EQUAL(fake_free_memory(0), 57 * MiB);
}

SCENARIO(idle_entries_count_as_free_on_their_device) {
    size_t available, total;
    void *other;
    start();
    fill_device();
    MUST(cuMemGetInfo_v2(&available, &total));
    CHECK(available == DEVICE_SIZE / 2 && total == DEVICE_SIZE);
    MUST(cuMemGetInfo_v2(NULL, &total));
    MUST(cuCtxCreate_v2(&other, 0, 1));
    MUST(cuMemGetInfo_v2(&available, &total));
    EQUAL(available, DEVICE_SIZE);
}

static void *allocate(void *unused) { return new_device(60 * MiB), unused; }

static void *allocate_and_free(void *unused) {
    MUST(cuMemFree_v2(new_device(DEVICE_SIZE / 2)));
    return unused;
}

static void let_another_thread_free_all(void) {
    fake_before("cuCtxGetDevice", NULL);
    pthread_join(spawn(allocate_and_free, NULL), NULL);
}

SCENARIO(room_that_another_thread_made_is_used) {
    start();
    fill_device();
    fake_before("cuCtxGetDevice", let_another_thread_free_all);
    new_device(WANTED);
}

SCENARIO(threads_allocate_at_once) {
    pthread_t threads[4];
    start();
    fill_device();
    FOR (thread, threads) *thread = spawn(allocate, NULL);
    FOR (thread, threads) pthread_join(*thread, NULL);
}
