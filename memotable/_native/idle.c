#include "idle.h"

size_t idle_bytes(int device) { return (void)device, 0; }

size_t idle_free(int device, size_t nbytes) { return (void)device, (void)nbytes, 0; }
