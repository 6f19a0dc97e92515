/* The extension module. Its interface is described in engine.pyi. */
#include "module.h"

#include <stdlib.h>
#include <string.h>

#include "arguments.h"
#include "callbacks.h"
#include "handler.h"
#include "ring_pool.h"
#include "task.h"

typedef struct {
    PyObject ob_base;
    PyObject *operations, *events;
    Ring *ring; /* This is `own`, or one of the pool's. */
    Ring own;
} RingObject;

/* The collector does not track a task, so it never clears what the thread may be using. */
typedef struct {
    PyObject ob_base;
    RingObject *owner;
    PyObject *keep, *error;
    Request *request;
    bool started;
    Task task;
} TaskObject;

static PyObject *DriverError, *RingType, *TaskType;
static Hasher hasher;

/* The canonical form of a digest is big-endian. */
static PyObject *digest_to_bytes(Digest digest) {
    char bytes[16];
    for (int i = 0; i < 8; i++) {
        bytes[7 - i] = (char)(digest.high >> 8 * i);
        bytes[15 - i] = (char)(digest.low >> 8 * i);
    }
    return PyBytes_FromStringAndSize(bytes, sizeof bytes);
}

static PyObject *result_of(const Job *job) {
    PyObject *digests = PyList_New(0);
    for (size_t i = 0; digests && i < job->range_count; i++) {
        if (!job->ranges[i].hashed) continue;
        PyObject *digest = digest_to_bytes(job->ranges[i].digest);
        if (!digest || PyList_Append(digests, digest)) Py_CLEAR(digests);
        Py_XDECREF(digest);
    }
    return Py_BuildValue("Ni", digests, (int)job->float_errors);
}

static bool lacks_hasher(const Job *job) {
    for (size_t i = 0; !hasher.create && i < job->range_count; i++)
        if (job->ranges[i].hashed) return true;
    return false;
}

static bool claim(RingObject *owner) { return !atomic_exchange(&owner->ring->in_use, true); }

static PyObject *outcome_of(const Job *job, Status status, int error) {
    if (status == OK) return result_of(job);
    if (status == UNAVAILABLE) return Py_NewRef(Py_None);
    if (status == NO_MEMORY) return PyErr_NoMemory();
    if (status == DRIVER_FAILED) return PyErr_Format(DriverError, "%d", error);
    return PyErr_Format(PyExc_RuntimeError,
                        status == FORKED ? "a copy cannot go on in a process forked during it"
                                         : "the copy was cancelled");
}

/* Run a request without the GIL, and free it. `owner` is NULL for a digest of the host's memory. */
static PyObject *run(Request *request, RingObject *owner, Target target) {
    if (!request) return NULL;
    Job *job = &request->job;
    job->hasher = &hasher;
    job->interrupted = run_signal_handlers;
    Status status = UNAVAILABLE;
    bool raised = false;
    int error = 0;
    if (!lacks_hasher(job) && (!owner || claim(owner))) {
        Call call;
        call_begin(&call, owner ? owner->operations : NULL);
        status = owner ? ring_run(owner->ring, job, target) : job_digest(job);
        raised = !call_end(&call);
        if (owner) {
            error = owner->ring->error;
            owner->ring->in_use = false;
        }
    }
    PyObject *result = raised ? NULL : outcome_of(job, status, error);
    free(request);
    return result;
}

static Request *parse_copy(JobKind kind, PyObject *arguments, Target *target) {
    PyObject *image, *ranges, *tuning;
    unsigned long long address, stream, stream_key;
    if (!PyArg_ParseTuple(arguments, "OOKKKO", &image, &ranges, &address, &stream, &stream_key,
                          &tuning))
        return NULL;
    *target = (Target){address, (void *)(uintptr_t)stream, stream_key};
    return parse_request(kind, image, ranges, tuning);
}

static PyObject *copy(JobKind kind, PyObject *self, PyObject *arguments) {
    Target target = {0};
    Request *request = parse_copy(kind, arguments, &target);
    return run(request, (RingObject *)self, target);
}

static PyObject *ring_upload(PyObject *self, PyObject *arguments) {
    return copy(UPLOAD, self, arguments);
}

static PyObject *ring_download(PyObject *self, PyObject *arguments) {
    return copy(DOWNLOAD, self, arguments);
}

/* This is the task whose callables this thread is calling, if any. */
static _Thread_local const TaskObject *driven;

