/* Scenarios of the real interposer on the fake driver. Each runs in a process of its own, since
   binding cannot be undone. The program's arguments choose some by name. */
#pragma once

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "controls.h"
#include "copies.h"
#include "driver.h"
#include "interposer.h"
#include "results.h"

void add_scenario(const char *name, void (*run)(void), const char *preload);

/* `preload` is the name of a library for LD_PRELOAD. */
#define PRELOADED_SCENARIO(name, preload)                                                          \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void add_##name(void) {                                    \
        add_scenario(#name, name, preload);                                                        \
    }                                                                                              \
    static void name(void)
#define SCENARIO(name) PRELOADED_SCENARIO(name, NULL)

void check_equal(uint64_t found, uint64_t expected, const char *text, const char *file, int line);
#define EQUAL(found, expected)                                                                     \
    check_equal((uint64_t)(found), (uint64_t)(expected), #found, __FILE__, __LINE__)
#define CHECK(condition) EQUAL(!!(condition), true)
#define MUST(call) EQUAL(call, CU_SUCCESS)
#define UNTIL(condition)                                                                           \
    while (!(condition)) usleep(200)

#define LENGTH(array) (sizeof(array) / sizeof *(array))
#define FOR(item, array) for (typeof(&*array) item = array; item < array + LENGTH(array); item++)

enum { CORES = 4, DEVICE_SIZE = 512 * MiB };

extern size_t expected_misuses;

void hook(void);
void *start_driver(void); /* This makes the primary context current, and returns it. */
void start(void);         /* This does both, in that order. */

/* This leaves out the one by which an early start learns that it is early. */
size_t new_errors(void);

/* Call an entry point that dlsym finds now, with arguments of 64 bits. */
int call_words(const char *name, const uint64_t words[9]);
#define CALL(name, ...) call_words(name, (uint64_t[9]){__VA_ARGS__})
#define AT(pointer) ((uint64_t)(uintptr_t)(pointer))

char *new_host(size_t nbytes); /* No two have the same address or the same values. */
uint64_t new_device(size_t nbytes);
void *new_stream(void);                                /* It is a non-blocking one. */
pthread_t spawn(void *(*run)(void *), void *argument); /* It has the primary context. */

/* This runs no queued work. */
bool device_holds(uint64_t device, const char *host, size_t nbytes);
const Count *counted(Direction direction, Outcome outcome);
size_t all_counted(void);

/* An entry point for linear copies, in one of the directions that it can take. */
typedef struct {
    const char *name;
    Direction direction;
    bool is_synchronous;
    void *null_stream;
} Form;

extern const Form forms[16];
int copy_by(const Form *form, char *host, uint64_t device, size_t nbytes, void *stream);

/* In idle.c: allocate a block of the current device that the interposer may free. */
void add_idle_block(size_t nbytes);
