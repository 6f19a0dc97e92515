/* The list of registered memory, and the pool of rings. */
#include <sys/mman.h>
#include <sys/wait.h>

#include "harness.h"
#include "registrations.h"
#include "ring_pool.h"

enum { SIZE = 2 * MiB, PART = 64 * KiB };

static uintptr_t find(const char *start, size_t nbytes) {
    const uint64_t runs[][2] = {{AT(start), AT(start) + 4096},
                                {AT(start) + 4096, AT(start) + nbytes}};
    return find_registered(runs, 2);
}

static void check_registrations(void) {
    char *host = new_host(SIZE), *part = host + MiB;
    void *allocated, *other;
    EQUAL(find(host, SIZE), 0);
    MUST(cuMemHostRegister_v2(part, PART, 0));
    EQUAL(cuMemHostRegister_v2(part, 2 * PART, 0), CU_HOST_MEMORY_ALREADY_REGISTERED);
    EQUAL(find(host, SIZE), part);
    EQUAL(find(host, MiB) + find(part + PART, PART), 0);
    MUST(cuMemHostUnregister(part));
    EQUAL(find(host, SIZE), 0);

    interposer_stop();
    MUST(cuMemHostRegister(part - 10, 20, 0));
    CHECK(find(host, MiB) && find(part, PART));
    MUST(cuMemHostUnregister(part - 10));

    MUST(cuMemHostAlloc(&allocated, PART, 0));
    EQUAL(find(allocated, PART), allocated);

    MUST(cuCtxCreate_v2(&other, 0, 0));
    MUST(cuMemHostRegister_v2(part, PART, 0));
    MUST(cuCtxDestroy_v2(other));
    EQUAL(find(host, SIZE), 0);
}

static size_t questions_for(const char *start, size_t nbytes) {
    size_t before = fake_calls("cuPointerGetAttributes");
    find(start, nbytes);
    return fake_calls("cuPointerGetAttributes") - before;
}

SCENARIO(registrations_after_an_early_start) {
    start();
    CHECK(questions_for(new_host(SIZE), SIZE) == 1);
    check_registrations();
    EQUAL(new_errors(), 1);
}

SCENARIO(registrations_after_a_late_start) {
    char *host = new_host(SIZE);
    start_driver();
    MUST(cuMemHostRegister_v2(host + MiB, PART, 0));
    hook();
    EQUAL(find(host, SIZE), host + MiB);
    check_registrations();
    EQUAL(new_errors(), 1);
}

SCENARIO(nothing_is_registered_before_the_driver_starts) {
    CHECK(!cuda_load());
    EQUAL(find(new_host(SIZE), SIZE), 0);
}

SCENARIO(registrations_through_a_function_that_is_not_exported) {
    char *host = new_host(SIZE);
    void *function;
    fake_hide_exports();
    start();
    MUST(cuGetProcAddress_v2("cuMemHostRegister", &function, 13000, 0, NULL));
    MUST(((typeof(cuMemHostRegister_v2) *)function)(host + MiB, PART, 0));
    EQUAL(find(host, SIZE), host + MiB);
}

static char *being_registered;

static void look_for_it(void) { CHECK(find(being_registered - MiB, SIZE)); }

/* The driver pins pages before it owns up to them. */
SCENARIO(a_registration_counts_from_its_beginning) {
    start();
    being_registered = new_host(SIZE) + MiB;
    fake_before("cuMemHostRegister", look_for_it);
    MUST(cuMemHostRegister_v2(being_registered, PART, 0));
}

static void *register_and_find(void *unused) {
    char *host = new_host(SIZE);
    for (int i = 0; i < 200; i++) {
        MUST(cuMemHostRegister_v2(host + MiB, PART, 0));
        EQUAL(find(host, SIZE), host + MiB);
        MUST(cuMemHostUnregister(host + MiB));
        EQUAL(find(host, SIZE), 0);
    }
    return unused;
}

SCENARIO(threads_register_at_once) {
    pthread_t threads[3];
    start();
    FOR (thread, threads) *thread = spawn(register_and_find, NULL);
    FOR (thread, threads) pthread_join(*thread, NULL);
}

static atomic_size_t forks_wanted, forks_made;
static atomic_bool has_looked;

