"""How much device memory a test has left behind, and who holds it.

A leak must show in both of `usage.py`'s readings. The byte count is taken around every test. A
collection and a search follow only when it has moved, and one search serves as the starting point
of all later tests until the count moves again.
"""

import gc
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from memotable.leaks.usage import Namespaces, bytes_by_holder, live_bytes
from memotable.sizes import KiB, format_size

_MAX_DRIFT_BYTES = 256 * KiB  # A search is reused while the count stays this close to its own.
_MAX_SHOWN_HOLDERS = 5


@dataclass
class Reading:
    live: int = 0
    holders: Counter[str] = field(default_factory=Counter)
    drift: int = 0  # How much `live` has grown since `holders` were searched for.

    @property
    def held(self) -> int:
        """The holders' total. All growth since the search is taken to be theirs."""
        return self.holders.total() + self.drift


class Meter:
    def __init__(self, namespaces: Callable[[], Namespaces]) -> None:
        self._namespaces = namespaces
        self._searched: Reading | None = None
        self._start: Reading | None = None  # None outside a test.
        self._limit = 0

    def start(self, limit: int) -> None:
        """Begin a test, unless one has begun already."""
        if self._start is None:
            self._limit = limit
            self._start = self._read()

    def stop(self) -> None:
        self._start = None

    @contextmanager
    def excusing(self) -> Iterator[None]:
        """What is allocated inside is not the test's."""
        start, self._start = self._start, None  # So a nested block is not excused twice.
        before = Reading(live_bytes()) if start is None else self._read()
        try:
            yield
        finally:
            if abs(live_bytes() - before.live) > _MAX_DRIFT_BYTES:
                self._searched = None  # It may have replaced another holder of the same size.
            if start is not None:
                after = self._read()
                holders = start.holders.copy()
                holders.update(after.holders)
                holders.subtract(before.holders)
                live = start.live + after.live - before.live
                self._start = Reading(live, holders, start.drift + after.drift - before.drift)

    def has_grown(self) -> bool:
        return self._start is not None and live_bytes() - self._start.live > self._limit

    def find_leak(self) -> str | None:
        """The message for a test that has left more than its limit."""
        if self.has_grown():
            gc.collect()
        if (start := self._start) is None or not self.has_grown():
            return None
        end = self._search()
        nbytes = min(end.live - start.live, end.held - start.held)
        if nbytes <= self._limit:
            return None
        return _message(nbytes, self._limit, _grown(start.holders, end.holders))

    def _read(self) -> Reading:
        if (reading := self._reuse_search()) is None:
            gc.collect()  # Older garbage that died during the test would hide as much of a leak.
            reading = self._reuse_search() or self._search()
        return reading

    def _reuse_search(self) -> Reading | None:
        live, last = live_bytes(), self._searched
        if not live:
            return Reading()
        if last is None or abs(live - last.live) > min(self._limit, _MAX_DRIFT_BYTES):
            return None
        return Reading(live, last.holders, live - last.live)

    def _search(self) -> Reading:
        holders = bytes_by_holder(self._namespaces())
        self._searched = Reading(live_bytes(), holders)
        return self._searched


def _grown(before: Counter[str], after: Counter[str]) -> Counter[str]:
    """Each holder's growth. One that has gained just what another has lost is that one, renamed."""
    grown, lost = after - before, Counter((before - after).values())
    for path, nbytes in list(grown.items()):
        if lost[nbytes] and path not in before:
            lost[nbytes] -= 1
            del grown[path]
    return grown


def _message(nbytes: int, limit: int, holders: Counter[str]) -> str:
    rows = holders.most_common()
    shown, rest = rows[:_MAX_SHOWN_HOLDERS], rows[_MAX_SHOWN_HOLDERS:]
    lines = [f"left {format_size(nbytes)} on the device, over the limit of {format_size(limit)}"]
    lines += [f"  {format_size(size)} is held by {path}" for path, size in shown]
    if rest:
        lines.append(f"  {format_size(sum(size for _, size in rest))} is held by {len(rest)} more")
    lines.append(
        "Let go of it by the test's end, or allow it with @pytest.mark.device_leaks(SIZE)."
    )
    return "\n".join(lines)
