"""Finding changes by asking the kernel which pages were written."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from memotable.cuda.driver import Driver
from memotable.detect.base import Detector, DetectorLostError
from memotable.detect.direct_io import why_writes_may_be_unseen
from memotable.detect.regions import Region
from memotable.detect.registry import PINNED, registry
from memotable.detect.userfaultfd import KernelError
from memotable.host import Span
from memotable.host.image import Image
from memotable.host.memory import HUGE_PAGE, PAGE
from memotable.host.ranges import RangeSet, clip, round_out
from memotable.sizes import MiB

_SPARSEST = 64  # Watching also slows the writes to all that lies between the elements.
_SEARCHED_ASIDE = 16 * MiB
_SCAN_FAILED = "the kernel refused a scan"

Questions: TypeAlias = list[tuple[Region, tuple[bytearray, ...]]]  # The arguments of some scans.


class WatchDetector(Detector):
    """Registers all of an owner's pages, but protects only those that have been tracked.

    The owner shares its first and last page with other objects, so those are left out. Only the
    range `covered` of the image can be tracked.
    """

    __slots__ = (
        "_driver",
        "_image",
        "_pages",
        "_pending_dirty",
        "_regions",
        "_searches",
        "_versions",
        "_written",
        "covered",
    )

    def __init__(self, image: Image, bounds: Span, driver: Driver) -> None:
        self._image = image
        self._driver = driver
        self._pages = bounds[0] // PAGE * PAGE + PAGE, (bounds[1] - 1) // PAGE * PAGE
        self._regions: list[Region] = []
        self._searches: list[tuple[Region, Callable[[], int | None]]] = []  # See `track`.
        self._versions: dict[Region, int] = {}  # How far each region's log has been read.
        self._pending_dirty = RangeSet()  # These were read from a log, and not yet reported.
        self._written: Span | None = None  # A write was found here, and has not been re-armed.
        head, tail = image.offsets((0, self._pages[0])), image.offsets((self._pages[1], bounds[1]))
        self.covered = max(head[1], 0), min(tail[0], image.nbytes)

    def open(self) -> None:
        """Raises DetectorLostError if there can be no watch. Either way, `close` must follow."""
        image = self._image
        low, high = image.bounds
        if not image.ascends:
            raise DetectorLostError("its elements overlap")
        if self.covered[0] >= self.covered[1]:
            raise DetectorLostError("too few pages to watch")
        if high - low > _SPARSEST * image.nbytes // image.dtype.itemsize * image.source.itemsize:
            raise DetectorLostError("too sparse to watch")
        if any(
            low <= at < high and self._driver.pinned_span(at) for at in list(registry.pins_found)
        ):
            raise DetectorLostError(PINNED)
        registry.subscribe(self, self._pages, self._regions)
        self._versions = {region: region.version for region in self._regions}

    def track(self, spans: list[Span], is_sending: bool = False) -> list[Span]:
        """With `is_sending`, `finish_searches` must follow the upload.

        Asking the driver about every page takes as long as uploading it, so the two then overlap.
        """
        if spans:
            pages = round_out(self._image.addresses((spans[0][0], spans[-1][1])), PAGE)
            self._rearm(pages, first_time=True, is_sending=is_sending)
            for span in spans:
                self._pending_dirty.replace(span)
        return []

    def record(self, pieces: Sequence[Span], digests: list[bytes]) -> None:
        """A watch asks for no digests."""

    def questions(self, span: Span) -> Questions:
        """What `is_clean` asks the kernel about `span`. It holds for the life of this watch."""
        pages, found = round_out(self._image.addresses(span), PAGE), []
        for region in self._regions:
            start, stop = clip(pages, region.span)
            if region.lost or start < stop:  # Closing a region loses it, and then empties its span.
                found.append((region, region.kernel.questions((start, stop))))
        return found

    def is_clean(self, span: Span, questions: Questions | None = None) -> bool:
        """Whether `changed` would find nothing. It takes no lock, so the order of reads matters."""
        if span == self._written:  # One call asks up to three times.
            return False
        for region, scans in questions or self.questions(span):
            try:
                if region.lost or region.kernel.any_written(scans):
                    self._written = span
                    return False
            except KernelError:
                region.lost = _SCAN_FAILED
            if region.rearming or region.version != self._versions[region] or region.lost:
                return False
        return not (self._pending_dirty and self._pending_dirty.overlapping(span))

    def changed(self, span: Span) -> list[Span]:
        if self.is_clean(span):
            return []
        self._rearm(round_out(self._image.addresses(span), PAGE), first_time=False)
        dirty = [(start, stop) for start, stop, _ in self._pending_dirty]
        self._pending_dirty.clear()
        return dirty

    def _raise_if_lost(self) -> None:
        for region in self._regions:
            if region.lost:
                raise DetectorLostError(region.lost)

    def _rearm(self, pages: Span, first_time: bool, is_sending: bool = False) -> None:
        """Protect `pages`, and move all that the logs hold to `_pending_dirty`."""
        self._written = None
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
            # Pinning marks pages as written, and from then on a device can write them unseen.
            # Another watch may have armed them, and not yet have finished its own search.
            if is_sending and part[1] - part[0] >= _SEARCHED_ASIDE:
                self._searches.append((region, self._driver.start_pin_search(part)))
            else:
                _note_pin(
                    region, self._driver.find_pinned(np.array([part]) if first_time else runs)
                )
            if len(runs) and not region.lost and (cause := why_writes_may_be_unseen()) is not None:
                region.lost = cause

    def finish_searches(self) -> None:
        while self._searches:
            region, finish = self._searches[-1]
            _note_pin(region, finish())
            del self._searches[-1]

    def _read_logs(self) -> None:
        for region in self._regions:
            version = region.version
            for run in region.written_since(self._versions[region]):
                start, stop = clip(self._image.offsets(run), self.covered)
                if start < stop:
                    self._pending_dirty.add((start, stop))
            self._versions[region] = version

    def release_pages(self) -> None:
        """The part of `close` that takes no lock, and so is safe in a weak reference's callback."""
        for region in self._regions:
            region.watches.discard(self)
            if not region.watches:
                region.close("closed")

    def close(self) -> None:
        for region, _ in self._searches:  # Its other watches have lost the marks of any pin.
            region.lost = region.lost or "an upload was interrupted"
        self.release_pages()
        registry.prune(self._pages)


def _note_pin(region: Region, address: int | None) -> None:
    if address is not None:
        registry.pins_found.append(address)
        region.lost = PINNED
