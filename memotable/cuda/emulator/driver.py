"""The emulated driver's allocations, copies and pins."""

import ctypes
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from xxhash import xxh3_64_digest

from memotable._native import loader
from memotable.cuda.driver import ContextInfo, Event, MemoryModel
from memotable.cuda.emulator.contexts import EmulatedContexts
from memotable.cuda.emulator.idle import Listing
from memotable.cuda.emulator.memory import Device, Heap, Pool
from memotable.cuda.emulator.streams import Context
from memotable.cuda.fingerprint import CELL_BYTES, FINGERPRINT_BYTES
from memotable.cuda.gather import MAX_AXES, Gather
from memotable.errors import BackendError
from memotable.host import Array, Span
from memotable.host.mappings import backing
from memotable.host.memory import (
    address,
    address_range,
    aligned_bytes,
    array_at,
    bytes_at,
    overlap,
    reach,
)
from memotable.host.ranges import cut

if TYPE_CHECKING:
    from memotable._native.engine import Ring

_RING_EVENTS = 16
_Check = Callable[[], bool]  # whether one side of a queued copy is still there


class EmulatedDriver(EmulatedContexts):
    name = "emulated"

    def __init__(self, memory: int, devices: int) -> None:
        super().__init__()
        self._heap = Heap()
        self._devices = [Device(ordinal, memory, self._heap) for ordinal in range(devices)]
        self.model = MemoryModel()
        self._pins: dict[Span, Context] = {}
        self._rings: dict[tuple[Context, int], Ring] = {}
        self._host_memory: list[Array] = []  # Like device memory, this stays mapped for good.

    def _device(self) -> Device:
        return self._devices[self._current().device]

    def destroy_context(self, context: Context) -> None:
        with self._lock:
            for queue in context.queues:
                self._scheduler.cancel(queue)
            self._release_all(context)
            context.alive = False
            del self._contexts[context.handle]
            self._scheduler.run()

    def _release_all(self, context: Context) -> None:
        # The newest goes first, so that the next context gets the same pointers in the same order.
        for cell in reversed(list(self._heap.cells.values())):
            if cell.owner is context:
                self._devices[context.device].used -= cell.nbytes
                self._heap.release(cell)
        for span, pinner in self._pins.copy().items():
            if pinner is context:
                del self._pins[span]

    def device_count(self) -> int:
        return len(self._devices)

    def version(self) -> int:
        return 0

    def device_name(self, device: int) -> str:
        return "emulated device"

    def device_uuid(self, device: int) -> bytes:
        return device.to_bytes(16)

    def memory_model(self, device: int) -> MemoryModel:
        return self.model

    def mem_info(self) -> tuple[int, int]:
        """The free and total bytes of the current context's device."""
        self.context_id()
        device = self._device()
        return device.total - device.used, device.total

    def malloc(self, nbytes: int) -> int:
        """Allocate a block. This stands for other libraries' calls too, so idle blocks give way."""
        self._unsafe_call("an allocation")
        device = self._device()
        if nbytes <= 0:
            self._fail(f"an allocation of {nbytes} bytes")
        for listing in list(device.listed):
            if device.has_room(nbytes):
                break
            listing.free(self._scheduler)
        ptr = 0
        try:
            with self._lock:
                device.make_room(nbytes)
                ptr = self._heap.allocate(nbytes, device.ordinal, self._current())
                device.used += nbytes
        except BaseException:
            if ptr:
                self.free(ptr)
            raise
        return ptr

    def free(self, ptr: int) -> None:
        self._unsafe_call("a free")
        with self._lock:
            cell = self._heap.cells.get(ptr)
            if cell is None or not (cell.nbytes or cell.freeing_owner):
                self._fail(f"a double free, or a free of the stray pointer {ptr:#x}")
            if (cell.owner or cell.freeing_owner) is not self._current():
                self._fail(f"a free of {ptr:#x} under the wrong context")
            device, nbytes, cell.freeing_owner = self._device(), cell.nbytes, self._current()
            if nbytes:
                self._heap.release(cell)
                device.used -= nbytes
        cell.freeing_owner = None

    def allocation_size(self, ptr: int) -> int | None:
        cell = self._heap.cells.get(ptr)
        return cell.nbytes if cell is not None and cell.owner is self._current() else None

    def has_pools(self) -> bool:
        return True

    def create_pool(self, keep: int) -> Pool:
        pool = Pool(self._device(), keep)
        pool.device.pools += (pool,)
        return pool

    def release_pool(self, pool: Pool) -> None:
        pool.destroyed = True
        self.trim_pool(pool)
        pool.keep = 0
        pool.device.pools = [p for p in pool.device.pools if not p.destroyed]

    def _check_pool(self, pool: Pool) -> None:
        if pool.destroyed:
            self._fail("use of a pool that has been destroyed")

    def pool_malloc(self, pool: Pool, nbytes: int, stream: int) -> int:
        self._check_pool(pool)
        self._own_queue(stream, "an allocation")
        if nbytes <= 0:
            self._fail(f"an allocation of {nbytes} bytes")
        ptr = 0
        try:
            with self._lock:
                pool.device.make_room(nbytes, pool)
                ptr = self._heap.allocate(nbytes, pool.device.ordinal, pool)
                reused = nbytes if pool.idle > nbytes else pool.idle  # `min` would not be atomic.
                pool.idle -= reused
                pool.used += nbytes
                pool.device.used += nbytes - reused
        except BaseException:
            if ptr:
                self.pool_free(ptr, stream)
            raise
        return ptr

    def pool_free(self, ptr: int, stream: int) -> None:
        queue = self._own_queue(stream, "a free")
        with self._lock:
            cell = self._heap.cells.get(ptr)
            if cell is None or not isinstance(pool := cell.owner or cell.freeing_owner, Pool):
                self._fail(f"a double free, or a free of the stray pointer {ptr:#x}")
            if pool.device is not self._device():
                self._fail(f"a free of {ptr:#x} under a context of the wrong device")
            generation = cell.generation

            def free() -> None:
                if (nbytes := cell.nbytes) and cell.generation == generation:
                    self._heap.release(cell)
                    pool.used -= nbytes
                    pool.idle += nbytes
                    pool.shrink(max(pool.keep - pool.used, 0))

            cell.owner, cell.freeing_owner = None, pool
            self._scheduler.submit(queue, free)
        cell.freeing_owner = None

    def pool_idle(self, pool: Pool) -> int:
        return pool.idle

    def trim_pool(self, pool: Pool) -> None:
        with self._lock:
            pool.shrink(0)

    def listing(
        self, context: ContextInfo, stream: int, pool: Pool, ptr: int, nbytes: int
    ) -> Listing:
        return Listing(self, context.anchor, pool, ptr)

    def idle_freed_bytes(self, device: int) -> int:
        return self._devices[device].freed_bytes

    def _device_side(self, ptr: int, nbytes: int) -> _Check:
        cell = self._heap.find(ptr)
        if cell is None:  # It is a result of NumPy arithmetic, which stands in for CuPy's.
            return lambda: True
        if ptr + nbytes > cell.ptr + cell.nbytes:
            self._fail(f"a copy at {ptr:#x} into or out of freed memory, or past a block's end")
        generation = cell.generation
        return lambda: cell.nbytes > 0 and cell.generation == generation

    def _host_side(self, start: int, nbytes: int) -> _Check | None:
        """A check that the range is still pinned, or None if it is pageable."""
        first, last = self.pinned_span(start), self.pinned_span(start + nbytes - 1)
        if first != last:
            self._fail(f"a copy at {start:#x} spans the edge of a page-locked range")
        return None if first is None else lambda: first in self._pins

    def _queue_copy(self, stream: int, copy: Callable[[], object], *sides: _Check) -> None:
        def run() -> None:
            if all(side() for side in sides):
                copy()
            else:
                self.errors.append("memory was freed or unlocked under a queued copy")

        self._scheduler.submit(self._own_queue(stream, "a copy"), run)

    def copy_to_device(self, dst: int, src: int, nbytes: int, stream: int) -> None:
        with self._lock:
            device, host = self._device_side(dst, nbytes), self._host_side(src, nbytes)
            if host is None:
                staged = bytes(bytes_at(src, src + nbytes))
                self._queue_copy(stream, lambda: ctypes.memmove(dst, staged, nbytes), device)
            else:
                self._queue_copy(stream, lambda: ctypes.memmove(dst, src, nbytes), device, host)

    def copy_to_host(self, dst: int, src: int, nbytes: int, stream: int) -> None:
        if self.pinned_span(dst) is None:
            self.synchronize_stream(stream)  # The driver returns only when the bytes are there.
        with self._lock:
            sides = self._device_side(src, nbytes), self._host_side(dst, nbytes)
            self._queue_copy(stream, lambda: ctypes.memmove(dst, src, nbytes), *filter(None, sides))

    def copy_on_device(self, dst: int, src: int, nbytes: int, stream: int) -> None:
        with self._lock:
            sides = self._device_side(dst, nbytes), self._device_side(src, nbytes)
            self._queue_copy(stream, lambda: ctypes.memmove(dst, src, nbytes), *sides)

    def can_gather(self) -> bool:
        return True

    def gather(self, dst: int, src: int, job: Gather, stream: int) -> None:
        load, store = np.dtype(job.load), np.dtype(job.store)
        shape, strides = zip(*job.axes, strict=True)
        if len(shape) > MAX_AXES or math.gcd(src, *strides) % load.itemsize or dst % store.itemsize:
            self._fail("a gather with too many axes, or with a misaligned address")
        low, high = reach(shape, strides, load.itemsize)
        nbytes = job.size * store.itemsize

        def kernel() -> None:
            source = array_at(src, shape, strides, load)
            target = np.frombuffer(bytes_at(dst, dst + nbytes), store).reshape(shape)
            with np.errstate(all="ignore"):
                np.copyto(target, source, casting="unsafe")

        with self._lock:
            sides = self._device_side(dst, nbytes), self._device_side(src + low, high - low)
            self._queue_copy(stream, kernel, *sides)

    def can_fingerprint(self) -> bool:
        return True

    def fingerprint(self, results: int, src: int, nbytes: int, stream: int) -> None:
        cells = cut([(src, src + nbytes)], CELL_BYTES)
        size = len(cells) * FINGERPRINT_BYTES

        def kernel() -> None:
            found = [xxh3_64_digest(bytes_at(*cell), seed=cell[0]) for cell in cells]
            ctypes.memmove(results, b"".join(found), size)

        with self._lock:
            if (host := self._host_side(results, size)) is None:
                self._fail(f"a kernel's write to pageable memory at {results:#x}")
            self._queue_copy(stream, kernel, self._device_side(src, nbytes), host)

    def host_alloc(self, nbytes: int) -> int:
        self._unsafe_call("an allocation")
        self._host_memory.append(memory := aligned_bytes(nbytes))
        self._pins[address_range(memory)] = self._current()
        return address(memory)

    def launch_over(self, stream: int, kernel: Callable[[], object], spans: list[Span]) -> None:
        """Queue an array library's kernel, which uses the device memory in `spans`."""
        if not self._current().primary:
            self._fail("a CuPy kernel outside the primary context")
        with self._lock:
            sides = [self._device_side(start, stop - start) for start, stop in spans]
            self._queue_copy(stream, kernel, *sides)

    def pin(self, span: Span, read_only: bool) -> None:
        self._unsafe_call("a page-lock")
        kind = backing(span)
        context = self._current()
        if span[0] >= span[1] or (kind is not None and not kind.writable and not read_only):
            raise BackendError("the range is empty, or read-only and not flagged so")
        if any(overlap(span, other) for other in list(self._pins)):
            raise BackendError("part of the range is page-locked already")
        self._pins[span] = context

    def unpin(self, start: int) -> None:
        self._unsafe_call("an unlock")
        self._current()
        span = self.pinned_span(start)
        if span is None or span[0] != start:
            self._fail(f"an unlock of {start:#x}, where no locked range starts")
        if backing(span) is None and backing((id(self), id(self) + 1)) is not None:
            self.errors.append(f"memory at {start:#x} was unmapped while it was locked")
        del self._pins[span]

    def pinned_span(self, address: int) -> Span | None:
        for span in list(self._pins):
            if span[0] <= address < span[1]:
                return span
        return None

    def find_pinned(self, runs: Array) -> int | None:
        for start, stop in list(self._pins):
            for low in runs[(runs[:, 0] < stop) & (start < runs[:, 1]), 0][:1]:
                return max(start, int(low))
        return None

    def ring(self, index: int) -> "Ring | None":
        if (key := (self._current(), index)) not in self._rings:
            with self.relaxed():
                table = self.engine_table([self.create_event() for _ in range(_RING_EVENTS)])
                start = self.host_alloc(size := loader.engine().ring_size(index))
            self._rings.setdefault(key, loader.engine().Ring(start, size, *table))
        return self._rings[key]

    def ring_bytes(self) -> int:
        return sum(
            loader.engine().ring_size(index)
            for context, index in list(self._rings)
            if context.alive
        )

    def engine_table(self, events: list[Event]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """The operations and the events for a ring. Each method is looked up when it is called."""

        def method(name: str) -> Callable[..., object]:
            return lambda *arguments: getattr(self, name)(*arguments)

        copies = "copy_to_device", "copy_to_host"
        order = "record", "event_done", "synchronize_event", "synchronize_stream"
        set_up = "push", "exchange_capture_mode"
        return tuple(map(method, copies + order + set_up)), tuple(events)
