"""A table's extents on one device, in order of use, and the room that they may take."""

import threading
import time
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from memotable.cache.counters import Counters
from memotable.cache.entry import Entry
from memotable.cache.extents import Extent
from memotable.cache.stats import Stats, snapshot
from memotable.concurrency.interrupts import atomic
from memotable.concurrency.locks import is_held_here, take
from memotable.concurrency.reaper import reaper
from memotable.cuda.context import Context
from memotable.cuda.device import Device, Resource
from memotable.errors import OutOfMemoryError
from memotable.memory import stages
from memotable.sizes import MiB, Size, format_size

if TYPE_CHECKING:
    from memotable.cache.giving_way import GivingWay

T = TypeVar("T")

# cuMemGetInfo takes as long as a small copy, so it is asked only after this many bytes.
_LOOK_EVERY = 16 * MiB
_ENTRY_TIMEOUT_S = 5.0
_TRIES = 64  # Other threads can take the room that one try has made.
_MAX_GHOSTS = 1 << 16
_UNBOUNDED = 1 << 63


class Table(Protocol):
    """What a DeviceLRU needs of the table that it belongs to."""

    lock: threading.RLock
    limit: Size | None
    caps: list[Callable[[Context], int | None]]
    resource: Resource | None

    def evict(self, extent: Extent) -> None: ...

    def forget_dead_contexts(self) -> None: ...


class ContendedError(OutOfMemoryError):
    """Two threads would wait for each other. This one must let go of its entry, and try again."""


class _Held(weakref.ref[Any]):
    """Queues itself when the last array over its extent has gone."""

    __slots__ = ("extent",)

    extent: Extent


def _first(order: Iterable[T]) -> T | None:
    """Unlike `next(iter(order))`, this leaves no gap in which a finalizer could change `order`."""
    for item in order:
        return item
    return None


