/* Sending a process's calls of some functions of a shared library to wrappers. It changes only
   data, and no code: the library's symbol table, for later links and calls of dlsym, and the copies
   of the functions' addresses that other libraries have stored already. It cannot be undone. */
#pragma once

#include <stddef.h>

typedef struct {
    const char *name;
    void *wrapper;
    void *real; /* `rebind` sets this, and leaves it NULL if the library has no such function. */
} EntryPoint;

/* `library` is a handle from dlopen. Call this at most once. Return NULL, or why it could not be
   done safely. Some wrappers may have been bound even then. */
const char *rebind(void *library, EntryPoint *points, size_t count);
