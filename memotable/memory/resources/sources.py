"""The resources that get memory from the driver or from CuPy."""

import time
import weakref
from collections.abc import Callable
from typing import Any

from memotable.concurrency.cleanup import leaked, warn_from_cleanup
from memotable.concurrency.locks import short_lock
from memotable.concurrency.reaper import reaper
from memotable.cuda.context import Backend, Context
from memotable.cuda.driver import Driver, Pool, Stream
from memotable.cuda.framework import Cap
from memotable.cuda.resource import Resource
from memotable.errors import BackendError
from memotable.memory.resources.base import LiveBlocks, OnBackend, check_size
from memotable.sizes import parse_size

_TRIM_AFTER_S = 1.0  # seconds without a free, after which a pool gives idle memory back


class DriverResource(OnBackend):
    """Device memory straight from `cuMemAlloc`.

    Each free waits for all running kernels, and blocks launches meanwhile. Nothing is kept for
    reuse, so `idle_bytes` is always 0.

    Args:
        backend: "cuda", "emulated" or a backend object. None is that of its first user.
    """

    idle_bytes = 0
    from_driver = True

    def __init__(self, backend: Backend | str | None = None) -> None:
        super().__init__(backend)
        self._live_blocks: LiveBlocks[None] = LiveBlocks(self)

    def allocate(self, nbytes: int, stream: int = 0) -> int:
        """Return a pointer to a new `cuMemAlloc` block in the current context.

        Args:
            nbytes: The block's size in bytes.
            stream: Ignored, since any stream may use the block.

        Raises:
            MemoryError: The device is full.
        """
        context = self._context()
        ptr = context.driver.malloc(check_size(nbytes) or 1)
        self._live_blocks.out[context.id, ptr] = None
        return ptr

    def deallocate(self, ptr: int, nbytes: int, stream: int = 0) -> None:
        """Wait for `stream`, then free a block with `cuMemFree`, which waits for all kernels.

        Args:
            ptr: A pointer from `allocate`.
            nbytes: Ignored, since the block's size is known.
            stream: The integer handle of the stream with the block's last work.

        Raises:
            ForeignPointerError: `ptr` is not this resource's, or has been freed already.
        """
        context = self._context()
        context.driver.synchronize_stream(stream)  # cuMemFree does not promise to wait.
        self._live_blocks.take((context.id, ptr), ptr)
        try:
            context.driver.free(ptr)
        except BaseException:
            self._live_blocks.out[context.id, ptr] = None
            raise

    def trim(self) -> int:
        """Return 0, since this resource keeps no idle memory."""
        return 0

    def adopt(self, context: Context, ptr: int) -> None:
        """Take over a `cuMemAlloc` block of `context`."""
        self._live_blocks.out[context.id, ptr] = None

    def forget(self, context_id: int, ptr: int) -> None:
        self._live_blocks.out.pop((context_id, ptr), None)


class _DelayedTrim:
    """A task that waits for memotable's own stream once a pool's frees have paused.

    The driver gives back no block until a wait has seen its free end. Without `trim`, the task
    holds no reference to the resource, so it also empties the pool of one that has died meanwhile.
    """

    def __init__(self, context: Context, trim: Callable[[], int] | None = None) -> None:
        self.context = context
        self._trim = trim  # If given, it is called in place of the wait, and waits itself.
        self._last_free = 0.0

    def note_free(self, context: Context) -> None:
        self.context = context  # A device reset replaces it.
        self._last_free = time.monotonic()
        if not reaper.is_postponed(self):
            reaper.submit(self)

    def advance(self) -> bool:
        if time.monotonic() < self._last_free + _TRIM_AFTER_S:
            reaper.postpone(self, self._last_free + _TRIM_AFTER_S)
            return True
        if self._trim is None:
            self.context.driver.synchronize_stream(self.context.stream.handle)
        else:
            self._trim()
        return True

    def abandon(self, error: Exception | None) -> None:
        if error is not None:
            warn_from_cleanup(f"trimming the pool failed: {error!r}")