class DeviceLRU:
    """The table's lock guards all of it.

    Plain LRU gets no hit from a cycle that does not quite fit. So the ranges that were last evicted
    are remembered as ghosts. One that comes back displaces the others only if it was used more
    recently than the oldest of them. Otherwise it stays out, or is the next to go if it is needed.
    """

    def __init__(self, device: Device, table: Table) -> None:
        self.device = device
        self.resource = table.resource
        self.counters = Counters()
        self.nbytes = 0
        self.extents_added = 0
        self.released_at = 0  # That count, when `release_hook_entries` last left nothing.
        self.giving_way: GivingWay | None = None
        self._table = table
        self._lock = table.lock
        # Each extent that is counted is in one of these three, and moves with no call in between.
        # The first two are in order of use, oldest first.
        self._cold: OrderedDict[Extent, None] = OrderedDict()
        self._warm: OrderedDict[Extent, None] = OrderedDict()
        self._held: dict[Extent, _Held] = {}  # These were found to have arrays over them.
        self._held_bytes = 0
        self._returned: deque[_Held] = deque()
        self._touched: set[Extent] = set()  # Only these can be in use without being held.
        self._waiting: set[Entry] = set()  # Their threads are waiting for other entries.
        self._ghosts: OrderedDict[int, tuple[float, int]] = OrderedDict()  # Last use and size.
        self._ghost_bytes = 0

    @property
    def limit(self) -> Size | None:
        return self._table.limit

    def stats(self) -> Stats:
        with self._lock:
            return snapshot(self.counters, self.nbytes, self.idle_bytes())

    # Order of use

    def touch(self, extent: Extent) -> None:
        """The caller holds the table's lock."""
        extent.last_use = time.monotonic()
        if extent in self._warm:
            self._warm.move_to_end(extent)
        elif extent in self._cold:
            del self._cold[extent]
            self._warm[extent] = None
        else:
            return
        self._touched.add(extent)

    def _hold_if_lent(self, extent: Extent) -> bool:
        """Take an extent with arrays over it out of the order, so that no search meets it again."""
        if (lease := extent.lease()) is None:
            return False
        held = _Held(lease, self._returned.append)
        held.extent = extent
        if extent.charged is not None and extent not in self._held:
            self._held[extent] = held
            self._held_bytes += extent.charged
            del (self._cold if extent in self._cold else self._warm)[extent]
        return True

    def _take_back_returned(self) -> None:
        while self._returned:
            self._take_back_next()

    def _take_back_next(self) -> None:
        if not self._returned:  # A finalizer or a handler has just emptied it.
            return
        held = self._returned[0]
        del self._returned[0]
        if (extent := held.extent) in self._held and self._held[extent] is held:
            del self._held[extent]
            self._held_bytes -= extent.charged or 0
            self._warm[extent] = None
            self._touched.add(extent)
            extent.last_use = time.monotonic()

    def _in_use_bytes(self) -> int:
        with self._lock:
            self._take_back_returned()
            busy = 0
            for extent in list(self._touched):
                if not self._hold_if_lent(extent) and extent.entry.is_busy_with(extent):
                    busy += extent.charged or 0
                else:
                    self._touched.discard(extent)
            # A set never shrinks by itself, and listing it takes as long as when it was largest.
            self._touched = {*self._touched}
            return self._held_bytes + busy

    def idle_bytes(self) -> int:
        with self._lock:
            in_use = self._in_use_bytes()
            return self.nbytes - in_use

    def _oldest_idle(self, or_cold: bool = True) -> Extent | None:
        with self._lock:
            self._take_back_returned()
            cold = self._first_idle(self._cold) if or_cold and self._cold else None
            return cold or self._first_idle(self._warm)

    def _first_idle(self, order: "OrderedDict[Extent, None]") -> Extent | None:
        for _ in range(len(order)):
            if (extent := _first(order)) is None:
                break
            if not self._hold_if_lent(extent):
                if not extent.entry.is_busy_with(extent):
                    return extent
                self.touch(extent)
        return None

    # Eviction, for the reclaim stages

    def oldest_use(self) -> float | None:
        extent = self._oldest_idle()
        return None if extent is None else extent.last_use

    def evict_oldest(self) -> int | None:
        extent = self._oldest_idle()
        return None if extent is None else self._evict(extent)

    def forget_lost(self) -> None:
        if self.giving_way is not None:
            self.giving_way.forget_lost()

    def extents(self) -> list[Extent]:
        """All but those that are known to have arrays over them."""
        with self._lock:
            self._take_back_returned()
            return [*self._cold, *self._warm]

    def evict_all(self, is_chosen: Callable[[Extent], bool]) -> bool:
        """Evict the chosen extents. False if some are in use, and so stay."""
        chosen = list(filter(is_chosen, self.extents()))
        for extent in chosen:
            self._evict(extent)
        return all(extent.charged is None for extent in chosen)

    def _evict(self, extent: Extent) -> int | None:
        entry, nbytes = extent.entry, 0
        if not take(entry.lock):
            time.sleep(0)  # Its holder is about to begin work, or to let go.
            # Under the table's lock, that holder may be waiting for this very thread.
            return 0 if reaper.may_wait_for_entry() else None
        try:
            idle = extent.lease() is None and not entry.is_busy_with(extent)
            if idle and extent.charged is not None:
                nbytes = extent.charged
                if extent.generation is None:
                    self._remember(extent, extent.last_use)
                self._table.evict(extent)
        finally:
            entry.lock.release()
        if entry.dropped:
            entry.dispose()
        return nbytes

    def forget_dead_contexts(self) -> None:
        self._table.forget_dead_contexts()

    def shrink(self, limit: int) -> int:
        """Evict idle extents until `limit` bytes are left, and return how many went."""
        count, excess = 0, self.nbytes - limit
        while excess > 0 and (nbytes := self.evict_oldest()) is not None:
            excess -= nbytes
            count += 1
        return count

    # Admission

    def _capacity(self) -> int:
        limit, total = self._table.limit, self.device.total
        return total // 2 if limit is None else limit.of(total)

    def cap(self, context: Context) -> int:
        """The lowest of the table's caps. They may call a library, so hold no short lock."""
        lowest = _UNBOUNDED
        for cap in self._table.caps:
            if (most := cap(context)) is not None and most < lowest:
                lowest = max(most, 0)
        return lowest

    def _room_under(self, cap: int) -> int:
        device, limit = self.device, self._table.limit
        if limit is None:
            room = device.total // 2 - device.entry_bytes
        else:
            room = limit.of(device.total) - self.nbytes
        return room if cap == _UNBOUNDED else min(room, cap - self.nbytes)

    def room(self, context: Context) -> int:
        """The bytes that would fit without any eviction."""
        return self._room_under(self.cap(context))

    def could_fit(self, context: Context, nbytes: int) -> bool:
        return nbytes <= min(self._capacity(), self.cap(context))

    def _remember(self, extent: Extent, last_use: float) -> None:
        with self._lock:
            key, nbytes = extent.entry.image.address + extent.start, extent.nbytes
            self._forget_ghost(key)
            self._ghosts[key] = last_use, nbytes
            self._ghost_bytes += nbytes
            self._forget_oldest_ghosts()

    def _forget_oldest_ghosts(self) -> None:
        while self._ghosts and (
            self._ghost_bytes > self._capacity() or len(self._ghosts) > _MAX_GHOSTS
        ):
            self._forget_ghost(_first(self._ghosts))

    def _forget_ghost(self, key: int | None) -> None:
        if key is not None and key in self._ghosts:
            self._ghost_bytes -= self._ghosts[key][1]
            del self._ghosts[key]

    def _may_displace(self, extent: Extent) -> bool:
        """Whether a new extent is likely to be used again sooner than the oldest one."""
        if (oldest := self._oldest_idle(or_cold=False)) is None:
            return True
        ghost = self._ghosts.get(extent.entry.image.address + extent.start)
        if ghost is None:  # A pass over one large array should not evict its own beginning.
            return oldest.entry is not extent.entry
        return ghost[0] > oldest.last_use

    def reserve(self, context: Context, extent: Extent, nbytes: int, needed: bool) -> bool:
        """Count `nbytes` for a new extent. One that is not `needed` may be turned away."""
        cap = self.cap(context) if self._table.caps else _UNBOUNDED
        warm = nbytes <= self._room_under(cap) or self._may_displace(extent)
        if not (warm or needed):
            self._remember(extent, time.monotonic())
            return False
        if needed and self.nbytes + nbytes > cap and self.shrink(cap - nbytes):
            reaper.drain()
        limit = _UNBOUNDED if needed else cap  # A cap evicts, but never makes a call fail.
        if self._table.limit is not None:
            limit = min(limit, self._capacity())
        elif nbytes > limit or not self._spare(context, nbytes, needed):
            return False
        if self._claim(extent, nbytes, limit, warm):
            return True
        collected = False
        for _ in range(_TRIES if nbytes <= limit else 0):
            if self._in_use_bytes() + nbytes <= limit:  # Otherwise evicting would be in vain.
                self.shrink(limit - nbytes)
            elif not needed:
                return False
            elif not collected:
                collected = True
                stages.collect()
                context.backend.sweep()
            elif self._await_others(extent.entry):
                collected = False
            elif self._in_use_bytes() + nbytes > limit:  # It is so even with nobody else at work.
                break
            if self._claim(extent, nbytes, limit, warm):
                reaper.drain()  # What was evicted should be free before more is taken.
                return True
        if not needed:
            return False
        cause = (
            f"the table's limit is {format_size(limit)}, and it holds {format_size(self.nbytes)}"
        )
        raise stages.out_of_memory(context, nbytes, cause)

    def claim_spare(self, extent: Extent) -> bool:
        """Count a new extent, as the next to go, if it fits without any eviction."""
        cap, nbytes = self.cap(extent.entry.context), extent.nbytes
        with self._lock:
            return nbytes <= self._room_under(cap) and self._claim(extent, nbytes, cap, False)

    def _claim(self, extent: Extent, nbytes: int, limit: int, warm: bool) -> bool:
        with self._lock:
            if self.nbytes + nbytes > limit:
                return False
            if not extent.entry.dropped:
                extent.charged = nbytes
                self.extents_added += 1
                self.counters.held = self.nbytes = self.nbytes + nbytes
                self.device.entry_bytes += nbytes
                (self._warm if warm else self._cold)[extent] = None
                self._touched.add(extent)
            return True

    def _charge(self, extent: Extent, nbytes: int) -> None:
        if (before := extent.charged) is not None:
            extent.charged = nbytes
            self.counters.held = self.nbytes = self.nbytes + nbytes - before
            self.device.entry_bytes += nbytes - before
            if extent in self._held:
                self._held_bytes += nbytes - before

    def exchange(self, old: Iterable[Extent], new: Extent) -> None:
        """Pass the room of `old` to `new`, in one step so that no other thread can take it."""
        with self._lock:
            for extent in old:
                self.unclaim(extent)
            self._charge(new, new.nbytes)

    def unclaim(self, extent: Extent) -> None:
        """This is safe to repeat."""
        with self._lock:
            self._charge(extent, 0)
            extent.charged = None
            if extent in self._warm:
                del self._warm[extent]
            elif extent in self._cold:
                del self._cold[extent]
            elif extent in self._held:
                del self._held[extent]
            self._touched.discard(extent)

    def _await_others(self, own: Entry) -> bool:
        """Wait for the entries that other threads are working on. They may be idle afterwards."""
        entries = {extent.entry for extent in list(self._touched)} - {own}
        try:
            self._waiting.add(own)
            return self._await_each(entries, own)
        finally:
            self._waiting.discard(own)

    def _await_each(self, entries: set[Entry], own: Entry) -> bool:
        return reaper.may_wait_for_entry() and any(self._await(m, own) for m in entries)

    def _await(self, entry: Entry, own: Entry) -> bool:
        if entry.busy_range is None or is_held_here(entry.lock):
            return False
        if entry in self._waiting and own.nbytes:
            raise ContendedError("another thread is waiting for room too")
        if not atomic(entry.lock.acquire, True, _ENTRY_TIMEOUT_S):
            return False
        entry.lock.release()
        if entry.dropped:
            entry.dispose()
        return True

    def _spare(self, context: Context, nbytes: int, needed: bool) -> bool:
        """With no limit, idle extents get half the device at most, and leave a tenth of it free."""
        device, half = self.device, self.device.total // 2
        if nbytes > half and not needed:
            return False
        if nbytes > device.total:  # Evicting would be in vain.
            return True
        if device.entry_bytes + nbytes > half:
            peers = self._peers()
            excess = sum(cache.idle_bytes() for cache in peers) + nbytes - half
            if stages.evict(peers, excess):
                reaper.drain()
        device.unchecked_bytes += nbytes
        if device.unchecked_bytes < min(_LOOK_EVERY, device.total // 1024):
            return True
        if (shortfall := self.shortfall(context, nbytes)) > 0:
            stages.trim(context)  # As in the reclaim stages, pools go before extents.
            stages.trim_foreign(context)
            if stages.evict(self._peers(), shortfall := self.shortfall(context, nbytes)):
                reaper.drain()
                stages.trim(context)
                shortfall = self.shortfall(context, nbytes)
        if shortfall <= 0:
            device.unchecked_bytes = 0
        return shortfall <= 0 or needed

    def _peers(self) -> "list[DeviceLRU]":
        """A table with a limit has been given its room, and yields only to a failed allocation."""
        return [c for c in self.device.caches if isinstance(c, DeviceLRU) and c.limit is None]

    def shortfall(self, context: Context, nbytes: int) -> int:
        """How much of the device's last tenth a new extent would take."""
        device = self.device
        missing = device.total // 10 + nbytes - device.note_free(context.driver.mem_info()[0])
        # Other libraries can take what is idle in our pools, and soon what is pending.
        if missing > 0:
            missing -= device.pool.idle_bytes if device.pool is not None else 0
            missing -= sum(block.nbytes for block in list(device.pending))
        return missing
