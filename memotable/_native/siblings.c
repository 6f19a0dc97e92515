#include "siblings.h"

#include <signal.h>
#include <string.h>
#include <unistd.h>

#include "cuda.h"
#include "util.h"

#define ANSWER_TIMEOUT_NS 2000000000ull

static Offer *_Atomic shared_offers;
static const _Atomic int64_t *_Atomic shared_count;

void siblings_share(Offer *offers, const _Atomic int64_t *count) {
    if (count) shared_count = count;
    shared_offers = offers;
}

static bool is_siblings(const Offer *offer, const char *uuid) {
    return !memcmp(offer->uuid, uuid, sizeof offer->uuid) && offer->pid != getpid() &&
           !kill((pid_t)offer->pid, 0);
}

/* A stopped process keeps its first request, so it is waited for only once. */
static bool is_answering(const Offer *offer) {
    uint64_t asked_ns = offer->asked_ns;
    return asked_ns && now_ns() < asked_ns + ANSWER_TIMEOUT_NS;
}

bool siblings_ask(int device, size_t nbytes) {
    Offer *offers = shared_offers, *end = offers ? offers + *shared_count : NULL;
    char uuid[16];
    bool has_asked = false;
    if (offers == end || device < 0 || cuda.cuDeviceGetUuid_v2(uuid, device)) return false;
    for (Offer *offer = offers; offer < end; offer++) {
        if (!offer->nbytes || !is_siblings(offer, uuid)) continue;
        offer->wanted += nbytes;
        atomic_compare_exchange_strong(&offer->asked_ns, &(uint64_t){0}, now_ns());
        has_asked = true;
    }
    for (Offer *offer = offers; has_asked && offer < end; offer++)
        while (is_answering(offer) && is_siblings(offer, uuid)) usleep(1000);
    return has_asked;
}
