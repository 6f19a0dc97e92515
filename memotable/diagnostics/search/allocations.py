"""Turning the arrays that the walk met into allocations, so that shared memory counts once."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from memotable.diagnostics.search.addresses import Integers
from memotable.diagnostics.search.walk import Walk
from memotable.libraries.memory import HOST, Segment


class KnownBlock(NamedTuple):
    """Memory that is known before the search: a block of ours, or part of a library's cache."""

    start: int
    nbytes: int
    is_cache: bool = False
    host: Callable[[], object] | None = None  # For an idle entry, a weak reference to its owner.


class Allocations:
    """The distinct device allocations under the arrays that the walk met, in order of address.

    Overlapping ranges merge, since an array shared through DLPack knows only its own part.
    `starts`, `sizes`, `devices` and `nearest` are indexed by an allocation's number. `nearest` has
    the node of the array with the shortest path. `of_claims` and `of_arrays` hold such numbers.
    """

    def __init__(self, walk: Walk, claims: Sequence[KnownBlock]) -> None:
        nodes, devices, starts, sizes = np.array(walk.memory, np.intp).reshape(-1, 4).T
        claimed = np.array([[c.start for c in claims], [c.nbytes for c in claims]], np.intp).T
        # Host memory counts only where it is an emulated device's, and so is claimed.
        on_host = devices == HOST
        self._host_nodes, self._host_starts = nodes[on_host], starts[on_host]
        kept = (sizes > 0) & (~on_host | _covered(starts, *claimed.T))
        nodes, devices, starts, sizes = nodes[kept], devices[kept], starts[kept], sizes[kept]
        # Memory whose address is unknown gets a made-up one below zero, so that it never merges.
        starts = np.where(starts == 0, -sizes.cumsum(), starts)

        lows = np.concatenate([starts, claimed[:, 0]])
        order = lows.argsort(kind="stable")
        reach = np.maximum.accumulate((lows + np.concatenate([sizes, claimed[:, 1]]))[order])
        is_first = np.ones(len(lows), bool)
        is_first[1:] = lows[order][1:] >= reach[:-1]
        numbers = np.empty(len(lows), np.intp)
        numbers[order] = is_first.cumsum() - 1

        self.starts: Integers = lows[order][is_first]
        self.sizes: Integers = reach[np.roll(is_first, -1)] - self.starts
        self.of_claims: Integers = numbers[len(nodes) :]
        # Each array's node, nearest first, and the allocation that it keeps.
        self.array_nodes, self.of_arrays = nodes, numbers[: len(nodes)]
        self.nearest = np.full(len(self.starts), -1)  # This stays -1 where no array was met.
        self.devices = np.full(len(self.starts), HOST)
        met, first = np.unique(self.of_arrays, return_index=True)
        self.nearest[met], self.devices[met] = nodes[first], devices[first]

    def at(self, address: int) -> int | None:
        """The number of the allocation that contains an address."""
        number = int(self.starts.searchsorted(address, "right")) - 1
        return (
            number if number >= 0 and address < self.starts[number] + self.sizes[number] else None
        )

    def within(self, segments: Sequence[Segment]) -> Iterator[tuple[Segment, slice]]:
        """Each segment, with the numbers of the allocations that start in it."""
        bounds = np.array([(s.start, s.start + s.nbytes) for s in segments], np.intp)
        for segment, (low, high) in zip(segments, self.starts.searchsorted(bounds), strict=True):
            yield segment, slice(low, high)

    def nearest_on_host(self, starts: Sequence[int], sizes: Sequence[int]) -> list[int]:
        """For each range of host memory, the nearest node of an array in it, or -1."""
        order = self._host_starts.argsort()
        known, nodes = self._host_starts[order], self._host_nodes[order].tolist()
        lows = known.searchsorted(np.array(starts, np.intp)).tolist()
        highs = known.searchsorted(np.add(starts, sizes, dtype=np.intp, casting="unsafe")).tolist()
        return [min(nodes[low:high], default=-1) for low, high in zip(lows, highs, strict=True)]


def _covered(points: Integers, starts: Integers, sizes: Integers) -> Any:
    """For each address, whether it lies in any of some ranges, which may overlap."""
    order = starts.argsort()
    reach = np.concatenate([[0], np.maximum.accumulate((starts + sizes)[order])])
    return points < reach[starts[order].searchsorted(points, "right")]
