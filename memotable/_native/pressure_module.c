/* What Python needs to act on memory pressure: a call at a safe point, and the driver's figures. */
#include "module.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>

#include "allocations.h"
#include "cuda.h"
#include "idle.h"
#include "pressure.h"
#include "siblings.h"
#include "util.h"
#include "workers.h"

static PyObject *on_main_thread, *on_watcher; /* The GIL guards these. */
static _Atomic pthread_t main_thread, allocating_thread;
static atomic_bool is_pending, has_watcher;
static sem_t wakeup;

static int run_pending_call(void *Py_UNUSED(argument)) {
    is_pending = false;
    if (!on_main_thread) return 0;
    PyObject *function = Py_NewRef(on_main_thread), *result = PyObject_CallNoArgs(function);
    Py_DECREF(function);
    Py_XDECREF(result);
    /* Ctrl-C must come out in the program, but not a lack of room for the look itself. */
    if (!result && PyErr_ExceptionMatches(PyExc_RecursionError)) PyErr_Clear();
    return PyErr_Occurred() ? -1 : 0;
}

static void add_pending_call(void) {
    if (!atomic_exchange(&is_pending, true) && Py_AddPendingCall(run_pending_call, NULL))
        is_pending = false;
}

static void wait_for_wakeup(void) {
    enum { SECOND_NS = 1000000000, PERIOD_NS = SECOND_NS / 10 };
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += (deadline.tv_nsec + PERIOD_NS) / SECOND_NS;
    deadline.tv_nsec = (deadline.tv_nsec + PERIOD_NS) % SECOND_NS;
    sem_timedwait(&wakeup, &deadline);
    while (!sem_trywait(&wakeup)) continue;
}

static void *watch(void *unused) {
    pthread_setname_np(pthread_self(), "memotable-gc");
    PyGILState_STATE state = PyGILState_Ensure();
    while (on_watcher) {
        PyObject *function = Py_NewRef(on_watcher);
        unsigned long thread = (unsigned long)atomic_exchange(&allocating_thread, 0);
        PyObject *result = PyObject_CallFunction(function, "k", thread);
        if (!result) PyErr_WriteUnraisable(function);
        Py_XDECREF(result);
        Py_DECREF(function);
        PyThreadState *saved = PyEval_SaveThread();
        wait_for_wakeup();
        PyEval_RestoreThread(saved);
    }
    has_watcher = false;
    PyGILState_Release(state);
    return unused;
}

/* The watcher starts at the first allocation. Until then a program can fork with one thread. */
static void ask_for_look(void) {
    if (pthread_self() == main_thread) {
        add_pending_call();
    } else {
        allocating_thread = pthread_self();
        sem_post(&wakeup);
    }
    if (!atomic_exchange(&has_watcher, true) && !start_thread(watch, NULL)) has_watcher = false;
}

static void start_afresh(void) {
    main_thread = pthread_self();
    has_watcher = false;
    sem_init(&wakeup, 0, 0);
}

static void set_up(void) {
    start_afresh();
    pthread_atfork(NULL, NULL, start_afresh);
}

static void replace(PyObject **slot, PyObject *value) {
    PyObject *old = *slot;
    *slot = Py_XNewRef(value);
    Py_XDECREF(old);
}

static PyObject *set_lookers(PyObject *Py_UNUSED(module), PyObject *arguments) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    PyObject *first = NULL, *second = NULL;
    unsigned long thread = 0;
    if (!PyArg_ParseTuple(arguments, "|OOk", &first, &second, &thread)) return NULL;
    pthread_once(&once, set_up);
    main_thread = (pthread_t)thread;
    pressure.ask_for_look = second ? ask_for_look : NULL;
    pressure.stale_ns = 0;
    replace(&on_main_thread, first);
    replace(&on_watcher, second);
    sem_post(&wakeup);
    return Py_NewRef(Py_None);
}

static PyObject *look_soon(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    if (on_watcher) ask_for_look();
    return Py_NewRef(Py_None);
}

static PyObject *look_on_main_thread(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    if (on_main_thread) add_pending_call();
    return Py_NewRef(Py_None);
}

static PyObject *bytes_asked(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    unsigned long long driver = pressure.asked[FROM_DRIVER], pools = pressure.asked[FROM_POOL];
    return Py_BuildValue("KK", driver, pools);
}

static PyObject *look_again_at(PyObject *Py_UNUSED(module), PyObject *arguments) {
    unsigned long long driver, pools;
    double seconds;
    if (!PyArg_ParseTuple(arguments, "KKd", &driver, &pools, &seconds)) return NULL;
    pressure.limits[FROM_DRIVER] = driver;
    pressure.limits[FROM_POOL] = pools;
    pressure.stale_ns = now_ns() + (uint64_t)(seconds * 1e9);
    return Py_NewRef(Py_None);
}

