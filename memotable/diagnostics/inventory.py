"""The other libraries' caches and split segments, and the report's rows for them."""

from collections.abc import Collection, Iterable
from typing import Any

from memotable.concurrency.interrupts import ignoring
from memotable.libraries.memory import LibraryCache, LibraryMemory, Segment


class Inventory:
    """Collects each library's caches and split segments.

    Libraries are asked through private interfaces, so a failure loses only that library's rows.
    """

    def __init__(self) -> None:
        # The library's name, the device (None for pinned host memory), and the cache.
        self.caches: list[tuple[str, int | None, LibraryCache]] = []
        self.segments: list[Segment] = []
        # These are by library and device: the cached bytes in those segments, and the pool's limit.
        self.split_bytes: dict[tuple[str, int], int] = {}
        self.limits: dict[tuple[str, int], int | None] = {}

    def add_device(self, libraries: Iterable[LibraryMemory], device: int, total: int = 0) -> None:
        """Add what the libraries keep on a device, whose primary context must be current.

        Their limits need the device's size, which is `total`.
        """
        for library in libraries:
            with ignoring(Exception):
                caches, segments = library.caches_and_segments(device)
                self.caches += [(library.name, device, cache) for cache in caches]
                self.segments += segments
                self.split_bytes[library.name, device] = sum(each.cached for each in segments)
            with ignoring(Exception):
                if total and library.pool(device):
                    self.limits[library.name, device] = library.limit(device, total)

    def add_pinned(self, libraries: Iterable[LibraryMemory]) -> None:
        for library in libraries:
            with ignoring(Exception):
                cache = library.pinned_cache()
                self.caches += [] if cache is None else [(library.name, None, cache)]

    def correct_estimates(self, held: Collection[int]) -> None:
        """Take out of the estimated caches the blocks that arrays use, which start at `held`."""
        self.caches = [
            (library, device, corrected)
            for library, device, cache in self.caches
            if (corrected := _without(cache, held) if cache.estimated else cache).nbytes != 0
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
