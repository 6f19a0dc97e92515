"""The library whose arrays a table returns: CuPy, or NumPy on the emulator."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from memotable.concurrency.interrupts import ignoring
from memotable.cuda.driver import Stream
from memotable.errors import BackendError
from memotable.host.layout import Order
from memotable.libraries.memory import LibraryMemory, PoolUsage

DeviceArray: TypeAlias = Any  # A cupy.ndarray, or an ndarray over emulated memory.
Allocator: TypeAlias = Callable[[int], Any]
# Takes a size, and returns a pointer and its lease.
Lender: TypeAlias = Callable[[int], tuple[int, object]]


class DeviceView(NamedTuple):
    ptr: int
    device: int
    order: Order | None  # None if the array is not dense.


class Cap(NamedTuple):
    """A limit on one pool or resource."""

    holder: object
    limit: int
    used: int


def dense_order(array: DeviceArray) -> Order | None:
    flags = array.flags
    return "C" if flags.c_contiguous else "F" if flags.f_contiguous else None


class Framework(ABC):
    """An array library. The defaults suit one that has no allocator or pool of its own."""

    xp: Any
    has_allocator = False
    libraries: Sequence[LibraryMemory] = ()  # These can hold memory on the same devices.

    # Streams

    @abstractmethod
    def create_stream(self) -> Any:
        """A non-blocking stream of the library's, with a `ptr`."""

    @abstractmethod
    def current_stream(self) -> Any:
        """The library's current stream, which has a `ptr`."""

    @abstractmethod
    def owns_handle(self, stream: object) -> bool:
        """Whether this stream's handle is known to stay valid for as long as the object lives."""

    @abstractmethod
    def use_stream(self, stream: Stream) -> AbstractContextManager[Any]:
        """Make `stream` the library's current one."""

    # Arrays

    @abstractmethod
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
        """An array over `ptr`. It and all its views keep `owner` alive."""

    @abstractmethod
    def on_device(self, obj: object) -> DeviceArray | None:
        """`obj` as a device array without a copy, if that is where it is."""

    @abstractmethod
    def inspect(self, array: DeviceArray) -> DeviceView: ...

    @abstractmethod
    def assign(self, dst: DeviceArray, src: DeviceArray, stream: Stream) -> None:
        """Queue `dst[...] = src`, for any strides. The context must be a primary one."""

    def expect_on_device(self, obj: object) -> DeviceArray | None:
        """As `on_device`, for arguments that can only be device arrays."""
        return self.on_device(obj)

    def array_interface(self, array: DeviceArray) -> dict[str, Any]:
        interface: dict[str, Any] = array.__cuda_array_interface__
        return interface

    def export_dlpack(self, array: DeviceArray, **options: Any) -> Any:
        return array.__dlpack__(**options)

    # Allocators and pools

    def current_allocator(self) -> Allocator:
        raise BackendError("this backend has no CuPy allocator: pass one")

    def use_lender(self, lend: Lender) -> AbstractContextManager[Any]:
        """Make `lend` the library's allocator on this thread."""
        return nullcontext()

    def pool_of(self, array: DeviceArray) -> str | None:
        """The key of `foreign_pools` under which the array's memory is counted, if any."""
        return None

    def allocator_serves(self, stream: Stream) -> bool:
        """Whether `library_empty` is safe on this stream."""
        return False

    def library_empty(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], order: Order, stream: Stream
    ) -> tuple[DeviceArray, int]:
        """An array and its pointer from the library's current allocator."""
        raise BackendError("this backend has no allocator of its own")

    def call_allocator(self, allocator: Allocator, nbytes: int) -> Any:
        """Call one of the library's allocators, so that running out is always a MemoryError."""
        return allocator(nbytes)

    def cap_of(self, allocator: Allocator | None = None) -> Cap | None:
        """The limit on one of the library's allocators, by default the current one."""
        return None

    def is_foreign_pool(self, pool: object) -> bool:
        """Whether `foreign_pools` covers this one."""
        return False

    def foreign_pools(self, device: int) -> dict[str, PoolUsage]:
        """The other libraries' pools, by library. The device's primary context must be current."""
        pools = {}
        for library in self.libraries:
            # A plugged-in allocator has no figures, and a new release may keep them elsewhere.
            with ignoring(RuntimeError, AttributeError):
                pools[library.name] = library.pool(device)
        return {name: pool for name, pool in pools.items() if pool is not None}

    def trim_foreign_pools(self, device: int) -> None:
        """Make those pools give their idle memory back."""
        for library in self.libraries:
            library.trim(device)