static void wait_for_a_fork(void) {
    size_t wanted = ++forks_wanted;
    UNTIL(forks_made == wanted);
}

static void *look(void *host) {
    find(host, SIZE);
    has_looked = true;
    return NULL;
}

SCENARIO(a_fork_during_a_look_up) {
    char *host = new_host(SIZE);
    int status;
    start();
    MUST(cuMemHostRegister_v2(host + MiB, PART, 0));
    fake_before("cuPointerGetAttributes", wait_for_a_fork);
    pthread_t thread = spawn(look, host);
    for (;; forks_made++) {
        UNTIL(has_looked || forks_wanted > forks_made);
        if (has_looked) break;
        if (!fork()) {
            alarm(10);
            fake_before("cuPointerGetAttributes", NULL);
            _exit(find(host, SIZE) != 0);
        }
        CHECK(wait(&status) > 0 && !status);
    }
    pthread_join(thread, NULL);
}

static void upload(size_t nbytes, Outcome outcome) {
    char *host = new_host(nbytes);
    uint64_t device = new_device(nbytes), before = counted(TO_DEVICE, outcome)->calls;
    MUST(cuMemcpyHtoD_v2(device, host, nbytes));
    CHECK(device_holds(device, host, nbytes));
    EQUAL(counted(TO_DEVICE, outcome)->calls - before, 1);
}

static bool is_mapped(void *page) { return !msync(page, 1, MS_ASYNC); }

SCENARIO(rings_are_made_as_copies_need_them) {
    start();
    EQUAL(pooled_ring_bytes(), 0);
    upload(SIZE, STAGED), upload(SMALL_RING_SIZE, STAGED);
    EQUAL(pooled_ring_bytes(), SMALL_RING_SIZE);
    upload(SMALL_RING_SIZE + 1, STAGED);
    EQUAL(pooled_ring_bytes(), SMALL_RING_SIZE + LARGE_RING_SIZE);
    EQUAL(fake_calls("cuMemHostAlloc"), 0);
}

SCENARIO(rings_where_registration_is_refused) {
    start();
    fake_fail("cuMemHostRegister", 0, CU_NOT_SUPPORTED);
    upload(SIZE, STAGED), upload(SIZE, STAGED);
    EQUAL(fake_calls("cuMemHostRegister"), 1);
    EQUAL(fake_calls("cuMemHostAlloc"), 1);
}

SCENARIO(a_refused_ring_is_asked_for_once) {
    start();
    fake_fail("cuMemHost", 0, CU_OUT_OF_MEMORY);
    upload(SIZE, UNAVAILABLE_NOW), upload(SIZE, UNAVAILABLE_NOW);
    EQUAL(fake_calls("cuMemHostAlloc"), RING_COUNT);
    EQUAL(pooled_ring_bytes(), 0);
}

/* The next context fails to make a ring, which could take the place of the dead one. */
static char *kill_a_ring(bool is_in_use) {
    void *other;
    start();
    upload(SIZE, STAGED);
    Ring *ring = pooled_ring(0);
    ring->in_use = is_in_use;
    MUST(cuCtxCreate_v2(&other, 0, 1));
    upload(SIZE, STAGED);
    EQUAL(pooled_ring_bytes(), 2 * SMALL_RING_SIZE);
    MUST(cuDevicePrimaryCtxReset_v2(0));
    EQUAL(pooled_ring_bytes(), SMALL_RING_SIZE);
    start_driver();
    fake_fail("cuEventCreate", 1, CU_OUT_OF_MEMORY);
    CHECK(!pooled_ring(1) && ring->in_use);
    return ring->memory;
}

SCENARIO(a_dead_contexts_rings_are_let_go) {
    CHECK(!is_mapped(kill_a_ring(false)));
    upload(SIZE, STAGED);
}

SCENARIO(a_dead_ring_stays_while_a_job_has_it) { CHECK(is_mapped(kill_a_ring(true))); }

/* Copy-on-write could part the parent from the pages that the device reads. */
SCENARIO(a_child_does_not_share_the_rings) {
    int status;
    start();
    char *memory = pooled_ring(0)->memory;
    if (!fork()) _exit(is_mapped(memory) || pooled_ring_bytes());
    CHECK(wait(&status) > 0 && !status);
}
