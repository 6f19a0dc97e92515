"""Counting a call that has been served. The caller holds the mirror's lock, if there is one."""

from memotable import tracing
from memotable.cache.entry import Mirror
from memotable.cache.extents import Extent
from memotable.cache.stats import REWRITTEN, Site
from memotable.cache.store import Store
from memotable.cuda.context import Context
from memotable.host.layout import Layout


def count_hit(store: Store, mirror: Mirror, nbytes: int, used: Extent | None) -> None:
    lru, monitor = mirror.lru, mirror.monitor
    counters = lru.counters
    with store.lock:
        counters.hits += 1
        counters.saved += nbytes
        counters.hashed += monitor.hashed
        monitor.hashed = 0
        if used is not None:
            lru.touch(used)
        elif lru.nbytes > counters.peak:  # It may have derived a result.
            counters.peak = lru.nbytes
    mirror.hits += 1
    mirror.useful = True


def count_upload(
    store: Store, mirror: Mirror, layout: Layout, sent: int, refreshed: bool, site: Site
) -> None:
    counters, monitor, wasted = mirror.lru.counters, mirror.monitor, 2 * sent > layout.nbytes
    with store.lock:
        counters.uploaded += sent
        counters.saved += layout.nbytes - sent
        counters.hashed += monitor.hashed
        monitor.hashed = 0
        if mirror.owned or not layout.nbytes:
            store.count(mirror)
        if refreshed:
            counters.refreshes += 1
            if wasted and not mirror.useful:
                store.waste.add(mirror.site, REWRITTEN, sent)
            mirror.useful = not wasted
        else:
            counters.misses += 1
            mirror.lru.device.note("insert")
    mirror.site, mirror.layout = site, layout
    if tracing.tracing():
        how = f", {sent} sent, checked by {monitor.method} ({monitor.reason})"
        store.trace("refresh" if refreshed else "insert", mirror, how)


def count_uncached(store: Store, context: Context, nbytes: int) -> None:
    counters = store.lru(context).counters
    with store.lock:
        counters.misses += 1
        counters.uploaded += nbytes


def count_download(store: Store, context: Context, nbytes: int) -> None:
    counters = store.lru(context).counters
    with store.lock:
        counters.downloaded += nbytes
