"""Sorted, disjoint byte ranges. Each change is one list operation, which no interrupt can split."""

from bisect import bisect_left
from collections.abc import Iterable
from typing import TypeVar

from memotable.host import Span

V = TypeVar("V")


def total(spans: Iterable[Span]) -> int:
    nbytes = 0
    for start, stop in spans:
        nbytes += stop - start
    return nbytes


def round_out(span: Span, step: int) -> Span:
    """Widen `span` to multiples of `step`."""
    return span[0] // step * step, -(-span[1] // step) * step


def clip(span: Span, bounds: Span) -> Span:
    """The part of `span` within `bounds`. If there is none, its start is not below its stop."""
    (start, stop), (low, high) = span, bounds
    return start if start > low else low, stop if stop < high else high


def cut(spans: Iterable[Span], step: int) -> list[Span]:
    return [(at, min(at + step, stop)) for start, stop in spans for at in range(start, stop, step)]


class RangeMap(list[tuple[int, int, V]]):
    """Items are (start, stop, value). Values are never compared, since no two items start alike."""

    __slots__ = ()

    def _indices(self, start: int, stop: int) -> tuple[int, int]:
        first = bisect_left(self, (start,))
        if first and self[first - 1][1] > start:
            first -= 1
        return first, bisect_left(self, (stop,), first) if start < stop else first

    def overlapping(self, span: Span) -> list[tuple[int, int, V]]:
        """The whole items that overlap `span`."""
        start, stop = span  # This repeats `_indices`, to save every hit a call.
        first = bisect_left(self, (start,))
        if first and self[first - 1][1] > start:
            first -= 1
        return self[first : bisect_left(self, (stop,), first)] if start < stop else []

    def within(self, span: Span) -> list[tuple[int, int, V]]:
        """The items that overlap `span`, cut to it."""
        if items := self.overlapping(span):
            if (first := items[0])[0] < span[0]:
                items[0] = span[0], first[1], first[2]
            if (last := items[-1])[1] > span[1]:
                items[-1] = last[0], span[1], last[2]
        return items

    def gaps(self, span: Span) -> list[Span]:
        """The parts of `span` that no item covers."""
        (at, stop), found = span, []
        for low, high, _ in self.overlapping(span):
            if at < low:
                found.append((at, low))
            at = high
        if at < stop:
            found.append((at, stop))
        return found

    def put(self, span: Span, value: V) -> None:
        if not self or self[-1][1] <= span[0]:
            self.append((*span, value))
        else:
            self.replace(span, [(*span, value)])

    def replace(self, span: Span, items: Iterable[tuple[int, int, V]] = ()) -> None:
        """Put `items`, which lie in `span`, in place of whatever covers it."""
        start, stop = span
        first, last = self._indices(start, stop)
        items = list(items)
        if first < last:
            if (head := self[first])[0] < start:
                items.insert(0, (head[0], start, head[2]))
            if (tail := self[last - 1])[1] > stop:
                items.append((stop, tail[1], tail[2]))
        self[first:last] = items


class RangeSet(RangeMap[None]):
    """A set of bytes, kept as ranges. Ranges that touch are joined."""

    __slots__ = ()

    def add(self, span: Span) -> None:
        start, stop = span
        if not self:
            self.append((start, stop, None))
            return
        first, last = self._indices(start - 1, stop + 1)
        if first < last:
            start, stop = min(start, self[first][0]), max(stop, self[last - 1][1])
        self[first:last] = [(start, stop, None)]

    def covers(self, span: Span) -> bool:
        after = bisect_left(self, (span[0] + 1,))
        return after > 0 and span[1] <= self[after - 1][1]

    def spans(self, span: Span) -> list[Span]:
        return [(start, stop) for start, stop, _ in self.within(span)]
