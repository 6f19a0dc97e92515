#include "module.h"

int add_idle_blocks(PyObject *module) { return (void)module, 0; }