class PoolResource(OnBackend):
    """A stream-ordered memory pool of the driver's, on each device. A free never waits.

    The driver also takes back any idle memory that a plain allocation in this process needs.

    Args:
        backend: "cuda", "emulated" or a backend object. None is that of its first user.
        keep: The idle memory to keep on each device, as bytes or a string such as "1GiB" or "10%".
            The rest goes back to the driver by itself.
    """

    outlives_context = from_driver = True

    def __init__(self, backend: Backend | str | None = None, *, keep: int | str = "10%") -> None:
        super().__init__(backend)
        self._keep = parse_size(keep, "keep")
        self._live_blocks: LiveBlocks[None] = LiveBlocks(self)
        self._lock = short_lock()
        self._pools: dict[int, Pool] = {}  # by device
        self._delayed_trims: dict[int, _DelayedTrim] = {}  # by device

    def allocate(self, nbytes: int, stream: int = 0) -> int:
        """Return a pointer from the current device's pool, for work queued on `stream`.

        Args:
            nbytes: The block's size in bytes.
            stream: The integer handle of the stream that will use the block.

        Raises:
            MemoryError: The device is full.
        """
        context = self._context()
        pool = self._pools.get(context.device.ordinal) or self._create_pool(context)
        ptr = context.driver.pool_malloc(pool, check_size(nbytes) or 1, stream)
        self._live_blocks.out[ptr] = None
        return ptr

    def _create_pool(self, context: Context) -> Pool:
        with self._lock, context:
            if context.device.ordinal not in self._pools:
                context.device.resources.add(self)
                # The finalizer must not hold the driver, which holds the default pool.
                reaper.finalize(self, _release_pools, (weakref.ref(context.driver), self._pools))
                self._delayed_trims[context.device.ordinal] = self._new_delayed_trim(context)
                keep = self._keep.of(context.device.total)
                self._pools[context.device.ordinal] = context.driver.create_pool(keep)
            return self._pools[context.device.ordinal]

    def _new_delayed_trim(self, context: Context) -> _DelayedTrim:
        return _DelayedTrim(context)

    def deallocate(self, ptr: int, nbytes: int, stream: int = 0) -> None:
        """Queue a block's return to the pool on `stream`, without waiting.

        Args:
            ptr: A pointer from `allocate`.
            nbytes: Ignored, since the block's size is known.
            stream: The integer handle of the stream with the block's last work.

        Raises:
            ForeignPointerError: `ptr` is not this resource's, or has been freed already.
        """
        context = self._context()
        # The daemon must not touch any other context.
        if context.primary and (delayed_trim := self._delayed_trims.get(context.device.ordinal)):
            delayed_trim.note_free(context)
        self._live_blocks.take(ptr, ptr)
        try:
            context.driver.pool_free(ptr, stream)
        except BaseException:
            self._live_blocks.out[ptr] = None
            raise

    def trim(self) -> int:
        """Give the current device's idle memory to the driver, and return how many bytes."""
        with self._context() as context:
            if (pool := self._pools.get(context.device.ordinal)) is None:
                return 0
            before = context.driver.pool_idle(pool)
            context.driver.synchronize_stream(context.stream.handle)  # Our frees are queued there.
            context.driver.trim_pool(pool)
            return max(before - context.driver.pool_idle(pool), 0)

    @property
    def idle_bytes(self) -> int:
        """The bytes that the pools hold but have not handed out, on all devices."""
        backend = self._backend
        if backend is None or backend.driver.forked:
            return 0
        return sum(map(backend.driver.pool_idle, list(self._pools.values())))


def _release_pools(remains: tuple[Callable[[], Driver | None], dict[int, Pool]]) -> None:
    driver, pools = remains[0](), remains[1]
    if driver is None or driver.forked:
        return
    for device, pool in pools.copy().items():
        if device in pools:  # There is a finalizer for each device, and one can interrupt another.
            del pools[device]
            try:
                driver.release_pool(pool)
            except BaseException:
                pools[device] = pool
                raise


