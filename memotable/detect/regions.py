"""A range of pages that is registered with the kernel, and the log of what was written to it.

Re-arming a page consumes its dirty state, and several entries can cover one page. So whoever
re-arms adds what it found to the region's log, and each watch reads the log from where it left off.
"""

import contextlib

import numpy as np

from memotable.detect.userfaultfd import KernelError, Runs, Userfaultfd
from memotable.host import Span
from memotable.host.memory import HUGE_PAGE, merge
from memotable.host.ranges import RangeSet, round_out
from memotable.sizes import KiB, MiB

_MAX_LOG_ITEMS = 32
_MANY_RUNS = 64
# Sending a clean gap costs less than one more copy. With many runs, larger gaps are worth sending.
_MERGE_GAP_BYTES, _WIDE_MERGE_GAP_BYTES = 16 * KiB, MiB


def _merge_runs(runs: Runs) -> list[Span]:
    """Merge runs of written pages that lie close together, so that they take fewer copies."""
    if len(runs) <= _MANY_RUNS:
        return merge(map(tuple, runs.tolist()), _MERGE_GAP_BYTES)
    starts, stops = np.sort(runs[:, 0]), np.sort(runs[:, 1])
    gaps = starts[1:] - stops[:-1]
    apart = gaps > _MERGE_GAP_BYTES
    if apart.sum() >= max(_MANY_RUNS, (stops[-1] - starts[0]) // MiB):
        apart = gaps > _WIDE_MERGE_GAP_BYTES
    starts, stops = starts[np.r_[True, apart]], stops[np.r_[apart, True]]
    return list(zip(starts.tolist(), stops.tolist(), strict=True))


class Region:
    """Regions never overlap. The registry's lock guards `rearm` and the log."""

    __slots__ = ("_huge_pages", "_log", "kernel", "lost", "rearming", "span", "version", "watches")

    def __init__(self, kernel: Userfaultfd, span: Span) -> None:
        self.kernel = kernel
        self.span = span
        self.watches: set[object] = set()
        self.lost: str | None = None  # Why writes may have gone unseen. It is never cleared.
        self.rearming = False  # Dirty state may have been consumed that is not yet in the log.
        self.version = 0  # The version of the newest item in the log.
        self._log: list[tuple[int, list[Span]]] = []
        self._huge_pages = RangeSet()  # The ranges that were huge pages before they were protected.

    def rearm(self, span: Span) -> Runs:
        """Log and return the runs in `span` that were written, and protect them again."""
        if self.rearming:  # An earlier call was cut short, or this one is nested in it.
            self.lost = "a scan was interrupted"
            return np.empty((0, 2), np.int64)
        self.rearming = True
        runs = self.kernel.rearm(span)
        if len(runs):
            if len(self._log) >= _MAX_LOG_ITEMS:
                old = self._log[: _MAX_LOG_ITEMS // 2]
                union = _merge_runs(np.array([run for _, some in old for run in some]))
                self._log[: len(old)] = [(old[-1][0], union)]
            self._log.append((self.version + 1, _merge_runs(runs)))
            self.version += 1
        self.rearming = False
        return runs

    def written_since(self, version: int) -> list[Span]:
        return [run for logged, runs in self._log if logged > version for run in runs]

    def note_huge_pages(self, span: Span) -> None:
        """Remember the huge pages in `span` before it is protected, for `close` to restore.

        A write fault splits a huge page, as does protecting a part of it, and that slows the
        program's own work on the array.
        """
        if span[1] - span[0] >= HUGE_PAGE and self._huge_pages.gaps(span):
            for run in self.kernel.huge_pages(span):
                self._huge_pages.add(run)

    def close(self, reason: str) -> None:
        """Unregister, and restore the huge pages that write faults have split. Takes no lock."""
        self.lost = self.lost or reason
        span, self.span = self.span, (0, 0)
        if span[0] == span[1]:
            return
        split = []
        with contextlib.suppress(KernelError):  # Often the memory has been unmapped by now.
            for start, stop, _ in self._huge_pages:
                split += [
                    round_out(run, HUGE_PAGE) for run in self.kernel.small_pages((start, stop))
                ]
        with contextlib.suppress(KernelError):
            self.kernel.unregister(span)
            if split:
                self.kernel.collapse(merge(split))
