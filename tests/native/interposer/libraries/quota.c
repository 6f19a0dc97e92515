/* Another interposer, which lets no allocation exceed 64 MiB. With HOOKS_DLSYM it answers look-ups,
   and otherwise it defines the driver's symbol. */
#include <dlfcn.h>
#include <string.h>

#include "../driver.h"

static typeof(cuMemAlloc_v2) *next;

static int allocate(uint64_t *pointer, size_t nbytes) {
    return nbytes > 64 << 20 ? 2 : next(pointer, nbytes);
}

#ifdef HOOKS_DLSYM
/* The sanitizers call this as they start. They need the tail call, for RTLD_NEXT, and their own
   strcmp is not ready then. */
void *dlsym(void *library, const char *name) {
    static typeof(dlsym) *real;
    if (!real) real = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34");
    if (!real) real = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");
    if (!real) real = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.17");
    if (name[0] != 'c' || name[1] != 'u' || strcmp(name, "cuMemAlloc_v2"))
        return real(library, name);
    next = real(library, name);
    return allocate;
}
#else
int cuMemAlloc_v2(uint64_t *pointer, size_t nbytes) {
    next = dlsym(RTLD_NEXT, "cuMemAlloc_v2");
    return allocate(pointer, nbytes);
}
#endif