class DefaultPool(PoolResource):
    """A pool that trims itself once frees pause, since other processes cannot take its memory."""

    def _new_delayed_trim(self, context: Context) -> _DelayedTrim:
        return _DelayedTrim(context, self.trim)

    def handle(self, context: Context) -> Pool:
        """The driver's pool. A block must have been allocated from it already.

        A block that the interposer frees stays in `_live_blocks` until its address is used again.
        That can happen before its owner learns of the free, so the owner must not remove it.
        """
        return self._pools[context.device.ordinal]


def default_resource(context: Context) -> Resource:
    """The pool in a primary context. Elsewhere, plain blocks, which go with their context.

    Unlike `cuMemFree`, a pool's frees and trims neither wait for kernels nor block launches. But
    its blocks outlive their context, and a context that the user made may be destroyed at any time.
    """
    backend, device = context.backend, context.device
    if not context.primary:
        return DriverResource(backend)
    if device.pool is None:
        device.pool = (DefaultPool if context.driver.has_pools() else DriverResource)(backend)
    return device.pool


class CupyResource(OnBackend):
    """Device memory from any CuPy allocator, such as RMM's or `malloc_managed`.

    Args:
        allocator: A CuPy allocator or memory pool. None is the one that is current now.
        backend: "cuda", "emulated" or a backend object. None is that of its first user, or the
            process's default if `allocator` is None too.
    """

    def __init__(
        self, allocator: Callable[[int], Any] | None = None, backend: Backend | str | None = None
    ) -> None:
        super().__init__(backend)
        if allocator is None:
            allocator = self._context().framework.current_allocator()
        allocator = getattr(allocator, "malloc", allocator)  # A pool stands for its `malloc`.
        if not callable(allocator):
            raise TypeError(f"allocator must be callable, not {type(allocator).__name__}")
        self._allocator = allocator
        pool = getattr(allocator, "__self__", None)
        self._pool = pool if hasattr(pool, "free_all_blocks") else None
        self._live_blocks: LiveBlocks[tuple[Any, int]] = LiveBlocks(self)

    @property
    def in_library_pool(self) -> bool:
        return self._backend is not None and self._backend.framework.is_foreign_pool(self._pool)

    def cap(self) -> Cap | None:
        return None if self._backend is None else self._backend.framework.cap_of(self._allocator)

    def allocate(self, nbytes: int, stream: int = 0) -> int:
        """Call the allocator with `stream` current, and return the block's pointer.

        Args:
            nbytes: The block's size in bytes.
            stream: The integer handle of the stream that will use the block.

        Raises:
            MemoryError: The allocator has no room.
            BackendError: The current context is not a primary one.
        """
        context = self._context()
        if not context.primary:
            raise BackendError("CuPy's allocators work only in a primary context")
        with context.framework.use_stream(Stream(stream)):
            memory = context.framework.call_allocator(self._allocator, check_size(nbytes) or 1)
        ptr = int(memory.ptr)
        if dead := self._live_blocks.out.get(ptr):  # It went with a context that has died.
            leaked.append(dead)  # Never free it: the new allocation has the same address.
        self._live_blocks.out[ptr] = memory, stream
        return ptr

    def deallocate(self, ptr: int, nbytes: int, stream: int = 0) -> None:
        """Give a block back to the allocator, waiting for `stream` unless it was allocated there.

        Args:
            ptr: A pointer from `allocate`.
            nbytes: Ignored, since the block's size is known.
            stream: The integer handle of the stream with the block's last work.

        Raises:
            ForeignPointerError: `ptr` is not this resource's, or has been freed already.
        """
        # CuPy will reuse the block on the stream that it was allocated on, whatever `stream` is.
        if self._live_blocks.out.get(ptr, (None, stream))[1] != stream:
            with self._context() as context:
                context.driver.synchronize_stream(stream)
        self._live_blocks.take(ptr, ptr)

    def trim(self) -> int:
        """Free the idle blocks of the allocator's pool, if any, and return how many bytes."""
        before = self.idle_bytes
        if self._pool is not None:
            self._pool.free_all_blocks()
        return max(before - self.idle_bytes, 0)

    @property
    def idle_bytes(self) -> int:
        """The idle bytes in the allocator's pool, or 0 if it is not a pool."""
        return 0 if self._pool is None else int(self._pool.free_bytes())
