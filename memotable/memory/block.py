"""The device's record of one allocation, which frees it once nobody can use it."""

import enum
from collections.abc import Callable
from typing import Any

from memotable import tracing
from memotable.concurrency.cleanup import leaked, warn_of_leak
from memotable.concurrency.interrupts import is_interrupt, reraise_interrupt
from memotable.concurrency.reaper import reaper
from memotable.cuda.context import Context
from memotable.cuda.driver import Event, Listing, Stream
from memotable.cuda.resource import (
    ManagedResource,
    Resource,
    chain,
    in_cupy_pool,
    is_ours,
    outlives_context,
)
from memotable.sizes import KiB

_SCRATCH_CHUNK_BYTES = 16 * KiB


class State(enum.Enum):
    KEPT = "kept"  # An entry or a pipeline holds it, and may lend it again.
    DETACHED = "detached"  # Only arrays hold it.
    PENDING = "pending"  # Only queued work holds it.
    FREED = "freed"


def nobody() -> None:
    """Stands in for a dead weak reference."""


_adopt = reaper.adopt  # All blocks share this one bound method.


class Block:
    """One allocation, as a task of the reaper's. `Device.blocks` keeps it alive until it is freed.

    While `token` lives, only the block's `Allocation` changes it. After that, the reaper's lock
    guards it.
    """

    __slots__ = (
        "context",
        "fences",
        "freed",
        "handle",
        "lease",
        "listing",
        "nbytes",
        "ptr",
        "resource",
        "scratch",
        "source",
        "streams",
        "token",
        "written",
    )

    def __init__(self, context: Context, token: object, stream: Stream) -> None:
        self.context = context
        self.ptr = self.nbytes = 0
        self.resource: Resource | None = None  # None if there is nothing for us to free
        self.source: object = None  # the caller's own array, if that is where the memory is
        self.freed = False
        self.streams = {stream.key: stream}  # These may have work that uses the block.
        self.fences: tuple[Event, ...] = ()  # These stand in for streams that were let go.
        self.written: Event = None  # This follows the last write.
        # The free list and address of `take_scratch`.
        self.scratch: tuple[list[int], int] | None = None
        # Set if another thread may free the block: see idle.py.
        self.listing: Listing | None = None
        # These three are weak references.
        self.handle: Callable[[], Any] = nobody
        self.lease: Callable[[], Any] = nobody
        self.token: Callable[[], Any] = reaper.on_death(token, _adopt, self)
        context.device.blocks[self] = None

    @property
    def state(self) -> State:
        if self.freed:
            return State.FREED
        if self.token() is None:
            return State.PENDING
        return State.DETACHED if self.handle() is None else State.KEPT

    def take_scratch(self, nbytes: int) -> int:
        """Return pinned host memory that work on this block may write. Call this at most once.

        The scratch memory is reused once the block has been freed, and so after all that work.
        """
        size, driver = 1 << (nbytes - 1).bit_length(), self.context.driver
        spare = self.context.spare_scratch.setdefault(size, [])
        if not spare:
            start = driver.call_relaxed(driver.host_alloc, chunk := max(size, _SCRATCH_CHUNK_BYTES))
            spare += range(start, start + chunk, size)
        self.scratch = spare, spare[-1]  # No call comes between these two lines.
        del spare[-1]
        return self.scratch[1]

    def fence_now(self, stream: Stream) -> None:
        if stream.key in self.streams:
            self._replace(stream.key, self.context.mark(stream.handle))

    def _replace(self, key: int, fence: Event) -> None:
        """Let `fence` stand in for a stream. A finalizer may have done the same meanwhile."""
        self.fences += (fence,)
        self.streams.pop(key, None)

    def fence_streams(self, but: int | None = None) -> None:
        """In relaxed mode: swap each stream for an event, unless it is borrowed or capturing."""
        context = self.context
        for key, stream in list(self.streams.items()):
            if not stream.borrowed and key != but:
                event = context.event()
                if context.driver.record_unless_capturing(event, stream.handle):
                    self._replace(key, event)
                else:
                    context.spare_events.append(event)

    def pass_fences(self) -> bool:
        """Drop the fences that have completed, and return whether none is left."""
        for fence in self.fences:
            if not self.context.driver.event_done(fence):
                return False
            if self.fences and self.fences[0] is fence:  # A finalizer may have freed the block.
                self.fences = self.fences[1:]
                self.context.spare_events.append(fence)
        return not self.fences

    def _keep_users_objects(self) -> None:
        """Keep the user's resource, array and streams from dying under the reaper's lock."""
        if self.resource is not self.context.device.pool or self.source is not None:
            reaper.drop_later((self.resource, self.source))
        for stream in self.streams.copy().values():
            if stream.owner is not None:
                reaper.drop_later(stream)

    def advance(self) -> bool:
        """Free the block if its work has ended. Return False to be polled again."""
        if self.freed or (self.resource is None and self.source is None):
            self._unregister()
            return True
        self.context.device.pending.add(self)
        self._keep_users_objects()
        self.fence_streams()
        if not all(stream.borrowed for stream in self.streams.values()):
            return False  # A stream is capturing.
        if self.streams:
            self.context.defer(next(iter(self.streams)), self)
            return True
        if not (self._leave_list() and self.pass_fences()):
            return False
        self.free_on(self.context.stream.handle)
        return True

    def _leave_list(self) -> bool:
        """Take the block off the idle list once its work has ended, and return whether it is off.

        Until then another allocator may free the block, and needs its fences to do so.
        """
        if (listing := self.listing) is None:
            return True
        is_done = all(map(self.context.driver.event_done, self.fences))
        return is_done and (listing.withdraw() or listing.is_freed())

    def resume(self, stream: Stream | None) -> None:
        """Go on freeing: a borrowed stream is valid again, or (None) the context has been idle."""
        self._keep_users_objects()
        if stream is None:
            self.streams = {key: s for key, s in self.streams.items() if not s.borrowed}
        else:
            self.fence_now(stream)
        reaper.submit(self)

    def free_on(self, stream: int) -> None:
        """Give the memory back, in the order of a stream that follows all its uses."""
        is_lost = self.listing is not None and not self.listing.withdraw()
        resource = self.resource
        if resource is not None and not (self.freed or is_lost):
            released = 0 if in_cupy_pool(resource) else self.nbytes
            try:
                self.freed = True  # A finalizer inside the call must not free it again.
                resource.deallocate(self.ptr, self.nbytes, stream)
            except BaseException as error:
                if is_interrupt(error) and is_ours(resource):
                    self.freed = False
                else:
                    self.abandon(error)
                reraise_interrupt(error)
                return
            self.context.device.released_bytes += released
        self._unregister()
        if tracing.enabled():
            where = "dead" if self.context.dead else "live"
            tracing.log("free", "%d bytes at %#x, %s context", self.nbytes, self.ptr, where)

    def _unregister(self) -> None:
        if self.listing is not None:
            self.listing.withdraw()
        context, spare = self.context, (*self.fences, self.written)
        self._keep_users_objects()
        self.freed, self.token = True, nobody
        self.streams, self.fences, self.written = {}, (), None
        self.resource = self.source = self.listing = None
        if self.ptr in context.pointers and context.pointers[self.ptr] is self:
            del context.pointers[self.ptr]
        context.device.pending.discard(self)
        context.device.blocks.pop(self, None)
        context.spare_events.extend(filter(None, spare))
        scratch, self.scratch = self.scratch, None
        if scratch is not None:
            scratch[0].append(scratch[1])

    def _after_context_death(self) -> None:
        """Most blocks go with their dead context, but a pool's must still be freed."""
        resource, context = None if self.freed else self.resource, self.context
        if resource is not None and outlives_context(resource) and not context.driver.forked:
            if self.token() is None:
                with context.backend.primary(context.device.ordinal) as primary:
                    self.free_on(primary.stream.handle)
            return
        if resource is not None:
            for link in chain(resource):
                if isinstance(link, ManagedResource):
                    link.forget(context.id, self.ptr)
        if not self.freed:
            message = "%d bytes at %#x, dead context: nothing to do"
            tracing.log("free", message, self.nbytes, self.ptr)
        self._unregister()

    def abandon(self, error: BaseException | None) -> None:
        try:
            if error is None:
                self._after_context_death()
        except Exception as failure:
            reraise_interrupt(failure)
            error = failure
        if error is not None:
            held = self.resource is not None or self.source is not None
            if self.source is not None:
                leaked.append(self.source)
            self._unregister()
            if held:
                warn_of_leak(self.nbytes, error)
