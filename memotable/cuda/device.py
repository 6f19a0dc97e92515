"""What is known of one device, over all its contexts and all tables."""

import time
from collections import deque
from typing import Any, Protocol

from memotable.cuda.resource import Resource, ResourceSet


class Cache(Protocol):
    """A table's entries on one device, which the reclaim stages may evict."""

    resource: Resource | None  # None stands for the default one.

    def oldest_use(self) -> float | None:
        """When the least recently used idle entry was last used."""

    def evict_oldest(self) -> int | None:
        """Drop that entry and return its size."""

    def idle_bytes(self) -> int: ...

    def forget_dead_contexts(self) -> None: ...

    def forget_lost(self) -> None:
        """Drop what has given way to another allocator."""


class Device:
    def __init__(self, ordinal: int, total: int) -> None:
        self.ordinal = ordinal
        self.total = total
        self.caches: list[Cache] = []  # Replaced and never changed in place, so loops are safe.
        self.resources = ResourceSet()
        self.pool: Resource | None = None  # the default resource in the primary context
        self.blocks: dict[Any, None] = {}  # every `Block` that is not yet freed
        self.pending: set[Any] = set()  # those that only wait for a stream
        self.entry_bytes = 0
        self.entries_removed = 0
        self.released_bytes = 0
        self.unchecked_bytes = 0  # Bytes allocated since the last `cuMemGetInfo`.
        self.history: deque[tuple[float, int, str]] = deque(maxlen=2048)
        # Times, and the device's used bytes.
        self.usage: deque[tuple[float, int]] = deque(maxlen=2048)

    def remove_cache(self, cache: Cache) -> None:
        self.caches = [other for other in self.caches if other is not cache]

    def note(self, event: str) -> None:
        """Add an event to the report's timeline."""
        self.history.append((time.monotonic(), self.entry_bytes, event))

    def note_free(self, free: int) -> int:
        """Add a reading of free memory to the report's timeline, and return it."""
        self.usage.append((time.monotonic(), self.total - free))
        return free
