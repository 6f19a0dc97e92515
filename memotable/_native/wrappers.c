/* Thin wrappers around a library's copying functions. The driver sees only an address, so a wrapper
   names the array for this thread, and calls the library. Only then does the interposer call
   Python: the library holds no lock of its own there, which another thread could want with the GIL
   held. */
#include "module.h"

#include <string.h>

#include "callbacks.h"
#include "copies.h"

typedef struct {
    Caller caller;
    PyObject *listener, *source;
    PyObject *verdict; /* This is what the listener has answered, if it was asked. */
    PyObject *error;   /* An exception waits here until the library has returned. */
    struct {
        size_t nbytes, new_bytes;
        uint64_t nanoseconds, waited_ns;
        Outcome outcome;
    } copied[2]; /* The index is the direction. */
} Scope;

static PyObject *ask_name, *note_name;

static bool ask_table(Caller *caller, const Copy *copy) {
    Scope *scope = (Scope *)caller;
    if (scope->error || scope->verdict || !Py_IsInitialized()) return false;
    PyGILState_STATE state = PyGILState_Ensure();
    copy_caller = NULL; /* A finalizer's copies are not this call's. */
    PyObject *place =
        Py_BuildValue("KKKKK", INTEGER(copy->from), INTEGER(copy->nbytes), INTEGER(copy->to),
                      INTEGER(copy->stream), INTEGER(copy->stream_id));
    if (place)
        scope->verdict =
            PyObject_CallMethodObjArgs(scope->listener, ask_name, scope->source, place, NULL);
    Py_XDECREF(place);
    if (!scope->verdict) scope->error = take_error();
    bool is_served = scope->verdict && PyTuple_Check(scope->verdict) &&
                     PyTuple_Size(scope->verdict) && PyTuple_GetItem(scope->verdict, 0) == Py_True;
    copy_caller = caller;
    PyGILState_Release(state);
    return is_served;
}

static void count(Caller *caller, const Copy *copy) {
    Scope *scope = (Scope *)caller;
    scope->copied[copy->direction].nbytes += copy->nbytes;
    scope->copied[copy->direction].nanoseconds += copy->nanoseconds;
    scope->copied[copy->direction].waited_ns += copy->waited_ns;
    if (copy->fills_new_memory) scope->copied[copy->direction].new_bytes += copy->nbytes;
    scope->copied[copy->direction].outcome = copy->outcome;
}

static bool note(const Scope *scope, Direction direction) {
    if (!scope->copied[direction].nbytes) return true;
    PyObject *verdict = direction == TO_DEVICE && scope->verdict ? scope->verdict : Py_None;
    PyObject *copied = Py_BuildValue("iiKddK", direction, scope->copied[direction].outcome,
                                     INTEGER(scope->copied[direction].nbytes),
                                     (double)scope->copied[direction].nanoseconds / 1e9,
                                     (double)scope->copied[direction].waited_ns / 1e9,
                                     INTEGER(scope->copied[direction].new_bytes));
    PyObject *reply =
        copied ? PyObject_CallMethodObjArgs(scope->listener, note_name, copied, verdict, NULL)
               : NULL;
    Py_XDECREF(copied);
    Py_XDECREF(reply);
    return reply != NULL;
}

/* Call `stock(self, arguments, keywords)`. Its uploads may be of `source`, unless that is None. */
static PyObject *call_in_scope(PyObject *listener, PyObject *source, bool makes_result,
                               PyCFunctionWithKeywords stock, PyObject *self, PyObject *arguments,
                               PyObject *keywords) {
    /* A greenlet may switch stacks inside the call. So the scope is not on the stack, and a nested
       call does not put the outer one back. */
    Scope *scope = PyMem_Malloc(sizeof(Scope));
    if (!scope) return stock(self, arguments, keywords);
    *scope = (Scope){.caller = {source == Py_None ? NULL : ask_table, count, makes_result},
                     .listener = Py_NewRef(listener),
                     .source = source};
    copy_caller = &scope->caller;
    PyObject *result = stock(self, arguments, keywords);
    copy_caller = NULL;
    if (scope->error) {
        Py_CLEAR(result);
        if (PyErr_Occurred()) PyException_SetContext(scope->error, take_error());
        raise_again(scope->error);
    } else if (result && !(note(scope, TO_DEVICE) && note(scope, TO_HOST))) {
        Py_CLEAR(result);
    }
    Py_XDECREF(scope->verdict);
    Py_DECREF(listener);
    PyMem_Free(scope);
    return result;
}

