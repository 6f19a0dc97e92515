"""A slab: device memory that keeps its contents, yet gives way to any allocator in the process.

It is the only block of a pool of its own, and is *parked* after each use: freed, in stream order.
The pool keeps it mapped until the driver needs the room. Allocating it again gives the same
pointer either way, so only the ids of its physical blocks tell whether the contents have survived.
CUDA promises none of this. So a self-test comes first, and any doubt counts as a loss.
"""

import os
import time
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from memotable.device.allocation import Allocation, LostError
from memotable.device.context import Context
from memotable.device.device import ManagedResource
from memotable.device.release import reaper
from memotable.driver.base import KEEP_ALL, Event, Pool, Stream
from memotable.errors import BackendError, warn_of_leak
from memotable.host.memory import address
from memotable.interrupts import atomic, ignoring, reraise_interrupt
from memotable.locks import is_held_here, new_lock, take

T = TypeVar("T")

_ALIGNMENT = 256
_PATIENCE = 2.0  # Two threads can each hold the slab that the other wants, so waits must end.
_SAMPLES, _SAMPLE_BYTES = 16, 16  # The self-test looks at this many places in each granule.


def aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


class Slab(ManagedResource):
    """As a resource, it hands out pieces of itself. Its context must be a primary one.

    One thread uses it at a time, and each use follows the one before on the device. So a piece
    needs no events of its own, and its room can be used again as soon as it is freed.
    """

    def __init__(self, context: Context, nbytes: int) -> None:
        self.context = context
        self.nbytes = nbytes
        self.lost = False  # Once this is set, no new use begins.
        self.last_use = time.monotonic()
        self.lock = new_lock()  # It is held across a use, and guards the next group of fields.

        self._pool: Pool = None
        self._ptr = 0
        self._ids: list[int | None] = []  # There is one for each granule, as of the first use.
        self._held = 0  # This is the block's pointer while it is allocated.
        self._user: Stream | None = None  # The block was allocated here, and is not yet parked.
        self._ready = False  # Work may be queued on that stream.
        self._parked: Event = context.driver.create_event()  # This follows the last free, if any.
        self._parked_on: Stream | None = None  # None from an allocation until that holds again.

        # No call comes between reading these and writing them, so they need no lock.
        self.used = 0
        self._top = 0  # No piece has been above this offset.
        self._holes: dict[int, list[int]] = {}  # The pointers of freed pieces, by size.

    # Pieces

    def allocate(self, nbytes: int, stream: int = 0) -> int:
        holes = self._holes.get(size := aligned(nbytes))
        if self.lost or not (holes or self._top + size <= self.nbytes):
            raise MemoryError("the slab is full")
        if holes:
            ptr = holes[-1]
            del holes[-1]
        else:
            ptr = self._ptr + self._top
            self._top += size
        self.used += size
        return ptr

    def deallocate(self, ptr: int, nbytes: int, stream: int = 0) -> None:
        holes = self._holes.setdefault(size := aligned(nbytes), [])
        holes += (ptr,)
        self.used -= size

    def suits(self, nbytes: int, stream: Stream) -> bool:
        """Whether there is room for a piece, and `stream` would not wait for another's work."""
        size, last = aligned(nbytes), self._parked_on
        if self.lost or last is None or is_held_here(self.lock):
            return False
        if size > self.tail_bytes and not self._holes.get(size):
            return False
        return last.key == stream.key or self.context.driver.event_done(self._parked)

    @property
    def tail_bytes(self) -> int:
        """The room that no piece has had yet."""
        return self.nbytes - self._top

    @property
    def hole_bytes(self) -> int:
        """The room of freed pieces, which only others of the same sizes can use."""
        return self._top - self.used

    @property
    def idle_bytes(self) -> int:
        return 0 if self._pool is None else self.nbytes - self.used

    # Use

    def open(self, stream: Stream) -> None:
        """With the lock, in relaxed mode: get the memory."""
        context = self.context
        try:
            context.device.resources.add(self)
            self._pool = context.driver.create_pool(KEEP_ALL)
            context.runtime.slabs[self] = None
            self._then_park(stream, self._take_first, stream)
        except BaseException:
            self.lost = True
            raise

    def use(
        self, stream: Stream, ptr: int, nbytes: int, work: Callable[..., T], *arguments: Any
    ) -> T:
        """Run `work` with the block allocated, if the `nbytes` at `ptr` are as they were left."""
        lock = self.lock
        if is_held_here(lock):
            if not self._ready or self._user is not stream:
                raise LostError("a finalizer or a signal handler has interrupted a use")
            self._verify(ptr, nbytes)
            return work(*arguments)
        if not take(lock) and not (
            reaper.may_wait_for_entry() and atomic(lock.acquire, True, _PATIENCE)
        ):
            raise LostError("another thread is using the slab")
        try:
            self.last_use = time.monotonic()
            job = self._work, stream, ptr, nbytes, work, arguments
            result: T = self.context.driver.call_relaxed(self._then_park, stream, *job)
            return result
        finally:
            lock.release()

    def _then_park(self, stream: Stream, work: Callable[..., T], *arguments: Any) -> T:
        try:
            return work(*arguments)
        finally:
            self._ready = False
            try:
                self._park(stream)
            except BaseException:
                self._park(stream)
                raise

    def _work(
        self, stream: Stream, ptr: int, nbytes: int, work: Callable[..., T], arguments: Any
    ) -> T:
        try:
            if self._is_mapped():
                self._take(stream)
        except (BackendError, MemoryError) as error:
            reraise_interrupt(error)
        self.lost |= not self._ready
        self._verify(ptr, nbytes)
        return work(*arguments)

    def _is_mapped(self) -> bool:
        """Asking this first spares a full device the mapping of a block whose contents are gone."""
        if self.lost or self._parked_on is None:
            return False
        return self.context.driver.pool_reserved(self._pool) >= self.nbytes

    def _take_first(self, stream: Stream) -> None:
        self._take(stream)
        self._ptr = self._held
        self._ids = self._read_ids(self.context.driver.granule)
        if None in self._ids:
            raise BackendError("the driver gives no ids for a pool's physical blocks")

    def _take(self, stream: Stream) -> None:
        driver, last = self.context.driver, self._parked_on
        if last is not None and last.key != stream.key:
            driver.wait_event(stream.handle, self._parked)  # Otherwise it gets another block.
        self._held = driver.pool_malloc(self._pool, self.nbytes, stream.handle)
        self._user, self._parked_on, self._ready = stream, None, self._held == self._ptr

    def _read_ids(self, step: int) -> list[int | None]:
        places = range(self._held, self._held + self.nbytes, step)
        return list(map(self.context.driver.physical_id, places))

    def _verify(self, ptr: int, nbytes: int) -> None:
        """The ids are never read anew, so a granule that was lost can never pass again."""
        driver, offset = self.context.driver, ptr - self._ptr
        granule = driver.granule
        for index in range(offset // granule, -(-(offset + nbytes) // granule)):
            if self.lost or driver.physical_id(self._ptr + index * granule) != self._ids[index]:
                self.lost = True
        if self.lost:
            raise LostError("the slab has given way")

    def _park(self, stream: Stream) -> None:
        """This is safe to repeat. If it never succeeds, the next use finds the slab lost."""
        if self._user is stream:
            driver = self.context.driver
            if self._held:
                driver.pool_free(self._held, stream.handle)
                self._held = 0
            driver.record(self._parked, stream.handle)
            self._user, self._parked_on = None, stream

    # Loss and release

    def _if_unused(self, work: Callable[[], None]) -> None:
        if not is_held_here(self.lock) and take(self.lock):
            try:
                work()
            finally:
                self.lock.release()

    def poll(self) -> None:
        """With the context current: notice a loss without a use."""
        self._if_unused(self._poll)

    def _poll(self) -> None:
        try:
            if self._is_mapped():
                self._has_settled()
                return
        except BackendError as error:
            reraise_interrupt(error)
        self.lost = True

    def _has_settled(self) -> bool:
        """Whether its last free has ended. The driver lets go only once a wait has seen that."""
        driver = self.context.driver
        if not driver.event_done(self._parked):
            return False
        driver.synchronize_event(self._parked)
        return True

    def settle(self) -> None:
        """Wait until it can give way, which takes the end of the work that is queued on it."""
        driver = self.context.driver
        if self.context.check_alive():
            with self.context, ignoring(BackendError), driver.best_effort():
                driver.synchronize_event(self._parked)

    def trim(self) -> int:
        """Let the pool go if the slab is lost or empty. While a free is queued, that must wait."""
        before = self.idle_bytes
        if self.lost or not self.used:
            self._if_unused(self._close)
        return before - self.idle_bytes

    def _close(self) -> None:
        if self.used and not self.lost:  # Another thread has just taken a piece.
            return
        self.lost, context, failure = True, self.context, None
        try:
            if self._pool is not None and not context.driver.forked:
                if self._is_freeing():
                    return
                context.driver.release_pool(self._pool)
                self._pool = None  # An interrupt must not lead to a second release.
        except BackendError as error:
            reraise_interrupt(error)
            failure = error
        if self._held:
            failure = BackendError("the slab could not be parked")
        reaper.drop_later((self._user, self._parked_on))  # They hold a user's stream.
        self._pool, self._held, self._user, self._parked_on = None, 0, None, None
        context.runtime.slabs.pop(self, None)
        if failure is not None:
            warn_of_leak(self.nbytes, failure)

    def _is_freeing(self) -> bool:
        """Such a slab keeps its pool, since nothing would wait for the free afterwards."""
        if self.context.check_alive():
            with ignoring(BackendError), self.context:
                return not self._has_settled()
        return False

    # The self-test

    def passes_self_test(self) -> bool:
        """With the lock, on an open slab: whether the driver acts as this module expects."""
        driver, stream = self.context.driver, self.context.stream
        step = driver.granule // _SAMPLES
        places = range(self._ptr, self._ptr + self.nbytes, step)
        sent = np.frombuffer(os.urandom(len(places) * _SAMPLE_BYTES), np.uint8)
        back = np.zeros_like(sent)

        def visit(copy: Callable[[int, int], None]) -> list[int | None]:
            def work() -> list[int | None]:
                self._take(stream)
                for number, place in enumerate(places if self._ready else ()):
                    copy(place, number * _SAMPLE_BYTES)
                return self._read_ids(step)

            try:
                return self._then_park(stream, work)
            finally:
                driver.synchronize_stream(stream.handle)

        def write(place: int, offset: int) -> None:
            driver.copy_to_device(place, address(sent) + offset, _SAMPLE_BYTES, stream.handle)

        def read(place: int, offset: int) -> None:
            driver.copy_to_host(address(back) + offset, place, _SAMPLE_BYTES, stream.handle)

        ids = [ident for ident in self._ids for _ in range(_SAMPLES)]
        if visit(write) != ids or not self._is_mapped() or visit(read) != ids:
            return False
        driver.trim_pool(self._pool)  # This stands in for an allocator that needs the room.
        # np.array_equal would swallow a signal handler's exception, and answer False.
        if self._is_mapped() or sent.tobytes() != back.tobytes():
            return False
        return set(visit(lambda *_: None)).isdisjoint(ids)


class Piece(Allocation):
    """A part of a slab. Work on it goes through `read` and `write`, which raise LostError."""

    lendable = False  # An array would keep the whole slab from giving way.

    __slots__ = ("slab",)

    def __init__(self, slab: Slab, nbytes: int, stream: Stream) -> None:
        super().__init__(slab.context, None, 0, 0, stream)
        self.slab = slab
        self.block.free_without_waiting()
        self.allocate(slab, nbytes, stream.handle)

    def read(
        self, stream: Stream, ptr: int, nbytes: int, work: Callable[..., T], *arguments: Any
    ) -> T:
        return self.slab.use(stream, ptr, nbytes, work, *arguments)

    def write(self, stream: Stream, work: Callable[..., T], *arguments: Any) -> T:
        return self.slab.use(stream, self.ptr, 0, work, *arguments)

    @property
    def lost(self) -> bool:
        return self.slab.lost

    def follow_uses(self, stream: Stream) -> bool:
        return True
