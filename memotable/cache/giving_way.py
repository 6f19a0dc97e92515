"""How the idle entries of a table with `gives_way` make room for others.

Most allocators have no retry that Python can reach. So the entries' memory is listed with the
interposer, which frees it for any allocator in this process. The daemon thread does the rest: it
drops the extents that were freed so, evicts the hook's unused entries, and polls the device's free
memory, since other processes' allocations cannot be seen. Without the extension nothing is listed,
and the daemon still does its part.
"""

import time

from memotable.cache.admission import shortfall
from memotable.cache.entry import Extent
from memotable.cache.lru import DeviceLRU
from memotable.concurrency.cleanup import warn_from_cleanup
from memotable.concurrency.interrupts import ignoring
from memotable.concurrency.reaper import reaper
from memotable.cuda.context import Backend, Context
from memotable.cuda.driver import Stream
from memotable.cuda.resource import Resource
from memotable.errors import BackendError, OutOfMemoryError
from memotable.memory import allocator, reclaim_stages
from memotable.memory.allocation import Allocation
from memotable.memory.idle import IdleAllocation
from memotable.memory.resources.sources import DefaultPool

_PERIOD_S = 0.25  # The daemon looks this often, for as long as the table holds anything.
_EXPIRY_S = 10.0  # An extent that only the hook has used goes after this long unused.
# When less than the first share of the device is free, entries go until the second is.
_MIN_FREE_SHARE, _TARGET_FREE_SHARE = 1 / 20, 1 / 10


class GivingWay:
    """The reaper's periodic task for one table in one primary context."""

    def __init__(self, context: Context, lru: DeviceLRU) -> None:
        self.context = context
        self._lru = lru
        self._due = time.monotonic() + _PERIOD_S
        self._known_freed_bytes = 0  # The interposer's total when `forget_lost` last caught up.

    def allocate(
        self, resource: Resource, nbytes: int, stream: Stream, needed: bool, lendable: bool
    ) -> Allocation:
        """Allocate a new extent. A `lendable` one is listed only once its arrays are gone."""
        context, lru = self.context, self._lru
        if not reaper.is_postponed(self):
            reaper.submit(self)
        # For a table with no limit, `admission.reserve` has made this check.
        if not needed and lru.limit is not None and shortfall(lru, context, nbytes) > 0:
            raise OutOfMemoryError("a new entry would leave less than a tenth of the device free")
        if not (nbytes and isinstance(resource, DefaultPool) and context.driver.can_list_idle()):
            return allocator.allocate(context, resource, nbytes, stream, needed)
        on = stream if lendable else context.stream
        allocation = allocator.allocate_as(IdleAllocation, context, resource, nbytes, on, needed)
        try:
            allocation.register(resource.handle(context), is_listed=not lendable)
        except BaseException:
            allocation.retire()  # Otherwise the memory would last as long as the traceback.
            raise
        return allocation

    def forget_lost(self) -> None:
        """Evict the extents that the interposer has freed.

        The table counts them until a call uses one or this runs: in each round of the daemon, and
        for a report, `stats` or `reclaim`.
        """
        freed = self.context.driver.idle_freed_bytes(self.context.device.ordinal)
        if freed != self._known_freed_bytes and self._lru.evict_all(lambda extent: extent.lost):
            self._known_freed_bytes = freed

    def look(self) -> None:
        """One round: evict lost and expired extents, and more if the device is nearly full.

        The context must be current, in relaxed capture mode.
        """
        self.forget_lost()
        lru, device, deadline = self._lru, self.context.device, time.monotonic() - _EXPIRY_S
        before = lru.nbytes
        lru.evict_all(lambda extent: extent.last_use < deadline and not extent.entry.is_explicit)
        for extent in lru.extents():
            self._relist(extent)
        if lru.nbytes < before or self._free_bytes() < device.total * _MIN_FREE_SHARE:
            _empty_pool(self.context)
            if (free := self._free_bytes()) < device.total * _MIN_FREE_SHARE:
                reclaim_stages.evict([lru], device.total * _TARGET_FREE_SHARE - free)
                _empty_pool(self.context)

    def _free_bytes(self) -> int:
        return self.context.driver.mem_info()[0]

    def _relist(self, extent: Extent) -> None:
        allocation, entry = getattr(extent, "allocation", None), extent.entry
        if not isinstance(allocation, IdleAllocation) or allocation.is_listed:
            return

        def relist() -> None:
            if entry.busy_range is None and extent.charged is not None:
                allocation.relist()

        if entry.context is self.context:
            entry.if_unlocked(relist)

    def advance(self) -> bool:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _PERIOD_S
            self.look()
        if self._lru.nbytes:
            reaper.postpone(self, self._due)
        return True

    def abandon(self, error: Exception | None) -> None:
        if error is not None:
            warn_from_cleanup(f"the look at the device's free memory failed: {error!r}")


def release_hook_entries(backend: Backend, lru: DeviceLRU) -> None:
    """Give the driver the memory of the entries on one device that only the hook has used."""
    if (added := lru.extents_added) == lru.added_at_last_release:
        return
    with ignoring(BackendError):  # The program's own calls will report a broken context.
        if _release_on_device(backend, lru):
            lru.added_at_last_release = added


def _release_on_device(backend: Backend, lru: DeviceLRU) -> bool:
    contexts = [c for c in list(backend.contexts.values()) if c.device is lru.device]
    released = [_release_in(c, lru) for c in contexts if c.check_alive()]
    return all(released)


def _release_in(context: Context, lru: DeviceLRU) -> bool:
    """Release one context's part. Return False if some of it is in use, and so stays."""

    def is_hook_only(extent: Extent) -> bool:
        return extent.entry.context is context and not extent.entry.is_explicit

    reaper.exclusively(lru.evict_all, is_hook_only)  # The daemon then has no entry's lock.
    reaper.drain()
    reclaim_stages.wait_for_pending(context.device)
    with context:
        _empty_pool(context)
    return not any(map(is_hook_only, lru.extents()))


def _empty_pool(context: Context) -> None:
    reaper.drain()
    if context.primary and context.device.pool is not None:
        context.device.pool.trim()
