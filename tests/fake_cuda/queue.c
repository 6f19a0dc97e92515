/* The work that is queued on all streams, oldest first. */
#include "fake.h"

enum { PATIENCE_SECONDS = 20, LONGEST_QUEUE = 256 };

static Work *queue;
static pthread_cond_t released = PTHREAD_COND_INITIALIZER;
static atomic_size_t waiters;

static bool must_precede(const Work *earlier, const Work *later) {
    const Stream *a = earlier->stream, *b = later->stream;
    if (a == b || earlier->id == later->after) return true;
    return b && a->context_id == b->context_id &&
           ((a->kind == IS_LEGACY && b->kind == BLOCKING) ||
            (a->kind == BLOCKING && b->kind == IS_LEGACY));
}

static Work *first_before(const Work *work) {
    for (Work *each = queue; each && each->id < work->id; each = each->next)
        if (must_precede(each, work)) return each;
    return NULL;
}

static void run(Work *work) {
    Work **link = &queue;
    while (*link != work) link = &(*link)->next;
    *link = work->next;
    if (work->run) work->run(work);
    free(work->staged);
    free(work);
}

/* Run only what `work` needs, and return false if a hold is in the way. */
static bool run_all_before(const Work *work) {
    for (Work *earlier; (earlier = first_before(work)); run(earlier))
        if (earlier->is_held || !run_all_before(earlier)) return false;
    return true;
}

static void catch_up(void) {
    for (Work *work = queue, *next; work; work = next) {
        next = work->next;
        if (!work->is_held && !first_before(work)) run(work);
    }
}

uint64_t enqueue(Stream *stream, Work work) {
    work.id = new_id();
    work.stream = stream;
    if (!work.run && !work.is_held && !first_before(&work)) return work.id;
    size_t length = 0;
    Work **link = &queue;
    for (; *link; link = &(*link)->next) length++;
    *link = memcpy(malloc(sizeof work), &work, sizeof work);
    if (length % LONGEST_QUEUE == LONGEST_QUEUE - 1) catch_up();
    return work.id;
}

bool has_run(uint64_t id) { return !first_before(&(Work){.id = UINT64_MAX, .after = id}); }

static int query(Work goal) {
    goal.id = new_id();
    return first_before(&goal) ? (catch_up(), CU_NOT_READY) : CU_SUCCESS;
}

int query_work(uint64_t id) { return query((Work){.after = id}); }

int query_stream(Stream *stream) { return query((Work){.stream = stream}); }

static void wait_for(Work goal) {
    struct timespec deadline = {.tv_sec = time(NULL) + PATIENCE_SECONDS};
    goal.id = new_id();
    if (run_all_before(&goal)) return;
    waiters++;
    while (!run_all_before(&goal)) {
        if (!pthread_cond_timedwait(&released, &lock, &deadline)) continue;
        misuse(0, "something waited for a held stream");
        EACH (work, queue) work->is_held = false;
    }
    waiters--;
}

void wait_for_work(uint64_t id) { wait_for((Work){.after = id}); }

void wait_for_stream(Stream *stream) { wait_for((Work){.stream = stream}); }

void wait_for_context(uint64_t context_id) {
    EACH (stream, streams)
        if (stream->context_id == context_id) wait_for_stream(stream);
}

static Stream *lock_stream(void *handle) {
    Stream *stream;
    pthread_mutex_lock(&lock);
    if (!current() || find_stream(handle ?: LEGACY, &stream)) abort();
    return stream;
}

void fake_hold(void *handle) {
    enqueue(lock_stream(handle), (Work){.is_held = true});
    pthread_mutex_unlock(&lock);
}

void fake_release(void *handle) {
    Stream *stream = lock_stream(handle);
    EACH (work, queue)
        if (work->stream == stream) work->is_held = false;
    pthread_cond_broadcast(&released);
    pthread_mutex_unlock(&lock);
}

size_t fake_waiters(void) { return waiters; }
