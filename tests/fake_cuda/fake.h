/* A fake libcuda.so.1, with no kernels. It has one lock and no thread: queued work runs as late as
   CUDA allows, when something waits for it or has asked after it. Device addresses are not the
   host's, and are never used twice. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "controls.h"
#include "results.h"

enum { MiB = 1 << 20, MAX_DEVICES = 4, DRIVER_VERSION = 13000 };

#define TRY(call)                                                                                  \
    do {                                                                                           \
        int result_ = (call);                                                                      \
        if (result_) return result_;                                                               \
    } while (0)

#define EACH(item, list) for (typeof(*list) *item = list; item; item = item->next)

/* Put a new object at the head of a list, where it stays even when it is dead. */
#define ADD(list, ...)                                                                             \
    ({                                                                                             \
        typeof(*list) *added_ = malloc(sizeof *added_);                                            \
        *added_ = (typeof(*list)){.next = list, __VA_ARGS__};                                      \
        list = added_;                                                                             \
    })

static inline size_t round_up(size_t n, size_t unit) { return (n + unit - 1) / unit * unit; }

/* entry.c */

typedef enum { NOTHING, STARTED, CONTEXT } Needs;

typedef struct Entry {
    const char *name;
    void *function;
    atomic_size_t calls;
    struct Entry *next;
} Entry;

extern Entry *entries;
extern pthread_mutex_t lock;

int enter(Entry *entry, Needs needs);
int leave(const Entry *entry, int result);
int misuse(int result, const char *what);
uint64_t new_id(void);

#define LIST(...) __VA_ARGS__

#define EXPORT(name, needs, parameters, call)                                                      \
    __attribute__((visibility("default"))) int name parameters;                                    \
    static Entry name##_entry = {#name, name, 0, NULL};                                            \
    __attribute__((constructor)) static void name##_add(void) {                                    \
        name##_entry.next = entries;                                                               \
        entries = &name##_entry;                                                                   \
    }                                                                                              \
    int name parameters { return leave(&name##_entry, enter(&name##_entry, needs) ?: call); }

/* Define an entry point. The body that follows holds the lock, unless it needs NOTHING. */
#define API(name, needs, parameters, arguments)                                                    \
    static int name##_body parameters;                                                             \
    EXPORT(name, needs, parameters, name##_body arguments)                                         \
    static int name##_body parameters

/* Define one with its per-thread form. The body also gets `stream`, which `handle` names. */
#define STREAM_API(name, suffix, handle, parameters, arguments)                                    \
    static int name##_body(Stream *stream, LIST parameters);                                       \
    EXPORT(name, CONTEXT, parameters, ON_STREAM(name, handle, LEGACY, arguments))                  \
    EXPORT(name##suffix, CONTEXT, parameters, ON_STREAM(name, handle, PER_THREAD, arguments))      \
    static int name##_body(Stream *stream, LIST parameters)

#define ON_STREAM(name, handle, null_stream, arguments)                                            \
    ({                                                                                             \
        Stream *found;                                                                             \
        find_stream(handle ?: null_stream, &found) ?: name##_body(found, LIST arguments);          \
    })

/* contexts.c */

typedef struct Context {
    uint64_t id; /* This is 0 while it is dead. A primary one comes back with another. */
    int device;
    struct Context *next;
} Context;

extern int device_count;
Context *current(void);
bool is_alive(uint64_t context_id);

/* streams.c */

#define LEGACY ((void *)1)
#define PER_THREAD ((void *)2)

typedef struct Stream {
    uint64_t id, context_id;
    Context *context;
    enum { IS_LEGACY, BLOCKING, NON_BLOCKING } kind;
    uint64_t thread; /* This is set for a per-thread stream. */
    bool is_destroyed;
    enum { NOT_CAPTURING, CAPTURING, BROKEN } capture;
    int capture_mode;
    uint64_t capturing_thread;
    struct Stream *next;
} Stream;

extern Stream *streams;
uint64_t this_thread(void);
int find_stream(void *handle, Stream **stream);

/* captures.c. Each of these breaks the captures that it fails for. */

int check_unsafe_call(void);
int check_use(Stream *stream);
int check_not_captured(Stream *stream);

/* queue.c */

typedef struct Work {
    void (*run)(const struct Work *work); /* This may be NULL. */
    uint64_t to, from;
    size_t nbytes;
    void *staged;   /* This is freed when the work has run. */
    uint64_t after; /* This is the id of work on another stream that must come first. */
    bool is_held;
    uint64_t id;
    Stream *stream;
    struct Work *next;
} Work;

uint64_t enqueue(Stream *stream, Work work);
bool has_run(uint64_t id);
/* These answer SUCCESS or NOT_READY, and only then let the device catch up. */
int query_work(uint64_t id);
int query_stream(Stream *stream);
/* These let go of the lock while they wait for a hold. */
void wait_for_work(uint64_t id);
void wait_for_stream(Stream *stream);
void wait_for_context(uint64_t context_id);

/* memory.c */

typedef struct Block {
    enum { DEVICE, MANAGED, HOST_ALLOCATED, REGISTERED } kind;
    uint64_t start, id;
    size_t nbytes;
    char *bytes;
    int device;
    Context *context; /* A pool's block has none. */
    struct Pool *pool;
    Stream *freed_on;
    uint64_t free_id; /* This is the work that frees it, once that is queued. */
    struct Block *next;
} Block;

extern Block *blocks;
extern size_t device_size;
bool is_device_address(uint64_t address);
Block *block_at(uint64_t address);
Block *add_device_block(size_t nbytes, int device);
void remove_block(Block *block);
void free_blocks_of(const Context *context);
size_t free_memory(int device);

/* pools.c */

size_t reserved_by_pools(int device);
void after_synchronization(void);
