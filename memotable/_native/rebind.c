#include "rebind.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "probe.h"
#include "util.h"

#ifndef __GLIBC__
const char *rebind(void *library, EntryPoint *points, size_t count) {
    (void)library, (void)points, (void)count;
    return "hooking the CUDA driver needs glibc";
}
#else

enum { PAGEMAP_BATCH = 512 };

typedef struct {
    EntryPoint *points;
    size_t count;
    ElfW(Sym) * *symbols;
    uintptr_t lowest, highest; /* All the real functions lie between these. */
    size_t page;
    int pagemap;
    int error; /* This is the errno of a change to the symbol table that failed. */
} Rebinding;

static char failure[512];

static const ElfW(Phdr) * segment_of(const struct dl_phdr_info *object, const void *address) {
    for (const ElfW(Phdr) *each = object->dlpi_phdr; each < object->dlpi_phdr + object->dlpi_phnum;
         each++)
        if (each->p_type == PT_LOAD &&
            (uintptr_t)address - (object->dlpi_addr + each->p_vaddr) < each->p_memsz)
            return each;
    return NULL;
}

/* Replace a word unless another thread has just changed it. Its page keeps its protection. */
__attribute__((no_sanitize("address", "thread"))) static bool
replace(const Rebinding *work, const ElfW(Phdr) * segment, uintptr_t *word, uintptr_t from,
        uintptr_t to) {
    void *page = (void *)((uintptr_t)word & -work->page);
    int read_only = is_writable(word) ? 0 : PROT_READ | (segment->p_flags & PF_X ? PROT_EXEC : 0);
    if (read_only && (errno != EFAULT || mprotect(page, work->page, read_only | PROT_WRITE)))
        return false;
    __atomic_compare_exchange_n(word, &from, to, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
    if (read_only) mprotect(page, work->page, read_only);
    return true;
}

static int rebind_symbols(struct dl_phdr_info *object, size_t size, void *argument) {
    Rebinding *work = argument;
    (void)size;
    for (size_t i = 0; i < work->count && !work->error; i++) {
        ElfW(Sym) *symbol = work->symbols[i];
        const ElfW(Phdr) *segment = symbol ? segment_of(object, symbol) : NULL;
        uintptr_t offset = (uintptr_t)work->points[i].wrapper - object->dlpi_addr;
        if (segment && !replace(work, segment, &symbol->st_value, symbol->st_value, offset))
            work->error = errno;
    }
    return work->error;
}

__attribute__((no_sanitize("address", "thread"))) static void
rebind_words(const Rebinding *work, const ElfW(Phdr) * segment, uintptr_t start, uintptr_t stop) {
    uintptr_t lowest = work->lowest, span = work->highest - lowest;
    for (uintptr_t *word = (uintptr_t *)start; word + 1 <= (uintptr_t *)stop; word++) {
        uintptr_t value = __atomic_load_n(word, __ATOMIC_RELAXED);
        if (value - lowest > span) continue;
        for (const EntryPoint *point = work->points; point < work->points + work->count; point++)
            if (value == (uintptr_t)point->real)
                replace(work, segment, word, value, (uintptr_t)point->wrapper);
    }
}

/* An address can be only in a page that has been written: one that is swapped out, or present and
   no longer the file's. Most of the CUDA libraries' writable data never is. */
static bool has_been_written(uint64_t pagemap_entry) {
    bool is_present = pagemap_entry >> 63, is_swapped = pagemap_entry >> 62 & 1;
    bool is_of_file = pagemap_entry >> 61 & 1;
    return is_swapped || (is_present && !is_of_file);
}

static void rebind_segment(const Rebinding *work, const ElfW(Phdr) * segment, uintptr_t start) {
    uintptr_t stop = start + segment->p_memsz;
    uint64_t entries[PAGEMAP_BATCH];
    bool is_known = false;
    start += -start % sizeof(uintptr_t);
    for (uintptr_t page = start & -work->page, i = 0; page < stop; page += work->page, i++) {
        if (i % PAGEMAP_BATCH == 0) {
            off_t offset = (off_t)(page / work->page * sizeof *entries);
            is_known = pread(work->pagemap, entries, sizeof entries, offset) == sizeof entries;
        }
        if ((!is_known || has_been_written(entries[i % PAGEMAP_BATCH])) && is_readable(page))
            rebind_words(work, segment, max(page, start), min(page + work->page, stop));
    }
}

/* The library itself and this one must go on calling the real functions. */
static int rebind_copies(struct dl_phdr_info *object, size_t size, void *argument) {
    const Rebinding *work = argument;
    (void)size;
    if (segment_of(object, (void *)work->lowest) || segment_of(object, failure)) return 0;
    for (const ElfW(Phdr) *each = object->dlpi_phdr; each < object->dlpi_phdr + object->dlpi_phnum;
         each++)
        if (each->p_type == PT_LOAD && each->p_flags & PF_W)
            rebind_segment(work, each, object->dlpi_addr + each->p_vaddr);
    return 0;
}

/* Return the library's own symbol for a function that dlsym gave, or NULL and say whose it is. */
static ElfW(Sym) * own_symbol(void *library, const char *name, void *function) {
    struct link_map *expected = NULL, *found = NULL;
    ElfW(Sym) *symbol = NULL;
    Dl_info info = {0};
    dlinfo(library, RTLD_DI_LINKMAP, &expected);
    if (dladdr1(function, &info, (void **)&found, RTLD_DL_LINKMAP) && found == expected &&
        dladdr1(function, &info, (void **)&symbol, RTLD_DL_SYMENT) && info.dli_sname &&
        !strcmp(info.dli_sname, name))
        return symbol;
    snprintf(failure, sizeof failure, "%s hooks the CUDA driver's %s already",
             info.dli_fname ? info.dli_fname : "another library", name);
    return NULL;
}

/* Another interposer may enforce a quota, which our own allocations must not get around. It shows
   as a definition that comes before the library's, or as an answer of dlsym from elsewhere. */
static bool find_functions(void *library, Rebinding *work) {
    for (size_t i = 0; i < work->count; i++) {
        EntryPoint *point = &work->points[i];
        void *real = dlsym(library, point->name), *first = dlsym(RTLD_DEFAULT, point->name);
        work->symbols[i] = NULL;
        if (!real) continue;
        if (first && first != real && !own_symbol(library, point->name, first)) return false;
        if (!(work->symbols[i] = own_symbol(library, point->name, real))) return false;
        point->real = real;
        work->lowest = min(work->lowest, (uintptr_t)real);
        work->highest = max(work->highest, (uintptr_t)real);
    }
    return true;
}

const char *rebind(void *library, EntryPoint *points, size_t count) {
    ElfW(Sym) * symbols[count];
    Rebinding work = {.points = points,
                      .count = count,
                      .symbols = symbols,
                      .lowest = UINTPTR_MAX,
                      .page = (size_t)sysconf(_SC_PAGESIZE)};
    bool found = find_functions(library, &work);
    dlerror(); /* The program must not find the error of one of our look-ups. */
    for (size_t i = 0; !found && i < count; i++) points[i].real = NULL;
    if (!found) return failure;
    if (dl_iterate_phdr(rebind_symbols, &work)) {
        snprintf(failure, sizeof failure, "the CUDA driver's symbols cannot be changed: %s",
                 strerror(work.error));
        return failure;
    }
    /* This takes the loader's lock, and so waits for a dlopen that has read the old symbols. That
       could otherwise store one after the search, or protect a page as we write to it. */
    Dl_info unused;
    dladdr(failure, &unused);
    work.pagemap = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
    dl_iterate_phdr(rebind_copies, &work);
    if (work.pagemap >= 0) close(work.pagemap);
    return NULL;
}

#endif
