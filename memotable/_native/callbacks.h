/* Calling back into Python from a job that runs without the GIL, on the thread that drives it. */
#pragma once

#include <Python.h>

#include "ring.h"

enum { OPERATION_COUNT = sizeof(Driver) / sizeof(void (*)(void)) };

/* A pointer or an integer, as the format "K" takes it. */
#define INTEGER(value) ((unsigned long long)(uintptr_t)(value))

typedef struct Call {
    PyObject *operations; /* This tuple of callables serves `python_driver`, in Driver's order. */
    PyThreadState *thread;
    PyObject *error;    /* This is the latest exception, with earlier ones as its context. */
    struct Call *outer; /* A signal handler or a finalizer can start a call inside another. */
} Call;

/* A driver whose events are Python objects, and whose other arguments are passed as integers. */
extern const Driver python_driver;

/* Release the GIL. */
void call_begin(Call *call, PyObject *operations);

/* Take the GIL back. Return false, with the exception set, if a callback raised one. */
bool call_end(Call *call);

/* Take the GIL back, and hand over the exception that a callback raised, or NULL. */
PyObject *call_end_quietly(Call *call);

/* Clear the exception that is set, and hand it over. */
PyObject *take_error(void);

/* Set an exception that was handed over. This takes the reference. */
void raise_again(PyObject *error);

/* Run Python's signal handlers, and return whether one raised an exception. */
bool run_signal_handlers(void);
