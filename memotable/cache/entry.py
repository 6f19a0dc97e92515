"""An entry: the parts of one image of a host buffer that are on the device, in one context.

An image is a dense run of bytes that can be read from the buffer: see `host/image.py`. For an array
and its slices it is simply the bytes of the whole array.

Its life

    NEW ---(the first upload or insert ends)---> LIVE
     |                                            |
     +-----------------> DROPPED <----------------+

`Store.add` makes it NEW. Calls can find it from then on, but users' counts and reports leave it
out. `Store.drop` makes it DROPPED, for good: its owner has died, it was evicted or discarded, or a
call failed half way. A call that finds it DROPPED starts over with a new entry.

Its locks

- `Entry.lock` guards the extents and the monitor, and is held across a check or an upload.
- The table's lock guards `state`, `written` and the byte counts. It is never held for long.

Dropping never waits for `Entry.lock`, since it can happen in a finalizer on any thread. So whoever
releases that lock looks at `state` next, and calls `dispose` on a DROPPED entry.

Who may touch it

Only `hits.hit`, `Store.work_on` and the methods here take the lock. It is reentrant, so it does not
keep out a finalizer or a signal handler on the holder's own thread. `busy_range` does: while it is
set, no other call may use the entry, and no extent over that range may be evicted.
"""

import enum
import time
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Protocol, TypeVar

from memotable.cache.stats import Site
from memotable.concurrency.interrupts import atomic
from memotable.concurrency.locks import is_held_here, new_lock, take
from memotable.cuda.context import Context
from memotable.detect.monitor import Monitor
from memotable.host import Span
from memotable.host.image import Image
from memotable.host.layout import Layout
from memotable.host.memory import overlap
from memotable.host.ranges import RangeMap, RangeSet
from memotable.memory.allocation import Allocation
from memotable.memory.block import Block, nobody

T = TypeVar("T")

EVERYTHING: Span = (0, 1 << 64)
_MAX_WRITTEN_RANGES = 32  # More ranges than this in `Entry.written` are merged into one.


class EntryState(enum.Enum):
    NEW = enum.auto()
    LIVE = enum.auto()
    DROPPED = enum.auto()


NEW, LIVE, DROPPED = EntryState  # A global is quicker to reach than a member.


class Loan:
    """The cells of an extent that others may have written to. A cell is 64 KiB: see loans.py."""

    __slots__ = ("baseline_ptr", "cells", "is_permanent", "latest_ptr")

    def __init__(self, is_permanent: bool) -> None:
        self.cells = RangeSet()  # Cell numbers, counted from the extent's start.
        # True for inserted memory, which the user's own array can still reach.
        self.is_permanent = is_permanent
        # Host addresses of the cells' fingerprints: as they were lent, and at the latest check.
        # Both are 0 if the driver can take no fingerprints.
        self.baseline_ptr = self.latest_ptr = 0


class Extent:
    """One allocation of an entry, and the unit of eviction.

    The entry's lock guards it, but the table's guards `charged` and `last_use`.
    """

    __slots__ = (
        "allocation",
        "charged",
        "entry",
        "generation",
        "last_use",
        "loan",
        "start",
        "stop",
        "windows",
    )

    allocation: Allocation

    def __init__(self, entry: "Entry", span: Span) -> None:
        self.entry = entry
        self.start, self.stop = span  # The allocation holds this range of the image.
        self.charged: int | None = None  # Bytes counted against the limit, or None if not counted.
        # For a derived result, the monitor's generation that it was made from. Otherwise None.
        self.generation: int | None = None
        self.last_use = time.monotonic()
        self.loan: Loan | None = None
        # Each window's lease, by the range that it covers. None if no part has been lent alone.
        self.windows: dict[Span, weakref.ref[Any]] | None = None

    @property
    def nbytes(self) -> int:
        return self.stop - self.start

    @property
    def base(self) -> int:
        """Adding an offset in the image to this gives its device address."""
        return self.allocation.ptr - self.start

    @property
    def block(self) -> Block | None:
        """The extent's block, or None until it has been allocated."""
        return self.allocation.block if hasattr(self, "allocation") else None

    @property
    def in_use(self) -> bool:
        return self.lease() is not None or self.entry.is_busy_with(self)

    @property
    def lost(self) -> bool:
        return hasattr(self, "allocation") and self.allocation.lost

    def growth_over(self, replaced: "set[Extent]") -> int:
        """The bytes that the table grows by when this extent takes the place of `replaced`."""
        return max(self.nbytes - sum([old.charged or 0 for old in replaced]), 0)

    def lease(self) -> object:
        """The object that the extent's arrays keep alive, or None if there are no arrays."""
        return self.allocation.lease() if hasattr(self, "allocation") else None

    def retire(self) -> None:
        if hasattr(self, "allocation"):
            self.allocation.retire()


class Budget(Protocol):
    """Whoever counts an entry's extents against a limit: see lru.py."""

    def unclaim(self, extent: Extent) -> None: ...

    def exchange(self, old: Iterable[Extent], new: Extent) -> None: ...


