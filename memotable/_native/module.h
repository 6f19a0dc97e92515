/* The parts of the extension module that have files of their own. Each returns 0, or -1 with an
   exception set. What they add is described in engine.pyi. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

int add_idle_blocks(PyObject *module);
int add_interposer(PyObject *module);
int add_pressure(PyObject *module);
int add_wrappers(PyObject *module);
