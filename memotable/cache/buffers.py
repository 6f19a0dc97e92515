"""`DeviceBuffer`: a shared array that can be given up at a moment of the caller's choosing."""

from collections.abc import Callable
from typing import Any

import numpy as np

from memotable.cuda.context import Context
from memotable.cuda.driver import Stream
from memotable.cuda.framework import DeviceArray
from memotable.errors import FreedError


class DeviceBuffer:
    """A shared device array that can be freed explicitly. Get one from `MemoTable.buffer`.

    It is meant for reading, and a `with` block frees it at the end. Other libraries can take it
    through DLPack or `__cuda_array_interface__`. After an export through the latter, the memory
    lasts as long as this object, even after `free()`.
    """

    def __init__(
        self, context: Context, stream: Stream, array: DeviceArray, drop: Callable[[], object]
    ) -> None:
        self._context = context
        self._framework = framework = context.framework
        self._ready = context.mark(stream.handle)  # An event, which outlives the stream.
        self._array = array
        self._drop: Callable[[], object] | None = drop
        self._ptr = framework.inspect(array).ptr if array.size else 0
        self._shape: tuple[int, ...] = array.shape
        self._dtype: np.dtype[Any] = array.dtype
        self._nbytes: int = array.nbytes

    @property
    def array(self) -> DeviceArray:
        """The device array. One taken before `free()` stays valid, and holds the memory.

        Raises:
            FreedError: The buffer has been freed.
        """
        if (array := self._array) is None:
            raise FreedError("this buffer has been freed: ask the table for the array again")
        return array

    @property
    def ptr(self) -> int:
        """The device address, or 0 if the array is empty. It does not keep the memory alive.

        Raises:
            FreedError: The buffer has been freed.
        """
        self.array  # noqa: B018  # raises once freed
        return self._ptr

    @property
    def nbytes(self) -> int:
        """The array's size in bytes, also after `free()`."""
        return self._nbytes

    @property
    def shape(self) -> tuple[int, ...]:
        """The array's shape, also after `free()`."""
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The array's dtype, also after `free()`."""
        return self._dtype

    @property
    def freed(self) -> bool:
        """Whether `free()` has been called."""
        return self._array is None

    def free(self) -> None:
        """Drop this buffer's part of the entry. A second call does nothing.

        The memory goes now, or with the last array or other buffer over it. Later access to the
        data through this buffer raises `FreedError`.
        """
        drop, self._drop, self._array = self._drop, None, None
        if drop is not None:
            drop()

    def __enter__(self) -> "DeviceBuffer":
        self.array  # noqa: B018
        return self

    def __exit__(self, *error: object) -> None:
        self.free()

    def _for_export(self) -> DeviceArray:
        """The array, ready on the library's current stream, which is the one that exports name."""
        array, context = self.array, self._context
        if context.check_alive():
            with context:
                passed = context.driver.event_done(self._ready)
            if not passed:
                stream = context.backend.current().resolve(None)
                context.driver.wait_event(stream.handle, self._ready)
        return array

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Export the array. The memory then lasts as long as this object, even after `free()`."""
        array = self._for_export()
        # A consumer holds on to this buffer and not to the array, so `free()` could pull the
        # memory from under it. Once exported this way, the bytes last as long as the buffer.
        self._exported = array
        return self._framework.array_interface(array)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        """As for `array`, which CuPy refuses. Otherwise NumPy would box the buffer as an object."""
        array = np.asarray(self.array, dtype)
        return array.copy() if copy else array

    def __dlpack__(self, **options: Any) -> Any:
        """Export the array as a DLPack capsule, which keeps the memory alive.

        Args:
            **options: The protocol's keywords, such as `stream` and `max_version`.
        """
        return self._framework.export_dlpack(self._for_export(), **options)

    def __dlpack_device__(self) -> Any:
        return self.array.__dlpack_device__()

    def __reduce__(self) -> Any:
        raise TypeError(
            "a DeviceBuffer cannot be pickled, since it is this process's device memory: "
            "send the host array, and upload it on the other side"
        )

    def __repr__(self) -> str:
        where = "freed" if self.freed else f"at {self._ptr:#x}"
        return f"<DeviceBuffer {self._shape} {self._dtype} {where}>"
