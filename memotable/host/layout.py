"""The shape, dtype and order that a host array takes on the device."""

import copy
from typing import Any, Literal, TypeAlias

import numpy as np

from memotable.errors import UnsupportedArrayError
from memotable.host import Array

Order: TypeAlias = Literal["C", "F"]

_KEEP_ORDER = None, "K", "A", "k", "a"
_NUMERIC_CHARS = frozenset("?bhilqBHILQefdFD")
_REMEDY_BY_KIND = {
    "M": "view it as integers with a.view('int64')",
    "m": "view it as integers with a.view('int64')",
    "S": "view its bytes with a.view('uint8')",
    "U": "view its code points with a.view('uint32')",
    "T": "encode the strings as numbers",
    "O": "pass a numeric dtype, or convert it with a.astype(float)",
    "f": "pass dtype='float64'",
    "c": "pass dtype='complex128'",
}


def target_dtype(a: Array, dtype: Any) -> np.dtype[Any]:
    """The dtype asked for, or `a`'s, in the machine's byte order."""
    target: np.dtype[Any] = a.dtype if dtype is None else np.dtype(dtype)
    return target if target.isnative else target.newbyteorder("=")


def frozen(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """A dtype that is safe to keep. The fields of a structured one can be renamed in place."""
    return dtype if dtype.names is None else copy.deepcopy(dtype)


def target_order(a: Array, order: str | None) -> Order:
    """The order that cupy.asarray gives."""
    if order in _KEEP_ORDER:
        return "F" if a.ndim > 1 and a.flags.f_contiguous and not a.flags.c_contiguous else "C"
    if order in ("C", "c"):
        return "C"
    if order in ("F", "f"):
        return "F" if a.ndim > 1 else "C"
    raise ValueError(f"order must be 'C', 'F', 'A', 'K' or None, not {order!r}")


def order_for(obj: object, order: str | None) -> str | None:
    """The order to ask for. As in cupy.asarray, only an ndarray keeps its own; the rest get C."""
    return "C" if order in _KEEP_ORDER and not isinstance(obj, np.ndarray) else order


def check_dtype(dtype: np.dtype[Any]) -> None:
    """Refuse what CuPy cannot hold."""
    if dtype.char in _NUMERIC_CHARS and dtype.isbuiltin != 2:  # 2: defined by another package
        return
    if issubclass(dtype.type, np.void) and not dtype.hasobject and dtype.subdtype is None:
        return
    if dtype.name != "bfloat16":
        remedy = _REMEDY_BY_KIND.get(dtype.kind, "convert it to a numeric dtype first")
        named = dtype if str(dtype) == dtype.name else f"{dtype} ({dtype.name})"
        raise UnsupportedArrayError(f"a device cannot hold dtype {named}: {remedy}")


class Layout:
    """A dense device array, and how the host array that fills it differs from it."""

    __slots__ = ("cast", "dense", "dtype", "nbytes", "order", "plain", "shape", "size")

    def __init__(self, a: Array, dtype: np.dtype[Any], order: Order) -> None:
        check_dtype(dtype)
        self.shape: tuple[int, ...] = a.shape
        self.dtype = dtype
        self.order = order
        self.size = size = a.size
        self.nbytes = size * dtype.itemsize
        source = a.dtype
        self.cast = dtype != source
        if self.cast and not (dtype.itemsize and np.can_cast(source, dtype, "unsafe")):
            raise UnsupportedArrayError(
                f"dtype {source} cannot be converted to {dtype}: pass another dtype, or select "
                "one field of a structured array"
            )
        # The host's elements are adjacent and in the device's order.
        self.dense = a.flags.c_contiguous if order == "C" else a.flags.f_contiguous
        self.plain = self.dense and not self.cast  # The device array is a copy of the bytes.

    @classmethod
    def of(cls, a: Array, dtype: Any = None, order: str | None = None) -> "Layout":
        return cls(a, target_dtype(a, dtype), target_order(a, order))
