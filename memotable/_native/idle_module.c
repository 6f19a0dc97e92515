/* An owner's handle on a block of the idle list, for Python. */
#include "module.h"

#include <stdlib.h>

#include "cuda.h"
#include "idle.h"

typedef struct {
    PyObject ob_base;
    IdleBlock *block; /* This is apart from the object, which another thread's free can outlast. */
    PyObject *fences; /* This tuple keeps the block's events from being destroyed. */
} Listing;

static void *as_handle(PyObject *object) {
    PyObject *number = PyNumber_Long(object);
    void *handle = number ? PyLong_AsVoidPtr(number) : NULL;
    Py_XDECREF(number);
    return handle;
}

static PyObject *listing_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(names)) {
    unsigned long long pointer, nbytes, pool, context, stream, anchor, anchor_id;
    int device;
    if (!PyArg_ParseTuple(arguments, "KKiKKK(KK)", &pointer, &nbytes, &device, &pool, &context,
                          &stream, &anchor, &anchor_id))
        return NULL;
    if (device < 0 || device >= MAX_DEVICES)
        return PyErr_Format(PyExc_ValueError, "there is no list for device %d", device);
    const char *failure = cuda_load();
    if (failure) return PyErr_Format(PyExc_OSError, "%s", failure);
    IdleBlock *block = malloc(sizeof(IdleBlock));
    Listing *self = (Listing *)(block ? PyType_GenericAlloc(type, 0) : PyErr_NoMemory());
    if (!self) return free(block), NULL;
    *block = (IdleBlock){.pointer = pointer,
                         .nbytes = nbytes,
                         .device = device,
                         .pool = (void *)(uintptr_t)pool,
                         .context = (void *)(uintptr_t)context,
                         .stream = (void *)(uintptr_t)stream,
                         .anchor = anchor,
                         .anchor_id = anchor_id};
    self->block = block;
    return (PyObject *)self;
}

static void listing_dealloc(PyObject *object) {
    Listing *self = (Listing *)object;
    PyTypeObject *type = Py_TYPE(object);
    /* A block that another thread is freeing is leaked, with its events. */
    if (idle_withdraw(self->block) || self->block->state == FREED) {
        free(self->block->fences);
        free(self->block);
        Py_XDECREF(self->fences);
    }
    PyObject_Free(object);
    Py_DECREF(type);
}

static PyObject *take(PyObject *self, PyObject *Py_UNUSED(arguments)) {
    return PyBool_FromLong(idle_take(((Listing *)self)->block));
}

static PyObject *withdraw(PyObject *self, PyObject *Py_UNUSED(arguments)) {
    return PyBool_FromLong(idle_withdraw(((Listing *)self)->block));
}

static PyObject *is_freed(PyObject *self, PyObject *Py_UNUSED(arguments)) {
    return PyBool_FromLong(((Listing *)self)->block->state == FREED);
}

static bool set_fences(Listing *self, PyObject *fences) {
    size_t count = (size_t)PyTuple_Size(fences);
    void **handles = calloc(count + 1, sizeof(void *));
    if (!handles) return PyErr_NoMemory(), false;
    for (size_t i = 0; i < count && !PyErr_Occurred(); i++)
        handles[i] = as_handle(PyTuple_GetItem(fences, (Py_ssize_t)i));
    if (PyErr_Occurred()) return free(handles), false;
    free(self->block->fences);
    self->block->fences = handles;
    self->block->fence_count = count;
    PyObject *earlier = self->fences;
    self->fences = Py_NewRef(fences);
    Py_XDECREF(earlier);
    return true;
}

static PyObject *give_back(PyObject *object, PyObject *arguments) {
    Listing *self = (Listing *)object;
    PyObject *fences, *event;
    unsigned long long stream;
    if (!PyArg_ParseTuple(arguments, "O!OK", &PyTuple_Type, &fences, &event, &stream)) return NULL;
    if (self->block->state != TAKEN) return PyLong_FromLong(0);
    int result = 0;
    if (event != Py_None) {
        void *handle = as_handle(event);
        if (PyErr_Occurred()) return NULL;
        PyThreadState *thread = PyEval_SaveThread(); /* The driver blocks if its queue is full. */
        result = cuda.cuEventRecord(handle, (void *)(uintptr_t)stream);
        PyEval_RestoreThread(thread);
    }
    if (!result) {
        if (fences != self->fences && !set_fences(self, fences)) return NULL;
        idle_give_back(self->block);
    }
    return PyLong_FromLong(result);
}

static PyObject *freed_bytes(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int device;
    if (!PyArg_ParseTuple(arguments, "i", &device)) return NULL;
    return PyLong_FromSize_t(idle_freed_bytes(device));
}

static PyMethodDef listing_methods[] = {
    {"take", take, METH_NOARGS, NULL},
    {"give_back", give_back, METH_VARARGS, NULL},
    {"withdraw", withdraw, METH_NOARGS, NULL},
    {"is_freed", is_freed, METH_NOARGS, NULL},
    {0},
};

static PyType_Slot listing_slots[] = {
    {Py_tp_new, listing_new},
    {Py_tp_dealloc, listing_dealloc},
    {Py_tp_methods, listing_methods},
    {0},
};

static PyType_Spec listing_spec = {
    .name = "memotable._native.engine.Listing",
    .basicsize = sizeof(Listing),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = listing_slots,
};

static PyObject *free_idle(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int device;
    size_t nbytes;
    if (!PyArg_ParseTuple(arguments, "ik", &device, &nbytes)) return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    if (nbytes) idle_free(device, nbytes, true);
    size_t left = idle_bytes(device);
    PyEval_RestoreThread(thread);
    return PyLong_FromSize_t(left);
}

static PyMethodDef methods[] = {
    {"idle_freed_bytes", freed_bytes, METH_VARARGS, NULL},
    {"free_idle", free_idle, METH_VARARGS, NULL},
    {0},
};

int add_idle_blocks(PyObject *module) {
    PyObject *type = PyType_FromSpec(&listing_spec);
    int result = type ? PyModule_AddObjectRef(module, "Listing", type) : -1;
    Py_XDECREF(type);
    return result ? result : PyModule_AddFunctions(module, methods);
}
