/* Whom the interposer reaches, what it leaves as it was, and when it stands aside. */
#include <dlfcn.h>
#include <errno.h>
#include <linux/filter.h>
#include <linux/futex.h>
#include <linux/seccomp.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include "harness.h"

enum { SIZE = MiB + 8 };

static const char *const clients[] = {"libclient-lazy.so", "libclient-relro.so"};
static const char *const ways[] = {"by_link", "by_table", "by_dlsym", "by_proc_address"};

static void load_clients(void) {
    FOR (name, clients) CHECK(dlopen(*name, RTLD_LAZY));
}

static void upload_in_every_way(bool is_staged) {
    uint64_t device = new_device(SIZE);
    FOR (name, clients)
        FOR (way, ways) {
            typeof(cuMemcpyHtoD_v2) *upload = dlsym(dlopen(*name, RTLD_LAZY), *way);
            char *host = new_host(SIZE);
            size_t staged = counted(TO_DEVICE, STAGED)->calls, pageable = fake_pageable_copies();
            MUST(upload(device, host, SIZE));
            CHECK(device_holds(device, host, SIZE));
            EQUAL(counted(TO_DEVICE, STAGED)->calls - staged, is_staged);
            EQUAL(fake_pageable_copies() - pageable, !is_staged);
        }
}

SCENARIO(clients_that_load_later) {
    hook();
    EQUAL(fake_calls("cuInit"), 0);
    start_driver();
    upload_in_every_way(true);
}

SCENARIO(clients_that_have_loaded) {
    load_clients();
    start();
    upload_in_every_way(true);
}

SCENARIO(clients_that_have_copied) {
    start_driver();
    upload_in_every_way(false);
    hook();
    upload_in_every_way(true);
}

SCENARIO(clients_without_the_pagemap) {
    start_driver();
    upload_in_every_way(false);
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    MUST(setrlimit(RLIMIT_NOFILE, &(struct rlimit){3, limit.rlim_max}));
    hook();
    MUST(setrlimit(RLIMIT_NOFILE, &limit));
    upload_in_every_way(true);
}

/* This gives one line for each page of the driver and the clients. */
static char *protections(void) {
    char *text, line[512], modes[5];
    size_t length;
    FILE *maps = fopen("/proc/self/maps", "r"), *out = open_memstream(&text, &length);
    for (uintptr_t start, stop; fgets(line, sizeof line, maps);) {
        if (!strstr(line, "libcuda") && !strstr(line, "libclient")) continue;
        EQUAL(sscanf(line, "%lx-%lx %4s", &start, &stop, modes), 3);
        for (; start < stop; start += 4096) fprintf(out, "%lx %s\n", start, modes);
    }
    fclose(maps), fclose(out);
    return text;
}

static void check_protections(char *before) {
    char *after = protections();
    CHECK(strstr(before, "r--p") && !strcmp(before, after));
    free(before), free(after);
}

SCENARIO(pages_keep_their_protections) {
    start_driver();
    upload_in_every_way(false);
    char *hidden = dlsym(dlopen(clients[0], RTLD_LAZY), "spare_pages");
    hidden[0] = 1;
    MUST(mprotect(hidden, 1 << 16, PROT_NONE));
    char *before = protections();
    hook();
    check_protections(before);
    MUST(mprotect(hidden, 1 << 16, PROT_READ));
    upload_in_every_way(true);
}

SCENARIO(a_sandbox_that_hides_protections) {
    struct sock_filter refuse_wake_op[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_futex, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[1])),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, FUTEX_WAKE_OP_PRIVATE, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    start_driver();
    upload_in_every_way(false);
    char *before = protections();
    MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    MUST(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER,
               &(struct sock_fprog){LENGTH(refuse_wake_op), refuse_wake_op}));
    const char *failure = interposer_start(CORES);
    CHECK(failure && strstr(failure, "cannot be changed"));
    check_protections(before);
    upload_in_every_way(false);
}

