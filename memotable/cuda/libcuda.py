"""NVIDIA's driver, through cuda-bindings.

Copies go through here and not through CuPy, which switches to the primary context by itself.
"""

import ctypes
import os
import struct
import time
import weakref
from collections.abc import Callable
from itertools import starmap
from typing import TYPE_CHECKING, Any

from cuda.bindings import driver as cu

from memotable._native import loader
from memotable._native.cores import usable_cores
from memotable.concurrency.interrupts import reraise_interrupt
from memotable.cuda import fingerprint, gather
from memotable.cuda.driver import (
    ContextInfo,
    Driver,
    Event,
    Listing,
    MemoryModel,
    Pool,
    cannot_start,
)
from memotable.cuda.gather import Gather
from memotable.errors import BackendError, OutOfMemoryError
from memotable.host import Array, Span
from memotable.host.memory import PAGE
from memotable.host.ram import machine_ram

if TYPE_CHECKING:
    from memotable._native.engine import Ring

_Result = cu.CUresult
_Pointer = cu.CUpointer_attribute
_PoolAttribute = cu.CUmemPool_attribute
_CURRENT = cu.CUcontext(0)
_LEGACY = 1  # CU_STREAM_LEGACY
_RELAXED = int(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
_NON_BLOCKING = int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
_NO_TIMING = int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
# What the query of an event that was recorded into a capture gives.
_CAPTURED = _Result.CUDA_ERROR_CAPTURED_EVENT, _Result.CUDA_ERROR_INVALID_VALUE
# An event on an idle stream completes in this time. Waiting saves the reaper a second poll.
_EVENT_WAIT_S = 50e-6
_HOST = int(cu.CUmemorytype.CU_MEMORYTYPE_HOST)
_GATHER_THREADS, _MAX_GATHER_BLOCKS = 256, 1 << 16
_FIELDS = {
    "type": _Pointer.CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
    "is_managed": _Pointer.CU_POINTER_ATTRIBUTE_IS_MANAGED,
    "on_device": _Pointer.CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
    "start": _Pointer.CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
    "size": _Pointer.CU_POINTER_ATTRIBUTE_RANGE_SIZE,
    "context": _Pointer.CU_POINTER_ATTRIBUTE_CONTEXT,
    "buffer_id": _Pointer.CU_POINTER_ATTRIBUTE_BUFFER_ID,
}
_ATTRIBUTES = (ctypes.c_int * len(_FIELDS))(*map(int, _FIELDS.values()))
_PLACES = struct.Struct(f"{len(_FIELDS)}Q")
_IGNORED = ctypes.c_uint64()  # Any thread may write an answer here, and none reads it.
# The bindings run Python code after each call, where an interrupt would lose the result. So all
# that acquires or releases is called through ctypes, as is all that must pass the interposer by.
# These are the symbols and their parameters. With no _ptsz in a name, stream 0 is the legacy one.
_WORD, _FLAGS, _OUT = ctypes.c_uint64, ctypes.c_uint, ctypes.POINTER(ctypes.c_uint64)
_ATOMIC: dict[str, tuple[Any, ...]] = {
    "cuCtxPushCurrent_v2": (_WORD,),
    "cuCtxPopCurrent_v2": (_OUT,),
    "cuThreadExchangeStreamCaptureMode": (ctypes.POINTER(ctypes.c_int),),
    "cuMemAlloc_v2": (_OUT, _WORD),
    "cuMemFree_v2": (_WORD,),
    "cuMemPoolCreate": (_OUT, _WORD),
    "cuMemAllocFromPoolAsync": (_OUT, _WORD, _WORD, _WORD),
    "cuMemFreeAsync": (_WORD, _WORD),
    "cuMemHostRegister_v2": (_WORD, _WORD, _FLAGS),
    "cuMemHostUnregister": (_WORD,),
    "cuMemHostAlloc": (_OUT, _WORD, _FLAGS),
    "cuEventCreate": (_OUT, _FLAGS),
    "cuDeviceGetUuid_v2": (ctypes.c_char_p, ctypes.c_int),
    "cuMemGetInfo_v2": (_OUT, _OUT),
    "cuMemcpyHtoDAsync_v2": (_WORD, _WORD, _WORD, _WORD),
    "cuMemcpyDtoHAsync_v2": (_WORD, _WORD, _WORD, _WORD),
    "cuPointerGetAttributes": (_FLAGS, ctypes.c_void_p, ctypes.c_char_p, _WORD),
}
# The calls whose callers make room and try again when the device is full.
_RETRIED = "cuMemAlloc", "cuMemAllocFromPoolAsync", "cuMemPoolCreate", "cuStreamCreate"

_MEMORY_MODEL = (
    cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS,
    cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES,
    cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_INTEGRATED,
)


class _Memory(ctypes.Structure):
    """What the driver knows of an address. Each field is 0 where it knows nothing."""

    _fields_ = [(name, ctypes.c_uint64) for name in _FIELDS]


class _Event(cu.CUevent):  # type: ignore[misc]
    """Unlike its base, this takes weak references."""


def _handle(stream: int) -> int:
    """Name the legacy stream explicitly, since the bindings can be set to read 0 as per-thread."""
    return stream or _LEGACY


def _failure(name: str, result: Any) -> Exception:
    message = f"{name} failed with {result.name}"
    if result == _Result.CUDA_ERROR_OUT_OF_MEMORY and name in _RETRIED:
        return MemoryError(message)
    error, meaning = cu.cuGetErrorString(result)
    return BackendError(message if error else f"{message} ({meaning.decode()})")


def _call(function: Any, *args: object) -> Any:
    reply = function(*args)
    if reply[0]:
        raise _failure(function.__name__, reply[0])
    return reply[-1]


def _failure_of_code(name: str, code: int) -> Exception:
    """As `_failure`, for a plain number. A new driver may return one that the bindings lack."""
    known = [member for member in _Result if member == code]
    return _failure(name, known[0]) if known else BackendError(f"{name} failed with error {code}")


def _set_threshold(pool: Pool, nbytes: int) -> None:
    """Each synchronization gives back the pool's idle memory beyond this."""
    threshold = _PoolAttribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    _call(cu.cuMemPoolSetAttribute, pool, threshold, cu.cuuint64_t(nbytes))


def _launch(kernel: Any, blocks: int, threads: int, parameters: bytes, stream: int) -> None:
    """Queue a kernel that takes all its parameters as one array of bytes."""
    pointer = ctypes.c_char_p(parameters)
    shape = blocks, 1, 1, threads, 1, 1
    _call(cu.cuLaunchKernel, kernel, *shape, 0, _handle(stream), ctypes.addressof(pointer), 0)


def _is_ready(query: Any, subject: object) -> bool:
    (result,) = query(subject)
    if result and result != _Result.CUDA_ERROR_NOT_READY:
        raise _failure(query.__name__, result)
    return not result


def _is_usable(event: Event) -> bool:
    """Whether a new event was recorded outside a capture. This waits briefly for it to end."""
    deadline = time.perf_counter() + _EVENT_WAIT_S
    while (result := cu.cuEventQuery(event)[0]) == _Result.CUDA_ERROR_NOT_READY:
        if time.perf_counter() > deadline:
            return True
    if result and result not in _CAPTURED:
        raise _failure("cuEventQuery", result)
    return not result


class CudaDriver(Driver):
    name = "cuda"

    def __init__(self) -> None:
        # This loads the driver but does not start it, so that a program can still choose its
        # devices, or fork, after making a table.
        error, version = cu.cuDriverGetVersion()
        if error or not version:
            raise cannot_start(OSError("no NVIDIA driver answers"))
        super().__init__()
        self._started = False
        self._has_compiler: bool | None = None
        self._kernels: dict[tuple[Any, ...], Any] = {}  # by context id, name and variant
        library = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
        self._atomic = {
            symbol.removesuffix("_v2"): loader.driver_function(library, symbol, *parameters)
            for symbol, parameters in _ATOMIC.items()
        }
        self._models: dict[int, MemoryModel] = {}  # by device
        self._anchors: dict[int, int] = {}  # by context id; see is_alive
        self._events: dict[weakref.ref[_Event], int] = {}  # their handles
        self._dropped_events: dict[int, list[weakref.ref[_Event]]] = {}  # by context id
        self._primaries: dict[int, int] = {}  # device by handle
        self._legacy_proxies: dict[int, Any] = {}  # by context id; see record_unless_capturing
        self._pool_devices: dict[int, int] = {}  # by handle
        self._spare_pools: dict[int, None] = {}  # their handles; see release_pool

    def _change(self, name: str, *args: object) -> None:
        """Call the driver, so that no signal handler can run between its return and ours."""
        [error] = starmap(self._atomic[name], (args,))
        if error:
            raise _failure_of_code(name, error)

    def _start(self) -> None:
        self.refuse_if_forked()
        if not self._started:
            (error,) = cu.cuInit(0)
            if error:
                raise cannot_start(_failure("cuInit", error))
            self._started = True

    def note_fork(self) -> None:
        self.forked = self._started

    def device_count(self) -> int:
        self._start()
        return int(_call(cu.cuDeviceGetCount))

    def device_name(self, device: int) -> str:
        self._start()
        name: bytes = _call(cu.cuDeviceGetName, 128, device)
        return name.partition(b"\0")[0].decode()

    def device_uuid(self, device: int) -> bytes:
        self._start()
        # The bindings for CUDA 12 call the first version, which gives all MIG slices one UUID.
        self._change("cuDeviceGetUuid", uuid := ctypes.create_string_buffer(16), device)
        return uuid.raw

    def version(self) -> int:
        return int(_call(cu.cuDriverGetVersion))

    def current_device(self) -> int:
        self.context_id()
        return int(_call(cu.cuCtxGetDevice))

    def memory_model(self, device: int) -> MemoryModel:
        if device not in self._models:
            self._start()
            answers = [bool(_call(cu.cuDeviceGetAttribute, a, device)) for a in _MEMORY_MODEL]
            self._models[device] = MemoryModel(*answers)
        return self._models[device]

    def mem_info(self) -> tuple[int, int]:
        device = self.current_device()
        self._change("cuMemGetInfo", *(answers := (_WORD(), _WORD())))
        free, total = (answer.value for answer in answers)
        if self.memory_model(device).integrated:
            # The driver counts the page cache as used, though the kernel gives that up on demand.
            free = min(max(free, machine_ram()), total)
        return free, total

    def context_id(self) -> int:
        if self.forked or not self._started:
            self._start()
        # With no context, asking for its id would be an error that a sanitizer reports.
        handle = int(cu.cuCtxGetCurrent()[1] or 0)
        error, found = cu.cuCtxGetId(_CURRENT) if handle else (True, 0)
        if error:
            if handle and handle not in self._primaries:  # A primary one has only been reset.
                raise _failure("cuCtxGetId", error)
            device = self._primaries[handle] if handle else 0
            _call(cu.cuCtxSetCurrent, self.primary_handle(device))
            found = _call(cu.cuCtxGetId, _CURRENT)
        return found

    def current_handle(self) -> int:
        self._start()
        return int(_call(cu.cuCtxGetCurrent))

    def describe_context(self) -> ContextInfo:
        ident = self.context_id()
        handle = int(_call(cu.cuCtxGetCurrent))
        device = int(_call(cu.cuCtxGetDevice))
        # Retaining an inactive primary context would create it, at a cost of hundreds of MiB.
        active = _call(cu.cuDevicePrimaryCtxGetState, device)
        primary = bool(active) and self.primary_handle(device) == handle
        if ident not in self._anchors:
            self._anchors[ident] = self.malloc(1)
        ptr = self._anchors[ident]
        anchor = ptr, self._describe(ptr).buffer_id
        return ContextInfo(ident, handle, device, primary, anchor)

    def is_alive(self, context: ContextInfo) -> bool:
        # A dead handle must never reach the driver. The anchor dies with its context, and a later
        # block at the same address has another buffer id.
        ptr, buffer_id = context.anchor
        return not self.forked and self._describe(ptr).buffer_id == buffer_id

    def primary_handle(self, device: int) -> int:
        self._start()
        handle = int(_call(cu.cuDevicePrimaryCtxRetain, device))
        self._primaries[handle] = device
        return handle

    def push(self, handle: int) -> None:
        self._change("cuCtxPushCurrent", handle)

    def pop(self) -> None:
        self._change("cuCtxPopCurrent", _IGNORED)

    def synchronize_context(self) -> None:
        _call(cu.cuCtxSynchronize)

    def exchange_capture_mode(self, mode: Any = None) -> Any:
        cell = ctypes.c_int(_RELAXED if mode is None else mode)
        self._change("cuThreadExchangeStreamCaptureMode", cell)
        return cell.value

    def malloc(self, nbytes: int) -> int:
        self._change("cuMemAlloc", ptr := _WORD(), nbytes)
        return ptr.value

    def free(self, ptr: int) -> None:
        self._change("cuMemFree", ptr)

    def allocation_size(self, ptr: int) -> int | None:
        error, start, size = cu.cuMemGetAddressRange(ptr)
        if error or int(start) != ptr or self.pinned_span(ptr):
            return None
        owner = self._describe(ptr).context  # A pool's block has none.
        return int(size) if owner == int(_call(cu.cuCtxGetCurrent)) else None

    def has_pools(self) -> bool:
        supported = cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED
        return bool(_call(cu.cuDeviceGetAttribute, supported, _call(cu.cuCtxGetDevice)))

    def create_pool(self, keep: int) -> Pool:
        device = int(_call(cu.cuCtxGetDevice))
        handle = self._take_spare_pool(device) or self._new_pool(device)
        try:
            _set_threshold(pool := cu.CUmemoryPool(handle), keep)
        except BaseException:
            self._spare_pools[handle] = None
            raise
        return pool

    def _new_pool(self, device: int) -> int:
        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = device
        self._change("cuMemPoolCreate", created := _WORD(), properties.getPtr())
        self._pool_devices[created.value] = device
        return created.value

    def _take_spare_pool(self, device: int) -> int | None:
        for handle in list(self._spare_pools):
            if self._pool_devices[handle] == device and self._take_if_empty(handle):
                return handle
        return None

    def _take_if_empty(self, handle: int) -> bool:
        """Take a spare pool, unless it has a block that is in use or whose free is still queued."""
        if handle not in self._spare_pools:  # Another thread has taken it.
            return False
        del self._spare_pools[handle]
        is_empty = False
        try:
            self.trim_pool(pool := cu.CUmemoryPool(handle))
            is_empty = not self.pool_reserved(pool)
        except BackendError as error:  # Another pool will do.
            reraise_interrupt(error)
        finally:
            if not is_empty:
                self._spare_pools[handle] = None
        return is_empty

    def release_pool(self, pool: Pool) -> None:
        # The pool is kept for the next `create_pool`. With driver 580, destroying one before a
        # synchronization has seen all its frees end corrupts the heap, though CUDA allows it.
        # An event query or a trim beforehand does not help.
        handle = int(pool)
        self.call_relaxed(_set_threshold, pool, 0)
        self.call_relaxed(self.trim_pool, pool)
        self._spare_pools[handle] = None

    def pool_malloc(self, pool: Pool, nbytes: int, stream: int) -> int:
        self._change("cuMemAllocFromPoolAsync", ptr := _WORD(), nbytes, int(pool), _handle(stream))
        return ptr.value

    def pool_free(self, ptr: int, stream: int) -> None:
        self._change("cuMemFreeAsync", ptr, _handle(stream))

    def pool_idle(self, pool: Pool) -> int:
        reserved = self.pool_reserved(pool)
        used = _call(
            cu.cuMemPoolGetAttribute, pool, _PoolAttribute.CU_MEMPOOL_ATTR_USED_MEM_CURRENT
        )
        return max(reserved - int(used), 0)

    def pool_reserved(self, pool: Pool) -> int:
        reserved = _PoolAttribute.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT
        return int(_call(cu.cuMemPoolGetAttribute, pool, reserved))

    def trim_pool(self, pool: Pool) -> None:
        _call(cu.cuMemPoolTrimTo, pool, 0)

    def can_list_idle(self) -> bool:
        return loader.why_unavailable() is None

    def listing(
        self, context: ContextInfo, stream: int, pool: Pool, ptr: int, nbytes: int
    ) -> Listing:
        place = context.device, int(pool), context.handle, stream, context.anchor
        listing: Listing = loader.engine().Listing(ptr, nbytes, *place)
        return listing

    def idle_freed_bytes(self, device: int) -> int:
        return loader.engine().idle_freed_bytes(device) if self.can_list_idle() else 0

    def copy_to_device(self, dst: int, src: int, nbytes: int, stream: int) -> None:
        self._change("cuMemcpyHtoDAsync", dst, src, nbytes, stream)

    def copy_to_host(self, dst: int, src: int, nbytes: int, stream: int) -> None:
        self._change("cuMemcpyDtoHAsync", dst, src, nbytes, stream)

    def copy_on_device(self, dst: int, src: int, nbytes: int, stream: int) -> None:
        _call(cu.cuMemcpyDtoDAsync, dst, src, nbytes, _handle(stream))

    def _kernel(self, name: bytes, source: Callable[..., bytes], *variant: str) -> Any:
        key = self.context_id(), name, *variant
        if key not in self._kernels:
            with self.relaxed():
                error, module = cu.cuModuleLoadData(source(*variant))
                if error == _Result.CUDA_ERROR_OUT_OF_MEMORY:
                    raise OutOfMemoryError(f"the device has no room for the {name.decode()} kernel")
                if error:
                    raise _failure("cuModuleLoadData", error)
                self._kernels[key] = _call(cu.cuModuleGetFunction, module, name)
        return self._kernels[key]

    def _can_load(self, name: bytes, source: Callable[..., bytes], *variant: str) -> bool:
        if self._has_compiler is not False:
            try:
                self._has_compiler = bool(self._kernel(name, source, *variant))
            except OutOfMemoryError:
                return False
            except BackendError:
                self._has_compiler = False
        return self._has_compiler

    def can_gather(self) -> bool:
        return self._has_compiler or self._can_load(b"gather", gather.ptx, "u4", "u4")

    def gather(self, dst: int, src: int, job: Gather, stream: int) -> None:
        kernel = self._kernel(b"gather", gather.ptx, job.load, job.store)
        blocks = min(-(-job.size // _GATHER_THREADS), _MAX_GATHER_BLOCKS)
        _launch(kernel, blocks, _GATHER_THREADS, job.parameters(dst, src), stream)

    def can_fingerprint(self) -> bool:
        return self._can_load(b"fingerprint", fingerprint.ptx)

    def fingerprint(self, results: int, src: int, nbytes: int, stream: int) -> None:
        kernel = self._kernel(b"fingerprint", fingerprint.ptx)
        parameters = fingerprint.PARAMETERS.pack(results, src, nbytes)
        cells = -(-nbytes // fingerprint.CELL_BYTES)
        _launch(kernel, cells, fingerprint.THREADS, parameters, stream)

    def host_alloc(self, nbytes: int) -> int:
        flags = cu.CU_MEMHOSTALLOC_PORTABLE | cu.CU_MEMHOSTALLOC_DEVICEMAP
        self._change("cuMemHostAlloc", start := _WORD(), nbytes, flags)
        return start.value

    def pin(self, span: Span, read_only: bool) -> None:
        flags = cu.CU_MEMHOSTREGISTER_PORTABLE | (read_only and cu.CU_MEMHOSTREGISTER_READ_ONLY)
        self._change("cuMemHostRegister", span[0], span[1] - span[0], flags)

    def unpin(self, start: int) -> None:
        self._change("cuMemHostUnregister", start)

    def _describe(self, address: int) -> _Memory:
        """What the driver knows of an address.

        `cuPointerGetAttribute` would fail for pageable memory, and a sanitizer would report that.
        """
        found = _Memory()
        first = ctypes.addressof(found)
        places = _PLACES.pack(*range(first, first + _PLACES.size, 8))
        self._atomic["cuPointerGetAttributes"](len(_ATTRIBUTES), _ATTRIBUTES, places, address)
        return found

    def pinned_span(self, address: int) -> Span | None:
        memory = self._describe(address)
        if memory.type != _HOST and not memory.is_managed:
            return None
        # The range is given in the device's addresses, which need not be the host's.
        if not memory.start <= memory.on_device < memory.start + memory.size:
            return address, address + 1
        start = memory.start + address - memory.on_device
        return start, start + memory.size

    def find_pinned(self, runs: Array) -> int | None:
        if (native := loader.extension()) is not None:
            return native.find_pinned(runs.tobytes()) or None
        # A pin may begin in the middle of a page. It then shows at the start of the next.
        points = (at for low, high in runs.tolist() for at in (*range(low, high, PAGE), high - 1))
        return next(filter(self.pinned_span, points), None)

    def start_pin_search(self, pages: Span) -> Callable[[], int | None]:
        if loader.why_unavailable():
            return super().start_pin_search(pages)
        finish = loader.engine().start_pin_search(*pages, usable_cores() - 1)
        return lambda: finish() or None

    def create_stream(self) -> int:
        return int(_call(cu.cuStreamCreate, _NON_BLOCKING))

    def stream_id(self, stream: int) -> int:
        return int(_call(cu.cuStreamGetId, _handle(stream)))

    def stream_context(self, stream: int) -> int:
        return int(_call(cu.cuStreamGetCtx, stream))

    def is_capturing(self, stream: int) -> bool:
        error, status = cu.cuStreamIsCapturing(stream or _LEGACY)  # Every hit comes here.
        if error and error != _Result.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT:
            raise _failure("cuStreamIsCapturing", error)
        return bool(error or status)

    def is_idle(self, stream: int) -> bool:
        return _is_ready(cu.cuStreamQuery, _handle(stream))

    def synchronize_stream(self, stream: int) -> None:
        _call(cu.cuStreamSynchronize, _handle(stream))

    def _destroy_last(self, dropped: list[weakref.ref[_Event]]) -> None:
        if dropped:  # Another thread may have just emptied it.
            handle = self._events[dropped[-1]]
            del self._events[dropped[-1]], dropped[-1]
            cu.cuEventDestroy(handle)

    def create_event(self) -> Event:
        dropped = self._dropped_events.setdefault(self.context_id(), [])
        while dropped:
            self._destroy_last(dropped)
        self._change("cuEventCreate", created := _WORD(), _NO_TIMING)
        handle = created.value
        try:
            event = _Event(handle)
            self._events[weakref.ref(event, dropped.append)] = handle
        except BaseException:
            cu.cuEventDestroy(handle)
            raise
        return event

    def record(self, event: Event, stream: int) -> None:
        _call(cu.cuEventRecord, event, _handle(stream))

    def record_unless_capturing(self, event: Event, stream: int) -> bool:
        if stream == 0:
            # Touching the legacy stream breaks a capture on any blocking stream. A blocking stream
            # of our own, on which nothing ever runs, follows it just as well.
            context = self.context_id()
            if context not in self._legacy_proxies:
                self._legacy_proxies[context] = _call(cu.cuStreamCreate, 0)
            self.record(event, self._legacy_proxies[context])
            return _is_usable(event)
        if self.is_capturing(stream):
            return False
        # Recording into a capture that has just begun adds no node and does no harm. Querying
        # that event would, until the capture ends; after that it is a plain error.
        (error,) = cu.cuEventRecord(event, stream)
        if error or self.is_capturing(stream):
            return False
        return _is_usable(event)

    def wait_event(self, stream: int, event: Event) -> None:
        _call(cu.cuStreamWaitEvent, _handle(stream), event, 0)

    def event_done(self, event: Event) -> bool:
        return _is_ready(cu.cuEventQuery, event)

    def synchronize_event(self, event: Event) -> None:
        _call(cu.cuEventSynchronize, event)

    def ring(self, index: int) -> "Ring | None":
        ring: Ring | None = loader.engine().pooled_ring(index)
        return ring

    def ring_bytes(self) -> int:
        return 0 if self.forked or loader.why_unavailable() else loader.engine().pooled_ring_bytes()

    def failure(self, name: str, result: int) -> Exception:
        return _failure_of_code(name, result)
