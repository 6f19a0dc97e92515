"""An owner's handle on a block of device memory: its leases, and the streams that use it."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from memotable.cuda.context import Context
from memotable.cuda.driver import Event, Stream
from memotable.cuda.resource import Resource
from memotable.errors import MemoTableError
from memotable.memory.block import Block, nobody

T = TypeVar("T")

_MAX_STREAMS = 16  # A block with no array over it keeps at most this many streams alive.
MAX_FENCES = 16  # A block with about this many fences drops those that have completed.
_NO_KEYS: frozenset[int] = frozenset()


class LostError(MemoTableError):
    """Idle memory has given way to another allocator. What was in it must be sent again."""

    def __str__(self) -> str:
        return "the memory has given way to another allocator"


class Allocation:
    """A handle on one `Block`. Its owner serializes all calls.

    The memory is freed once the handle is retired or dropped, no array is over it, and the work on
    its streams has ended. Arrays hold the memory through a *lease*. A *fence* is an event that
    stands for the work that a stream had queued.
    """

    __slots__ = (
        "__weakref__",
        "_token",
        "_unordered_keys",
        "block",
        "context",
        "is_read",
        "lease",
        "nbytes",
        "ptr",
        "source",
    )

    def __init__(
        self,
        context: Context,
        resource: Resource | None,
        ptr: int,
        nbytes: int,
        stream: Stream,
        source: object = None,
    ) -> None:
        """Take over existing memory. With no resource, prepare for `allocate` or `adopt`."""
        # This handle and the lease each hold the token, and its death releases the block. The
        # collector does not track ndarrays, so it dies only when both really have, and not before
        # the finalizers of a garbage cycle, which may still use the memory.
        self._token: Any = np.empty(0)
        self.block = block = Block(context, self._token, stream)
        block.handle = weakref.ref(self)
        self.context = context
        self.lease: Any = nobody  # Calling this gives the lease while any array over it lives.
        # Streams that use the block, but may not wait for its last write.
        self._unordered_keys = _NO_KEYS
        self.is_read = False  # `read` has been called, so some stream may have a read queued.
        self.source = block.source = source
        self.ptr = block.ptr = ptr
        self.nbytes = block.nbytes = nbytes
        if resource is not None:
            self.adopt(resource, ptr, nbytes)

    def adopt(self, resource: Resource, ptr: int, nbytes: int) -> None:
        """Take over memory that `resource` will free. This is atomic."""
        block = self.block
        self.ptr = block.ptr = ptr
        self.nbytes = block.nbytes = nbytes
        block.resource, self.context.pointers[ptr] = resource, block

    def allocate(self, resource: Resource, nbytes: int, stream: int) -> None:
        """Get the memory. The owner exists first, so that no interrupt can lose the pointer."""
        block = self.block
        ptr = resource.allocate(nbytes, stream)
        if ptr.__class__ is not int or ptr <= 0:
            ptr = _as_pointer(ptr, resource)
        # These lines repeat `adopt`, because a call here could be interrupted.
        self.ptr = block.ptr = ptr
        self.nbytes = block.nbytes = nbytes
        block.resource, self.context.pointers[ptr] = resource, block

    @property
    def lost(self) -> bool:
        """Whether the memory is known to have been freed for another allocator: see idle.py."""
        return False

    @property
    def streams(self) -> dict[int, Stream]:
        """The streams that may have work that uses the block, by key."""
        return self.block.streams

    @property
    def written(self) -> Event:
        """An event that follows the last write."""
        return self.block.written

    @written.setter
    def written(self, event: Event) -> None:
        self.block.written = event

    def lend(self) -> object:
        """The object that arrays over this block must keep alive."""
        lease = self.lease()
        if lease is None:
            lease = self._token[...]  # A view keeps its base alive.
            self.lease = self.block.lease = weakref.ref(lease)
        return lease

    def read(self, stream: Stream, work: Callable[..., T], *arguments: Any) -> T:
        """Call `work`, which queues a read of the block on `stream`, and record that use."""
        self.record_stream(stream)
        self.is_read = True
        result = work(*arguments)
        if stream.borrowed:  # A borrowed stream can be fenced only during this call.
            if self.lease() is None:  # No array can queue more work on this block.
                self.block.fence_now(stream)
                self._bound_fences()
            else:
                self.add_fence(stream)
        return result

    def add_fence(self, stream: Stream) -> None:
        """Count the work now on `stream` as a use, whatever becomes of that stream."""
        fence = self.context.mark(stream.handle)
        self.block.fences += (fence,)
        self._bound_fences()

    def _bound_fences(self) -> None:
        if len(self.block.fences) > MAX_FENCES:
            self.context.driver.call_relaxed(self.block.pass_fences)

    def write(self, stream: Stream, work: Callable[..., T], *arguments: Any) -> T:
        """Call `work`, which queues a write on `stream`. That stream must follow earlier uses."""
        result = work(*arguments)
        self.note_write(stream)
        return result

    def note_write(self, stream: Stream) -> None:
        """Record a write that was queued on `stream`, which had waited for all earlier uses."""
        block = self.block
        if block.written is None:
            block.written = self.context.event()
        self.context.driver.record(block.written, stream.handle)
        if self.lease() is None:
            block.streams, self._unordered_keys = {stream.key: stream}, _NO_KEYS
        else:  # Arrays over other parts of the block may still be used on their streams.
            self._unordered_keys = frozenset(block.streams) - {stream.key}

    def is_ready_on(self, stream: Stream) -> bool:
        """Whether `stream` is known to follow the last write."""
        return stream.key in self.block.streams and stream.key not in self._unordered_keys

    def record_stream(self, stream: Stream) -> None:
        """Order `stream` after the last write, and hold the release for its work."""
        block, key = self.block, stream.key
        if key in block.streams and key not in self._unordered_keys:
            return
        if block.written is not None:
            self.context.driver.wait_event(stream.handle, block.written)
        if len(block.streams) >= _MAX_STREAMS and self.lease() is None:
            with self.context:
                block.fence_streams()
                block.pass_fences()
        block.streams[key] = stream
        if self._unordered_keys:
            self._unordered_keys -= {key}

    def follow_uses(self, stream: Stream) -> bool:
        """Order `stream` after the last write and every use. False if some cannot be followed."""
        self.record_stream(stream)
        driver = self.context.driver
        return self._wait_for_each_use(
            stream, lambda fence: driver.wait_event(stream.handle, fence)
        )

    def wait_for_uses(self, but: Stream) -> bool:
        """As `follow_uses`, but the host waits, and not for the work that is queued on `but`."""
        block, driver = self.block, self.context.driver
        if self.is_ready_on(but) and len(block.streams) == 1 and not block.fences:
            return True
        wait = functools.partial(driver.call_relaxed, driver.synchronize_event)
        if block.written is not None:
            wait(block.written)
        return self._wait_for_each_use(but, wait)

    def _wait_for_each_use(self, but: Stream, wait: Callable[[Event], object]) -> bool:
        block = self.block
        # An array that is out may be used again on any stream that it was handed out for.
        users = dict(block.streams) if self.lease() is not None or self.source is not None else {}
        users.pop(self.context.stream.key, None)  # Our own stream has only filled the block.
        try:
            if block.streams.keys() - {but.key}:
                self.context.driver.call_relaxed(block.fence_streams, but.key)
            followed = not block.streams.keys() - {but.key}
        finally:
            block.streams.update(users)
        for fence in block.fences:
            wait(fence)
        fences, block.fences = block.fences, ()
        self.context.spare_events.extend(fences)
        return followed

    def fence_now(self, stream: Stream) -> None:
        """Swap a live `stream` for a fence. The caller will queue no more on it for this block."""
        self.block.fence_now(stream)

    def retire(self) -> None:
        """Give up the handle now, without waiting for it to be dropped. This is safe to repeat."""
        self.block.handle = nobody
        self.source = self._token = None  # Its death, with the last lease, queues `Block.advance`.


def _as_pointer(ptr: Any, resource: Resource) -> int:
    if isinstance(ptr, bool) or not hasattr(ptr, "__index__") or int(ptr) <= 0:
        raise TypeError(f"{type(resource).__name__}.allocate returned {ptr!r}, not a pointer")
    return int(ptr)
