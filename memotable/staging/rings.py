"""The pinned rings of one context, which are made only as copies need them."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from memotable._native import loader
from memotable.device.context import Context
from memotable.driver.base import Driver, Event
from memotable.errors import BackendError
from memotable.host import Array
from memotable.host.memory import HUGE_PAGE, address, aligned_bytes, extent
from memotable.interrupts import ignoring, reraise_interrupt
from memotable.locks import is_held_here, short_lock, take
from memotable.sizes import MiB

if TYPE_CHECKING:
    from memotable._native.engine import Ring

# A ring serves one copy at a time, and one stream until its copies have ended. Pinning takes time,
# so a program that makes only small copies gets only small rings.
SMALL, LARGE = 8 * MiB, 32 * MiB
SIZES = (SMALL,) * 4 + (LARGE,) * 3
_EVENTS = 16


class _Slot:
    """The memory and the events of one ring. The memory stays pinned until its context dies."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.start = 0  # This is set once the memory is pinned.
        self.refused = False  # The driver has refused both ways of getting that memory.
        self._memory: Array | None = None
        self.ring: Ring | None = None
        self._events: list[Event] = []
        self._lock = short_lock()

    def prepare(self, context: Context) -> None:
        """Make the ring, unless another call is doing so."""
        if not is_held_here(self._lock) and take(self._lock):
            try:
                with context:
                    self.ring = self.ring or self._make(context)
            finally:
                self._lock.release()

    def _make(self, context: Context) -> "Ring":
        """Each step is kept as soon as it is done, so the next call resumes after an interrupt."""
        driver = context.driver
        self.start = self.start or self._pin_memory(driver)
        while len(self._events) < _EVENTS:
            self._events.append(context.event())
        ring: Ring = loader.engine().Ring(self.start, self.size, *driver.engine_table(self._events))
        return ring

    def _pin_memory(self, driver: Driver) -> int:
        if self._memory is None:
            # Pinning huge pages of our own takes half the time of cuMemHostAlloc.
            self._memory = aligned_bytes(self.size)
        with ignoring(BackendError):  # Under confidential computing, only the driver's will do.
            if driver.pinned_span(start := address(self._memory)) is None:
                self._memory[::HUGE_PAGE] = 0  # This takes the faults outside the driver's lock.
                driver.pin(extent(self._memory), False)
            return start
        self._memory = None
        try:
            return driver.host_alloc(self.size)
        except BackendError:
            self.refused = True
            raise


class RingPool:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._slots = [_Slot(size) for size in SIZES]

    @property
    def nbytes(self) -> int:
        return sum(slot.size for slot in self._slots if slot.start)

    def candidates(self, nbytes: int) -> Iterator["Ring"]:
        """The rings to try for a copy of that size, best first."""
        wanted = SMALL if nbytes <= SMALL else LARGE
        for slot in self._slots:
            if slot.ring is not None and slot.size >= wanted:
                yield slot.ring
        yield from self._new_rings(wanted)
        if wanted > SMALL:
            yield from (slot.ring for slot in self._slots if slot.ring and slot.size == SMALL)
            yield from self._new_rings(SMALL)

    def _new_rings(self, size: int) -> Iterator["Ring"]:
        for slot in self._slots:
            if slot.ring is None and slot.size == size:
                if slot.refused:
                    return
                try:
                    slot.prepare(self._context)
                except (BackendError, OSError) as error:  # The host has no more memory to pin.
                    reraise_interrupt(error)
                    return
                if slot.ring is not None:
                    yield slot.ring
