"""CuPy's arrays, streams and allocators.

CuPy is imported by the first call that needs its arrays, so the hook can serve other libraries
without it. Until someone imports it, it has no stream, allocator or pool to ask about.
"""

import functools
from contextlib import AbstractContextManager, nullcontext
from math import prod
from typing import Any

import numpy as np

from memotable.concurrency.interrupts import Guard, atomic, ignoring, reraise_interrupt
from memotable.cuda.driver import Stream, cannot_start
from memotable.cuda.framework import (
    Allocator,
    Cap,
    DeviceArray,
    DeviceView,
    Framework,
    Lender,
    dense_order,
)
from memotable.errors import BackendError
from memotable.host.layout import Order
from memotable.libraries.cupy.memory import allocator_of, limit_of, pools
from memotable.libraries.memory import of_all_libraries
from memotable.libraries.modules import imported, release_of
from memotable.libraries.torch.memory import started_torch
from memotable.libraries.torch.streams import is_pooled_torch_stream
from memotable.libraries.torch.tensors import dtype_of

_OLDEST = 14, 1
OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation
_POOLS = {"PooledMemory": "cupy", "DLPackMemory": "torch"}
# cupy.asarray copies what is on another device. The function behind it, which is private, does not.
_NO_COPY = "_convert_object_with_cuda_array_interface"


class _Handle:
    """A bare handle in the form that CuPy takes."""

    def __init__(self, handle: int) -> None:
        self.ptr = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.ptr


_NULL = _Handle(0)


def _check_build(cupy: Any) -> None:
    """Refuse a CuPy that memotable cannot work with on any driver."""
    if cupy.cuda.runtime.is_hip:
        raise BackendError(
            "this CuPy is built for ROCm, and memotable needs NVIDIA's driver. Use CuPy without it "
            "there, or set MEMOTABLE_BACKEND=emulated to run your tests"
        )
    if release_of(cupy.__version__) < _OLDEST:
        raise BackendError(
            f"CuPy {cupy.__version__} is too old: before 14.1 it lacks the stream protocol, or can "
            "sort wrongly when memory is short. Install memotable[cuda12] or memotable[cuda13], "
            "which upgrades it"
        )


def _check_driver(cupy: Any, version: int) -> None:
    """Refuse a driver that supports only an older CUDA than this CuPy is built for."""
    needed, found = cupy.cuda.driver.get_build_version() // 1000, version // 1000
    if found < needed:
        other = ", or install memotable[cuda12] in place of this CuPy" if found == 12 else ""
        raise BackendError(
            f"this CuPy is built for CUDA {needed}, but the driver supports only CUDA {found}: "
            f"upgrade the driver{other}"
        )


