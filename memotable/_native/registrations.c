#include "registrations.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "cuda.h"
#include "util.h"

typedef struct Registration {
    uintptr_t start, stop;
    struct Registration *next;
} Registration;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Registration *registrations;
static atomic_bool are_all_seen;

void registration_add(uintptr_t start, size_t nbytes) {
    Registration *added = malloc(sizeof *added);
    if (!added) {
        are_all_seen = false;
        return;
    }
    pthread_mutex_lock(&lock);
    *added = (Registration){start, start + nbytes, registrations};
    registrations = added;
    pthread_mutex_unlock(&lock);
}

/* Another thread may have registered the address anew, so the oldest record is the one to go. */
void registration_remove(uintptr_t start) {
    pthread_mutex_lock(&lock);
    Registration **oldest = NULL;
    for (Registration **link = &registrations; *link; link = &(*link)->next)
        if ((*link)->start == start) oldest = link;
    Registration *removed = oldest ? *oldest : NULL;
    if (removed) *oldest = removed->next;
    pthread_mutex_unlock(&lock);
    free(removed);
}

void registrations_are_all_seen(void) { are_all_seen = true; }

static bool is_registered(uintptr_t address) { return cuda_memory_at(address).kind != PAGEABLE; }

static uintptr_t ask_about_each_page(uintptr_t start, uintptr_t stop) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    for (uintptr_t address = start; address < stop; address += page)
        if (is_registered(address)) return address;
    return 0;
}

static uintptr_t look_up(uintptr_t start, uintptr_t stop) {
    uintptr_t found = 0;
    pthread_mutex_lock(&lock);
    /* A registration also ends with its context, so the driver has the last word. */
    for (const Registration *each = registrations; !found && each; each = each->next)
        if (each->start < stop && start < each->stop && is_registered(max(start, each->start)))
            found = max(start, each->start);
    pthread_mutex_unlock(&lock);
    return found;
}

uintptr_t find_registered(const uint64_t (*runs)[2], size_t count) {
    uintptr_t found = 0;
    for (size_t i = 0; !found && i < count; i++)
        found = (are_all_seen ? look_up : ask_about_each_page)(runs[i][0], runs[i][1]);
    return found;
}
