"""Opening files in /proc so that no interrupt can leak the descriptor, as `open` would allow."""

import functools
import os
from collections.abc import Callable
from typing import TypeVar

from memotable.concurrency.interrupts import atomic
from memotable.sizes import KiB

T = TypeVar("T")


def call_with_fd(path: str, function: Callable[..., T], *arguments: object) -> T:
    """Open `path` for reading, and return `function(fd, *arguments)`."""
    fd = atomic(os.open, path, os.O_RDONLY)
    try:
        return function(fd, *arguments)
    finally:
        os.close(fd)


def read_all(fd: int, chunk_bytes: int = 64 * KiB) -> bytes:
    return b"".join(iter(functools.partial(os.read, fd, chunk_bytes), b""))
