"""A table's extents on one device, in order of use, and the room that they may take."""

import threading
import time
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeVar

from memotable.cache.counters import Counters
from memotable.cache.entry import DROPPED, Entry, Extent
from memotable.cache.stats import Stats, snapshot
from memotable.concurrency.locks import Rank, may_wait_for
from memotable.cuda.context import Context
from memotable.cuda.device import Device
from memotable.cuda.resource import Resource
from memotable.sizes import Size

T = TypeVar("T")

_MAX_GHOSTS = 1 << 16
UNBOUNDED = 1 << 63


class Table(Protocol):
    """What a DeviceLRU needs of the table that it belongs to."""

    lock: threading.RLock
    limit: Size | None
    caps: list[Callable[[Context], int | None]]
    resource: Resource | None

    def evict(self, extent: Extent) -> None: ...

    def forget_dead_contexts(self) -> None: ...


class _LeaseRef(weakref.ref[Any]):
    """Queues itself when the last array over its extent has gone."""

    __slots__ = ("extent",)

    extent: Extent


def _first(order: Iterable[T]) -> T | None:
    """Unlike `next(iter(order))`, this leaves no gap in which a finalizer could change `order`."""
    for item in order:
        return item
    return None


class DeviceLRU:
    """One table's extents on one device, in order of eviction. The table's lock guards it.

    Plain LRU gets no hit from a cycle that does not quite fit. So the addresses of recently evicted
    ranges are remembered, as *ghosts*. A range that comes back displaces others only if it was used
    more recently than the oldest of them. Otherwise it stays out, or if the call needs it, it goes
    in as *cold*. Cold extents are evicted before *warm* ones, and a hit makes an extent warm.
    """

    def __init__(self, device: Device, table: Table) -> None:
        self.device = device
        self.resource = table.resource
        self.counters = Counters()
        self.nbytes = 0
        self.extents_added = 0
        # `extents_added` when `release_hook_entries` last succeeded.
        self.added_at_last_release = 0
        self.forget_lost: Callable[[], None] = lambda: None  # `GivingWay` replaces this.
        self.table = table
        self._lock = table.lock
        # Each extent that is counted is in one of these three, and moves with no call in between.
        # The first two are in order of use, oldest first.
        self._cold: OrderedDict[Extent, None] = OrderedDict()
        self._warm: OrderedDict[Extent, None] = OrderedDict()
        self._lent: dict[Extent, _LeaseRef] = {}  # These were found to have arrays over them.
        self._lent_bytes = 0
        self._returned: deque[_LeaseRef] = deque()
        # Recently used. Any extent in use is here or in `_lent`.
        self._recently_used: set[Extent] = set()
        self.waiting: set[Entry] = set()  # Their threads are waiting for other entries.
        self._ghosts: OrderedDict[int, tuple[float, int]] = OrderedDict()  # Last use and size.
        self._ghost_bytes = 0

    @property
    def limit(self) -> Size | None:
        return self.table.limit

    def stats(self) -> Stats:
        with self._lock:
            return snapshot(self.counters, self.nbytes, self.idle_bytes())

    # Order of use

    def touch(self, extent: Extent) -> None:
        """With the table's lock: make `extent` the most recently used."""
        extent.last_use = time.monotonic()
        if extent in self._warm:
            self._warm.move_to_end(extent)
        elif extent in self._cold:
            del self._cold[extent]
            self._warm[extent] = None
        else:
            return
        self._recently_used.add(extent)

    def _set_aside_if_lent(self, extent: Extent) -> bool:
        """Move an extent that has arrays over it to `_lent`, where searches do not meet it.

        A miss then need not walk over everything that the program holds.
        """
        if (lease := extent.lease()) is None:
            return False
        held = _LeaseRef(lease, self._returned.append)
        held.extent = extent
        if extent.charged is not None and extent not in self._lent:
            self._lent[extent] = held
            self._lent_bytes += extent.charged
            del (self._cold if extent in self._cold else self._warm)[extent]
        return True

    def _take_back_returned(self) -> None:
        while self._returned:
            self._take_back_next()

    def _take_back_next(self) -> None:
        if not self._returned:  # A finalizer or a signal handler has just emptied the queue.
            return
        held = self._returned[0]
        del self._returned[0]
        if (extent := held.extent) in self._lent and self._lent[extent] is held:
            del self._lent[extent]
            self._lent_bytes -= extent.charged or 0
            self._warm[extent] = None
            self._recently_used.add(extent)
            extent.last_use = time.monotonic()

    def in_use_bytes(self) -> int:
        with self._lock:
            self._take_back_returned()
            busy = 0
            for extent in list(self._recently_used):
                if not self._set_aside_if_lent(extent) and extent.entry.is_busy_with(extent):
                    busy += extent.charged or 0
                else:
                    self._recently_used.discard(extent)
            # A set never shrinks by itself, and listing it takes as long as when it was largest.
            self._recently_used = {*self._recently_used}
            return self._lent_bytes + busy

    def recent_entries(self) -> set[Entry]:
        """The recently used entries, which include all that some thread is working on."""
        return {extent.entry for extent in list(self._recently_used)}

    def idle_bytes(self) -> int:
        with self._lock:
            in_use = self.in_use_bytes()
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
            if not self._set_aside_if_lent(extent):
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

    def extents(self) -> list[Extent]:
        """The charged extents, except those that are known to have arrays over them."""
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
        """Evict an idle extent and return its bytes, or None if this thread cannot evict now."""
        nbytes = extent.entry.if_unlocked(lambda: self._evict_if_idle(extent))
        if nbytes is None:
            time.sleep(0)  # The lock's holder is about to begin work, or to let go.
            # Under the table's lock, that holder may be waiting for this very thread.
            return 0 if may_wait_for(Rank.ENTRY) else None
        return nbytes

    def _evict_if_idle(self, extent: Extent) -> int:
        if extent.in_use or (nbytes := extent.charged) is None:
            return 0
        if extent.generation is None:
            self.remember_ghost(extent, extent.last_use)
        self.table.evict(extent)
        return nbytes

    def forget_dead_contexts(self) -> None:
        self.table.forget_dead_contexts()

    def shrink(self, limit: int) -> int:
        """Evict idle extents until `limit` bytes are left, and return how many extents went."""
        count, excess = 0, self.nbytes - limit
        while excess > 0 and (nbytes := self.evict_oldest()) is not None:
            excess -= nbytes
            count += 1
        return count

    # Room

    def capacity(self) -> int:
        limit, total = self.table.limit, self.device.total
        return total // 2 if limit is None else limit.of(total)

    def cap(self, context: Context) -> int:
        """The lowest of the table's caps. They may call a library, so hold no `Rank.SHORT` lock."""
        lowest = UNBOUNDED
        for cap in self.table.caps:
            if (most := cap(context)) is not None and most < lowest:
                lowest = max(most, 0)
        return lowest

    def room_under(self, cap: int) -> int:
        device, limit = self.device, self.table.limit
        if limit is None:
            room = device.total // 2 - device.entry_bytes
        else:
            room = limit.of(device.total) - self.nbytes
        return room if cap == UNBOUNDED else min(room, cap - self.nbytes)

    def room(self, context: Context) -> int:
        """The bytes that would fit without any eviction."""
        return self.room_under(self.cap(context))

    def could_fit(self, context: Context, nbytes: int) -> bool:
        return nbytes <= min(self.capacity(), self.cap(context))

    def remember_ghost(self, extent: Extent, last_use: float) -> None:
        with self._lock:
            key, nbytes = extent.entry.image.address + extent.start, extent.nbytes
            self._forget_ghost(key)
            self._ghosts[key] = last_use, nbytes
            self._ghost_bytes += nbytes
            self._forget_oldest_ghosts()

    def _forget_oldest_ghosts(self) -> None:
        while self._ghosts and (
            self._ghost_bytes > self.capacity() or len(self._ghosts) > _MAX_GHOSTS
        ):
            self._forget_ghost(_first(self._ghosts))

    def _forget_ghost(self, key: int | None) -> None:
        if key is not None and key in self._ghosts:
            self._ghost_bytes -= self._ghosts[key][1]
            del self._ghosts[key]

    def may_displace(self, extent: Extent) -> bool:
        """Whether a new extent is likely to be used again sooner than the oldest one."""
        if (oldest := self._oldest_idle(or_cold=False)) is None:
            return True
        ghost = self._ghosts.get(extent.entry.image.address + extent.start)
        if ghost is None:  # A pass over one large array should not evict its own beginning.
            return oldest.entry is not extent.entry
        return ghost[0] > oldest.last_use

    def claim_spare(self, extent: Extent) -> bool:
        """Count a new extent, as the next to go, if it fits without any eviction."""
        cap, nbytes = self.cap(extent.entry.context), extent.nbytes
        with self._lock:
            return nbytes <= self.room_under(cap) and self.claim(extent, nbytes, cap, False)

    def claim(self, extent: Extent, nbytes: int, limit: int, warm: bool) -> bool:
        """Charge `nbytes` for a new extent, and return False if that would exceed `limit`."""
        with self._lock:
            if self.nbytes + nbytes > limit:
                return False
            if extent.entry.state is not DROPPED:
                extent.charged = nbytes
                self.extents_added += 1
                self.counters.held = self.nbytes = self.nbytes + nbytes
                self.device.entry_bytes += nbytes
                (self._warm if warm else self._cold)[extent] = None
                self._recently_used.add(extent)
            return True

    def _charge(self, extent: Extent, nbytes: int) -> None:
        if (before := extent.charged) is not None:
            extent.charged = nbytes
            self.counters.held = self.nbytes = self.nbytes + nbytes - before
            self.device.entry_bytes += nbytes - before
            if extent in self._lent:
                self._lent_bytes += nbytes - before

    def exchange(self, old: Iterable[Extent], new: Extent) -> None:
        """Pass the room of `old` to `new`, in one step so that no other thread can take it."""
        with self._lock:
            for extent in old:
                self.unclaim(extent)
            self._charge(new, new.nbytes)

    def unclaim(self, extent: Extent) -> None:
        """Stop counting `extent`. This is safe to repeat."""
        with self._lock:
            self._charge(extent, 0)
            extent.charged = None
            if extent in self._warm:
                del self._warm[extent]
            elif extent in self._cold:
                del self._cold[extent]
            elif extent in self._lent:
                del self._lent[extent]
            self._recently_used.discard(extent)
