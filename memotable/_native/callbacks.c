#include "callbacks.h"

#include <stdarg.h>

enum {
    COPY_TO_DEVICE,
    COPY_TO_HOST,
    RECORD,
    QUERY,
    SYNCHRONIZE_EVENT,
    SYNCHRONIZE_STREAM,
    SET_CONTEXT,
    EXCHANGE_CAPTURE_MODE
};
enum { RAISED = -1 };

static _Thread_local Call *current;

void call_begin(Call *call, PyObject *operations) {
    *call = (Call){.operations = operations, .outer = current};
    current = call;
    call->thread = PyEval_SaveThread();
}

PyObject *call_end_quietly(Call *call) {
    PyEval_RestoreThread(call->thread);
    current = call->outer;
    return call->error;
}

void raise_again(PyObject *error) {
    PyErr_Restore(Py_NewRef((PyObject *)Py_TYPE(error)), error, PyException_GetTraceback(error));
}

bool call_end(Call *call) {
    PyObject *error = call_end_quietly(call);
    if (error) raise_again(error);
    return !error;
}

PyObject *take_error(void) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback) PyException_SetTraceback(error, traceback);
    Py_XDECREF(traceback);
    Py_DECREF(type);
    return error;
}

/* The job calls the driver again as it cleans up, so the exception cannot stay set. */
static void set_error_aside(Call *call) {
    PyObject *error = take_error();
    if (call->error == error)
        Py_DECREF(call->error);
    else if (call->error)
        PyException_SetContext(error, call->error);
    call->error = error;
}

bool run_signal_handlers(void) {
    Call *call = current;
    PyEval_RestoreThread(call->thread);
    bool raised = PyErr_CheckSignals() < 0;
    if (raised) set_error_aside(call);
    call->thread = PyEval_SaveThread();
    return raised;
}

static int invoke(int operation, const char *format, ...) {
    Call *call = current;
    PyEval_RestoreThread(call->thread);
    va_list values;
    va_start(values, format);
    PyObject *arguments = Py_VaBuildValue(format, values);
    va_end(values);
    PyObject *function = PyTuple_GetItem(call->operations, operation);
    PyObject *reply = arguments ? PyObject_CallObject(function, arguments) : NULL;
    int result = !reply ? RAISED : operation == QUERY && reply != Py_True ? NOT_READY : 0;
    if (!reply) set_error_aside(call);
    Py_XDECREF(reply);
    Py_XDECREF(arguments);
    call->thread = PyEval_SaveThread();
    return result;
}

static int copy_to_device(uint64_t to, const void *from, size_t nbytes, void *stream) {
    return invoke(COPY_TO_DEVICE, "KKKK", INTEGER(to), INTEGER(from), INTEGER(nbytes),
                  INTEGER(stream));
}

static int copy_to_host(void *to, uint64_t from, size_t nbytes, void *stream) {
    return invoke(COPY_TO_HOST, "KKKK", INTEGER(to), INTEGER(from), INTEGER(nbytes),
                  INTEGER(stream));
}

static int record_event(void *event, void *stream) {
    return invoke(RECORD, "OK", event, INTEGER(stream));
}

static int query_event(void *event) { return invoke(QUERY, "(O)", event); }

static int synchronize_event(void *event) { return invoke(SYNCHRONIZE_EVENT, "(O)", event); }

static int synchronize_stream(void *stream) {
    return invoke(SYNCHRONIZE_STREAM, "(K)", INTEGER(stream));
}

static int set_context(void *context) { return invoke(SET_CONTEXT, "(K)", INTEGER(context)); }

static int exchange_capture_mode(int *Py_UNUSED(mode)) {
    return invoke(EXCHANGE_CAPTURE_MODE, "()");
}

const Driver python_driver = {copy_to_device, copy_to_host,         record_event,
                              query_event,    synchronize_event,    synchronize_stream,
                              set_context,    exchange_capture_mode};
