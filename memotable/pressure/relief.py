"""When to collect garbage, and when one library's idle pool goes back for another.

Python's collector does not know that a dead cycle holds a gigabyte on the device. So each pool has
a *mark*, at first a quarter of its ceiling, and garbage is collected when its room falls below
that. The mark then becomes half of the room that is left. A program with no garbage thus pays one
collection each time that its room halves: three, to fill 95% of the device.
"""

import gc
import math
import time
from collections import defaultdict
from dataclasses import dataclass

from memotable import tracing
from memotable.concurrency.interrupts import ignoring
from memotable.concurrency.locks import try_to_collect
from memotable.libraries.memory import LibraryMemory
from memotable.pressure import cycles
from memotable.pressure.pools import Pool, Reading, read
from memotable.pressure.totals import Totals
from memotable.sizes import MiB, format_size

_YOUNG, _FULL = 1, 2  # These are the collector's generations.
# After a collection that did not help, no mark rises for this many times as long as it took.
_REST_FACTOR = 400
_MIN_TRIM_BYTES = 16 * MiB


@dataclass
class _History:
    """What is remembered of one pool."""

    mark: float = math.inf
    live: int = 0  # This is the least since the last collection.
    size: int = 0
    peak: int = 0
    free_at_trim: float = math.inf

    def mark_for(self, pool: Pool) -> float:
        return min(self.mark, pool.ceiling / 4)


class Relief:
    """The rules for one device, whose primary context must be current."""

    def __init__(self, device: int, totals: Totals) -> None:
        self._device = device
        self._totals = totals
        self._histories: defaultdict[str, _History] = defaultdict(_History)
        self._rest_ends = 0.0
        self._expects_garbage = True
        self.helped_at = -math.inf

    def _history(self, pool: Pool) -> _History:
        return self._histories[pool.library.name]

    def mark(self, pool: Pool) -> float:
        return self._history(pool).mark_for(pool)

    def note(self, reading: Reading) -> None:
        """Remember a reading that has been acted on, or that called for nothing."""
        has_rested = time.monotonic() >= self._rest_ends
        for pool in reading.pools.values():
            history = self._history(pool)
            history.size, history.peak = pool.size, max(history.peak, pool.size)
            history.live = min(history.live, pool.live)
            if has_rested:
                history.mark = max(history.mark, pool.room / 2)

    # Idle pools

    def pool_to_make_room_for(self, reading: Reading) -> Pool | None:
        return next((p for p in reading.pools.values() if self._is_crowded(p, reading)), None)

    def _is_crowded(self, pool: Pool, reading: Reading) -> bool:
        """Whether a pool is growing, and may need the memory that the others have cached."""
        history, idle = self._history(pool), sum(other.cached for other in reading.others(pool))
        if pool.size <= history.size or idle < _MIN_TRIM_BYTES or pool.available < reading.free:
            return False
        # Two pools that take turns, and whose peaks fit side by side, must not empty each other.
        if pool.size <= history.peak:
            return history.peak - pool.size > reading.free
        return reading.free < min(idle, history.free_at_trim / 2)

    def make_room_for(self, pool: Pool, before: Reading) -> Reading:
        self._history(pool).free_at_trim = before.free
        after = self._trim([other.library for other in before.others(pool) if other.cached])
        self._totals.trimmed_bytes += (nbytes := max(after.free - before.free, 0))
        tracing.log("pressure", "gave back %s for %s", format_size(nbytes), pool.library.name)
        return after

    def _trim(self, libraries: list[LibraryMemory]) -> Reading:
        for library in libraries:
            with ignoring(Exception):
                library.trim(self._device)
        return read(self._device)

    # Garbage

    def pools_below_their_marks(self, reading: Reading) -> list[Pool]:
        """Of those that have grown, and could gain much if all live memory were garbage."""
        is_collector_on = gc.isenabled() and gc.get_threshold()[0]
        return [
            pool
            for pool in reading.pools.values()
            if is_collector_on and pool.room < self.mark(pool)
            if pool.live > self._history(pool).live
            if pool.live + sum(other.live for other in reading.others(pool)) > pool.room / 4
        ]

    def collect(self, short: list[Pool], before: Reading) -> Reading:
        start, totals = time.monotonic(), self._totals
        cycle = None
        if not totals.cycle:  # Naming the old generation's garbage takes a second full pass.
            cycle = cycles.find_cycle(_FULL if self._expects_garbage else _YOUNG, self._device)
        is_enough = bool(totals.cycle) and self._young_garbage_is_enough(short, before)
        if not is_enough and not try_to_collect(_FULL):
            return before
        after, seconds = read(self._device), time.monotonic() - start
        freed = before.live - after.live
        tracing.log("pressure", "collected %s in %.3f s", format_size(max(freed, 0)), seconds)
        self._expects_garbage = has_helped = freed > min(pool.room for pool in short) / 4
        if has_helped:
            totals.collections += 1
            totals.collected_bytes += freed
            totals.seconds += seconds
            totals.cycle = totals.cycle or (cycle or "").encode()[: Totals.cycle.size - 1]
            self.helped_at = time.monotonic()
            # A pool that reuses its cached blocks would fill again unseen by the interposer.
            after = self._trim([pool.library for pool in after.pools.values()])
        else:
            self._rest_ends = max(self._rest_ends, time.monotonic()) + _REST_FACTOR * seconds
        for pool in after.pools.values():
            history = self._history(pool)
            history.live, history.mark = pool.live, history.mark if is_enough else pool.room / 2
        return after

    def _young_garbage_is_enough(self, short: list[Pool], before: Reading) -> bool:
        """Collect it, and say if that brought back most of the room that the marks were set for."""
        try_to_collect(_YOUNG)
        freed = before.live - read(self._device).live
        return all(pool.room + freed >= 1.75 * self.mark(pool) for pool in short)
