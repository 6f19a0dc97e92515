/* Values, errors, and which copies go on to the driver. */
#include "harness.h"
#include "shapes.h"

enum { SIZE = 2 * MiB, INTEGRATED = 18, USES_HOST_PAGE_TABLES = 100 };

/* Check that a copy has this outcome, moves the right bytes, and touches none beside them. */
static void check_copy(const Form *form, char *host, size_t nbytes, void *stream, Outcome outcome) {
    uint64_t device = new_device(nbytes + 2);
    char *expected = new_host(nbytes + 2), edges[] = {host[0], host[nbytes + 1]};
    MUST(cuda.cuMemcpyHtoDAsync_v2(device, expected, nbytes + 2, LEGACY));
    MUST(cuCtxSynchronize());
    if (form->direction == TO_DEVICE) memcpy(expected + 1, host + 1, nbytes);
    const Count *count = counted(form->direction, outcome);
    size_t calls = all_counted(), bytes = count->nbytes, pageable = fake_pageable_copies();
    MUST(copy_by(form, host + 1, device + 1, nbytes, stream));
    MUST(cuCtxSynchronize());
    CHECK(device_holds(device, expected, nbytes + 2) && !memcmp(host + 1, expected + 1, nbytes));
    CHECK(host[0] == edges[0] && host[nbytes + 1] == edges[1]);
    EQUAL(all_counted() - calls, 1);
    EQUAL(count->nbytes - bytes, nbytes);
    EQUAL(fake_pageable_copies() - pageable, outcome != STAGED && outcome != NOT_PAGEABLE);
    MUST(cuMemFree_v2(device));
}

static void check_each_form(size_t nbytes, void *stream, Outcome outcome) {
    FOR (form, forms) check_copy(form, new_host(nbytes + 2), nbytes, stream, outcome);
}

SCENARIO(every_form_is_staged) {
    start();
    check_each_form(MiB, NULL, STAGED);
    check_each_form(MiB + 12345, new_stream(), STAGED);
    EQUAL(new_errors(), 0);
}

SCENARIO(a_copy_larger_than_its_ring) {
    size_t nbytes = 41 * MiB + 7;
    start();
    check_copy(&forms[2], new_host(nbytes + 2), nbytes, NULL, STAGED);
    check_copy(&forms[6], new_host(nbytes + 2), nbytes, NULL, STAGED);
}

SCENARIO(small_copies_are_timed_only_on_request) {
    start();
    uint64_t device = new_device(MiB);
    char *host = new_host(MiB);
    size_t waits = fake_calls("cuStream");
    FOR (form, forms) MUST(copy_by(form, host, device, MiB - 1, NULL));
    EQUAL(fake_calls("cuStream"), waits);
    EQUAL(counted(TO_DEVICE, UNTIMED)->calls + counted(TO_HOST, UNTIMED)->calls, LENGTH(forms));
    EQUAL(all_counted(), LENGTH(forms));
    copy_settings.times_small_copies = true;
    check_each_form(100, NULL, SMALL);
    MUST(cuMemcpyHtoD_v2(device, host, 0));
}

SCENARIO(pinned_and_managed_memory_is_the_drivers) {
    void *hosts[3] = {new_host(SIZE)};
    start();
    MUST(cuMemHostRegister_v2(hosts[0], SIZE, 0));
    MUST(cuMemHostAlloc(&hosts[1], SIZE, 0));
    MUST(cuMemAllocManaged(&hosts[2], SIZE, 1));
    FOR (host, hosts)
        FOR (form, forms) check_copy(form, *host, MiB, NULL, NOT_PAGEABLE);
    size_t before = counted(TO_DEVICE, NOT_PAGEABLE)->calls;
    MUST(cuMemcpyHtoD_v2(AT(hosts[2]), new_host(SIZE), SIZE));
    EQUAL(counted(TO_DEVICE, NOT_PAGEABLE)->calls - before, 1);
}

SCENARIO(copies_that_do_not_cross_are_not_counted) {
    start();
    char *from = new_host(SIZE), *to = new_host(SIZE);
    MUST(cuMemcpy(AT(to), AT(from), SIZE));
    CHECK(!memcmp(to, from, SIZE));
    MUST(cuMemcpy(new_device(SIZE), new_device(SIZE), SIZE));
    EQUAL(all_counted(), 0);
}

SCENARIO(one_core_is_left_to_the_driver) {
    CHECK(!interposer_start(1));
    start_driver();
    check_each_form(MiB, NULL, UNAVAILABLE_NOW);
}

SCENARIO(devices_that_read_host_memory_are_left_alone) {
    int attributes[] = {INTEGRATED, USES_HOST_PAGE_TABLES};
    start();
    FOR (attribute, attributes) {
        fake_set_attribute(*attribute, 1);
        check_copy(forms, new_host(SIZE), MiB, NULL, UNAVAILABLE_NOW);
        fake_set_attribute(*attribute, 0);
    }
}

