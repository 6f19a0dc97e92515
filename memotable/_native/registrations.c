#include "registrations.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "cuda.h"
#include "util.h"

struct Registration {
    uintptr_t start, stop;
    bool is_under_way; /* The driver pins the pages before it answers for them. */
    Registration *next;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Registration *registrations;
static atomic_bool are_all_seen;

/* A child has none of its parent's registrations, nor the thread that may have held the lock. */
static void forget_all(void) {
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    registrations = NULL;
}

static void watch_forks(void) { pthread_atfork(NULL, NULL, forget_all); }

static void take_lock(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    pthread_mutex_lock(&lock);
}

Registration *registration_begin(uintptr_t start, size_t nbytes) {
    Registration *added = malloc(sizeof *added);
    if (!added) {
        are_all_seen = false;
        return NULL;
    }
    take_lock();
    *added = (Registration){start, start + nbytes, true, registrations};
    registrations = added;
    pthread_mutex_unlock(&lock);
    return added;
}

static void drop(Registration *dropped) {
    Registration **link = &registrations;
    while (*link && *link != dropped) link = &(*link)->next;
    if (*link) *link = dropped->next;
    free(dropped);
}

void registration_end(Registration *registration, bool has_succeeded) {
    if (!registration) return;
    take_lock();
    registration->is_under_way = false;
    if (!has_succeeded) drop(registration);
    pthread_mutex_unlock(&lock);
}

/* Another thread may have registered the address anew, so the oldest record is the one to go. */
void registration_remove(uintptr_t start) {
    take_lock();
    Registration *oldest = NULL;
    for (Registration *each = registrations; each; each = each->next)
        if (each->start == start && !each->is_under_way) oldest = each;
    drop(oldest);
    pthread_mutex_unlock(&lock);
}

void registrations_are_all_seen(void) { are_all_seen = true; }

static bool is_registered(uintptr_t address) { return !cuda_is_pageable(address); }

/* A registration may begin in the middle of a page. It then shows at the start of the next. */
static uintptr_t ask_about_each_page(uintptr_t start, uintptr_t stop) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    for (uintptr_t address = start; address < stop; address += page)
        if (is_registered(address)) return address;
    return start < stop && is_registered(stop - 1) ? stop - 1 : 0;
}

static uintptr_t look_up(uintptr_t start, uintptr_t stop) {
    uintptr_t found = 0;
    take_lock();
    /* A registration also ends with its context, so the driver has the last word. */
    for (const Registration *each = registrations; !found && each; each = each->next) {
        uintptr_t first = max(start, each->start);
        if (first < min(stop, each->stop) && (each->is_under_way || is_registered(first)))
            found = first;
    }
    pthread_mutex_unlock(&lock);
    return found;
}

uintptr_t find_registered(const uint64_t (*runs)[2], size_t count) {
    uintptr_t found = 0;
    for (size_t i = 0; !found && i < count; i++) {
        found = look_up(runs[i][0], runs[i][1]);
        if (!found && !are_all_seen) found = ask_about_each_page(runs[i][0], runs[i][1]);
    }
    /* Memory that the driver has allocated is in no list, but an array lies wholly inside it. */
    bool is_allocated = !found && count && is_registered(runs[0][0]);
    return is_allocated ? runs[0][0] : found;
}
