"""Finding changes by asking the kernel which pages were written."""

import os
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from memotable.cuda.driver import Driver
from memotable.detect.base import Detector, DetectorLostError
from memotable.detect.direct_io import why_writes_may_be_unseen
from memotable.detect.reasons import PINNED
from memotable.detect.regions import Region
from memotable.detect.registry import registry
from memotable.detect.userfaultfd import KernelError
from memotable.host import Span
from memotable.host.image import Image
from memotable.host.memory import HUGE_PAGE, PAGE
from memotable.host.ranges import RangeSet, clip, round_out
from memotable.sizes import MiB

# A watch also slows writes to the gaps between a view's elements. So a view is not watched if it
# spans more than this many times its own bytes.
_MAX_SPARSITY = 64
_MIN_BACKGROUND_SEARCH_BYTES = 16 * MiB  # From this size, the search for pins overlaps the upload.
_SCAN_FAILED = "the kernel refused a scan"

Scans: TypeAlias = list[tuple[Region, tuple[bytearray, ...]]]  # PAGEMAP_SCAN's arguments.


def why_only_digests(driver: Driver | None) -> str | None:
    """Why no memory may be watched, if so: protection would hinder kernels that use host arrays."""
    if os.environ.get("CUPY_ENABLE_UMP", "0") != "0":
        return "CUPY_ENABLE_UMP lets kernels use host memory"
    if driver is not None and driver.memory_model(driver.current_device()).host_page_tables:
        return "the device shares the host's page tables"
    return None


