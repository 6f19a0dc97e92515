"""NumPy as the array library of an emulated device."""

import math
import threading
from typing import Any

import numpy as np

from memotable.concurrency.interrupts import Guard
from memotable.cuda.driver import Stream
from memotable.cuda.emulator.driver import EmulatedDriver
from memotable.cuda.framework import DeviceArray, DeviceView, Framework, dense_order
from memotable.host.layout import Order
from memotable.host.memory import address, address_range
from memotable.libraries.inputs import last_array


class EmulatedStream:
    """What `EmulatedBackend.create_stream` returns. Like CuPy's, it is current inside `with`."""

    def __init__(self, framework: "EmulatedFramework", ptr: int, owned: bool = False) -> None:
        self.framework = framework
        self.ptr = ptr
        self.owned = owned  # The stream is destroyed only when this object dies.

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.ptr

    def __enter__(self) -> "EmulatedStream":
        self.framework.entered.streams.append(self)
        return self

    def __exit__(self, *error: object) -> None:
        self.framework.entered.streams.pop()

    @property
    def done(self) -> bool:
        return self.framework.driver.has_finished(self.ptr)

    def synchronize(self) -> None:
        self.framework.driver.synchronize_stream(self.ptr)


class _Entered(threading.local):
    def __init__(self) -> None:
        self.streams: list[EmulatedStream] = []


class EmulatedMemory:
    """The end of every emulated device array's base chain."""

    __slots__ = ("__array_interface__", "device", "framework", "owner")

    def __init__(
        self, framework: "EmulatedFramework", device: int, owner: object, **interface: object
    ) -> None:
        self.framework = framework
        self.device = device
        self.owner = owner
        self.__array_interface__ = {"version": 3, "typestr": "|u1", **interface}


def _memory_of(obj: object) -> EmulatedMemory | None:
    base = last_array(obj).base if isinstance(obj, np.ndarray) else None
    return base if isinstance(base, EmulatedMemory) else None


def framework_of(obj: object) -> "EmulatedFramework | None":
    """The framework that made `obj`, if that is an emulated array or stream."""
    source = obj if isinstance(obj, EmulatedStream) else _memory_of(obj)
    return None if source is None else source.framework


class EmulatedFramework(Framework):
    xp = np

    def __init__(self, driver: EmulatedDriver) -> None:
        self.driver = driver
        self.entered = _Entered()
        self._null = EmulatedStream(self, 0)

    def create_stream(self) -> EmulatedStream:
        """A non-blocking stream in the current context. It is destroyed when it is collected."""
        self.driver.context_id()
        stream = EmulatedStream(self, self.driver.create_stream(), owned=True)
        self.driver.destroy_stream_with(stream, stream.ptr)
        return stream

    def current_stream(self) -> EmulatedStream:
        streams = self.entered.streams
        return streams[-1] if streams else self._null

    def owns_handle(self, stream: object) -> bool:
        return isinstance(stream, EmulatedStream) and stream.owned

    def use_stream(self, stream: Stream) -> Guard[None]:
        native, streams = stream.owner, self.entered.streams
        if not isinstance(native, EmulatedStream):
            native = EmulatedStream(self, stream.handle)
        entered = slice(len(streams), None)
        return Guard(lambda: streams.append(native), lambda: streams.__delitem__(entered))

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
        if dtype.byteorder == ">":  # As in CuPy, only a view can have this order.
            raise ValueError(f"a device array cannot be made with the big-endian dtype {dtype}")
        nbytes = math.prod(shape) * dtype.itemsize
        data = ptr or id(self), not writable  # NumPy takes no null pointer, even for no bytes
        memory = EmulatedMemory(self, device, owner, shape=(nbytes,), data=data)
        return np.ndarray(shape, dtype, np.asarray(memory), order=order)

    def on_device(self, obj: object) -> DeviceArray | None:
        return obj if framework_of(obj) is self else None

    def expect_on_device(self, obj: object) -> DeviceArray | None:
        # Arithmetic on an emulated array gives an ordinary array or scalar.
        return np.asarray(obj) if isinstance(obj, np.ndarray | np.generic) else None

    def inspect(self, array: DeviceArray) -> DeviceView:
        memory = _memory_of(array)
        device = self.driver.current_device() if memory is None else memory.device
        return DeviceView(address(array), device, dense_order(array))

    def assign(self, dst: DeviceArray, src: DeviceArray, stream: Stream) -> None:
        to, of = _unowned(dst), _unowned(src)
        spans = [address_range(array) for array in (dst, src) if array.size]
        self.driver.launch_over(stream.handle, lambda: np.copyto(to, of, casting="unsafe"), spans)

    def array_interface(self, array: DeviceArray) -> dict[str, Any]:
        data = address(array) if array.size else 0, False
        return {**array.__array_interface__, "data": data, "stream": None}

    def export_dlpack(self, array: DeviceArray, **options: Any) -> Any:
        if not options.get("max_version"):  # DLPack before 1.0 cannot export a read-only array.
            ptr, device, order = self.inspect(array)
            array = self.wrap(ptr, array.shape, array.dtype, order or "C", array, device, True)
        return array.__dlpack__(**options)


def _unowned(array: DeviceArray) -> DeviceArray:
    """The same elements. Like a real kernel's arguments, they keep no device memory alive."""
    if (memory := _memory_of(array)) is None or not array.size:
        return array
    start, stop = address_range(array)
    raw = np.asarray(
        EmulatedMemory(
            memory.framework, memory.device, None, shape=(stop - start,), data=(start, False)
        )
    )
    alias = np.ndarray(array.shape, array.dtype, raw, address(array) - start, array.strides)
    alias.flags.writeable = array.flags.writeable
    return alias
