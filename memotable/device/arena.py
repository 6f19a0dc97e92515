"""A table's slabs on one device: which one takes a new piece, and which ones go."""

import logging

from memotable.device.context import Context
from memotable.device.slab import Piece, Slab, aligned
from memotable.driver.base import Stream
from memotable.errors import BackendError
from memotable.interrupts import always, ignoring, reraise_interrupt

_GROWTH = 8  # A new slab adds one part in this many, so that their number stays small.
_HOLES = 4  # Freed pieces may waste one part in this many of what is in use.
# Each pool reserves addresses for twice the device's memory, and a process has 128 TiB of them.
# These bound the slabs. Other devices' spare pools may take as many addresses again.
_MOST_SLABS, _ADDRESSES = 128, 32 << 40


def has_slabs(context: Context) -> bool:
    """Whether slabs work on this device. This raises MemoryError if it is too full to tell."""
    device = context.device
    if device.has_slabs is None:
        device.has_slabs = context.driver.call_relaxed(_self_test, context)
        if not device.has_slabs:
            message = "idle entries on device %d cannot give way: its pools failed the self-test"
            logging.getLogger("memotable").info(message, device.ordinal)
    return bool(device.has_slabs)


def _self_test(context: Context) -> bool:
    try:
        if not context.driver.has_pools():
            return False
        slab = Slab(context, 2 * context.driver.granule)
        with always(slab.trim), always(slab.settle), slab.lock:  # Nobody would trim it later.
            slab.open(context.stream)
            return slab.passes_self_test()
    except BackendError as error:
        reraise_interrupt(error)
        return False


class Arena:
    """Any thread may call it. Threads that race can each add a slab, which does no harm."""

    def __init__(self, context: Context) -> None:
        self.context = context
        # A lost slab stays here until its pool has gone and its pieces have been freed.
        self.slabs: dict[Slab, None] = {}

    def _live(self) -> list[Slab]:
        return [slab for slab in list(self.slabs) if not slab.lost]

    def find(self, nbytes: int, stream: Stream) -> Piece | None:
        """In relaxed mode: a piece of a slab that exists already."""
        for slab in reversed(list(self.slabs)):
            if slab.suits(nbytes, stream):
                with ignoring(MemoryError):  # Another thread may be quicker.
                    return Piece(slab, nbytes, stream)
        return None

    def grow(self, nbytes: int, stream: Stream, room: int) -> Piece:
        """In relaxed mode: a piece of a new slab. The table may take `room` more bytes later."""
        context, size = self.context, aligned(nbytes)
        granule, total = context.driver.granule, context.device.total
        spare = context.driver.mem_info()[0] - total // 10
        live = self._live()
        # Room that only a busy stream has kept this piece from counts against further growth.
        unused = sum(slab.tail_bytes for slab in live if slab.tail_bytes >= size)
        grown = (sum(slab.nbytes for slab in live) - 2 * unused) // _GROWTH
        wanted = min(grown, size + room, spare)
        pieces = max(wanted // granule * granule // size, 1)
        slab = Slab(context, -(-pieces * size // granule) * granule)
        if slab.nbytes > spare:
            raise MemoryError("a new slab would leave less than a tenth of the device free")
        most = min(_MOST_SLABS, _ADDRESSES // (2 * total))
        elsewhere = context.driver.spare_pools_elsewhere(context.device.ordinal)
        if len(context.runtime.slabs) >= min(most, 2 * most - elsewhere):
            raise MemoryError("there are too many slabs")
        with slab.lock:  # Nobody must take it for an empty one, and close it.
            self.slabs[slab] = None
            slab.open(stream)
            return Piece(slab, nbytes, stream)

    def compact(self) -> None:
        """Give up the emptiest slabs, until freed pieces waste little."""
        slabs = sorted(self._live(), key=lambda slab: slab.used / slab.nbytes)
        holes, used = sum(slab.hole_bytes for slab in slabs), sum(slab.used for slab in slabs)
        most = max(used // _HOLES, self.context.driver.granule)
        for slab in slabs:
            if slab.hole_bytes and (holes > most or not slab.used):
                holes -= slab.hole_bytes
                slab.lost = True

    def shrink(self, nbytes: int) -> int:
        """Give up slabs, empty and then oldest first, for `nbytes`. Return what is lacking."""
        for slab in sorted(self._live(), key=lambda slab: (bool(slab.used), slab.last_use)):
            if nbytes > 0:
                nbytes -= slab.nbytes
                slab.lost = True
        return nbytes

    def release(self, empty: bool) -> bool:
        """Close the lost slabs, and perhaps the `empty` ones. Say if any still has pieces."""
        stranded = False
        for slab in list(self.slabs):
            if slab.lost or empty:
                slab.trim()
            if slab.lost and slab.used:
                stranded = True
            elif slab.lost and slab not in self.context.runtime.slabs:
                self.slabs.pop(slab, None)
        return stranded
