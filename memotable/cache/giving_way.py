"""How the idle entries of a table with `gives_way` make room for others.

Their extents are pieces of slabs, which the driver takes back for any allocator in this process.
Other processes cannot do that, so the daemon thread also looks at the device's free memory.
"""

import time

from memotable.cache.budget import DeviceLRU
from memotable.device import stages
from memotable.device.allocation import Allocation
from memotable.device.arena import Arena, has_slabs
from memotable.device.context import Context
from memotable.device.release import reaper
from memotable.driver.base import Stream
from memotable.errors import OutOfMemoryError, warn_from_cleanup
from memotable.interrupts import always, reraise_interrupt

_PERIOD = 0.25  # The daemon looks this often, in seconds, for as long as the table holds anything.
# When less than the first share of the device is free, entries go until the second is.
_LOW, _ENOUGH = 1 / 20, 1 / 10


class GivingWay:
    """One table's part in one primary context. It is a task of the reaper's."""

    def __init__(self, context: Context, lru: DeviceLRU) -> None:
        self.context = context
        self._lru = lru
        self._arena = Arena(context)
        self._due = time.monotonic() + _PERIOD

    def start(self) -> None:
        """The table is about to grow, so the daemon must look from now on."""
        if not reaper.is_postponed(self):
            reaper.submit(self)

    def allocate(self, nbytes: int, stream: Stream) -> Allocation | None:
        """A piece of a slab, or None if slabs do not work here. It takes only free memory."""
        try:
            if not has_slabs(self.context):
                return None
            return self.context.driver.call_relaxed(self._allocate, nbytes, stream)
        except MemoryError as error:
            reraise_interrupt(error)
            cause = str(error)
        raise OutOfMemoryError(cause)

    def _allocate(self, nbytes: int, stream: Stream) -> Allocation:
        if (piece := self._arena.find(nbytes, stream)) is not None:
            return piece
        self.compact()
        with always(self.start):  # The daemon stops looking if the table is emptied meanwhile.
            return self._arena.grow(nbytes, stream, max(self._lru.room(self.context), 0))

    def compact(self) -> None:
        """Turn the room of evicted entries into free memory, even at the cost of some others."""
        self._arena.compact()
        self.forget_lost()

    def forget_lost(self, empty: bool = False) -> None:
        """Evict what the driver has taken back. With `empty`, unused slabs go too."""
        if self._arena.slabs and self.context.check_alive():
            with self.context:
                for slab in list(self._arena.slabs):
                    slab.poll()
            if self._arena.release(empty):
                self._lru.evict_lost()

    def relieve(self) -> None:
        """With the context current: give memory back if the device is nearly full."""
        self.forget_lost(empty=True)
        device = self.context.device
        # The default pool trims itself soon.
        free = self.context.driver.mem_info()[0] + (device.pool.idle_bytes if device.pool else 0)
        if free < device.total * _LOW:
            lacking = self._arena.shrink(int(device.total * _ENOUGH) - free)
            self.forget_lost()
            stages.evict([self._lru], lacking)

    def advance(self) -> bool:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _PERIOD
            self.relieve()
        if self._lru.nbytes or self._arena.slabs:
            reaper.postpone(self, self._due)
        return True

    def abandon(self, error: Exception | None) -> None:
        if error is not None:
            warn_from_cleanup(f"the look at the device's free memory failed: {error!r}")
