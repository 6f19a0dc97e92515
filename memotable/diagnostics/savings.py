"""Estimating how long the copies that memotable has made would have taken without it.

The driver and the libraries stage pageable memory on one thread. So a copy takes them about as long
as one thread needs to copy those bytes, plus the page faults of any new memory that it fills. Hosts
differ in both by a factor of two or more, so both are measured, once, in about 15 ms.
"""

import ctypes
import functools
import mmap
import time
from collections.abc import Callable, Sequence

from memotable.concurrency.interrupts import ignoring
from memotable.diagnostics.traffic import Row
from memotable.libraries.catalog import LIBRARIES
from memotable.sizes import MiB

_SAMPLE_BYTES = 16 * MiB
_MADV_HUGEPAGE = 14
_MIN_BYTES = 256 * MiB  # The gain on fewer bytes is not worth the time that measuring takes.


def seconds_saved(rows: Sequence[Row]) -> float | None:
    """None if memotable has copied too little to say."""
    if (nbytes := sum(row["bytes_taken"] for row in rows)) < _MIN_BYTES:
        return None
    copying, small_pages, huge_pages = _seconds_per_byte()
    stock = nbytes * copying
    for row in rows:
        has_small_pages = row["library"] in LIBRARIES and LIBRARIES[row["library"]].has_small_pages
        stock += row["bytes_new"] * (small_pages if has_small_pages else huge_pages)
    return stock - sum(row["seconds_taken"] for row in rows)


@functools.cache
def _seconds_per_byte() -> tuple[float, float, float]:
    """What one thread needs to copy, to fill new small pages, and to fill new huge pages."""
    small, huge = (mmap.mmap(-1, _SAMPLE_BYTES, access=mmap.ACCESS_COPY) for _ in range(2))
    with ignoring(OSError, AttributeError):  # This system has no huge pages.
        huge.madvise(_MADV_HUGEPAGE)
    to, source = (ctypes.c_char.from_buffer(each) for each in (small, huge))
    fills = [_time(ctypes.memset, ctypes.byref(each), 1) for each in (to, source)]
    return _time(ctypes.memmove, ctypes.byref(to), ctypes.byref(source)), fills[0], fills[1]


def _time(function: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    function(*arguments, _SAMPLE_BYTES)
    return (time.perf_counter() - began) / _SAMPLE_BYTES