SCENARIO(look_ups_change_only_wrapped_functions) {
    void *unwrapped = dlsym(RTLD_DEFAULT, "cuMemFreeHost"), *found;
    void *real = dlsym(RTLD_DEFAULT, "cuMemcpyAsync_ptsz");
    int status;
    hook();
    CHECK(!dlerror());
    EQUAL(interposer_original("cuMemcpyAsync_ptsz"), real);
    CHECK(!interposer_original("cuMemFreeHost"));
    MUST(cuGetProcAddress_v2("cuMemcpyAsync", &found, 13000, 2, &status));
    CHECK(found != real && found == dlsym(RTLD_DEFAULT, "cuMemcpyAsync_ptsz"));
    MUST(cuGetProcAddress_v2("cuMemFreeHost", &found, 13000, 0, &status));
    EQUAL(found, unwrapped);
    MUST(cuGetProcAddress_v2("missing", &found, 13000, 0, &status));
    CHECK(!found && status);
    EQUAL(cuGetProcAddress("missing", &found, 11030, 0), CU_NOT_FOUND);
    EQUAL(cuGetProcAddress("cuMemcpy", NULL, 11030, 0), CU_INVALID_VALUE);
}

static void check_standing_aside(const char *other) {
    uint64_t pointer;
    for (int attempt = 0; attempt < 2; attempt++) {
        const char *failure = interposer_start(CORES);
        CHECK(failure && strstr(failure, other) && strstr(failure, "cuMemAlloc_v2"));
    }
    CHECK(!interposer_original("cuMemcpy") && !interposer_original("cuMemAlloc_v2"));
    start_driver();
    upload_in_every_way(false);
    EQUAL(CALL("cuMemAlloc_v2", AT(&pointer), 65 * MiB), CU_OUT_OF_MEMORY);
}

PRELOADED_SCENARIO(beside_a_library_that_defines_symbols, "libquota-symbols.so") {
    check_standing_aside("libquota-symbols.so");
}

PRELOADED_SCENARIO(beside_a_library_that_hooks_dlsym, "libquota-dlsym.so") {
    check_standing_aside("libquota-dlsym.so");
}

SCENARIO(stopping_leaves_only_the_drivers_calls) {
    start();
    upload_in_every_way(true);
    add_idle_block(64 * MiB);
    uint64_t device = new_device(SIZE), pointer;
    size_t available, total, copies = all_counted();
    interposer_stop();
    size_t calls = fake_calls("cu");
    FOR (form, forms) MUST(copy_by(form, new_host(SIZE), device, SIZE, NULL));
    MUST(cuMemAlloc_v2(&pointer, fake_free_memory(0) - MiB));
    EQUAL(cuMemAlloc_v2(&pointer, 2 * MiB), CU_OUT_OF_MEMORY);
    MUST(cuMemGetInfo_v2(&available, &total));
    EQUAL(fake_calls("cu") - calls, LENGTH(forms) + 3);
    EQUAL(available, MiB);
    EQUAL(all_counted(), copies);
    hook();
    upload_in_every_way(true);
}

static atomic_bool is_done;
static atomic_size_t rounds;

static void *keep_loading(void *name) {
    for (; !is_done; rounds++) dlclose(dlopen(name, RTLD_NOW));
    return dlopen(name, RTLD_NOW);
}

SCENARIO(binding_while_a_library_loads) {
    pthread_t thread = spawn(keep_loading, (void *)clients[1]);
    UNTIL(rounds);
    start();
    is_done = true;
    pthread_join(thread, NULL);
    upload_in_every_way(true);
}

static void *keep_copying(void *unused) {
    char *host = new_host(SIZE);
    for (uint64_t device = new_device(SIZE); !is_done; rounds++) {
        MUST(cuMemcpyHtoD_v2(device, host, SIZE));
        CHECK(device_holds(device, host, SIZE));
    }
    return unused;
}

SCENARIO(switching_while_a_thread_copies) {
    pthread_t thread = spawn(keep_copying, NULL);
    for (int i = 0; i < 6; i++) {
        size_t before = rounds;
        UNTIL(rounds > before + 1);
        i % 2 ? interposer_stop() : hook();
    }
    is_done = true;
    pthread_join(thread, NULL);
    CHECK(counted(TO_DEVICE, STAGED)->calls >= 3 && fake_pageable_copies() >= 3);
}
