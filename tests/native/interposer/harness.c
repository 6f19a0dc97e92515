#include "harness.h"

#include <dlfcn.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/wait.h>

typedef struct {
    const char *name, *preload;
    void (*run)(void);
} Scenario;

static Scenario scenarios[128];
static size_t scenario_count, errors_at_start;
size_t expected_misuses;

void add_scenario(const char *name, void (*run)(void), const char *preload) {
    scenarios[scenario_count++] = (Scenario){name, preload, run};
}

void check_equal(uint64_t found, uint64_t expected, const char *text, const char *file, int line) {
    if (found == expected) return;
    fprintf(stderr, "%s:%d: %s is %lu, not %lu\n", file, line, text, found, expected);
    _exit(1);
}

/* The engine must have workers even on a machine with one core. */
int sched_getaffinity(pid_t process, size_t size, cpu_set_t *cpus) {
    memset(cpus, 0xff, size);
    return (void)process, 0;
}

void hook(void) {
    const char *failure = interposer_start(CORES);
    if (failure) fprintf(stderr, "%s\n", failure);
    CHECK(!failure);
}

void *start_driver(void) {
    void *context;
    MUST(cuInit(0));
    MUST(cuDevicePrimaryCtxRetain(&context, 0));
    MUST(cuCtxSetCurrent(context));
    return context;
}

void start(void) {
    hook();
    interposer_is_first();
    start_driver();
    errors_at_start = fake_errors();
}

size_t new_errors(void) { return fake_errors() - errors_at_start; }

int call_words(const char *name, const uint64_t w[9]) {
    typedef uint64_t W;
    int (*function)(W, W, W, W, W, W, W, W, W) = dlsym(RTLD_DEFAULT, name);
    CHECK(function);
    return function(w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8]);
}

char *new_host(size_t nbytes) {
    static _Atomic uint64_t seed;
    uint64_t *words =
        mmap(NULL, nbytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(words != MAP_FAILED);
    uint64_t first = ++seed << 32;
    for (size_t i = 0; i < (nbytes + 7) / 8; i++) words[i] = (first + i) * 0x9e3779b97f4a7c15;
    return (char *)words;
}

uint64_t new_device(size_t nbytes) {
    uint64_t pointer;
    MUST(cuMemAlloc_v2(&pointer, nbytes));
    return pointer;
}

void *new_stream(void) {
    void *stream;
    MUST(cuStreamCreate(&stream, 1));
    return stream;
}

typedef struct {
    void *(*run)(void *);
    void *argument;
} Thread;

static void *run_with_context(void *argument) {
    Thread thread = *(Thread *)argument;
    free(argument);
    start_driver();
    return thread.run(thread.argument);
}

pthread_t spawn(void *(*run)(void *), void *argument) {
    pthread_t id;
    Thread *thread = malloc(sizeof *thread);
    *thread = (Thread){run, argument};
    MUST(pthread_create(&id, NULL, run_with_context, thread));
    return id;
}

bool device_holds(uint64_t device, const char *host, size_t nbytes) {
    char *bytes = malloc(nbytes);
    fake_peek(bytes, device, nbytes);
    bool is_equal = !memcmp(bytes, host, nbytes);
    free(bytes);
    return is_equal;
}

const Count *counted(Direction direction, Outcome outcome) {
    return &copy_settings.counts->by_outcome[direction][outcome];
}

size_t all_counted(void) {
    size_t calls = 0;
    for (Outcome outcome = 0; outcome < OUTCOME_COUNT; outcome++)
        calls += counted(TO_DEVICE, outcome)->calls + counted(TO_HOST, outcome)->calls;
    return calls;
}

#define FORMS(synchronous, asynchronous, direction)                                                \
    {synchronous, direction, true, LEGACY}, {synchronous "_ptds", direction, true, PER_THREAD},    \
        {asynchronous, direction, false, LEGACY}, {                                                \
        asynchronous "_ptsz", direction, false, PER_THREAD                                         \
    }

const Form forms[] = {
    FORMS("cuMemcpy", "cuMemcpyAsync", TO_DEVICE),
    FORMS("cuMemcpy", "cuMemcpyAsync", TO_HOST),
    FORMS("cuMemcpyHtoD_v2", "cuMemcpyHtoDAsync_v2", TO_DEVICE),
    FORMS("cuMemcpyDtoH_v2", "cuMemcpyDtoHAsync_v2", TO_HOST),
};

int copy_by(const Form *form, char *host, uint64_t device, size_t nbytes, void *stream) {
    if (form->direction == TO_DEVICE) return CALL(form->name, device, AT(host), nbytes, AT(stream));
    return CALL(form->name, AT(host), device, nbytes, AT(stream));
}

static bool passes(const Scenario *scenario, char *program) {
    int status;
    pid_t child = fork();
    if (!child) {
        char size[32];
        snprintf(size, sizeof size, "%d", DEVICE_SIZE);
        setenv("FAKE_CUDA_MEMORY", size, true);
        setenv("FAKE_CUDA_DEVICES", "2", true);
        setenv("SCENARIO", scenario->name, true);
        if (scenario->preload) setenv("LD_PRELOAD", scenario->preload, true);
        setenv("ASAN_OPTIONS", "verify_asan_link_order=0", false);
        alarm(120);
        _exit(execl(program, program, NULL));
    }
    waitpid(child, &status, 0);
    if (status) fprintf(stderr, "FAILED %s, with status %#x\n", scenario->name, status);
    return !status;
}

int main(int count, char **arguments) {
    const char *own = getenv("SCENARIO");
    size_t ran = 0, passed = 0;
    for (const Scenario *scenario = scenarios; scenario < scenarios + scenario_count; scenario++) {
        if (own && !strcmp(own, scenario->name)) {
            scenario->run();
            EQUAL(fake_misuses(), expected_misuses);
            return 0;
        }
        bool is_chosen = count == 1;
        for (int i = 1; i < count; i++) is_chosen |= !strcmp(arguments[i], scenario->name);
        if (!own && is_chosen) ran++, passed += passes(scenario, arguments[0]);
    }
    printf("%zu of %zu scenarios of the interposer passed\n", passed, ran);
    return !ran || passed < ran;
}
