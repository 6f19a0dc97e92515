"""A mirror's record of the shared results that could not be windows. The caller holds its lock.

Each is reused, and counts against the limit if it found room, for as long as it lives. Making one
again takes only a copy on the device, so idle ones are let go as new ones come.
"""

from collections.abc import Hashable

from memotable.cache.entry import Mirror
from memotable.cache.extents import Extent
from memotable.cache.routes import Route

_SWEPT = 3  # Each new result has this many older ones looked at, so that the cost is constant.


def _key(route: Route) -> Hashable:
    return route.span, route.gather, route.first


def find(mirror: Mirror, route: Route) -> Extent | None:
    """An earlier result that is still current. Unless it is counted, it may have been freed."""
    extent = (mirror.derived or {}).get(_key(route))
    return extent if extent and extent.generation == mirror.monitor.generation else None


def keep(mirror: Mirror, route: Route, extent: Extent) -> None:
    """Remember a new result, which has an array over it."""
    known = mirror.derived = mirror.derived or {}
    if (stale := known.pop(_key(route), None)) is not None:
        mirror.release(stale)
    for _ in range(min(len(known), _SWEPT)):
        older = known.pop(key := next(iter(known)))
        if older.lease() is None:
            mirror.release(older)
        else:
            known[key] = older
    # If its source is not all valid, no later change to the generation could tell that it is stale.
    is_traceable = not extent.nbytes or mirror.monitor.valid.covers(route.span)
    extent.generation = mirror.monitor.generation if is_traceable else -1
    known[_key(route)] = extent
    if extent.charged is None and not mirror.lru.claim_spare(extent):
        mirror.release(extent)


def forget_all(mirror: Mirror) -> None:
    for extent in (mirror.derived or {}).values():
        mirror.release(extent)
    mirror.derived = None
