/* Wrappers around the CUDA driver's entry points, which every CUDA library ends in. Large pageable
   copies go to the engine. Allocations are counted, and idle entries give way to them. Nothing here
   knows Python. */
#pragma once

#include <stddef.h>

/* Bind the wrappers if that has not been tried yet, and turn them on. Return NULL, or why the
   process is left alone. `core_limit` bounds the engine's threads, as a cgroup's quota does. */
const char *interposer_start(size_t core_limit);

/* Follow the start with this if none of the program's code has run. Only then can nobody have kept
   the address of a real function on the heap, and register memory with it unseen. */
void interposer_is_first(void);

/* From now on, the wrappers change no call. They still note frees, captures and registrations. */
void interposer_stop(void);

/* The driver's own function behind a wrapper, or NULL if no wrapper has that name. */
void *interposer_original(const char *name);
