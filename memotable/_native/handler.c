/* An array that owns its memory refers to its allocator through a capsule (NEP 49). We put a
 * capsule of our own in its place, which passes each call on, and which the array drops when it
 * dies or is resized. The capsule holds a token, so weak references to the token report both.
 * While anyone else holds the capsule, the array's memory is neither freed nor moved. */
#include "handler.h"

#include <stdlib.h>
#include <string.h>

#define CAPSULE_NAME "mem_handler"

/* These three are part of NumPy 2's ABI: PyArrayObject_fields, PyDataMemAllocator and
 * PyDataMem_Handler. */
typedef struct {
    PyObject ob_base;
    void *data;
    int nd;
    void *dimensions, *strides, *base, *descr;
    int flags;
    void *weakreflist, *buffer_info;
    PyObject *mem_handler;
} Array;

typedef struct {
    void *context;
    void *(*malloc)(void *context, size_t nbytes);
    void *(*calloc)(void *context, size_t count, size_t size);
    void *(*realloc)(void *context, void *data, size_t nbytes);
    void (*free)(void *context, void *data, size_t nbytes);
} Allocator;

typedef struct {
    char name[127];
    uint8_t version;
    Allocator allocator;
} Handler;

typedef struct {
    Handler handler; /* The capsule points here. */
    Allocator inner;
    PyObject *capsule, *inner_capsule, *token;
    Array *array;
    void *data;
    size_t nbytes;
    void *orphan; /* The array has let go of `data`, which the capsule must free. */
} Wrapper;

static void *wrapper_malloc(void *context, size_t nbytes) {
    Allocator *inner = &((Wrapper *)context)->inner;
    return inner->malloc(inner->context, nbytes);
}

static void *wrapper_calloc(void *context, size_t count, size_t size) {
    Allocator *inner = &((Wrapper *)context)->inner;
    return inner->calloc(inner->context, count, size);
}

static void wrapper_free(void *context, void *data, size_t nbytes) {
    Wrapper *self = context;
    if (data == self->data)
        self->orphan = data;
    else /* NumPy also takes scratch space from an array's allocator. */
        self->inner.free(self->inner.context, data, nbytes);
}

static void *wrapper_realloc(void *context, void *data, size_t nbytes) {
    Wrapper *self = context;
    void *moved;
    if (data != self->data) return self->inner.realloc(self->inner.context, data, nbytes);
    if (Py_REFCNT(self->capsule) == 1) {
        moved = self->inner.realloc(self->inner.context, data, nbytes);
    } else if ((moved = self->inner.malloc(self->inner.context, nbytes))) {
        memcpy(moved, data, nbytes < self->nbytes ? nbytes : self->nbytes);
        self->orphan = data;
    }
    if (moved) {
        self->array->mem_handler = Py_NewRef(self->inner_capsule);
        Py_DECREF(self->capsule);
    }
    return moved;
}

static void destroy(PyObject *capsule) {
    Wrapper *self = PyCapsule_GetPointer(capsule, CAPSULE_NAME);
    Py_DECREF(self->token);
    if (self->orphan) /* NumPy allocates one byte for an empty array. */
        self->inner.free(self->inner.context, self->orphan, self->nbytes ? self->nbytes : 1);
    Py_DECREF(self->inner_capsule);
    free(self);
}

static Wrapper *wrapper_of(Array *array) {
    PyObject *capsule = array->mem_handler;
    if (!PyCapsule_IsValid(capsule, CAPSULE_NAME) || PyCapsule_GetDestructor(capsule) != destroy)
        return NULL;
    return PyCapsule_GetPointer(capsule, CAPSULE_NAME);
}

PyObject *find_token(PyObject *Py_UNUSED(module), PyObject *array) {
    Wrapper *wrapper = wrapper_of((Array *)array);
    return Py_NewRef(wrapper ? wrapper->token : Py_None);
}

PyObject *hold_memory(PyObject *Py_UNUSED(module), PyObject *array) {
    Wrapper *wrapper = wrapper_of((Array *)array);
    return Py_NewRef(wrapper ? wrapper->capsule : Py_None);
}

PyObject *attach_token(PyObject *module, PyObject *arguments) {
    PyObject *object, *token;
    Py_ssize_t nbytes;
    if (!PyArg_ParseTuple(arguments, "OOn", &object, &token, &nbytes)) return NULL;
    Array *array = (Array *)object;
    if (wrapper_of(array) || !PyCapsule_IsValid(array->mem_handler, CAPSULE_NAME))
        return find_token(module, object);
    Wrapper *self = malloc(sizeof *self);
    if (!self) return PyErr_NoMemory();
    PyObject *capsule = PyCapsule_New(self, CAPSULE_NAME, destroy);
    if (!capsule) {
        free(self);
        return NULL;
    }
    Handler *inner = PyCapsule_GetPointer(array->mem_handler, CAPSULE_NAME);
    *self = (Wrapper){
        .handler = *inner,
        .inner = inner->allocator,
        .capsule = capsule,
        .inner_capsule = array->mem_handler,
        .token = Py_NewRef(token),
        .array = array,
        .data = array->data,
        .nbytes = (size_t)nbytes,
    };
    self->handler.allocator =
        (Allocator){self, wrapper_malloc, wrapper_calloc, wrapper_realloc, wrapper_free};
    array->mem_handler = capsule;
    return Py_NewRef(token);
}