static PyObject *call_naming(PyObject *Py_UNUSED(module), PyObject *all) {
    PyObject *listener, *source, *function, *arguments, *keywords;
    int makes_result = false;
    if (!PyArg_ParseTuple(all, "OOOO!O!|p", &listener, &source, &function, &PyTuple_Type,
                          &arguments, &PyDict_Type, &keywords, &makes_result))
        return NULL;
    return call_in_scope(listener, source, makes_result, PyObject_Call, function, arguments,
                         keywords);
}

/* A method that is written in C is wrapped in its own definition. Its Python object stays the very
   same, so compilers, tracers and modes that know it by identity notice nothing. */
typedef struct {
    PyMethodDef *definition;
    PyCFunctionWithKeywords stock;
    PyObject *listener; /* This is NULL while the method is not wrapped. */
    bool fills_self;    /* It copies its first argument into `self`, and makes no new result. */
} Method;

enum { MAX_METHODS = 8 };
static Method wrapped[MAX_METHODS];

static PyObject *call_method(const Method *method, PyObject *self, PyObject *arguments,
                             PyObject *keywords) {
    if (!method->listener) return method->stock(self, arguments, keywords);
    PyObject *source = self;
    if (method->fills_self)
        source = PyTuple_Size(arguments) ? PyTuple_GetItem(arguments, 0) : Py_None;
    return call_in_scope(method->listener, source, !method->fills_self, method->stock, self,
                         arguments, keywords);
}

#define EACH_METHOD(X) X(0) X(1) X(2) X(3) X(4) X(5) X(6) X(7)
#define DEFINE(i)                                                                                  \
    static PyObject *method##i(PyObject *self, PyObject *arguments, PyObject *keywords) {          \
        return call_method(&wrapped[i], self, arguments, keywords);                                \
    }
EACH_METHOD(DEFINE)
#define NAME(i) (PyCFunction)(void (*)(void)) method##i,
static const PyCFunction method_wrappers[MAX_METHODS] = {EACH_METHOD(NAME)};

static PyObject *wrap_method(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *type, *listener;
    const char *name;
    int fills_self;
    if (!PyArg_ParseTuple(arguments, "O!sOp", &PyType_Type, &type, &name, &listener, &fills_self))
        return NULL;
    PyMethodDef *definition = PyType_GetSlot((PyTypeObject *)type, Py_tp_methods);
    while (definition && definition->ml_name && strcmp(definition->ml_name, name)) definition++;
    size_t i = 0;
    while (i < MAX_METHODS && wrapped[i].definition && wrapped[i].definition != definition) i++;
    if (!definition || !definition->ml_name ||
        definition->ml_flags != (METH_VARARGS | METH_KEYWORDS) || i == MAX_METHODS)
        return PyErr_Format(PyExc_TypeError, "%R has no method %s that can be wrapped", type, name);
    Method *method = &wrapped[i];
    if (!method->definition) {
        method->definition = definition;
        method->stock = (PyCFunctionWithKeywords)(void (*)(void))definition->ml_meth;
    }
    PyObject *earlier = method->listener;
    method->fills_self = fills_self;
    method->listener = Py_NewRef(listener);
    definition->ml_meth = method_wrappers[i];
    Py_XDECREF(earlier);
    return Py_NewRef(Py_None);
}

static PyObject *unwrap_methods(PyObject *Py_UNUSED(module), PyObject *listener) {
    for (Method *method = wrapped; method < wrapped + MAX_METHODS; method++) {
        if (method->listener != listener) continue;
        method->definition->ml_meth = (PyCFunction)(void (*)(void))method->stock;
        Py_CLEAR(method->listener);
    }
    return Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {
    {"call_naming", call_naming, METH_VARARGS, NULL},
    {"wrap_method", wrap_method, METH_VARARGS, NULL},
    {"unwrap_methods", unwrap_methods, METH_O, NULL},
    {0},
};

int add_wrappers(PyObject *module) {
    if (!(ask_name = PyUnicode_InternFromString("ask")) ||
        !(note_name = PyUnicode_InternFromString("note")))
        return -1;
    return PyModule_AddFunctions(module, methods);
}
