/* A library that reaches the driver in each way that real ones do. */
#include <dlfcn.h>

#include "../driver.h"

typedef int Upload(uint64_t to, const void *from, size_t nbytes);

int by_link(uint64_t to, const void *from, size_t nbytes) {
    return cuMemcpyHtoD_v2(to, from, nbytes);
}

/* The loader fills this in, and then makes it read-only if the library has RELRO. */
Upload *const table[] = {cuMemcpyHtoD_v2};

int by_table(uint64_t to, const void *from, size_t nbytes) {
    return (*(Upload *const volatile *)table)(to, from, nbytes);
}

static void *find(const char *name) { return dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name); }

int by_dlsym(uint64_t to, const void *from, size_t nbytes) {
    static Upload *upload;
    if (!upload) upload = find("cuMemcpyHtoD_v2");
    return upload(to, from, nbytes);
}

/* Like the CUDA runtime, this gets even cuGetProcAddress from cuGetProcAddress. */
int by_proc_address(uint64_t to, const void *from, size_t nbytes) {
    static void *upload;
    if (!upload) {
        typeof(cuGetProcAddress) *first = find("cuGetProcAddress");
        void *second;
        first("cuGetProcAddress", &second, 12000, 0);
        ((typeof(cuGetProcAddress_v2) *)second)("cuMemcpyHtoD", &upload, 13000, 0, NULL);
    }
    return ((Upload *)upload)(to, from, nbytes);
}

_Alignas(1 << 16) char spare_pages[1 << 16];
