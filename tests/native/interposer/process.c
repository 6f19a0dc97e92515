/* Forks, exits and signals in the middle of copies. */
#include <signal.h>
#include <sys/wait.h>

#include "harness.h"

enum { SIZE = 3 * MiB };

static atomic_size_t copying_threads, signals;

static void round_trip(uint64_t device, char *from) {
    char *to = calloc(SIZE, 1);
    MUST(cuMemcpyHtoD_v2(device, from, SIZE));
    MUST(cuMemcpyDtoH_v2(to, device, SIZE));
    CHECK(!memcmp(to, from, SIZE));
    free(to);
}

static void wait_for_child(int expected) {
    int status;
    CHECK(wait(&status) > 0);
    EQUAL(status, expected);
}

SCENARIO(a_child_forked_before_cuda_starts_is_hooked) {
    hook();
    if (fork()) return wait_for_child(0);
    start_driver();
    round_trip(new_device(SIZE), new_host(SIZE));
    EQUAL(fake_pageable_copies(), 0);
}

static void *copy_until_the_driver_ends(void *unused) {
    char *host = new_host(SIZE);
    uint64_t device = new_device(SIZE);
    round_trip(device, host);
    copying_threads++;
    int result;
    do result = cuMemcpyHtoD_v2(device, host, SIZE);
    while (!result);
    EQUAL(result, CU_DEINITIALIZED);
    return unused;
}

static void copy_in_the_background(void) {
    for (int i = 0; i < 2; i++) pthread_detach(spawn(copy_until_the_driver_ends, NULL));
    UNTIL(copying_threads == 2);
}

SCENARIO(a_child_forked_during_copies_gets_the_drivers_error) {
    start();
    uint64_t device = new_device(SIZE), out;
    char *host = new_host(SIZE);
    copy_in_the_background();
    for (int i = 0; i < 5; i++) {
        if (!fork()) {
            alarm(10);
            EQUAL(cuMemcpyHtoD_v2(device, host, SIZE), CU_NOT_INITIALIZED);
            EQUAL(cuMemcpyDtoH_v2(host, device, SIZE), CU_NOT_INITIALIZED);
            EQUAL(cuMemAlloc_v2(&out, SIZE), CU_NOT_INITIALIZED);
            EQUAL(cuMemHostRegister_v2(host, SIZE, 0), CU_NOT_INITIALIZED);
            _exit(0);
        }
        wait_for_child(0);
        round_trip(device, host);
    }
}

static uint64_t device_at_exit;

static void copy_at_exit(void) {
    EQUAL(cuMemcpyHtoD_v2(device_at_exit, new_host(SIZE), SIZE), CU_DEINITIALIZED);
}

SCENARIO(exiting_during_copies) {
    atexit(copy_at_exit); /* This runs after the driver's handler. */
    start();
    device_at_exit = new_device(SIZE);
    copy_in_the_background();
}

static void interrupt(void) { kill(getpid(), SIGINT); }

static pthread_t main_thread;

static void note_signal(int number) {
    CHECK(pthread_equal(pthread_self(), main_thread));
    signals += number == SIGINT;
}

SCENARIO(handled_signals_spoil_no_copy) {
    sigset_t blocked;
    main_thread = pthread_self();
    sigaction(SIGINT, &(struct sigaction){.sa_handler = note_signal}, NULL);
    start();
    uint64_t device = new_device(SIZE);
    fake_before("cuEventRecord", interrupt);
    for (int i = 0; i < 4; i++) round_trip(device, new_host(SIZE));
    CHECK(signals && !fake_pageable_copies());

    /* No worker may take a signal that the program has blocked. */
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGINT);
    pthread_sigmask(SIG_BLOCK, &blocked, NULL);
    round_trip(device, new_host(SIZE));
    EQUAL(sigtimedwait(&blocked, NULL, &(struct timespec){0}), SIGINT);
}

SCENARIO(ctrl_c_ends_the_process_during_a_copy) {
    if (fork()) return wait_for_child(SIGINT);
    signal(SIGINT, SIG_DFL);
    start();
    fake_before("cuEventRecord", interrupt);
    round_trip(new_device(SIZE), new_host(SIZE));
}
