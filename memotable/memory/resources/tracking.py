"""An adaptor that counts, and can cap, what passes through it."""

from memotable.cuda.backends import get_backend
from memotable.cuda.framework import Cap
from memotable.cuda.resource import ManagedResource, Resource
from memotable.errors import OutOfMemoryError
from memotable.memory.resources.base import (
    LiveBlocks,
    backend_under,
    check_resource,
    check_size,
    was_not_freed,
)
from memotable.sizes import format_size, parse_size


class TrackingResource(ManagedResource):
    """An adaptor that counts what is allocated through it, and can cap it.

    Args:
        upstream: The resource that the blocks come from.
        limit: A cap on `current_bytes`, as bytes or a string such as "1GiB" or "50%", or None.

    Attributes:
        allocations: The number of blocks ever allocated.
        current_bytes: The bytes that are allocated now.
        peak_bytes: The highest that `current_bytes` has been.
    """

    def __init__(self, upstream: Resource, limit: int | str | None = None) -> None:
        self.upstream = check_resource(upstream)
        self._limit = None if limit is None else parse_size(limit, "limit")
        self._live_blocks: LiveBlocks[int] = LiveBlocks(self)
        # A dead context's block may lose its address to a new one before its death is noticed.
        self._displaced: list[int] = []
        self._requested = 0  # bytes that upstream is being asked for right now
        self.allocations = 0
        self.current_bytes = 0
        self.peak_bytes = 0

    @property
    def limit(self) -> int | None:
        """The cap in bytes, or None. A percentage is taken of the current device."""
        if self._limit is None:
            return None
        relative = self._limit.relative
        return self._limit.of(get_backend(backend_under(self)).mem_info()[1] if relative else 0)

    def cap(self) -> Cap | None:
        limit = self.limit
        return None if limit is None else Cap(self, limit, self.current_bytes + self._requested)

    def allocate(self, nbytes: int, stream: int = 0) -> int:
        """Allocate a block from upstream, count it, and return its pointer.

        Args:
            nbytes: The block's size in bytes.
            stream: The integer handle of the stream that will use the block.

        Raises:
            MemoryError: The block would pass the limit, or upstream has no room.
        """
        # No call comes between reading a counter and writing it, so no other thread can either.
        nbytes, limit, out = check_size(nbytes), self.limit, self._live_blocks.out
        if limit is not None and self.current_bytes + self._requested + nbytes > limit:
            raise OutOfMemoryError(
                f"{format_size(nbytes)} on top of {format_size(self.current_bytes)} would "
                f"pass this TrackingResource's limit of {format_size(limit)}"
            )
        self._requested += nbytes
        try:
            ptr = self.upstream.allocate(nbytes, stream)
        finally:
            self._requested -= nbytes
        if ptr in out:
            self.current_bytes -= out[ptr]
            self._displaced += (ptr,)
        out[ptr] = nbytes
        self.allocations += 1
        self.current_bytes += nbytes
        if self.current_bytes > self.peak_bytes:
            self.peak_bytes = self.current_bytes
        return ptr

    def deallocate(self, ptr: int, nbytes: int, stream: int = 0) -> None:
        """Give a block back upstream, and take it off `current_bytes`.

        Args:
            ptr: A pointer from `allocate`.
            nbytes: Ignored, since the block's size is known.
            stream: The integer handle of the stream with the block's last work.

        Raises:
            ForeignPointerError: `ptr` is not this resource's, or has been freed already.
        """
        size = self._live_blocks.take(ptr, ptr)
        try:
            self.upstream.deallocate(ptr, size, stream)
        except BaseException as error:
            if was_not_freed(self.upstream, error):
                self._live_blocks.out[ptr], size = size, 0
            raise
        finally:
            self.current_bytes -= size

    def trim(self) -> int:
        """Trim upstream, and return how many bytes it gave back."""
        return self.upstream.trim()

    @property
    def idle_bytes(self) -> int:
        """Upstream's idle bytes. This adaptor keeps none."""
        return self.upstream.idle_bytes

    def forget(self, context_id: int, ptr: int) -> None:
        if ptr in self._displaced:
            self._displaced.remove(ptr)
        elif ptr in self._live_blocks.out:
            self.current_bytes -= self._live_blocks.out[ptr]
            del self._live_blocks.out[ptr]
