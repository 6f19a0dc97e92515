/* The interposer's switches, counts and registrations, for Python. */
#include "module.h"

#include <stdlib.h>

#include "copies.h"
#include "interposer.h"
#include "registrations.h"
#include "ring.h"
#include "workers.h"

static PyObject *start(PyObject *Py_UNUSED(module), PyObject *arguments) {
    size_t core_limit;
    int is_first = false;
    if (!PyArg_ParseTuple(arguments, "k|p", &core_limit, &is_first)) return NULL;
    if (is_first) share_counts_with_forks();
    const char *failure = interposer_start(core_limit);
    if (is_first) interposer_is_first();
    return failure ? PyUnicode_DecodeFSDefault(failure) : Py_NewRef(Py_None);
}

static PyObject *stop(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    interposer_stop();
    return Py_NewRef(Py_None);
}

static PyObject *original(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *name;
    if (!PyArg_ParseTuple(arguments, "s", &name)) return NULL;
    return PyLong_FromVoidPtr(interposer_original(name));
}

static PyObject *time_small_copies(PyObject *Py_UNUSED(module), PyObject *flag) {
    copy_settings.times_small_copies = flag == Py_True;
    return Py_NewRef(Py_None);
}

static PyObject *set_smallest_copy(PyObject *Py_UNUSED(module), PyObject *argument) {
    size_t nbytes = PyLong_AsSize_t(argument);
    if (PyErr_Occurred()) return NULL;
    copy_settings.smallest = max(nbytes, 64);
    return Py_NewRef(Py_None);
}

static PyObject *check_refill(PyObject *Py_UNUSED(module), PyObject *arguments) {
    unsigned long long start, nbytes;
    if (!PyArg_ParseTuple(arguments, "KK", &start, &nbytes)) return NULL;
    return PyBool_FromLong(is_refilled(start, nbytes));
}

static PyObject *counts_address(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    return PyLong_FromVoidPtr(copy_settings.counts);
}

static PyObject *first_counts_as_bytes(PyObject *Py_UNUSED(module),
                                       PyObject *Py_UNUSED(arguments)) {
    return PyBytes_FromStringAndSize((const char *)first_counts, sizeof(Counts));
}

static PyObject *waited_seconds(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    return PyFloat_FromDouble((double)stream_wait_ns / 1e9);
}

static PyObject *count_at(PyObject *Py_UNUSED(module), PyObject *address) {
    Counts *counts = PyLong_AsVoidPtr(address);
    if (!counts) return PyErr_Occurred() ? NULL : PyErr_Format(PyExc_ValueError, "a null address");
    copy_settings.counts = counts;
    return Py_NewRef(Py_None);
}

static PyObject *find_pinned(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *runs;
    Py_ssize_t nbytes;
    if (!PyArg_ParseTuple(arguments, "y#", &runs, &nbytes)) return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    uintptr_t found = cuda_load() ? 0 : find_registered((const void *)runs, (size_t)nbytes / 16);
    PyEval_RestoreThread(thread);
    return PyLong_FromSize_t(found);
}

/* A search for pinned memory that a worker makes, or else whoever asks for its result. */
typedef struct {
    uint64_t run[2];
    WorkerGroup *workers;
    unsigned generation;
    bool is_done;
    uintptr_t found;
} Search;

static void search_once(void *argument) {
    Search *search = argument;
    if (!search->is_done) search->found = find_registered((const void *)search->run, 1);
    search->is_done = true;
}

static void dismiss_worker(Search *search) {
    if (search->generation == workers_generation()) workers_close(search->workers);
    search->workers = NULL;
}

static void drop_search(PyObject *capsule) {
    Search *search = PyCapsule_GetPointer(capsule, NULL);
    dismiss_worker(search);
    free(search);
}

static PyObject *finish_search(PyObject *capsule, PyObject *Py_UNUSED(arguments)) {
    Search *search = PyCapsule_GetPointer(capsule, NULL);
    PyThreadState *thread = PyEval_SaveThread();
    dismiss_worker(search);
    search_once(search);
    PyEval_RestoreThread(thread);
    return PyLong_FromSize_t(search->found);
}

static PyObject *start_pin_search(PyObject *Py_UNUSED(module), PyObject *arguments) {
    static PyMethodDef finish = {"finish", finish_search, METH_NOARGS, NULL};
    unsigned long long first, last, pool_size;
    if (!PyArg_ParseTuple(arguments, "KKK", &first, &last, &pool_size)) return NULL;
    Search *search = malloc(sizeof *search);
    if (!search) return PyErr_NoMemory();
    *search = (Search){.run = {first, last}, .is_done = cuda_load() != NULL};
    PyObject *capsule = PyCapsule_New(search, NULL, drop_search);
    if (!capsule) return free(search), NULL;
    search->workers = workers_open(search_once, search, 1, pool_size);
    search->generation = workers_generation();
    workers_invite(search->workers, 1);
    PyObject *function = PyCFunction_New(&finish, capsule);
    Py_DECREF(capsule);
    return function;
}

static PyMethodDef methods[] = {
    {"start_interposer", start, METH_VARARGS, NULL},
    {"stop_interposer", stop, METH_NOARGS, NULL},
    {"original", original, METH_VARARGS, NULL},
    {"time_small_copies", time_small_copies, METH_O, NULL},
    {"set_smallest_copy", set_smallest_copy, METH_O, NULL},
    {"is_refilled", check_refill, METH_VARARGS, NULL},
    {"counts_address", counts_address, METH_NOARGS, NULL},
    {"first_counts_as_bytes", first_counts_as_bytes, METH_NOARGS, NULL},
    {"waited_seconds", waited_seconds, METH_NOARGS, NULL},
    {"count_at", count_at, METH_O, NULL},
    {"start_pin_search", start_pin_search, METH_VARARGS, NULL},
    {"find_pinned", find_pinned, METH_VARARGS, NULL},
    {0},
};

int add_interposer(PyObject *module) { return PyModule_AddFunctions(module, methods); }
