"""io_uring and Linux AIO, by raw system calls: writes to memory that take no page fault."""

import contextlib
import ctypes
import mmap
import os
import platform
import struct

import pytest

_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long
_SETUP, _ENTER, _REGISTER = 425, 426, 427
_READ_FIXED, _GET_EVENTS, _SQES = 4, 1, 0x1000_0000
_AIO_SETUP, _AIO_DESTROY = {"x86_64": (206, 207)}.get(platform.machine(), (0, 1))


def _call(*arguments):
    if (result := _libc.syscall(*map(ctypes.c_long, arguments))) < 0:
        pytest.skip(f"this kernel refuses call {arguments[0]}: {os.strerror(ctypes.get_errno())}")
    return result


@contextlib.contextmanager
def fixed_buffer(array):
    """Register `array` with a new ring. This gives a function that fills it from a file."""
    parameters = ctypes.create_string_buffer(120)
    ring = _call(_SETUP, 1, ctypes.addressof(parameters))
    [submitted_at] = struct.unpack_from("I", parameters, 44)
    seen_at, *_, results_at = struct.unpack_from("6I", parameters, 80)
    count = 0

    def read(file):
        nonlocal count
        fields = _READ_FIXED, 0, 0, file.fileno(), 0, array.ctypes.data, array.nbytes
        entries[:64] = struct.pack("BBHiQQI", *fields).ljust(64, b"\0")
        struct.pack_into("I", queues, submitted_at, count + 1)
        _call(_ENTER, ring, 1, 1, _GET_EVENTS, 0, 0)
        assert struct.unpack_from("i", queues, results_at + 16 * (count % 2) + 8) == (array.nbytes,)
        count += 1
        struct.pack_into("I", queues, seen_at, count)

    with contextlib.ExitStack() as stack:
        stack.callback(os.close, ring)
        queues = stack.enter_context(mmap.mmap(ring, mmap.PAGESIZE))
        entries = stack.enter_context(mmap.mmap(ring, mmap.PAGESIZE, offset=_SQES))
        vector = (ctypes.c_size_t * 2)(array.ctypes.data, array.nbytes)
        _call(_REGISTER, ring, 0, ctypes.addressof(vector), 1)
        yield read
        _call(_REGISTER, ring, 1, 0, 0)  # Closing alone would unpin the buffer some time later.


@contextlib.contextmanager
def aio_context():
    context = ctypes.c_ulong()
    _call(_AIO_SETUP, 1, ctypes.addressof(context))
    try:
        yield
    finally:
        _call(_AIO_DESTROY, context.value)