class CupyFramework(Framework):
    has_allocator = True
    libraries = of_all_libraries()

    def __init__(self, driver_version: int) -> None:
        self._driver_version = driver_version

    @functools.cached_property
    def xp(self) -> Any:
        try:
            import cupy
        except Exception as error:
            reraise_interrupt(error)
            raise cannot_start(error) from error
        _check_build(cupy)
        _check_driver(cupy, self._driver_version)
        vars(self)["current_stream"] = cupy.cuda.get_current_stream  # Every call needs this one.
        return cupy

    def _usable(self) -> Any:
        """CuPy, if it has been imported and can work. Other libraries must not suffer for it."""
        if imported("cupy"):
            with ignoring(BackendError):
                return self.xp
        return None

    def current_stream(self) -> Any:
        return cupy.cuda.get_current_stream() if (cupy := self._usable()) else _NULL

    def create_stream(self) -> Any:
        return self.xp.cuda.Stream(non_blocking=True)

    def owns_handle(self, stream: object) -> bool:
        cupy = imported("cupy")
        # `Stream.from_external` gives a plain Stream, which only keeps its argument alive.
        while cupy and isinstance(stream, cupy.cuda.Stream):
            if (stream := getattr(stream, "_foreign_stream_ref", False)) is None:
                return True
        return is_pooled_torch_stream(stream)

    def use_stream(self, stream: Stream) -> AbstractContextManager[Any]:
        cupy, previous = self.xp, self.current_stream()
        native: Any = stream.owner
        if stream.handle == previous.ptr:
            return nullcontext()
        if not isinstance(native, cupy.cuda.Stream):
            native = cupy.cuda.Stream.from_external(_Handle(stream.handle))
        entered = False

        def enter() -> None:
            nonlocal entered
            atomic(native.__enter__)
            entered = True

        def leave() -> None:
            nonlocal entered
            if entered:
                entered = False
                native.__exit__(None, None, None)
            previous.use()  # Leaving goes back to the enclosing `with`, and not to a `use()`.

        return Guard(enter, leave)

    def wrap(
        self,
        ptr: int,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        order: Order,
        owner: object,
        device: int,
        writable: bool,
    ) -> DeviceArray:
        cupy = self.xp  # It has no read-only flag.
        memory = cupy.cuda.UnownedMemory(ptr, prod(shape) * dtype.itemsize, owner, device)
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0), None, order)

    def on_device(self, obj: Any) -> DeviceArray | None:
        if isinstance(obj, np.ndarray):
            return None
        if (cupy := imported("cupy")) and isinstance(obj, cupy.ndarray):
            return obj
        if (torch := started_torch()) and isinstance(obj, torch.Tensor) and obj.is_cuda:
            if isinstance(obj, torch.nn.Parameter):
                obj = obj.detach()
            if obj.dtype is torch.bfloat16 and not obj.requires_grad:  # It would export as void.
                return self._view_of(obj.view(torch.int16)).view(dtype_of(obj))
        if hasattr(obj, "__cupy_get_ndarray__"):
            return obj.__cupy_get_ndarray__()
        if hasattr(obj, "__cuda_array_interface__"):
            return self._view_of(obj)
        return None

    def _view_of(self, obj: object) -> DeviceArray:
        return getattr(self.xp._core.core, _NO_COPY, self.xp.asarray)(obj)

    def inspect(self, array: DeviceArray) -> DeviceView:
        return DeviceView(array.data.ptr, array.data.device_id, dense_order(array))

    def assign(self, dst: DeviceArray, src: DeviceArray, stream: Stream) -> None:
        with self.use_stream(stream):
            self.xp.copyto(dst, src, casting="unsafe")

    def current_allocator(self) -> Allocator:
        return allocator_of(self.xp)

    def use_lender(self, lend: Lender) -> AbstractContextManager[Any]:
        cuda = self.xp.cuda

        def allocator(nbytes: int) -> Any:
            ptr, lease = lend(nbytes)
            memory = cuda.UnownedMemory(ptr, nbytes, lease, cuda.get_device_id())
            return cuda.MemoryPointer(memory, 0)

        # This is `using_allocator`, without the gaps in which an interrupt would leave it in place.
        memory = cuda.memory
        previous = memory._get_thread_local_allocator()
        return Guard(
            lambda: memory._set_thread_local_allocator(allocator),
            lambda: memory._set_thread_local_allocator(previous),
        )

    def pool_of(self, array: DeviceArray) -> str | None:
        memory = array.data.mem
        owner = getattr(memory, "_owner", None)  # This is set if the array wraps another library's.
        lenders = (each.name for each in self.libraries if isinstance(owner, each.array_types()))
        return next(lenders, _POOLS.get(type(memory).__name__))

    def allocator_serves(self, stream: Stream) -> bool:
        cuda = self.xp.cuda
        if stream.handle == self.current_stream().ptr or isinstance(stream.owner, cuda.Stream):
            return True
        # The async allocator holds its stream weakly, and would free on the wrong one.
        allocator = allocator_of(self.xp)
        pool = getattr(allocator, "__self__", None)
        return not (allocator is cuda.malloc_async or isinstance(pool, cuda.MemoryAsyncPool))

    def library_empty(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], order: Order, stream: Stream
    ) -> tuple[DeviceArray, int]:
        cupy = self.xp
        try:
            if stream.handle == self.current_stream().ptr:
                array = cupy.ndarray(shape, dtype, None, None, order)
            else:
                with self.use_stream(stream):  # CuPy's pool keeps each stream's blocks apart
                    array = cupy.ndarray(shape, dtype, None, None, order)
        except cupy.cuda.runtime.CUDARuntimeError as error:
            _raise_if_out_of_memory(error)
            raise
        return array, array.data.ptr

    def call_allocator(self, allocator: Allocator, nbytes: int) -> Any:
        try:
            return allocator(nbytes)
        except self.xp.cuda.runtime.CUDARuntimeError as error:
            _raise_if_out_of_memory(error)
            raise

    def cap_of(self, allocator: Allocator | None = None) -> Cap | None:
        if (cupy := self._usable()) is None:
            return None
        pool: Any = getattr(allocator or allocator_of(cupy), "__self__", None)
        return Cap(pool, limit, pool.total_bytes()) if (limit := limit_of(pool)) else None

    def is_foreign_pool(self, pool: object) -> bool:
        return any(pool is known for known in pools())


def _raise_if_out_of_memory(error: Any) -> None:
    """CuPy's pools raise a MemoryError, but its plain allocators do not."""
    if error.status == OUT_OF_MEMORY:
        raise MemoryError(str(error)) from error
