"""What kind of mapping an address range lies in.

The PROCMAP_QUERY ioctl answers from Linux 6.11 on. Before that, /proc/self/maps is parsed.
"""

import ctypes
import errno
import os
import struct
import sys
from typing import NamedTuple

from memotable.concurrency.interrupts import reraise_interrupt
from memotable.host import Span
from memotable.host.procfs import call_with_fd, read_all

if sys.platform == "linux":
    import fcntl

_MAPS = "/proc/self/maps"
_QUERY = struct.Struct("9Q4I2Q")  # struct procmap_query, Linux 6.11
_PROCMAP_QUERY = 3 << 30 | _QUERY.size << 16 | ord("f") << 8 | 17
_WRITABLE, _SHARED, _OR_NEXT = 2, 8, 16
_MAX_NAME_BYTES = 4096


class Backing(NamedTuple):
    anonymous: bool  # Private and of no file, so only this process's page tables lead to it.
    writable: bool
    file: bool  # Shared memory counts as a file.


def backing(span: Span) -> Backing | None:
    """What backs `span`, or None if the system will not say.

    The span is anonymous or writable if all of it is, and a file if any of it is.
    """
    if sys.platform != "linux" or span[0] >= span[1]:
        return None
    for lookup in _query, _parse:
        try:
            parts = call_with_fd(_MAPS, lookup, *span)
        except OSError as error:
            reraise_interrupt(error)
        else:
            anonymous, writable, file = zip(*parts, strict=True)
            return Backing(all(anonymous), all(writable), any(file))
    return None


def _query(fd: int, start: int, stop: int) -> list[Backing]:
    parts = []
    while start < stop:
        query = bytearray(_QUERY.size)
        struct.pack_into("3Q", query, 0, _QUERY.size, 0, start)
        fcntl.ioctl(fd, _PROCMAP_QUERY, query)
        start, flags, _, _, inode = _QUERY.unpack(query)[4:9]
        anonymous = not (inode or flags & _SHARED)
        parts.append(Backing(anonymous, bool(flags & _WRITABLE), bool(inode)))
    return parts


def _parse(fd: int, start: int, stop: int) -> list[Backing]:
    parts = []
    for line in read_all(fd).splitlines():
        bounds, mode, _, _, inode = line.split(maxsplit=5)[:5]
        low, high = (int(bound, 16) for bound in bounds.split(b"-"))
        if low <= start < high:
            parts.append(Backing(inode == b"0" and b"p" in mode, b"w" in mode, inode != b"0"))
            start = high
            if start >= stop:
                return parts
    raise OSError(errno.EFAULT, f"address {start:#x} is not mapped")


def code_mappings() -> list[tuple[int, int, str]]:
    """The start, the end and the file of each executable mapping, in order. May raise OSError."""
    found = []
    for line in call_with_fd(_MAPS, read_all).splitlines():
        bounds, mode, _, _, _, *name = line.split(maxsplit=5)
        if b"x" in mode and name:
            low, high = (int(bound, 16) for bound in bounds.split(b"-"))
            found.append((low, high, os.fsdecode(name[0])))
    return found


def has_shared_mapping(prefix: bytes) -> bool:
    """Whether the name of any shared mapping starts with `prefix`. May raise OSError."""
    try:
        names = call_with_fd(_MAPS, _query_shared_names)
    except OSError as error:
        reraise_interrupt(error)  # Otherwise the kernel is too old for the query.
        lines = call_with_fd(_MAPS, read_all).splitlines()
        names = [b"".join(line.split(maxsplit=5)[5:]) for line in lines]
    return any(name.startswith(prefix) for name in names)


def _query_shared_names(fd: int) -> list[bytes]:
    names: list[bytes] = []
    start, name = 0, ctypes.create_string_buffer(_MAX_NAME_BYTES)
    while True:
        fields = _QUERY.size, _SHARED | _OR_NEXT, start, *[0] * 8, len(name), 0
        query = bytearray(_QUERY.pack(*fields, ctypes.addressof(name), 0))
        try:
            fcntl.ioctl(fd, _PROCMAP_QUERY, query)
        except FileNotFoundError:  # There is no further mapping.
            return names
        names.append(name.value)
        start = _QUERY.unpack(query)[4]
