"""When to collect garbage, and when one library's idle pool goes back for another.

Python's collector does not know that a dead cycle holds a gigabyte on the device. So each pool has
a *mark*, at first a quarter of its ceiling, and garbage is collected when its room falls below
that. The mark then becomes half of the room that is left. A program with no garbage thus pays one
collection each time that its room halves: three, to fill 95% of the device. Marks rise again
with the room, but only after a *rest*, or else a training loop would pay those at every step.
"""

import gc
import math
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from memotable import tracing
from memotable._native import loader
from memotable.concurrency.interrupts import ignoring
from memotable.concurrency.locks import try_to_collect
from memotable.libraries import native_code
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


class Relief:
    """The rules for one device, whose primary context must be current."""

    def __init__(self, device: int, totals: Totals) -> None:
        self._device = device
        self._totals = totals
        self._histories: defaultdict[str, _History] = defaultdict(_History)
        self._rest_ends = 0.0
        self._has_spare_collection = True  # Each rest allows one for a step that is large.
        self._expects_garbage = True
        self.helped_at = -math.inf

    def _history(self, pool: Pool) -> _History:
        return self._histories[pool.library.name]

    def mark(self, pool: Pool) -> float:
        return min(self._history(pool).mark, pool.ceiling / 4)

    def _growth(self, pool: Pool) -> int:
        return max(pool.size - self._history(pool).size, 0)

    def _room(self, pool: Pool) -> int:
        """A pool that has just gone to the driver had no use for the blocks that it had cached.

        It may have taken far more than it needs, as JAX's does.
        """
        growth = self._growth(pool)
        return pool.available + max(growth - pool.live, 0) if growth else pool.room

    def note(self, reading: Reading) -> None:
        """Remember a reading that has been acted on, or that called for nothing."""
        has_rested = time.monotonic() >= self._rest_ends
        self._has_spare_collection |= has_rested
        for pool in reading.pools.values():
            history = self._history(pool)
            if has_rested:
                history.mark = max(history.mark, self._room(pool) / 2)
            history.size, history.peak = pool.size, max(history.peak, pool.size)
            history.live = min(history.live, pool.live)

    # Idle pools

    def pool_to_make_room_for(self, reading: Reading) -> Pool | None:
        return next((p for p in reading.pools.values() if self._is_crowded(p, reading)), None)

    def _is_crowded(self, pool: Pool, reading: Reading) -> bool:
        """Whether a pool is growing, and may need the memory that the others have cached."""
        history, idle = self._history(pool), sum(other.cached for other in reading.others(pool))
        if not self._growth(pool) or idle < _MIN_TRIM_BYTES or pool.available < reading.free:
            return False
        # Two pools that take turns, and whose peaks fit side by side, must not empty each other.
        if pool.size <= history.peak:
            return history.peak - pool.size > reading.free
        return reading.free < min(idle, history.free_at_trim / 2)

    def make_room_for(self, pool: Pool, before: Reading) -> Reading:
        self._history(pool).free_at_trim = before.free
        after = self._trim([other for other in before.others(pool) if other.cached])
        self._totals.trimmed_bytes += (nbytes := max(after.free - before.free, 0))
        tracing.log("pressure", "gave back %s for %s", format_size(nbytes), pool.library.name)
        return after

    def _trim(self, pools: Iterable[Pool]) -> Reading:
        for pool in () if native_code.has_peers(self._device) else pools:
            with ignoring(Exception):
                if not loader.engine().is_capturing():  # Another thread may have begun one.
                    pool.library.trim(self._device)
        return read(self._device)

    # Garbage

    def short_pools(self, reading: Reading, is_main_thread: bool) -> list[Pool]:
        """The pools that call for a collection."""
        if not (gc.isenabled() and gc.get_threshold()[0]):
            return []
        return [p for p in reading.pools.values() if self._is_short(p, reading, is_main_thread)]

    def _is_short(self, pool: Pool, reading: Reading, is_main_thread: bool) -> bool:
        room, mark = self._room(pool), self.mark(pool)
        if self._has_spare_collection:  # An earlier peak may have left the mark far below one step.
            may_be_waiting = pool.library.waits_for_room and not is_main_thread
            step = math.inf if may_be_waiting else self._growth(pool)
            mark = max(mark, min(step, pool.ceiling / 4))
        most_to_gain = pool.live + sum(other.live for other in reading.others(pool))
        return room < mark and pool.live > self._history(pool).live and most_to_gain > room / 4

    def collect(self, short: list[Pool], before: Reading, is_main_thread: bool) -> Reading:
        start, least_room = time.monotonic(), min(map(self._room, short))
        self._has_spare_collection &= any(self._room(pool) < self.mark(pool) for pool in short)
        may_stop_at_young = is_main_thread and bool(self._totals.cycle)
        garbage = cycles.Garbage()
        if not may_stop_at_young:  # Naming the old generation's garbage takes a second full pass.
            is_thorough = self._expects_garbage or not is_main_thread
            garbage = cycles.examine(_FULL if is_thorough else _YOUNG, self._device)
        is_young_enough = may_stop_at_young and self._young_garbage_is_enough(short, before)
        if not is_young_enough and not _collect(_FULL):
            return before
        after, seconds = read(self._device), time.monotonic() - start
        freed = before.live - after.live
        # The program goes on beside the watcher, so there only dead arrays prove a pool's garbage.
        # If it was waiting for their memory, it may have used all of that already.
        if not is_main_thread:
            freed = freed if garbage.cycle else before.native.live - after.native.live
            freed = max(freed, garbage.awaited_bytes)
        tracing.log("pressure", "collected %s in %.3f s", format_size(max(freed, 0)), seconds)
        self._expects_garbage = freed > least_room / 4
        if self._expects_garbage:
            self._totals.add_collection(freed, seconds, garbage.cycle)
            self.helped_at, self._has_spare_collection = time.monotonic(), True
            # A pool that reuses its cached blocks would fill again unseen by the interposer.
            after = self._trim(after.pools.values())
        else:
            self._rest_ends = max(self._rest_ends, time.monotonic()) + _REST_FACTOR * seconds
        may_have_refilled = self._expects_garbage and not is_main_thread
        for pool in after.pools.values():
            self._history(pool).live = 0 if may_have_refilled else pool.live
            if not is_young_enough:
                self._history(pool).mark = self._room(pool) / 2
        return after

    def _young_garbage_is_enough(self, short: list[Pool], before: Reading) -> bool:
        """Collect it, and say if that brought back most of the room that the marks were set for."""
        _collect(_YOUNG)
        freed = before.live - read(self._device).live
        enough = [1.75 * max(self.mark(pool), self._growth(pool)) for pool in short]
        return all(self._room(p) + freed >= n for p, n in zip(short, enough, strict=True))


def _collect(generation: int) -> bool:
    return not loader.engine().is_capturing() and try_to_collect(generation)
