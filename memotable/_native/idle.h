/* The device memory of idle entries, which any thread can free without the GIL. */
#pragma once

#include <stddef.h>

/* The bytes that `idle_free` could free on a device. This takes no lock, and gives 0 for -1. */
size_t idle_bytes(int device);

/* Free idle blocks, oldest first, until `nbytes` have gone back to the driver or none is left.
   Return how many bytes that was. */
size_t idle_free(int device, size_t nbytes);
