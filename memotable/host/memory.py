"""Host addresses: those of an array, views over raw memory, and operations on address ranges."""

import ctypes
import mmap
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from memotable.concurrency.interrupts import ignoring
from memotable.host import Array, Span

PAGE = mmap.PAGESIZE
HUGE_PAGE = PAGE * (PAGE // 8)  # What one page table maps: 2 MiB with pages of 4 KiB.
# A Python that was built against old C headers, as conda's often is, lacks Linux's newer names.
_MADV_HUGEPAGE = 14

# NumPy's ABI puts the data pointer first after the object header. Reading it there takes a
# fraction of the time of `a.ctypes.data`, and every hit needs it.
_DATA_OFFSET = object.__basicsize__
_word_at = ctypes.c_size_t.from_address

_PYBUF_WRITE = 0x200
_view_of = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_size_t, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


def address(a: Array) -> int:
    """Where `a`'s first element is."""
    return _word_at(id(a) + _DATA_OFFSET).value


def bytes_at(start: int, stop: int) -> memoryview:
    """The memory between two addresses. The view keeps nothing alive, so never store it.

    Any program can find a stored view with `gc.get_objects`, and would crash on reading one whose
    memory has gone.
    """
    view: memoryview = _view_of(start, stop - start, _PYBUF_WRITE)
    return view


def reach(shape: Iterable[int], strides: Iterable[int], itemsize: int) -> Span:
    """The offsets, from its first element, between which a non-empty array lies."""
    low, high = 0, itemsize
    for length, stride in zip(shape, strides, strict=True):
        if stride < 0:
            low += (length - 1) * stride
        else:
            high += (length - 1) * stride
    return low, high


def array_at(
    start: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype[Any]
) -> Array:
    """The array whose first element is at `start`. Like `bytes_at`, it keeps nothing alive."""
    low, high = reach(shape, strides, dtype.itemsize)
    return np.ndarray(shape, dtype, bytes_at(start + low, start + high), -low, strides)


def address_range(a: Array) -> Span:
    """The addresses between which all of `a` lies."""
    start = address(a)
    low, high = reach(a.shape, a.strides, a.itemsize) if a.size else (0, 0)
    return start + low, start + high


def overlap(a: Span, b: Span) -> bool:
    return a[0] < b[1] and b[0] < a[1]


def merge(spans: Iterable[Span], gap: int = 0) -> list[Span]:
    """Sorted, disjoint spans that cover `spans`, joining those at most `gap` apart."""
    merged: list[Span] = []
    for start, stop in sorted(spans):
        if merged and start <= merged[-1][1] + gap:
            merged[-1] = merged[-1][0], max(stop, merged[-1][1])
        else:
            merged.append((start, stop))
    return merged


def subtract(span: Span, covered: Iterable[Span]) -> list[Span]:
    """The parts of `span` that lie in none of `covered`."""
    start, stop = span
    rest = []
    for low, high in sorted(covered):
        if low < stop and start < high:
            if start < low:
                rest.append((start, low))
            start = high
    return [*rest, (start, stop)] if start < stop else rest


def map_private(nbytes: int) -> mmap.mmap:
    """Fresh zeroed pages that nothing else shares, huge ones where the kernel gives them."""
    if sys.platform != "linux":
        return mmap.mmap(-1, nbytes)
    mapping = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    with ignoring(OSError):  # The kernel may be built without them.
        mapping.madvise(_MADV_HUGEPAGE)
    return mapping


def aligned_bytes(nbytes: int) -> Array:
    """Like `map_private`, as an array that starts on a huge page if it can fill one."""
    slack = HUGE_PAGE if nbytes >= HUGE_PAGE else 0
    whole = np.frombuffer(map_private(nbytes + slack), np.uint8)
    skip = -address(whole) % slack if slack else 0
    return whole[skip : skip + nbytes]
