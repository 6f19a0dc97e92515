"""Where a pipeline's results go: into the rows of one array, or into a list."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from memotable.copy.arguments import host_destination
from memotable.cuda.context import Context
from memotable.cuda.framework import DeviceArray
from memotable.errors import OutOfMemoryError
from memotable.host import Array
from memotable.host.layout import check_dtype, target_dtype
from memotable.host.memory import address
from memotable.host.ram import available_ram
from memotable.sizes import format_size

# Arranges the copy of a device array to a host array.
Download = Callable[[DeviceArray, Array], None]

_MAX_OVERLAP_WORK: Any = 100_000  # enough to tell interleaved columns apart


class RowResults:
    """Fills the caller's `out`, or an array that is shaped after the first result."""

    def __init__(self, context: Context, a: Array, out: Any) -> None:
        self._framework = context.framework
        self._length = len(a)
        self._reference_name = "the first chunk's result" if out is None else "out"
        self._host = None if out is None else host_destination(context, out)
        self.value = out
        if self._host is not None:
            _check_out(a, self._host)
        elif not len(a):
            self.value = np.empty(a.shape, target_dtype(a, None))

    def accept(self, result: object, start: int, stop: int, download: Download) -> None:
        array = self._framework.expect_on_device(result)
        if array is None:
            raise TypeError(
                f"fn must return a device array or None, not {type(result).__name__}: "
                "pass collect=True for other results"
            )
        if array.shape[:1] != (stop - start,):
            raise ValueError(
                f"fn got {stop - start} rows, but returned shape {array.shape}: it must return as "
                "many rows as it got. Pass collect=True for results of any shape"
            )
        check_dtype(array.dtype)
        if self._host is None:
            self._host = self.value = _new_result((self._length, *array.shape[1:]), array.dtype)
        host = self._host
        if array.shape[1:] != host.shape[1:] or array.dtype != target_dtype(host, None):
            raise ValueError(
                f"fn returned rows of shape {array.shape[1:]} and dtype {array.dtype}, but "
                f"{self._reference_name} has rows of shape {host.shape[1:]} and dtype {host.dtype}"
            )
        download(array, host[start:stop])


class ListResults:
    """Collects results in a list, with NumPy arrays for device arrays, also inside containers."""

    def __init__(self, context: Context) -> None:
        self._framework = context.framework
        self.value: list[Any] = []

    def accept(self, result: object, start: int, stop: int, download: Download) -> None:
        self.value.append(self._on_host(result, download))

    def _on_host(self, result: Any, download: Download) -> Any:
        if isinstance(result, tuple | list):
            rebuild = getattr(result, "_make", tuple if isinstance(result, tuple) else list)
            return rebuild([self._on_host(item, download) for item in result])
        if isinstance(result, dict):
            return {key: self._on_host(item, download) for key, item in result.items()}
        if (array := self._framework.expect_on_device(result)) is None:
            return result
        check_dtype(array.dtype)
        download(array, host := np.empty(array.shape, array.dtype))
        return host


def _check_out(a: Array, out: Array) -> None:
    if out.shape[:1] != a.shape[:1]:
        raise ValueError(f"out has shape {out.shape}, but must have {len(a)} rows, as a has")
    check_dtype(target_dtype(out, None))
    refuse_overlap(a, out, slice(None))


def refuse_overlap(a: Array, out: Array, rows: slice) -> None:
    """Raise if `a` shares memory with `out`, unless it is exactly `out[rows]`."""
    places = [(address(x), x.shape, x.strides, x.itemsize) for x in (a, out[rows])]
    if places[0] != places[1] and np.may_share_memory(a, out, _MAX_OVERLAP_WORK):
        raise ValueError(
            "out overlaps a, so results would overwrite rows that are still to be read: "
            "pass a itself, or a separate array"
        )


def _new_result(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    # The system would promise the memory, and kill the process when the rows arrive.
    nbytes, available = math.prod(shape) * dtype.itemsize, available_ram()
    if nbytes > available:
        raise OutOfMemoryError(
            f"the result needs {format_size(nbytes)} of RAM, and {format_size(available)} is "
            "available: pass a memmap as out, or reduce each chunk with collect=True"
        )
    return np.empty(shape, dtype)
