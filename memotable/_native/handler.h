/* Following the memory of a NumPy array without a weak reference, which would forbid `resize`. */
#pragma once

#include <Python.h>

/* These are described in engine.pyi. */
PyObject *find_token(PyObject *module, PyObject *array);
PyObject *attach_token(PyObject *module, PyObject *arguments);
PyObject *hold_memory(PyObject *module, PyObject *array);
