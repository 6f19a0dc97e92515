"""The other libraries' caches and split segments, and the report's rows for them."""

from collections.abc import Collection, Iterable
from typing import Any

from memotable.concurrency.interrupts import ignoring
from memotable.libraries.memory import LibraryCache, LibraryMemory, Segment


class Inventory:
    """Much of this comes from private interfaces. One that has changed must not cost the report."""

    def __init__(self) -> None:
        self.caches: list[
            tuple[str, int | None, LibraryCache]
        ] = []  # The device is None if it is pinned.
        self.segments: list[Segment] = []

    def add_device(self, libraries: Iterable[LibraryMemory], device: int) -> None:
        """The device's primary context must be current."""
        for library in libraries:
            with ignoring(Exception):
                caches, segments = library.survey(device)
                self.caches += [(library.name, device, cache) for cache in caches]
                self.segments += segments

    def add_pinned(self, libraries: Iterable[LibraryMemory]) -> None:
        for library in libraries:
            with ignoring(Exception):
                cache = library.pinned_cache()
                self.caches += [] if cache is None else [(library.name, None, cache)]

    def settle(self, held: Collection[int]) -> None:
        """Correct the estimates. `held` has the addresses of the allocations that arrays keep."""
        self.caches = [
            (library, device, settled)
            for library, device, cache in self.caches
            if (settled := _without(cache, held) if cache.estimated else cache).nbytes != 0
        ]

    def rows(self) -> list[dict[str, Any]]:
        rows = [
            {
                "library": library,
                "name": cache.name,
                "device": device,
                "nbytes": cache.nbytes,
                "estimated": cache.estimated,
                "remedy": cache.remedy,
            }
            for library, device, cache in self.caches
        ]
        return sorted(rows, key=lambda row: -(row["nbytes"] or 0))


def _without(cache: LibraryCache, held: Collection[int]) -> LibraryCache:
    blocks = [block for block in cache.blocks if block.start not in held]
    nbytes = min(cache.nbytes or 0, sum(block.nbytes for block in blocks))
    return cache._replace(nbytes=nbytes, blocks=blocks)
