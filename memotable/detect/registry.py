"""The process's one connection to the kernel's write watch, and the regions that it covers."""

import functools
import logging
import os
from collections import deque
from collections.abc import Callable

from memotable.concurrency.fork import after_fork
from memotable.concurrency.locks import short_lock
from memotable.detect.base import DetectorLostError
from memotable.detect.reasons import PINNED
from memotable.detect.regions import Region
from memotable.detect.userfaultfd import KernelError, UnavailableError, Userfaultfd
from memotable.host import Array, Span
from memotable.host.mappings import backing
from memotable.host.memory import address_range, overlap
from memotable.host.ranges import RangeMap
from memotable.sizes import MiB

# Each region splits a mapping in three, and the kernel allows a process about 65,000 mappings.
# Every doubling in size raises the cap, so that small arrays cannot crowd out large ones.
MAX_REGIONS, _EXTRA_REGIONS_PER_DOUBLING = 5000, 200


def max_regions_for(span: Span) -> int:
    """The number of regions at which a new one of this size is refused."""
    return MAX_REGIONS + _EXTRA_REGIONS_PER_DOUBLING * ((span[1] - span[0]) // MiB).bit_length()


class WatchRegistry:
    def __init__(self) -> None:
        self.lock = short_lock()
        self.kernel: Userfaultfd | None = None
        self.cause: str | None = None  # Why `kernel` is None, once `start` has failed.
        self.regions: RangeMap[Region] = RangeMap()
        self._is_editing = False  # A finalizer that finds this set must leave `regions` alone.
        self.pinned: dict[int, Span] = {}  # memotable's own pins, by the id of their span.
        # Other code's pins were found at these addresses. Sampling could miss them the next time.
        self.foreign_pins: deque[int] = deque(maxlen=64)
        self.listeners: list[Callable[[Span], None]] = []  # `note_written` calls these.

    def start(self) -> Userfaultfd | None:
        """The kernel interface, opened and tested at first use."""
        if self.kernel is None and self.cause is None:
            with self.lock:
                if self.kernel is not None or self.cause is not None:
                    return self.kernel
                try:
                    if os.environ.get("MEMOTABLE_WATCH") == "0":
                        raise UnavailableError("MEMOTABLE_WATCH=0 has turned it off")
                    self.kernel = Userfaultfd()
                except UnavailableError as error:
                    self.cause = str(error)
            if self.cause is not None:
                message = "the write watch is unavailable, so changes are found by digests: %s"
                logging.getLogger("memotable").info(message, self.cause)
        return self.kernel

    def subscribe(self, watch: object, pages: Span, regions: list[Region]) -> None:
        """Append the regions that cover `pages` to `regions`, or raise DetectorLostError."""
        if (kernel := self.start()) is None:
            raise DetectorLostError("no write watch here")
        # Shared and file mappings register without complaint, and then miss others' writes.
        if (kind := backing(pages)) is None or not kind.anonymous:
            raise DetectorLostError("shared or file-backed memory")
        with self.lock:
            if self._is_editing:
                raise DetectorLostError("asked for during another call")
            try:
                self._is_editing = True
                for start, stop, region in self.regions.overlapping(pages):
                    # Its pages may have been unmapped, and the addresses given to a new mapping.
                    if region.lost or not kernel.is_registered(max(start, pages[0])):
                        self._remove(region, (start, stop), "its memory was unmapped")
                    else:
                        regions.append(region)
                        region.watches.add(watch)
                for gap in self.regions.gaps(pages):
                    regions.append(region := Region(kernel, gap))
                    region.watches.add(watch)
                    self._add(region)
            finally:
                self._is_editing = False
            if any(map(functools.partial(overlap, pages), list(self.pinned.values()))):
                raise DetectorLostError(PINNED)

    def _add(self, region: Region) -> None:
        if len(self.regions) >= max_regions_for(region.span):
            region.span = 0, 0
            raise DetectorLostError("too many watches")
        self.regions.put(region.span, region)
        try:
            region.kernel.register(region.span)
        except KernelError as error:
            # After EBUSY the pages are another watcher's, and must be neither scanned nor released.
            span, region.span = region.span, (0, 0)
            self._remove(region, span, reason := f"the kernel refused a watch ({error.strerror})")
            raise DetectorLostError(reason) from None

    def _remove(self, region: Region, span: Span, reason: str) -> None:
        region.close(reason)
        self.regions.replace(span)

    def prune(self, pages: Span) -> None:
        """Forget the regions over `pages` that have been closed."""
        with self.lock:
            found = [] if self._is_editing else self.regions.overlapping(pages)
            for start, stop, region in filter(lambda item: item[2].lost, found):
                self._remove(region, (start, stop), "closed")

    def note_pinned(self, span: Span) -> None:
        """End the watches on `span` before it is pinned: a device's writes cause no fault."""
        with self.lock:
            self.pinned[id(span)] = span
            for *_, region in self.regions.overlapping(span):
                region.lost = PINNED

    def note_unpinned(self, span: Span) -> None:
        """Undo `note_pinned`, given the very same `span` object. Safe to repeat."""
        with self.lock:
            self.pinned.pop(id(span), None)

    def note_written(self, a: Array) -> None:
        """Tell the tables that memotable downloads into `a`, which they may have cached."""
        for listener in self.listeners:
            listener(address_range(a))

    def reset_after_fork(self) -> None:
        # The descriptors still lead to the parent's pages, whose state a scan would erase.
        for *_, region in self.regions:
            region.lost, region.span = "the process has forked", (0, 0)
        self.regions.clear()
        self._is_editing = False
        if self.kernel is not None:
            self.kernel.close()
            self.kernel = None


registry = WatchRegistry()
after_fork(registry.reset_after_fork)
