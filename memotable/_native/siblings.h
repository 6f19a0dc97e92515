/* Asking the other processes of a run for the memory of their idle entries. They answer in
   memotable/run/siblings.py. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* What one process can give up on one device. This is `OfferRecord` in memotable/run/ledger.py. */
typedef struct {
    int64_t process, pid;
    char uuid[16];
    _Atomic uint64_t nbytes, wanted;
    _Atomic uint64_t asked_ns; /* Its owner sets this to zero once it has freed what is wanted. */
} Offer;

/* Name the offers, which are in shared memory and must never be unmapped. NULL stops the asking. */
void siblings_share(Offer *offers, const _Atomic int64_t *count);

/* Ask, and wait up to two seconds for the answers. Return false at once if nobody has anything. */
bool siblings_ask(int device, size_t nbytes);
