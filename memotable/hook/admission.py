"""Deciding which host buffers are worth a mirror: those that are seen again."""

import threading
from collections import OrderedDict

from memotable.cache.stats import NEW_OR_REWRITTEN, Site, Waste, call_site
from memotable.hook.policy import Policy
from memotable.host import Span
from memotable.host.memory import bytes_at, overlap
from memotable.sizes import MiB
from memotable.traffic import Line

_REMEMBERED = 1 << 16
_DOWNLOADS = 1 << 10
_SAMPLES = 16
_LONGEST_PAUSE = 256
# A second view of an owner this large is taken for the start of a loop over it.
_LOOPED_OVER = 64 * MiB


class _Sighting:
    __slots__ = ("admitted", "first", "pause", "reached", "sample", "wait", "wasted")

    def __init__(self, view: Span, sample: bytes) -> None:
        self.first, self.sample = view, sample
        self.reached = view  # The addresses between which all its views so far have lain.
        self.wasted: list[tuple[Site, Line, int]] = []  # Retract these if it is admitted.
        self.admitted = False  # It was, and has not yet been hit.
        self.pause = self.wait = 0  # In sightings.


def _sample(view: Span) -> bytes:
    """The rest of the view's owner must not be read: it may lie beyond the end of a file."""
    start, stop = view
    if stop - start < 8:
        return b""
    words = bytes_at(start, stop - (stop - start) % 8).cast("Q")
    step = len(words) // _SAMPLES | 1
    return words[step // 2 :: step].tobytes()


class AdmissionFilter:
    """Holds no reference to any array, not even a weak one.

    Temporaries reuse ids and addresses, so a repeat is an owner's addresses plus a few words
    sampled from its first view. That is only a hint for admission. Hits are proved by the table.
    """

    def __init__(self, waste: Waste, lock: threading.RLock) -> None:
        self._waste = waste
        self._lock = lock  # This is the table's, which guards `waste`.
        self._seen: OrderedDict[Span, _Sighting] = OrderedDict()
        self._downloads: OrderedDict[Span, tuple[bytes, Policy]] = OrderedDict()

    def admit(self, bounds: Span, view: Span, nbytes: int, line: Line) -> bool:
        """Whether an owner without a mirror should get one. If not, the upload counts as waste."""
        sample = _sample(view)
        with self._lock:
            download = self._downloads.pop(bounds, None)
            if download and (view != bounds or download[0] == sample):
                download[1].returned += 1
            seen = self._seen.get(bounds)
            if seen is None or (view == seen.first and sample != seen.sample):
                seen = self._seen[bounds] = _Sighting(view, sample)
                if len(self._seen) > _REMEMBERED:
                    self._seen.popitem(last=False)
            elif not overlap(view, seen.reached) and bounds[1] - bounds[0] < _LOOPED_OVER:
                seen.reached = min(view[0], seen.reached[0]), max(view[1], seen.reached[1])
            elif self._is_due(seen):
                for site, earlier, wasted in seen.wasted:
                    self._waste.retract(site, NEW_OR_REWRITTEN, wasted)
                    earlier.retract(wasted)
                seen.wasted.clear()
                return True
            seen.wasted.append((site := call_site(), line, nbytes))
            self._waste.add(site, NEW_OR_REWRITTEN, nbytes)
            return False

    def note_download(self, bounds: Span, policy: Policy) -> None:
        """Tell `policy` if the owner that its line has just filled comes back for an upload."""
        sample = _sample(bounds)
        with self._lock:
            self._downloads[bounds] = sample, policy
            if len(self._downloads) > _DOWNLOADS:
                self._downloads.popitem(last=False)

    def _is_due(self, seen: _Sighting) -> bool:
        if seen.admitted:  # It was in vain, as for look-alike temporaries such as np.ones(n).
            seen.pause = seen.wait = min(4 * seen.pause or 4, _LONGEST_PAUSE)
        seen.admitted = not seen.wait
        if seen.wait:
            seen.wait -= 1
            seen.wasted.clear()
        return seen.admitted

    def confirm(self, bounds: Span) -> None:
        """The owner's mirror has saved some time."""
        if (seen := self._seen.get(bounds)) is not None:
            seen.admitted, seen.pause = False, 0
