"""An adaptor that keeps freed blocks for reuse, stream by stream."""

from dataclasses import dataclass

from memotable.concurrency.cleanup import warn_of_leak
from memotable.concurrency.interrupts import reraise_interrupt
from memotable.concurrency.reaper import reaper
from memotable.cuda.context import Backend, Context
from memotable.cuda.driver import Event
from memotable.cuda.resource import Resource
from memotable.memory.allocation import Allocation
from memotable.memory.recycling import best_fits
from memotable.memory.resources.base import (
    LiveBlocks,
    OnBackend,
    backend_under,
    check_resource,
    check_size,
    was_not_freed,
)
from memotable.sizes import parse_size

_MAX_BLOCKS = 1024  # Every request looks through all the idle blocks of its context.


@dataclass(eq=False, slots=True)
class _IdleBlock:
    context: Context
    ptr: int
    nbytes: int
    stream_id: int  # Not the handle, because handles are reused.
    on_own_stream: bool  # memotable's own stream never waits behind a user's work.
    event: Event  # This follows the last work on the block.


class CachingResource(OnBackend):
    """An adaptor that keeps freed blocks for reuse.

    A block is reused on its own stream at once, and on another once its last work is done.

    Args:
        upstream: The resource that the blocks come from.
        backend: "cuda", "emulated" or a backend object. None is `upstream`'s, or its first user's.
        max_idle: The idle memory to keep in each context, as bytes or a string such as "1GiB" or
            "25%". Beyond it, the oldest idle blocks go back upstream.
    """

    def __init__(
        self,
        upstream: Resource,
        backend: Backend | str | None = None,
        *,
        max_idle: int | str = "25%",
    ) -> None:
        self.upstream = check_resource(upstream)
        super().__init__(backend or backend_under(upstream))
        self._max_idle = parse_size(max_idle, "max_idle")
        # Each block's context id and size, by pointer.
        self._live_blocks: LiveBlocks[tuple[int, int]] = LiveBlocks(self)
        self._idle: dict[_IdleBlock, None] = {}  # oldest first
        reaper.finalize(self, _release_all, (upstream, self._idle))

    def allocate(self, nbytes: int, stream: int = 0) -> int:
        """Return a pointer to an idle block that fits, or else to a new one from upstream.

        Args:
            nbytes: The block's size in bytes.
            stream: The integer handle of the stream that will use the block.

        Raises:
            MemoryError: Upstream has no room, even after `trim`.
        """
        nbytes, context = check_size(nbytes) or 1, self._context()
        context.device.resources.add(self)
        self._drop_dead()
        stream_id = context.driver.stream_id(stream)
        fitting = best_fits(self._idle_in(context), nbytes)
        fitting.sort(key=lambda block: block.stream_id != stream_id)
        if (block := self._claim(fitting, stream, stream_id)) is not None:
            ptr, nbytes = block.ptr, block.nbytes
            context.spare_events += (block.event,)
        else:
            try:
                ptr = self.upstream.allocate(nbytes, stream)
            except MemoryError:
                if not self.trim():
                    raise
                ptr = self.upstream.allocate(nbytes, stream)
        self._live_blocks.out[ptr] = context.id, nbytes
        return ptr

    def _idle_in(self, context: Context) -> list[_IdleBlock]:
        return [block for block in list(self._idle) if block.context is context]

    def _claim(self, blocks: list[_IdleBlock], stream: int, stream_id: int) -> _IdleBlock | None:
        """Take the first block that `stream` can have without waiting for a user's other work."""
        for block in blocks:
            driver = block.context.driver
            if block.stream_id != stream_id and not driver.event_done(block.event):
                if not block.on_own_stream:
                    continue
                driver.wait_event(stream, block.event)
            if block in self._idle:  # Another thread may have been quicker.
                del self._idle[block]
                return block
        return None

    def deallocate(self, ptr: int, nbytes: int, stream: int = 0) -> None:
        """Keep a block for reuse, or give it upstream if `max_idle` leaves no room.

        Args:
            ptr: A pointer from `allocate`.
            nbytes: Ignored, since the block's size is known.
            stream: The integer handle of the stream with the block's last work.

        Raises:
            ForeignPointerError: `ptr` is not this resource's, or has been freed already.
        """
        context, size = self._context(), self._live_blocks.look_up(ptr, ptr)[1]
        stream_id, room = context.driver.stream_id(stream), self._max_idle.of(context.device.total)
        if size <= room and self._shrink(context, room - size, stream, stream_id):
            on_own_stream = stream == context.stream.handle
            block = _IdleBlock(context, ptr, size, stream_id, on_own_stream, context.mark(stream))
            self._live_blocks.take(ptr, ptr)
            self._idle[block] = None
            return
        record = self._live_blocks.take(ptr, ptr)
        try:
            self.upstream.deallocate(ptr, size, stream)
        except BaseException as error:
            if was_not_freed(self.upstream, error):
                self._live_blocks.out[ptr] = record
            raise

    def _shrink(self, context: Context, keep: int, stream: int, stream_id: int) -> bool:
        """Give idle blocks back until `keep` bytes are left. False if too many are busy."""
        while True:
            idle = self._idle_in(context)
            if sum(block.nbytes for block in idle) <= keep and len(idle) < _MAX_BLOCKS:
                return True
            if (block := self._claim(idle, stream, stream_id)) is None:
                return False
            try:
                self.upstream.deallocate(block.ptr, block.nbytes, stream)
            except BaseException as error:
                if was_not_freed(self.upstream, error):
                    self._idle[block] = None
                else:
                    warn_of_leak(block.nbytes, error)
                reraise_interrupt(error)
            context.spare_events.append(block.event)

    def trim(self) -> int:
        """Give the current context's idle blocks upstream, trim that, and return the bytes freed.

        This waits for the last work on each block.
        """
        with self._context() as context:
            self._drop_dead()
            before, ours = self.idle_bytes, context.stream.handle
            for block in self._idle_in(context):
                with context.driver.best_effort():
                    context.driver.synchronize_event(block.event)
            self._shrink(context, 0, ours, context.driver.stream_id(ours))
            context.driver.synchronize_stream(ours)
            self.upstream.trim()
            return max(before - self.idle_bytes, 0)

    @property
    def idle_bytes(self) -> int:
        """The bytes in idle blocks here, plus upstream's idle bytes."""
        cached = sum(block.nbytes for block in list(self._idle) if not block.context.dead)
        return cached + self.upstream.idle_bytes

    def _drop_dead(self) -> None:
        if dead := [block for block in list(self._idle) if block.context.dead]:
            reaper.exclusively(_release, self.upstream, self._idle, dead)
            reaper.drain()  # Release them before upstream reuses their pointers.

    def forget(self, context_id: int, ptr: int) -> None:
        if self._live_blocks.out.get(ptr, (None,))[0] == context_id:  # A later block may be there.
            self._live_blocks.out.pop(ptr, None)


def _release(upstream: Resource, idle: dict[_IdleBlock, None], blocks: list[_IdleBlock]) -> None:
    """Have the reaper free each block under its context, when its work is done."""
    for block in blocks:
        allocation = Allocation(block.context, None, 0, 0, block.context.stream)
        if block in idle:
            allocation.adopt(upstream, block.ptr, block.nbytes)
            allocation.block.fences = (block.event,)
            del idle[block]
        allocation.retire()


def _release_all(remains: tuple[Resource, dict[_IdleBlock, None]]) -> None:
    upstream, idle = remains
    _release(upstream, idle, list(idle))
