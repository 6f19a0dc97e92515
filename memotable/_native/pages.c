#include "pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include "util.h"

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif

enum {
    SAMPLED_PAGES = 64,
    READ_AHEAD_STEP = 128 * KiB, /* One call reads at most a disk's `read_ahead_kb`. */
};

static size_t page_size(void) { return (size_t)sysconf(_SC_PAGESIZE); }

static void advise(const char *start, size_t nbytes, int advice) {
    size_t offset = (uintptr_t)start % page_size();
    madvise((void *)(start - offset), nbytes + offset, advice);
}

bool pages_are_absent(const char *start, size_t nbytes) {
    unsigned char is_resident[SAMPLED_PAGES];
    size_t page = page_size(), count = min(nbytes / 2 / page, SAMPLED_PAGES);
    uintptr_t middle = (uintptr_t)start + nbytes / 2;
    if (!count || mincore((void *)(middle - middle % page), count * page, is_resident))
        return false;
    for (size_t i = 0; i < count; i++)
        if (!(is_resident[i] & 1)) return true;
    return false;
}

void pages_populate(char *start, size_t nbytes) { advise(start, nbytes, MADV_POPULATE_WRITE); }

void pages_read_ahead(const char *start, size_t nbytes) {
    for (size_t done = 0; done < nbytes; done += READ_AHEAD_STEP)
        advise(start + done, min(READ_AHEAD_STEP, nbytes - done), MADV_WILLNEED);
}
