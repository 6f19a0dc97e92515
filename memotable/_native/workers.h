/* One pool of threads that help any number of callers. A caller never depends on them: it must be
   able to do all of its work itself, since a thread can wake late or fail to start. They block all
   signals, and a forked child starts its own.

   Workers run no Python. They would wait for the GIL, and the collector could run a finalizer on
   one while the caller holds a lock that the finalizer needs. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef struct WorkerGroup WorkerGroup;

/* Start a detached thread that blocks signals, and return whether that was possible. */
bool start_thread(void *(*run)(void *), void *argument);

/* Let up to `size` workers call `help(argument)`, and grow the pool to at most `pool_size` threads
   for them. The result may be NULL, which the functions below treat as a group that nobody joins.
 */
WorkerGroup *workers_open(void (*help)(void *), void *argument, size_t size, size_t pool_size);

/* Wake as many workers as it takes for `count` to be helping or on their way. */
void workers_invite(WorkerGroup *group, size_t count);

size_t workers_present(const WorkerGroup *group);

/* Withdraw the invitations, and wait only for the workers that are already inside `help`. */
void workers_close(WorkerGroup *group);

/* This number changes in a forked child, where the workers of an open group no longer exist. */
unsigned workers_generation(void);
