/* Host pages that are not in RAM yet: those of a new array, or of a file that is not cached.
   Callers pass only the range that is being copied, since the rest may lie beyond a file's end. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Whether some pages in the middle of the range are absent. A wrong guess costs only time. */
bool pages_are_absent(const char *start, size_t nbytes);

/* Map the pages for writing, in one call instead of a fault for each. It changes no value.
   For small pages, doing this ahead of a copy is slower than letting its threads fault. */
void pages_populate(char *start, size_t nbytes);

/* Start reading a mapped file's pages from its disk, without waiting for them. */
void pages_read_ahead(const char *start, size_t nbytes);