/* One thread state lasts for the whole job, since the callables may keep thread-local data. Only
   the emulator has callables. There a task's thread takes the GIL, and may run a collection. */
static void run_with_callables(Task *task) {
    TaskObject *self = (TaskObject *)((char *)task - offsetof(TaskObject, task));
    task->status = INTERRUPTED;
    if (!Py_IsInitialized()) return;
    driven = self;
    PyGILState_STATE state = PyGILState_Ensure();
    Call call;
    call_begin(&call, self->owner->operations);
    task_run(task);
    self->error = call_end_quietly(&call);
    PyGILState_Release(state);
}

/* Return the task if it has started. Otherwise give the ring back, and return None or NULL. */
static PyObject *launch(TaskObject *self) {
    Task *task = &self->task;
    Call call;
    call_begin(&call, self->owner->operations);
    Status status = ring_admit(task->ring, task->job, task->target);
    bool raised = !call_end(&call);
    if (!status && (self->started = task_start(task))) return Py_NewRef((PyObject *)self);
    int error = task->ring->error;
    task->ring->in_use = false;
    return raised ? NULL : outcome_of(task->job, status ? status : UNAVAILABLE, error);
}

static PyObject *ring_start(PyObject *ring, PyObject *arguments) {
    int upload;
    unsigned long long context;
    PyObject *job, *keep, *result = NULL;
    if (!PyArg_ParseTuple(arguments, "pO!KO", &upload, &PyTuple_Type, &job, &context, &keep))
        return NULL;
    TaskObject *self = (TaskObject *)PyType_GenericAlloc((PyTypeObject *)TaskType, 0);
    if (!self) return NULL;
    self->owner = (RingObject *)Py_NewRef(ring);
    self->keep = Py_NewRef(keep);
    Task *task = &self->task;
    if ((self->request = parse_copy(upload ? UPLOAD : DOWNLOAD, job, &task->target))) {
        task->ring = self->owner->ring;
        task->job = &self->request->job;
        task->job->hasher = &hasher;
        task->context = (void *)(uintptr_t)context;
        bool callables = task->ring->driver.set_context == python_driver.set_context;
        task->run = callables ? run_with_callables : task_run;
        bool possible = Py_IsInitialized() && !lacks_hasher(task->job) && claim(self->owner);
        result = possible ? launch(self) : Py_NewRef(Py_None);
    }
    Py_DECREF(self);
    return result;
}

/* A thread is missing after a fork, can be stopped as the interpreter exits, and cannot wait for
   itself. */
static bool can_wait_for(const TaskObject *self) {
    return !task_is_orphan(&self->task) && Py_IsInitialized() && driven != self;
}

static void wait_briefly(Task *task) {
    PyThreadState *thread = PyEval_SaveThread();
    task_wait(task);
    PyEval_RestoreThread(thread);
}

/* Cancel the job, and return whether its thread has ended. Unlike `wait`, this answers no signal:
   an interrupt can drop a task anywhere, and its host array must outlive the thread. */
static bool stop(TaskObject *self) {
    self->task.job->cancelled = true;
    while (!self->task.ended && can_wait_for(self)) wait_briefly(&self->task);
    return self->task.ended;
}

static PyObject *handle_wait(PyObject *object, PyObject *Py_UNUSED(arguments)) {
    TaskObject *self = (TaskObject *)object;
    Task *task = &self->task;
    while (!task->ended) {
        if (task_is_orphan(task)) return outcome_of(task->job, FORKED, 0);
        if (!can_wait_for(self)) return PyErr_Format(PyExc_RuntimeError, "the copy cannot end now");
        wait_briefly(task);
        if (PyErr_CheckSignals()) return NULL;
    }
    PyObject *error = self->error;
    if (!error) return outcome_of(task->job, task->status, task->error);
    self->error = NULL;
    raise_again(error);
    return NULL;
}

static PyObject *handle_done(PyObject *self, PyObject *Py_UNUSED(arguments)) {
    return PyBool_FromLong(((TaskObject *)self)->task.ended);
}

static PyObject *handle_cancel(PyObject *self, PyObject *Py_UNUSED(arguments)) {
    stop((TaskObject *)self);
    return Py_NewRef(Py_None);
}

/* If the thread cannot be waited for, all that it may use is leaked. */
static void handle_dealloc(TaskObject *self) {
    if (self->started && !stop(self)) return;
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    free(self->request);
    Py_XDECREF(self->error);
    Py_DECREF(self->keep);
    Py_DECREF(self->owner);
    PyObject_Free(self);
    Py_DECREF(type);
}

