/* Which host memory is registered with the driver. A device writes such memory with no page fault,
   so the write watch must not be trusted with it, however small a part of an array it is. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct Registration Registration;

/* The interposer calls these. It calls the last if no registration can have passed it by. */
Registration *registration_begin(uintptr_t start, size_t nbytes);
void registration_end(Registration *registration, bool has_succeeded);
void registration_remove(uintptr_t start);
void registrations_are_all_seen(void);

/* Return the address of registered memory in one of these runs of an array's pages, or 0. Unless
   the interposer has seen every registration, this asks the driver about each page. */
uintptr_t find_registered(const uint64_t (*runs)[2], size_t count);
