/* What every call passes through: starting, counting, injected failures and look-ups by name. */
#include <stdio.h>

#include "fake.h"

Entry *entries;
pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static enum { NEW, RUNNING, FORKED, EXITED } _Atomic state;
static atomic_size_t errors, misuses;
static atomic_bool traces, hides_exports;
static _Thread_local bool holds_lock;

typedef struct Rule {
    char *prefix;
    atomic_size_t countdown;
    atomic_int result;
    void (*_Atomic callback)(void);
    struct Rule *next;
} Rule;

static Rule *_Atomic rules;

static bool starts_with(const char *name, const char *prefix) {
    return !strncmp(name, prefix, strlen(prefix));
}

static int apply_rules(const char *name) {
    for (Rule *rule = rules; rule; rule = rule->next) {
        if (!starts_with(name, rule->prefix)) continue;
        void (*callback)(void) = rule->callback;
        if (callback) callback();
        if (rule->result && !rule->countdown) return rule->result;
        if (rule->result && rule->countdown-- == 1) return atomic_exchange(&rule->result, 0);
    }
    return CU_SUCCESS;
}

int enter(Entry *entry, Needs needs) {
    atomic_fetch_add_explicit(&entry->calls, 1, memory_order_relaxed);
    TRY(apply_rules(entry->name));
    if (needs == NOTHING) return CU_SUCCESS;
    if (state != RUNNING) return state == EXITED ? CU_DEINITIALIZED : CU_NOT_INITIALIZED;
    pthread_mutex_lock(&lock);
    holds_lock = true;
    if (needs == CONTEXT && !current()) return CU_INVALID_CONTEXT;
    return needs == CONTEXT && !current()->id ? CU_CONTEXT_IS_DESTROYED : CU_SUCCESS;
}

int leave(const Entry *entry, int result) {
    if (holds_lock) pthread_mutex_unlock(&lock);
    holds_lock = false;
    if (result && result != CU_NOT_READY) errors++;
    if (traces) fprintf(stderr, "%s: %d\n", entry->name, result);
    return result;
}

int misuse(int result, const char *what) {
    fprintf(stderr, "fake CUDA misuse: %s\n", what);
    misuses++;
    return result;
}

uint64_t new_id(void) {
    static uint64_t last = 100;
    return ++last;
}

static size_t setting(const char *name, size_t otherwise) {
    const char *text = getenv(name);
    return text ? strtoull(text, NULL, 0) : otherwise;
}

static void note_fork(void) { state = FORKED; }

static void note_exit(void) { state = EXITED; }

static void start(void) {
    traces = setting("FAKE_CUDA_TRACE", 0);
    device_size = setting("FAKE_CUDA_MEMORY", 1024 * MiB);
    device_count = (int)setting("FAKE_CUDA_DEVICES", 1);
    if (device_count > MAX_DEVICES) abort();
    pthread_atfork(NULL, NULL, note_fork);
    atexit(note_exit);
    state = RUNNING;
}

API(cuInit, NOTHING, (unsigned flags), (flags)) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (flags) return CU_INVALID_VALUE;
    pthread_once(&once, start);
    return state == RUNNING ? CU_SUCCESS : CU_NOT_INITIALIZED;
}

API(cuDriverGetVersion, NOTHING, (int *version), (version)) { return *version = DRIVER_VERSION, 0; }

API(cuGetErrorName, NOTHING, (int result, const char **text), (result, text)) {
#define DESCRIBE(name, code) result == code ? "CUDA_ERROR_" #name:
    *text = RESULTS(DESCRIBE) NULL;
    return *text ? CU_SUCCESS : CU_INVALID_VALUE;
}

API(cuGetErrorString, NOTHING, (int result, const char **text), (result, text)) {
    return cuGetErrorName_body(result, text);
}

/* The CUDA version from which a name with a _v suffix is the answer for its base name. */
static int first_version(const char *name) {
    if (starts_with(name, "cuGetProcAddress_v2")) return 12000;
    if (starts_with(name, "cuCtxCreate_v4") || starts_with(name, "cuStreamGetCtx_v2")) return 12050;
    if (starts_with(name, "cuMemcpyBatchAsync_v2") || starts_with(name, "cuCtxGetDevice_v2") ||
        starts_with(name, "cuCtxSynchronize_v2"))
        return 13000;
    return strstr(name, "_v") ? 3020 : 0;
}

/* This stands for every function that the fake lacks, since cuda.core insists on finding all. */
static int unsupported(void) {
    errors++;
    return CU_NOT_SUPPORTED;
}

__attribute__((visibility("default"))) int cuMemHostRegister_v2(char *, size_t, unsigned);

static int hidden_register(char *bytes, size_t nbytes, unsigned flags) {
    return cuMemHostRegister_v2(bytes, nbytes, flags);
}

void fake_hide_exports(void) { hides_exports = true; }

API(cuGetProcAddress_v2, NOTHING,
    (const char *name, void **function, int version, uint64_t flags, int *status),
    (name, function, version, flags, status)) {
    enum { PER_THREAD_FORM = 2 };
    if (!name || !function) return CU_INVALID_VALUE;
    int best = -1;
    *function = starts_with(name, "cu") ? unsupported : NULL;
    EACH (entry, entries) {
        if (strcspn(entry->name, "_") != strlen(name) || !starts_with(entry->name, name)) continue;
        bool is_per_thread = strstr(entry->name, "_pt");
        int since = first_version(entry->name), rank = 2 * since + is_per_thread;
        if (since > version || (is_per_thread && flags != PER_THREAD_FORM) || rank < best) continue;
        best = rank;
        *function = entry->function;
    }
    if (hides_exports && *function == cuMemHostRegister_v2) *function = hidden_register;
    if (status) *status = !*function;
    return CU_SUCCESS;
}

API(cuGetProcAddress, NOTHING, (const char *name, void **function, int version, uint64_t flags),
    (name, function, version, flags)) {
    TRY(cuGetProcAddress_v2_body(name, function, version, flags, NULL));
    return *function ? CU_SUCCESS : CU_NOT_FOUND;
}

size_t fake_calls(const char *prefix) {
    size_t calls = 0;
    EACH (entry, entries) calls += starts_with(entry->name, prefix) ? entry->calls : 0;
    return calls;
}

static Rule *rule_for(const char *prefix) {
    for (Rule *rule = rules; rule; rule = rule->next)
        if (!strcmp(rule->prefix, prefix)) return rule;
    Rule *first = rules;
    return rules = ADD(first, .prefix = strdup(prefix));
}

void fake_fail(const char *prefix, size_t nth, int result) {
    Rule *rule = rule_for(prefix);
    rule->countdown = nth;
    rule->result = result;
}

void fake_before(const char *prefix, void (*callback)(void)) {
    rule_for(prefix)->callback = callback;
}

size_t fake_errors(void) { return errors; }

size_t fake_misuses(void) { return misuses; }