static bool connect_driver(Ring *ring, PyObject *operations, PyObject *events) {
    Py_ssize_t count = PyTuple_Size(events);
    void *functions[OPERATION_COUNT], *handles[MAX_EVENTS];
    if (PyTuple_Size(operations) != OPERATION_COUNT || count < 1 || count > MAX_EVENTS) {
        PyErr_SetString(PyExc_ValueError, "a ring needs eight operations and 1 to 64 events");
        return false;
    }
    if (PyCallable_Check(PyTuple_GetItem(operations, 0))) {
        ring->driver = python_driver;
        for (Py_ssize_t i = 0; i < count; i++) handles[i] = PyTuple_GetItem(events, i);
    } else {
        if (!parse_addresses(operations, OPERATION_COUNT, functions) ||
            !parse_addresses(events, count, handles))
            return false;
        memcpy(&ring->driver, functions, sizeof ring->driver);
    }
    ring->event_count = (size_t)count;
    for (Py_ssize_t i = 0; i < count; i++) ring->fences[i].event = handles[i];
    return true;
}

static PyObject *ring_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    unsigned long long address;
    Py_ssize_t size;
    PyObject *operations, *events;
    if (!PyArg_ParseTuple(arguments, "KnO!O!", &address, &size, &PyTuple_Type, &operations,
                          &PyTuple_Type, &events))
        return NULL;
    if (size <= 0 || size % MIN_RING_SIZE)
        return PyErr_Format(PyExc_ValueError, "a ring's size must be a multiple of %d",
                            MIN_RING_SIZE);
    Ring ring = {.memory = (char *)(uintptr_t)address, .size = (size_t)size};
    if (!connect_driver(&ring, operations, events)) return NULL;
    RingObject *self = (RingObject *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->operations = Py_NewRef(operations);
    self->events = Py_NewRef(events);
    self->own = ring;
    self->ring = &self->own;
    return (PyObject *)self;
}

static int ring_traverse(RingObject *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE((PyObject *)self));
    Py_VISIT(self->operations);
    Py_VISIT(self->events);
    return 0;
}

static void ring_dealloc(RingObject *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->operations);
    Py_XDECREF(self->events);
    PyObject_GC_Del(self);
    Py_DECREF(type);
}

static PyObject *get_pooled_ring(PyObject *Py_UNUSED(module), PyObject *argument) {
    size_t index = PyLong_AsSize_t(argument);
    if (PyErr_Occurred()) return NULL;
    if (index >= RING_COUNT || cuda_load()) return Py_NewRef(Py_None);
    PyThreadState *thread = PyEval_SaveThread();
    int mode = RELAXED_CAPTURE;
    cuda.cuThreadExchangeStreamCaptureMode(&mode);
    Ring *ring = pooled_ring(index);
    cuda.cuThreadExchangeStreamCaptureMode(&mode);
    PyEval_RestoreThread(thread);
    if (!ring) return Py_NewRef(Py_None);
    RingObject *self = (RingObject *)PyType_GenericAlloc((PyTypeObject *)RingType, 0);
    if (self) self->ring = ring;
    return (PyObject *)self;
}

static PyObject *get_pooled_ring_bytes(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    return PyLong_FromSize_t(pooled_ring_bytes());
}

static PyObject *get_ring_size(PyObject *Py_UNUSED(module), PyObject *argument) {
    size_t index = PyLong_AsSize_t(argument);
    return PyErr_Occurred() ? NULL : PyLong_FromSize_t(ring_size(index));
}

static PyObject *get_ring_index(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int is_download;
    size_t nbytes, attempt;
    if (!PyArg_ParseTuple(arguments, "pkk", &is_download, &nbytes, &attempt)) return NULL;
    return PyLong_FromSize_t(ring_index(is_download ? DOWNLOAD : UPLOAD, nbytes, attempt));
}

static PyObject *get_tuning(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int kind, dense, hashed;
    size_t nbytes, cores;
    if (!PyArg_ParseTuple(arguments, "ikppk", &kind, &nbytes, &dense, &hashed, &cores)) return NULL;
    Tuning t = tune((JobKind)kind, nbytes, dense, hashed, cores);
    return Py_BuildValue("kkkkkkkkii", t.piece, t.batch, t.depth, t.threads, t.pool_size, t.spin_us,
                         t.signal_us, t.prefault, t.streaming, t.caller_works);
}