SCENARIO(a_stream_of_another_context_is_the_drivers) {
    void *other;
    start();
    void *stream = new_stream();
    MUST(cuCtxCreate_v2(&other, 0, 0));
    MUST(cuMemcpyDtoHAsync_v2(new_host(SIZE), new_device(SIZE), SIZE, stream));
    EQUAL(counted(TO_HOST, UNAVAILABLE_NOW)->calls, 1);
    EQUAL(new_errors(), 0);
}

SCENARIO(refilled_buffers_are_the_drivers) {
    start();
    char *small = new_host(SIZE), *large = new_host(17 * MiB);
    check_copy(forms, small, MiB, NULL, STAGED);
    check_copy(forms, small, MiB, NULL, STAGED);
    memset(small, 1, SIZE);
    check_copy(forms, small, MiB, NULL, REFILLED);
    check_copy(forms, small, MiB, NULL, STAGED);
    check_copy(forms, large, 16 * MiB, NULL, STAGED);
    memset(large, 1, 17 * MiB);
    check_copy(forms, large, 16 * MiB, NULL, STAGED);
}

static void check_not_linear(const char *name, const uint64_t words[9], Direction direction) {
    const Count *count = counted(direction, NOT_LINEAR);
    size_t calls = count->calls, bytes = count->nbytes;
    fake_fail(name, 1, CU_ILLEGAL_ADDRESS);
    EQUAL(call_words(name, words), CU_ILLEGAL_ADDRESS);
    MUST(call_words(name, words));
    EQUAL(count->calls - calls, 1);
    EQUAL(count->nbytes - bytes, SIZE);
}

SCENARIO(shaped_copies_are_counted) {
    const char *flat[] = {"cuMemcpy2D_v2",          "cuMemcpy2D_v2_ptds",
                          "cuMemcpy2DUnaligned_v2", "cuMemcpy2DUnaligned_v2_ptds",
                          "cuMemcpy2DAsync_v2",     "cuMemcpy2DAsync_v2_ptsz"};
    const char *deep[] = {"cuMemcpy3D_v2", "cuMemcpy3D_v2_ptds", "cuMemcpy3DAsync_v2",
                          "cuMemcpy3DAsync_v2_ptsz"};
    start();
    char *from = new_host(SIZE), *to = new_host(SIZE);
    uint64_t device = new_device(SIZE), stream = AT(new_stream());
    size_t row = SIZE / 4;
    Copy2D up = {{.type = IN_HOST, .host = AT(from), .pitch = row},
                 {.type = IN_DEVICE, .device = device, .pitch = row},
                 .width = row,
                 .height = 4};
    Copy3D down = {{.type = IN_EITHER, .device = device, .pitch = row, .height = 2},
                   {.type = IN_EITHER, .device = AT(to), .pitch = row, .height = 2},
                   .width = row,
                   .height = 2,
                   .depth = 2};
    FOR (name, flat) check_not_linear(*name, (uint64_t[9]){AT(&up), stream}, TO_DEVICE);
    FOR (name, deep) check_not_linear(*name, (uint64_t[9]){AT(&down), stream}, TO_HOST);
    CHECK(!memcmp(to, from, SIZE));
    EQUAL(CALL("cuMemcpy2D_v2", 0), CU_INVALID_VALUE);
}

SCENARIO(batches_are_counted) {
    const char *first[] = {"cuMemcpyBatchAsync", "cuMemcpyBatchAsync_ptsz"};
    const char *second[] = {"cuMemcpyBatchAsync_v2", "cuMemcpyBatchAsync_v2_ptsz"};
    start();
    char *host = new_host(SIZE);
    uint64_t to[] = {new_device(8), new_device(SIZE)}, from[] = {AT(host), AT(host)};
    size_t sizes[] = {8, SIZE}, failed = 0;
    uint64_t stream = AT(new_stream());
    uint64_t words[9] = {AT(to), AT(from), AT(sizes), 2, 0, 0, 0, AT(&failed), stream};
    FOR (name, first) check_not_linear(*name, words, TO_DEVICE);
    EQUAL(failed, SIZE_MAX);
    words[7] = stream;
    FOR (name, second) check_not_linear(*name, words, TO_DEVICE);
    MUST(cuCtxSynchronize());
    CHECK(device_holds(to[1], host, SIZE));
    EQUAL(counted(TO_DEVICE, UNTIMED)->nbytes, 4 * 8);
}

SCENARIO(captured_copies_are_the_drivers) {
    void *graph;
    start();
    void *stream = new_stream();
    uint64_t device = new_device(SIZE);
    MUST(cuStreamBeginCapture_v2(stream, 0));
    FOR (form, forms) {
        if (!form->is_synchronous) MUST(copy_by(form, new_host(SIZE), device, SIZE, stream));
    }
    MUST(cuStreamEndCapture(stream, &graph));
    EQUAL(counted(TO_DEVICE, CAPTURED)->calls, 4);
    EQUAL(counted(TO_HOST, CAPTURED)->calls, 4);
}

