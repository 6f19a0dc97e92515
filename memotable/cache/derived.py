"""Derived results: shared arrays that had to be copied out of an entry, as they cannot be windows.

Each is reused while it lives, and counts against the limit if it found room. Making one again takes
only a copy on the device, so idle ones are released as new ones come. Otherwise overlapping views
would hold many times the array. The caller holds the entry's lock.
"""

from collections.abc import Hashable

from memotable.cache.entry import Entry, Extent
from memotable.cache.lru import DeviceLRU
from memotable.cache.routes import Route

_CHECKS_PER_INSERT = 3  # Each new result checks this many older ones, at a constant cost.


def _key(route: Route) -> Hashable:
    return route.span, route.gather, route.first


def find(entry: Entry, route: Route) -> Extent | None:
    """An earlier result that is still current. If it is not charged, it may have been freed."""
    extent = (entry.derived or {}).get(_key(route))
    return extent if extent and extent.generation == entry.monitor.generation else None


def keep(lru: DeviceLRU, entry: Entry, route: Route, extent: Extent) -> None:
    """Remember a new result, which has an array over it."""
    known = entry.derived = entry.derived or {}
    if (stale := known.pop(_key(route), None)) is not None:
        entry.release(stale)
    for _ in range(min(len(known), _CHECKS_PER_INSERT)):
        older = known.pop(key := next(iter(known)))
        if older.lease() is None:
            entry.release(older)
        else:
            known[key] = older
    # A result of a source that is not all valid could go stale without a new generation.
    is_traceable = not extent.nbytes or entry.monitor.valid.covers(route.span)
    extent.generation = entry.monitor.generation if is_traceable else -1
    known[_key(route)] = extent
    if extent.charged is None and not lru.claim_spare(extent):
        entry.release(extent)


def forget_all(entry: Entry) -> None:
    for extent in (entry.derived or {}).values():
        entry.release(extent)
    entry.derived = None
