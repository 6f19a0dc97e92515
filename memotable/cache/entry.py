"""An entry: the parts of one image of a host buffer that are on the device."""

import time
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

from memotable.cache.extents import Extent
from memotable.cache.stats import Site
from memotable.concurrency.locks import is_held_here, new_lock, take
from memotable.cuda.context import Context
from memotable.detect.monitor import Monitor
from memotable.host import Span
from memotable.host.image import Image
from memotable.host.layout import Layout
from memotable.host.memory import overlap
from memotable.host.ranges import RangeMap

if TYPE_CHECKING:
    from memotable.cache.lru import DeviceLRU

EVERYTHING: Span = (0, 1 << 64)
_MAX_WRITES = 32


def _nobody() -> None:
    return None


class Entry:
    """What users know as an entry.

    `lock` is held across a check or an upload, and guards the extents and the monitor. Removal
    never waits for it: whoever holds it last disposes of an entry that has been dropped.
    """

    __slots__ = (
        "born",
        "busy_range",
        "context",
        "derived",
        "dropped",
        "extents",
        "float_errors",
        "hits",
        "image",
        "is_explicit",
        "layout",
        "lock",
        "lru",
        "monitor",
        "owned",
        "owner",
        "site",
        "unchecked",
        "useful",
        "written",
    )

    def __init__(
        self, context: Context, image: Image, monitor: Monitor, lru: "DeviceLRU", layout: Layout
    ) -> None:
        self.context = context
        self.image = image
        self.lru = lru
        self.owner: Callable[[], object] = _nobody
        self.monitor = monitor
        self.lock = new_lock()
        self.dropped = False  # It has left the table.
        # None while nobody is at work. Otherwise the extents over this range must not be evicted,
        # not even by a finalizer on the thread that holds the lock.
        self.busy_range: Span | None = None
        # Which extent serves each range. A newer extent can take over a part of an older one.
        self.extents: RangeMap[Extent] = RangeMap()
        self.owned: dict[Extent, None] = {}  # All that the budget counts for this entry.
        self.derived: dict[Hashable, Extent] | None = None  # See derived.py.
        self.written: tuple[Span, ...] = ()  # We wrote these addresses. The table's lock guards it.
        self.unchecked = False  # Under trust, lent bytes have been copied within it: see loans.py.
        self.float_errors: frozenset[str] = frozenset()  # Its casts have met these.
        self.is_explicit = False  # An explicit call has used it, so it does not expire.
        # The rest is for reports.
        self.layout = layout  # That of the last upload, as is `site`.
        self.site: Site = None
        self.useful = False  # The last upload has been hit.
        self.hits = 0
        self.born = time.monotonic()

    @property
    def nbytes(self) -> int:
        return sum([extent.charged or 0 for extent in list(self.owned)])

    def forget_owner(self) -> None:
        self.owner = _nobody

    def set_busy(self, span: Span = EVERYTHING) -> None:
        """With the lock: say that work is going on, and which range it must be able to rely on."""
        self.busy_range = span

    def is_busy_with(self, extent: Extent) -> bool:
        """To any thread but the one at work, an entry is busy with all its extents."""
        if (span := self.busy_range) is None:
            return False
        if span is EVERYTHING or not is_held_here(self.lock):
            return True
        if extent.generation is not None:
            return extent.block is None
        return overlap(span, (extent.start, extent.stop))

    def note_written(self, addresses: Span) -> None:
        """With the table's lock: memotable has written host memory, so even trust must look."""
        written = (*self.written, addresses)
        if len(written) > _MAX_WRITES:
            written = ((min(written)[0], max(stop for _, stop in written)),)
        self.written = written

    def remove(self, extent: Extent) -> None:
        """With the lock: give up an extent, and so the ranges that it serves."""
        for span in self.served_by(extent):
            self.monitor.invalidate(span)
            self.extents.replace(span)
        self.release(extent)

    def served_by(self, extent: Extent) -> list[Span]:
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
            self.lru.exchange(replaced, extent)
            for old in replaced:
                self.release(old)

    def release(self, extent: Extent) -> None:
        """With the lock: give up an extent that serves no range."""
        self.lru.unclaim(extent)
        extent.retire()
        self.owned.pop(extent, None)

    def dispose(self) -> bool:
        """Let the memory and the watch go. False if someone is at work, who calls this again."""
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