SCENARIO(a_capture_on_another_stream_survives) {
    void *graph;
    int mode = 0;
    start();
    void *captured = new_stream(), *stream = new_stream();
    uint64_t device = new_device(SIZE);
    MUST(cuStreamBeginCapture_v2(captured, 0));
    MUST(cuMemcpyHtoDAsync_v2(device, new_host(SIZE), SIZE, stream));
    MUST(cuMemcpyDtoHAsync_v2(new_host(SIZE), device, SIZE, stream));
    MUST(cuStreamEndCapture(captured, &graph));
    EQUAL(counted(TO_DEVICE, STAGED)->calls + counted(TO_HOST, STAGED)->calls, 2);
    MUST(cuThreadExchangeStreamCaptureMode(&mode));
    EQUAL(mode, 0);
}

static void check_error(char *host, uint64_t device, size_t nbytes, int expected) {
    FOR (form, forms) {
        interposer_stop();
        EQUAL(copy_by(form, host, device, nbytes, NULL), expected);
        hook();
        EQUAL(copy_by(form, host, device, nbytes, NULL), expected);
    }
    EQUAL(all_counted(), 0);
}

SCENARIO(errors_are_the_drivers_own) {
    char *host = new_host(2 * SIZE), *zeros = calloc(SIZE, 1);
    hook();
    check_error(host, 1ull << 52, SIZE, CU_NOT_INITIALIZED);
    void *context = start_driver(), *blocking, *graph;
    uint64_t device = new_device(SIZE), neighbour = new_device(SIZE);
    check_error(host, device, SIZE + 1, CU_INVALID_VALUE);
    check_error(host, neighbour + 1, SIZE, CU_INVALID_VALUE);
    check_error(host, device, SIZE_MAX, CU_INVALID_VALUE);
    check_error(NULL, device, SIZE, CU_INVALID_VALUE);
    check_error(host, 0, SIZE, CU_INVALID_VALUE);
    EQUAL(cuMemcpyDtoH_v2((void *)device, AT(host), SIZE), CU_INVALID_VALUE);
    MUST(cuMemHostRegister_v2(host + SIZE - 4096, 8192, 0));
    check_error(host, device, SIZE, CU_INVALID_VALUE);
    check_error(host + SIZE, device, SIZE, CU_INVALID_VALUE);
    MUST(cuStreamCreate(&blocking, 0));
    MUST(cuStreamBeginCapture_v2(blocking, 0));
    EQUAL(cuMemcpyHtoD_v2(device, host, MiB), CU_STREAM_CAPTURE_IMPLICIT);
    EQUAL(cuStreamEndCapture(blocking, &graph), CU_STREAM_CAPTURE_INVALIDATED);
    MUST(cuCtxSetCurrent(NULL));
    check_error(host, device, MiB, CU_INVALID_CONTEXT);
    MUST(cuCtxSetCurrent(context));
    MUST(cuCtxSynchronize());
    CHECK(device_holds(device, zeros, SIZE) && device_holds(neighbour, zeros, SIZE));
    free(zeros);
}

/* The driver knows nothing of such an address, so it looks like pageable memory. */
SCENARIO(a_freed_device_pointer_is_an_error) {
    start();
    uint64_t device = new_device(SIZE), freed = new_device(SIZE);
    MUST(cuMemFree_v2(freed));
    EQUAL(cuMemcpy(device, freed, SIZE), CU_INVALID_VALUE);
    EQUAL(cuMemcpy(freed, device, SIZE), CU_INVALID_VALUE);
    expected_misuses = 2;
}

SCENARIO(the_driver_repeats_a_copy_that_failed) {
    const char *calls[] = {"cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync",  "cuEventRecord",
                           "cuEventQuery",      "cuEventSynchronize", "cuStreamSynchronize"};
    size_t nbytes = 3 * MiB;
    start();
    uint64_t device = new_device(nbytes);
    FOR (name, calls)
        for (size_t nth = 1; nth <= 2; nth++) {
            char *from = new_host(nbytes), *to = new_host(nbytes);
            fake_fail(*name, nth, CU_ILLEGAL_ADDRESS);
            MUST(cuMemcpyHtoD_v2(device, from, nbytes));
            CHECK(device_holds(device, from, nbytes));
            fake_fail(*name, nth, CU_ILLEGAL_ADDRESS);
            MUST(cuMemcpyDtoH_v2(to, device, nbytes));
            CHECK(!memcmp(to, from, nbytes));
            fake_fail(*name, 0, 0);
        }
    CHECK(counted(TO_DEVICE, UNAVAILABLE_NOW)->calls >= 3);
    CHECK(counted(TO_HOST, UNAVAILABLE_NOW)->calls >= 3);
    EQUAL(fake_pageable_copies(), new_errors());
    check_each_form(MiB, NULL, STAGED);
}

SCENARIO(a_lasting_failure_reaches_the_caller) {
    start();
    uint64_t device = new_device(SIZE);
    fake_fail("cuMemcpy", 0, CU_ILLEGAL_ADDRESS);
    FOR (form, forms) EQUAL(copy_by(form, new_host(SIZE), device, SIZE, NULL), CU_ILLEGAL_ADDRESS);
    EQUAL(all_counted(), 0);
}
