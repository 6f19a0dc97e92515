"""An allocation that any thread may free between its uses, when another allocator needs the room.

While it is *listed*, each use takes it, queues the work, and gives it back with an event on the
work's stream. So those events are all that a free must wait for. An array's uses cannot be seen,
so lending *withdraws* it, and it is then an ordinary allocation until `relist` succeeds.

A block has one event for each stream, so a hit records one and never needs its stream again. Blocks
share only their pool, so a copy that is queued behind a kernel holds up no other entry.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from memotable.concurrency.interrupts import always
from memotable.cuda.driver import Event, Listing, Pool, Stream
from memotable.memory.allocation import MAX_FENCES, Allocation, LostError

T = TypeVar("T")


class IdleAllocation(Allocation):
    """An allocation that can give way. Once it has, any use of its memory raises LostError."""

    __slots__ = ("_fences", "_listing", "is_listed")

    _listing: Listing
    # The fence that each stream records again after a use, by stream key. Each of these streams
    # follows the last write.
    _fences: dict[int, Event]

    def register(self, pool: Pool, is_listed: bool) -> None:
        """Make the listing, before any other call. With `is_listed`, list the block at once.

        In that case the block must have been allocated on memotable's own stream.
        """
        context, block, own = self.context, self.block, self.context.stream
        self._fences, self.is_listed = {}, False
        self._listing = block.listing = context.driver.listing(
            context.info, own.handle, pool, self.ptr, self.nbytes
        )
        if is_listed:
            self.note_write(own)
            block.fence_now(own)
            self._fences, self.is_listed = {own.key: block.fences[-1]}, True

    @property
    def lost(self) -> bool:
        return self._listing.is_freed()

    def read(self, stream: Stream, work: Callable[..., T], *arguments: Any) -> T:
        if not self.is_listed:
            return super().read(stream, work, *arguments)
        listing, fence = self._listing, None
        try:
            if not listing.take():
                raise LostError
            fence = self._fences.get(stream.key) or self._add_stream(stream)
            self.is_read = True
            return work(*arguments)
        finally:
            try:
                error = listing.give_back(self.block.fences, fence, stream.handle)
            except BaseException:
                listing.give_back(self.block.fences, fence, stream.handle)
                raise
            if error:
                raise self.context.driver.failure("cuEventRecord", error)

    def _add_stream(self, stream: Stream) -> Event:
        """Order `stream` after the last write, and return a new fence for it."""
        block, driver = self.block, self.context.driver
        if len(block.fences) >= MAX_FENCES:
            self._fences = {}
            driver.call_relaxed(block.pass_fences)
        driver.wait_event(stream.handle, block.written)
        self._fences[stream.key] = fence = self.context.event()
        block.fences += (fence,)
        return fence

    def write(self, stream: Stream, work: Callable[..., T], *arguments: Any) -> T:
        if not self.is_listed:
            return super().write(stream, work, *arguments)
        result: T = self.read(stream, self._write, stream, work, arguments)
        return result

    def _write(self, stream: Stream, work: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        self._fences = {stream.key: self._fences[stream.key]}
        result = work(*arguments)
        self.context.driver.record(self.block.written, stream.handle)
        return result

    def is_ready_on(self, stream: Stream) -> bool:
        return stream.key in self._fences or super().is_ready_on(stream)

    def follow_uses(self, stream: Stream) -> bool:
        """As for any allocation, but while listed, return False if another stream's use is queued.

        That use may be behind a kernel, for which the program's own copy would not have waited.
        A refresh then goes to a new extent.
        """
        if not self.is_listed:
            return super().follow_uses(stream)
        own, driver = self._fences.get(stream.key), self.context.driver
        others = [fence for fence in self.block.fences if fence is not own]
        return not others or driver.call_relaxed(all, map(driver.event_done, others))

    def wait_for_uses(self, but: Stream) -> bool:
        self._withdraw()
        return super().wait_for_uses(but)

    def record_stream(self, stream: Stream) -> None:
        self._withdraw()
        super().record_stream(stream)

    def lend(self) -> object:
        self._withdraw()
        return super().lend()

    def _withdraw(self) -> None:
        self._fences, self.is_listed = {}, False
        if not self._listing.withdraw():
            raise LostError

    def relist(self) -> None:
        """In relaxed mode: list the block again, if it has no arrays and can be fenced."""
        block, listing = self.block, self._listing
        if self.is_listed or self.lease() is not None or block.written is None:
            return
        block.fence_streams()
        if not block.streams:
            with always(lambda: listing.give_back(block.fences, None, 0)):
                self.is_listed = listing.take()