static PyObject *digest(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *image, *ranges, *tuning;
    if (!PyArg_ParseTuple(arguments, "OOO", &image, &ranges, &tuning)) return NULL;
    return run(parse_request(DIGEST, image, ranges, tuning), NULL, (Target){0});
}

static PyObject *converts(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *source_text, *target_text;
    Dtype source, target;
    Image image;
    if (!PyArg_ParseTuple(arguments, "ss", &source_text, &target_text) ||
        !parse_dtype(source_text, &source) || !parse_dtype(target_text, &target))
        return NULL;
    return PyBool_FromLong(image_init(&image, NULL, 0, NULL, source, target));
}

static PyObject *set_hasher(PyObject *Py_UNUSED(module), PyObject *tuple) {
    void *functions[sizeof hasher / sizeof(void *)];
    if (!parse_addresses(tuple, sizeof functions / sizeof *functions, functions)) return NULL;
    memcpy(&hasher, functions, sizeof hasher);
    return Py_NewRef(Py_None);
}

static PyMethodDef ring_methods[] = {
    {"upload", ring_upload, METH_VARARGS, NULL},
    {"download", ring_download, METH_VARARGS, NULL},
    {"start", ring_start, METH_VARARGS, NULL},
    {0},
};

static PyType_Slot ring_slots[] = {
    {Py_tp_new, ring_new},
    {Py_tp_traverse, ring_traverse},
    {Py_tp_dealloc, ring_dealloc},
    {Py_tp_methods, ring_methods},
    {0},
};

static PyType_Spec ring_spec = {
    .name = "memotable._native.engine.Ring",
    .basicsize = sizeof(RingObject),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .slots = ring_slots,
};

static PyMethodDef task_methods[] = {
    {"wait", handle_wait, METH_NOARGS, NULL},
    {"done", handle_done, METH_NOARGS, NULL},
    {"cancel", handle_cancel, METH_NOARGS, NULL},
    {0},
};

static PyType_Slot task_slots[] = {
    {Py_tp_dealloc, handle_dealloc},
    {Py_tp_methods, task_methods},
    {0},
};

static PyType_Spec task_spec = {
    .name = "memotable._native.engine.Task",
    .basicsize = sizeof(TaskObject),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = task_slots,
};

static PyMethodDef module_methods[] = {
    {"pooled_ring", get_pooled_ring, METH_O, NULL},
    {"pooled_ring_bytes", get_pooled_ring_bytes, METH_NOARGS, NULL},
    {"ring_size", get_ring_size, METH_O, NULL},
    {"ring_index", get_ring_index, METH_VARARGS, NULL},
    {"tune", get_tuning, METH_VARARGS, NULL},
    {"digest", digest, METH_VARARGS, NULL},
    {"converts", converts, METH_VARARGS, NULL},
    {"set_hasher", set_hasher, METH_O, NULL},
    {"find_token", find_token, METH_O, NULL},
    {"attach_token", attach_token, METH_VARARGS, NULL},
    {"hold_memory", hold_memory, METH_O, NULL},
    {0},
};

static PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT,
    .m_name = "memotable._native.engine",
    .m_size = -1,
    .m_methods = module_methods,
};

PyMODINIT_FUNC PyInit_engine(void) {
    PyObject *module = PyModule_Create(&definition);
    if (!module || !(RingType = PyType_FromSpec(&ring_spec)) ||
        !(TaskType = PyType_FromSpec(&task_spec)) ||
        !(DriverError = PyErr_NewException("memotable._native.engine.DriverError", NULL, NULL)) ||
        PyModule_AddObjectRef(module, "Ring", RingType) ||
        PyModule_AddObjectRef(module, "Task", TaskType) ||
        PyModule_AddObjectRef(module, "DriverError", DriverError) ||
        PyModule_AddIntConstant(module, "RING_COUNT", RING_COUNT) ||
        PyModule_AddIntConstant(module, "OVERFLOW", FE_OVERFLOW) ||
        PyModule_AddIntConstant(module, "UNDERFLOW", FE_UNDERFLOW) ||
        PyModule_AddIntConstant(module, "INVALID", FE_INVALID) || add_idle_blocks(module) ||
        add_interposer(module) || add_pressure(module) || add_wrappers(module))
        Py_CLEAR(module);
    return module;
}