static PyObject *is_capturing(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    return PyBool_FromLong(pressure.open_captures);
}

static PyObject *last_failure(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    if (!pressure.failures) return Py_NewRef(Py_None);
    unsigned long long nbytes = pressure.failed_bytes;
    return Py_BuildValue("iK", (int)pressure.failed_device, nbytes);
}

static bool is_active(int device) {
    int active = false;
    return !cuda.cuDevicePrimaryCtxGetState(device, &(unsigned){0}, &active) && active;
}

static PyObject *active_devices(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    char devices[MAX_DEVICES];
    int count = 0, found = 0;
    PyThreadState *thread = PyEval_SaveThread();
    if (cuda_load() || cuda.cuDeviceGetCount(&count)) count = 0;
    for (int device = 0; device < count && is_device(device); device++)
        if (is_active(device)) devices[found++] = (char)device;
    PyEval_RestoreThread(thread);
    return PyBytes_FromStringAndSize(devices, found);
}

static PyObject *call_on_device(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int device, mode = RELAXED_CAPTURE;
    PyObject *function;
    void *context;
    if (!PyArg_ParseTuple(arguments, "iO", &device, &function)) return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    bool is_retained = is_active(device) && !cuda.cuDevicePrimaryCtxRetain(&context, device);
    bool is_pushed = is_retained && !cuda.cuCtxPushCurrent_v2(context);
    PyEval_RestoreThread(thread);
    cuda.cuThreadExchangeStreamCaptureMode(&mode);
    PyObject *result = is_pushed ? PyObject_CallNoArgs(function) : Py_NewRef(Py_None);
    cuda.cuThreadExchangeStreamCaptureMode(&mode);
    thread = PyEval_SaveThread();
    if (is_pushed) cuda.cuCtxPopCurrent_v2(&context);
    if (is_retained) cuda.cuDevicePrimaryCtxRelease_v2(device);
    PyEval_RestoreThread(thread);
    return result;
}

static PyObject *device_memory(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int device;
    size_t available, total;
    if (!PyArg_ParseTuple(arguments, "i", &device)) return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    int result = cuda.cuMemGetInfo_v2(&available, &total);
    size_t idle = idle_bytes(device);
    PyEval_RestoreThread(thread);
    if (result) return PyErr_Format(PyExc_OSError, "cuMemGetInfo gave error %d", result);
    return Py_BuildValue("kkk", available + idle, total, allocated_bytes(device));
}

static PyObject *list_allocations(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    size_t count;
    PyThreadState *thread = PyEval_SaveThread();
    Allocation *list = allocations_list(&count);
    PyEval_RestoreThread(thread);
    if (!list) return PyErr_NoMemory();
    PyObject *result = PyBytes_FromStringAndSize((char *)list, (Py_ssize_t)(count * sizeof *list));
    free(list);
    return result;
}

static PyObject *native_stack(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    uint64_t addresses[256];
    PyThreadState *thread = PyEval_SaveThread(); /* The unwinder may take the loader's lock. */
    size_t count = read_stack(addresses, sizeof addresses / sizeof *addresses);
    PyEval_RestoreThread(thread);
    return PyBytes_FromStringAndSize((char *)addresses, (Py_ssize_t)(count * sizeof *addresses));
}

static PyObject *share_offers(PyObject *Py_UNUSED(module), PyObject *arguments) {
    unsigned long offers, count;
    if (!PyArg_ParseTuple(arguments, "kk", &offers, &count)) return NULL;
    siblings_share((void *)offers, (void *)count);
    return Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {
    {"set_lookers", set_lookers, METH_VARARGS, NULL},
    {"look_soon", look_soon, METH_NOARGS, NULL},
    {"look_on_main_thread", look_on_main_thread, METH_NOARGS, NULL},
    {"bytes_asked", bytes_asked, METH_NOARGS, NULL},
    {"look_again_at", look_again_at, METH_VARARGS, NULL},
    {"is_capturing", is_capturing, METH_NOARGS, NULL},
    {"last_failure", last_failure, METH_NOARGS, NULL},
    {"active_devices", active_devices, METH_NOARGS, NULL},
    {"call_on_device", call_on_device, METH_VARARGS, NULL},
    {"device_memory", device_memory, METH_VARARGS, NULL},
    {"list_allocations", list_allocations, METH_NOARGS, NULL},
    {"native_stack", native_stack, METH_NOARGS, NULL},
    {"share_offers", share_offers, METH_VARARGS, NULL},
    {0},
};

int add_pressure(PyObject *module) {
    if (PyModule_AddIntConstant(module, "CALLER_COUNT", CALLER_COUNT)) return -1;
    return PyModule_AddFunctions(module, methods);
}