class WatchDetector(Detector):
    """Registers all of an owner's pages, but protects only those that have been tracked.

    The owner shares its first and last page with other objects, so those are left out. Only the
    range `covered` of the image can be tracked.
    """

    __slots__ = (
        "_driver",
        "_image",
        "_known_dirty",
        "_log_positions",
        "_pages",
        "_pin_searches",
        "_regions",
        "_unreported",
        "covered",
    )

    def __init__(self, image: Image, bounds: Span, driver: Driver) -> None:
        self._image = image
        self._driver = driver
        self._pages = bounds[0] // PAGE * PAGE + PAGE, (bounds[1] - 1) // PAGE * PAGE
        self._regions: list[Region] = []
        self._pin_searches: list[tuple[Region, Callable[[], int | None]]] = []
        self._log_positions: dict[Region, int] = {}  # How far each region's log has been read.
        self._unreported = RangeSet()  # Written ranges that `changed` has yet to report.
        self._known_dirty: Span | None = None  # A write was found here, and has not been re-armed.
        head, tail = image.offsets((0, self._pages[0])), image.offsets((self._pages[1], bounds[1]))
        self.covered = max(head[1], 0), min(tail[0], image.nbytes)

    def open(self) -> None:
        """Register the pages, or raise DetectorLostError. Either way, `close` must follow."""
        image = self._image
        low, high = image.bounds
        if not image.ascends:
            raise DetectorLostError("its elements overlap")
        if self.covered[0] >= self.covered[1]:
            raise DetectorLostError("too few pages to watch")
        source_bytes = image.nbytes // image.dtype.itemsize * image.source.itemsize
        if high - low > _MAX_SPARSITY * source_bytes:
            raise DetectorLostError("too sparse to watch")
        pins = list(registry.foreign_pins)
        if any(low <= at < high and self._driver.pinned_span(at) for at in pins):
            raise DetectorLostError(PINNED)
        registry.subscribe(self, self._pages, self._regions)
        self._log_positions = {region: region.version for region in self._regions}

    def track(self, spans: list[Span], is_sending: bool = False) -> list[Span]:
        """Arm the pages under `spans`, and ask the driver whether any of them is pinned.

        That search takes as long as an upload. With `is_sending` it may run in the background, and
        `finish_pin_searches` must follow the upload.
        """
        if spans:
            pages = round_out(self._image.addresses((spans[0][0], spans[-1][1])), PAGE)
            self._rearm(pages, first_time=True, is_sending=is_sending)
            for span in spans:
                self._unreported.replace(span)
        return []

    def record(self, pieces: Sequence[Span], digests: list[bytes]) -> None:
        """A watch asks for no digests."""

    def scans_for(self, span: Span) -> Scans:
        """The scans that `is_clean` makes for `span`. They stay valid while this watch lives."""
        pages, found = round_out(self._image.addresses(span), PAGE), []
        for region in self._regions:
            start, stop = clip(pages, region.span)
            if region.lost or start < stop:  # Closing a region loses it, and then empties its span.
                found.append((region, region.kernel.scan_arguments((start, stop))))
        return found

    def is_clean(self, span: Span, scans: Scans | None = None) -> bool:
        """Whether `changed` would find nothing. This takes no lock: keep the order of reads."""
        if span == self._known_dirty:  # One request can ask three times, and one scan is enough.
            return False
        for region, arguments in scans or self.scans_for(span):
            try:
                if region.lost or region.kernel.any_written(arguments):
                    self._known_dirty = span
                    return False
            except KernelError:
                region.lost = _SCAN_FAILED
            if region.rearming or region.version != self._log_positions[region] or region.lost:
                return False
        return not (self._unreported and self._unreported.overlapping(span))

    def changed(self, span: Span) -> list[Span]:
        if self.is_clean(span):
            return []
        self._rearm(round_out(self._image.addresses(span), PAGE), first_time=False)
        dirty = [(start, stop) for start, stop, _ in self._unreported]
        self._unreported.clear()
        return dirty

    def _raise_if_lost(self) -> None:
        for region in self._regions:
            if region.lost:
                raise DetectorLostError(region.lost)

    def _rearm(self, pages: Span, first_time: bool, is_sending: bool = False) -> None:
        """Protect `pages`, and move all that the logs hold to `_unreported`."""
        self._known_dirty = None
        with registry.lock:
            self._scan(pages, first_time, is_sending)
            self._raise_if_lost()
            self._read_logs()

    def _scan(self, pages: Span, first_time: bool, is_sending: bool) -> None:
        for region in self._regions:
            part = clip(pages, region.span)
            if region.lost:  # This comes second, because closing a region empties its span.
                break
            if part[0] >= part[1]:
                continue
            try:
                if first_time:
                    region.note_huge_pages(clip(round_out(part, HUGE_PAGE), region.span))
                runs = region.rearm(part)
            except KernelError:
                region.lost = _SCAN_FAILED
                break
            # A device can write pinned pages unseen. Pinning marks them as written, so only the
            # written runs need a search. The first time, all pages do: another watch may have
            # re-armed them, and not yet have finished its own search.
            if is_sending and part[1] - part[0] >= _MIN_BACKGROUND_SEARCH_BYTES:
                self._pin_searches.append((region, self._driver.start_pin_search(part)))
            else:
                searched = np.array([part]) if first_time else runs
                _note_pin(region, self._driver.find_pinned(searched))
            if len(runs) and not region.lost and (cause := why_writes_may_be_unseen()) is not None:
                region.lost = cause

    def finish_pin_searches(self) -> None:
        while self._pin_searches:
            region, finish = self._pin_searches[-1]
            _note_pin(region, finish())
            del self._pin_searches[-1]

    def _read_logs(self) -> None:
        for region in self._regions:
            version = region.version
            for run in region.written_since(self._log_positions[region]):
                start, stop = clip(self._image.offsets(run), self.covered)
                if start < stop:
                    self._unreported.add((start, stop))
            self._log_positions[region] = version

    def release_pages(self) -> None:
        """The part of `close` that takes no lock, and so is safe in a weak reference's callback."""
        for region in self._regions:
            region.watches.discard(self)
            if not region.watches:
                region.close("closed")

    def close(self) -> None:
        # Re-arming erased any pin's marks, so an unfinished search ends the other watches too.
        for region, _ in self._pin_searches:
            region.lost = region.lost or "an upload was interrupted"
        self.release_pages()
        registry.prune(self._pages)


def _note_pin(region: Region, address: int | None) -> None:
    if address is not None:
        registry.foreign_pins.append(address)
        region.lost = PINNED
