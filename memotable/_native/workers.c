#include "workers.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "util.h"

enum { MAX_GROUPS = 16, MAX_WORKERS = 255, STACK_SIZE = 1 << 20, LINGER_US = 200 };
enum { PRESENT = 1, INVITED = 1 << 16 };

/* Groups are static, so a worker that wakes late finds no invitation and never a freed group. */
struct WorkerGroup {
    _Alignas(64)
        atomic_uint members; /* A sum of PRESENT and INVITED, so that joining is one step. */
    atomic_size_t size;      /* This is zero while the group is not in use. */
    /* Only the owner writes the rest, and only while there are no members. */
    void (*help)(void *);
    void *argument;
    cpu_set_t cpus;
};

static WorkerGroup groups[MAX_GROUPS];
static atomic_uint doorbell; /* Idle workers sleep until this futex changes. */
static atomic_size_t started, lingering;
static unsigned generation;

static bool join(WorkerGroup *group) {
    unsigned members = group->members;
    while (members >= INVITED)
        if (atomic_compare_exchange_weak(&group->members, &members, members - INVITED + PRESENT))
            return true;
    return false;
}

/* A worker runs only where the caller that it helps may run. */
static void adopt_affinity(cpu_set_t *own, const cpu_set_t *wanted) {
    if (!CPU_EQUAL(own, wanted) && sched_setaffinity(0, sizeof *wanted, wanted) == 0)
        *own = *wanted;
}

/* Copies come in runs, as of a model's weights, and a wake-up takes as long as a small one. */
static void wait_for_doorbell(unsigned rung, uint64_t last_helped) {
    lingering++;
    while (doorbell == rung && last_helped && spin(&last_helped, LINGER_US)) continue;
    lingering--;
    if (doorbell == rung) syscall(SYS_futex, &doorbell, FUTEX_WAIT_PRIVATE, rung, NULL, NULL, 0);
}

static void *serve(void *unused) {
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    pthread_setname_np(pthread_self(), "memotable-copy");
    for (uint64_t last_helped = 0;;) {
        unsigned rung = doorbell;
        bool helped = false;
        for (WorkerGroup *group = groups; group < groups + MAX_GROUPS; group++) {
            if (!join(group)) continue;
            adopt_affinity(&cpus, &group->cpus);
            group->help(group->argument);
            group->members -= PRESENT;
            helped = true;
        }
        if (helped)
            last_helped = now_us();
        else
            wait_for_doorbell(rung, last_helped);
    }
    return unused;
}

static void forget_workers(void) {
    for (WorkerGroup *group = groups; group < groups + MAX_GROUPS; group++) {
        group->members = 0;
        group->size = 0;
    }
    started = lingering = 0;
    generation++;
}

static void watch_forks(void) { pthread_atfork(NULL, NULL, forget_workers); }

bool start_thread(void *(*run)(void *), void *argument) {
    pthread_attr_t attributes;
    if (pthread_attr_init(&attributes)) return false;
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&attributes, STACK_SIZE);
    /* A thread inherits its signal mask. Faults stay unblocked, so that faulthandler can report a
       mapped file that was truncated under a copy. */
    sigset_t blocked, previous;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &blocked, &previous);
    pthread_t thread;
    int error = pthread_create(&thread, &attributes, run, argument);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    pthread_attr_destroy(&attributes);
    return !error;
}

static void grow_pool(size_t pool_size) {
    size_t wanted = 0;
    for (WorkerGroup *group = groups; group < groups + MAX_GROUPS; group++) wanted += group->size;
    wanted = min(wanted, min(pool_size, MAX_WORKERS));
    for (size_t count; (count = started) < wanted;) {
        if (atomic_compare_exchange_weak(&started, &count, count + 1) &&
            !start_thread(serve, NULL)) {
            started--;
            return;
        }
    }
}

WorkerGroup *workers_open(void (*help)(void *), void *argument, size_t size, size_t pool_size) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (!size) return NULL;
    pthread_once(&once, watch_forks);
    for (WorkerGroup *group = groups; group < groups + MAX_GROUPS; group++) {
        size_t unused = 0;
        if (!atomic_compare_exchange_strong(&group->size, &unused, min(size, MAX_WORKERS)))
            continue;
        group->help = help;
        group->argument = argument;
        if (sched_getaffinity(0, sizeof group->cpus, &group->cpus)) CPU_ZERO(&group->cpus);
        grow_pool(pool_size);
        return group;
    }
    return NULL;
}

void workers_invite(WorkerGroup *group, size_t count) {
    if (!group) return;
    unsigned members = group->members;
    size_t expected = members / INVITED + members % INVITED, wanted = min(count, group->size);
    if (expected >= wanted) return;
    unsigned more = (unsigned)(wanted - expected);
    group->members += more * INVITED;
    size_t asleep = more - min(more, lingering);
    doorbell++;
    if (asleep) syscall(SYS_futex, &doorbell, FUTEX_WAKE_PRIVATE, asleep, NULL, NULL, 0);
}

size_t workers_present(const WorkerGroup *group) { return group ? group->members % INVITED : 0; }

void workers_close(WorkerGroup *group) {
    if (!group) return;
    group->members &= INVITED - 1;
    for (uint64_t since = 0; group->members;) back_off(&since);
    group->size = 0;
}

unsigned workers_generation(void) { return generation; }
