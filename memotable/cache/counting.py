"""Counting a call that has been served. The caller holds the entry's lock, if there is one."""

from memotable import tracing
from memotable.cache.entry import Entry, Extent
from memotable.cache.stats import REWRITTEN, Site
from memotable.cache.store import Store
from memotable.cuda.context import Context
from memotable.host.layout import Layout


def count_hit(store: Store, entry: Entry, nbytes: int, used: Extent | None) -> None:
    lru, monitor = store.lrus[entry.context.device.ordinal], entry.monitor
    counters = lru.counters
    with store.lock:
        counters.hits += 1
        counters.saved += nbytes
        counters.hashed += monitor.hashed
        monitor.hashed = 0
        if used is not None:
            lru.touch(used)
        elif lru.nbytes > counters.peak:  # The hit may have made a derived result.
            counters.peak = lru.nbytes
    entry.hits += 1
    entry.was_hit = True


def count_upload(
    store: Store, entry: Entry, layout: Layout, sent: int, refreshed: bool, site: Site
) -> None:
    counters, monitor = store.lrus[entry.context.device.ordinal].counters, entry.monitor
    wasted = 2 * sent > layout.nbytes
    with store.lock:
        counters.uploaded += sent
        counters.saved += layout.nbytes - sent
        counters.hashed += monitor.hashed
        monitor.hashed = 0
        if entry.owned or not layout.nbytes:
            store.mark_live(entry)
        if refreshed:
            counters.refreshes += 1
            if wasted and not entry.was_hit:
                store.waste.add(entry.site, REWRITTEN, sent)
            entry.was_hit = not wasted
        else:
            counters.misses += 1
            entry.context.device.note("insert")
    entry.site, entry.layout = site, layout
    if tracing.enabled():
        how = f", {sent} sent, checked by {monitor.method} ({monitor.reason})"
        store.trace("refresh" if refreshed else "insert", entry, how)


def count_uncached(store: Store, context: Context, nbytes: int) -> None:
    counters = store.lru(context).counters
    with store.lock:
        counters.misses += 1
        counters.uploaded += nbytes


def count_download(store: Store, context: Context, nbytes: int) -> None:
    counters = store.lru(context).counters
    with store.lock:
        counters.downloaded += nbytes
