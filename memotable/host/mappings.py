"""What kind of mapping an address range lies in."""

import ctypes
import errno
import os
import struct
import sys
from collections.abc import Iterator
from typing import NamedTuple

from memotable.concurrency.interrupts import atomic, reraise_interrupt
from memotable.host import Span

if sys.platform == "linux":
    import fcntl

_QUERY = struct.Struct("9Q4I2Q")  # struct procmap_query, Linux 6.11
_PROCMAP_QUERY = 3 << 30 | _QUERY.size << 16 | ord("f") << 8 | 17
_WRITABLE, _SHARED, _OR_NEXT = 2, 8, 16
_LONGEST_NAME = 4096


class Backing(NamedTuple):
    anonymous: bool  # private and of no file: only this process's page tables lead to it
    writable: bool
    file: bool  # shared memory counts as one


def backing(span: Span) -> Backing | None:
    """What holds for all of `span`, or None if the system will not say."""
    if sys.platform != "linux" or span[0] >= span[1]:
        return None
    for lookup in _query, _parse:
        try:
            fd = atomic(os.open, "/proc/self/maps", os.O_RDONLY)
            try:
                parts = list(lookup(fd, *span))
            finally:
                os.close(fd)
            break
        except OSError as error:
            reraise_interrupt(error)
    else:
        return None
    anonymous, writable, file = zip(*parts, strict=True)
    return Backing(all(anonymous), all(writable), any(file))


def has_shared_mapping(name: bytes) -> bool:
    """Whether the name of any shared mapping starts like this. It may raise OSError."""
    fd = atomic(os.open, "/proc/self/maps", os.O_RDONLY)
    try:
        names = list(_query_shared(fd))
    except OSError as error:
        reraise_interrupt(error)  # Otherwise the kernel is too old for the query.
        names = [b"".join(line.split(maxsplit=5)[5:]) for line in _lines(fd)]
    finally:
        os.close(fd)
    return any(each.startswith(name) for each in names)


def _query_shared(fd: int) -> Iterator[bytes]:
    start, name = 0, ctypes.create_string_buffer(_LONGEST_NAME)
    while True:
        fields = _QUERY.size, _SHARED | _OR_NEXT, start, *[0] * 8, len(name), 0
        query = bytearray(_QUERY.pack(*fields, ctypes.addressof(name), 0))
        try:
            fcntl.ioctl(fd, _PROCMAP_QUERY, query)
        except FileNotFoundError:  # There is no further mapping.
            return
        yield name.value
        start = _QUERY.unpack(query)[4]


def _lines(fd: int) -> list[bytes]:
    return b"".join(iter(lambda: os.read(fd, 1 << 16), b"")).splitlines()


def _query(fd: int, start: int, stop: int) -> Iterator[Backing]:
    while start < stop:
        query = bytearray(_QUERY.size)
        struct.pack_into("3Q", query, 0, _QUERY.size, 0, start)
        fcntl.ioctl(fd, _PROCMAP_QUERY, query)
        start, flags, _, _, inode = _QUERY.unpack(query)[4:9]
        anonymous = not (inode or flags & _SHARED)
        yield Backing(anonymous, bool(flags & _WRITABLE), bool(inode))


def _parse(fd: int, start: int, stop: int) -> Iterator[Backing]:
    for line in _lines(fd):
        bounds, mode, _, _, inode = line.split(maxsplit=5)[:5]
        low, high = (int(bound, 16) for bound in bounds.split(b"-"))
        if low <= start < high:
            yield Backing(inode == b"0" and b"p" in mode, b"w" in mode, inode != b"0")
            start = high
            if start >= stop:
                return
    raise OSError(errno.EFAULT, f"address {start:#x} is not mapped")