class Entry:
    __slots__ = (
        "budget",
        "busy_range",
        "context",
        "created_at",
        "derived",
        "extents",
        "float_errors",
        "has_unchecked_copies",
        "hits",
        "image",
        "is_explicit",
        "layout",
        "lock",
        "monitor",
        "owned",
        "owner",
        "site",
        "state",
        "was_hit",
        "written",
    )

    def __init__(
        self, context: Context, image: Image, monitor: Monitor, budget: Budget, layout: Layout
    ) -> None:
        self.context = context
        self.image = image
        self.budget = budget
        self.owner: Callable[[], object] = nobody
        self.monitor = monitor
        self.lock = new_lock()
        self.state = NEW
        # None unless a call is working on the entry. The extents over this range must not be
        # evicted, not even by a finalizer on the thread that holds the lock.
        self.busy_range: Span | None = None
        # Which extent serves each range. A newer extent can take over a part of an older one.
        self.extents: RangeMap[Extent] = RangeMap()
        self.owned: dict[Extent, None] = {}  # All its extents, with those of derived results.
        self.derived: dict[Hashable, Extent] | None = None  # See derived.py.
        # Host addresses that memotable has written since the last check.
        self.written: tuple[Span, ...] = ()
        # True once validate="trust" has copied lent bytes unchecked: see `loans.check_source`.
        self.has_unchecked_copies = False
        self.float_errors: frozenset[str] = frozenset()  # The floating-point errors of its casts.
        self.is_explicit = False  # An explicit call has used it, so it does not expire.
        # The rest is for reports.
        self.layout = layout  # The last upload's layout.
        self.site: Site = None
        self.was_hit = False  # The last upload has been hit.
        self.hits = 0
        self.created_at = time.monotonic()

    @property
    def nbytes(self) -> int:
        return sum([extent.charged or 0 for extent in list(self.owned)])

    def forget_owner(self) -> None:
        self.owner = nobody

    def set_busy(self, span: Span = EVERYTHING) -> None:
        """With the lock: mark the entry as being worked on, and protect `span` from eviction."""
        self.busy_range = span

    def is_busy_with(self, extent: Extent) -> bool:
        """Whether a call relies on `extent` now. Seen from other threads, it relies on them all."""
        if (span := self.busy_range) is None:
            return False
        if span is EVERYTHING or not is_held_here(self.lock):
            return True
        if extent.generation is not None:
            return extent.block is None
        return overlap(span, (extent.start, extent.stop))

    def note_written(self, addresses: Span) -> None:
        """With the table's lock: note that memotable wrote host memory. Even "trust" resends it."""
        written = (*self.written, addresses)
        if len(written) > _MAX_WRITTEN_RANGES:
            written = ((min(written)[0], max(stop for _, stop in written)),)
        self.written = written

    def remove(self, extent: Extent) -> None:
        """With the lock: give up an extent, and so the ranges that it serves."""
        for span in self.served_by(extent):
            self.monitor.invalidate(span)
            self.extents.replace(span)
        self.release(extent)

    def served_by(self, extent: Extent) -> list[Span]:
        """The ranges of `extent` that no newer extent has taken over."""
        items = self.extents.overlapping((extent.start, extent.stop))
        return [(start, stop) for start, stop, server in items if server is extent]

    def replaced_by(self, span: Span) -> set[Extent]:
        """The extents that a new one for `span` would leave with nothing to serve."""
        served = {extent: self.served_by(extent) for *_, extent in self.extents.overlapping(span)}
        return {
            e for e, parts in served.items() if span[0] <= parts[0][0] < parts[-1][1] <= span[1]
        }

    def install(self, extent: Extent, replaced: set[Extent]) -> None:
        """With the lock: have a new extent serve its range, in place of those that it replaces."""
        self.extents.put((extent.start, extent.stop), extent)
        if replaced:
            self.budget.exchange(replaced, extent)
            for old in replaced:
                self.release(old)

    def release(self, extent: Extent) -> None:
        """With the lock: give up an extent that serves no range."""
        self.budget.unclaim(extent)
        extent.retire()
        self.owned.pop(extent, None)

    def if_unlocked(self, job: Callable[[], T]) -> T | None:
        """Run `job` with the lock, or return None at once if another thread has that."""
        if not take(self.lock):
            return None
        try:
            return job()
        finally:
            self.lock.release()
            if self.state is DROPPED:
                self.dispose()

    def wait_until_unlocked(self, seconds: float) -> bool:
        if not atomic(self.lock.acquire, True, seconds):
            return False
        self.lock.release()
        if self.state is DROPPED:
            self.dispose()
        return True

    def dispose(self) -> bool:
        """Release the memory and the watch. Return False if a call is at work: it will do this."""
        if not take(self.lock):
            return False
        try:
            if self.busy_range is not None:
                return False
            self.monitor.close()
            self.extents.clear()
            self.derived = None
            for extent in list(self.owned):
                self.release(extent)
            return True
        finally:
            self.lock.release()
