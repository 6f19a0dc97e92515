"""Asking Linux which pages were written: userfaultfd write-protection and PAGEMAP_SCAN.

In asynchronous mode the kernel resolves each write fault by itself and only notes the page. That
needs no privilege, signal handler or compiled code, and sees writes by C code and system calls too.
"""

import _thread
import ctypes
import errno
import mmap
import os
import platform
import struct
import sys
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from memotable.concurrency.interrupts import ignoring, reraise_interrupt
from memotable.host import Array, Span
from memotable.host.memory import HUGE_PAGE, PAGE, address, aligned_bytes
from memotable.sizes import MiB

if sys.platform == "linux":
    import fcntl

_SYSCALLS = {"x86_64": 323, "aarch64": 282}
_USER_MODE_ONLY = 1  # needs no privilege; asynchronous mode still sees the kernel's own writes
_FEATURES = 1 << 15 | 1 << 13  # WP_ASYNC, WP_UNPOPULATED
_MODE_WP = 2
_WP_MATCHING, _CHECK_WPASYNC = 1, 2
_WRITTEN, _PRESENT, _SWAPPED, _HUGE = 2, 8, 16, 64
_MADV_COLLAPSE = 25
_MAX_SELF_TEST_BYTES = 32 * MiB
_SCAN = struct.Struct("12Q")  # struct pm_scan_arg
_MAX_RUNS = 1024  # For one ioctl.

Runs: TypeAlias = Array  # Each row has the start and the stop of a run of pages.


def _ioctl_number(direction: int, kind: int, number: int, size: int) -> int:
    return direction << 30 | size << 16 | kind << 8 | number


_UFFDIO_API = _ioctl_number(3, 0xAA, 0x3F, 24)
_UFFDIO_REGISTER = _ioctl_number(3, 0xAA, 0x00, 32)
_UFFDIO_UNREGISTER = _ioctl_number(2, 0xAA, 0x01, 16)
_PAGEMAP_SCAN = _ioctl_number(3, ord("f"), 16, _SCAN.size)


class UnavailableError(Exception):
    """This system has no write watch. The message gives the cause and the remedy."""


class KernelError(OSError):
    """The kernel refused a call. A plain OSError could be a signal handler's TimeoutError."""


class _PageFilter(NamedTuple):
    """A scan matches pages with every flag in `mask` set, or clear if it is also in `inverted`."""

    mask: int
    inverted: int = 0


_WRITTEN_PAGES = _PageFilter(_WRITTEN)
_ABSENT_PAGES = _PageFilter(_PRESENT | _SWAPPED, _PRESENT | _SWAPPED)
_HUGE_PAGES = _PageFilter(_PRESENT | _HUGE)
_SMALL_PAGES = _PageFilter(_PRESENT | _HUGE, _HUGE)


def _scan_argument(
    span: Span, flags: int, vector: int, max_runs: int, max_pages: int, kind: _PageFilter
) -> bytearray:
    # CHECK_WPASYNC makes a range that is no longer registered an error, and not "clean".
    fields = flags | _CHECK_WPASYNC, *span, 0, vector, max_runs, max_pages
    return bytearray(_SCAN.pack(_SCAN.size, *fields, kind.inverted, kind.mask, 0, kind.mask))


def _ioctl(descriptor: int, request: int, argument: bytearray) -> int:
    try:
        return fcntl.ioctl(descriptor, request, argument)  # type: ignore[no-any-return]
    except OSError as error:
        reraise_interrupt(error)
        raise KernelError(*error.args) from None


def _identity(descriptor: int) -> tuple[int, int] | None:
    """Which file a descriptor is open on, or None if it is closed."""
    try:
        status = os.fstat(descriptor)
    except OSError as error:
        reraise_interrupt(error)
        return None
    return status.st_dev, status.st_ino


class Userfaultfd:
    """The process's userfaultfd and its /proc/self/pagemap, which are self-tested on opening.

    Methods raise KernelError, which callers take to mean that everything was written.
    """

    def __init__(self) -> None:
        number = _SYSCALLS.get(platform.machine())
        if sys.platform != "linux" or number is None:
            raise UnavailableError("it needs Linux 6.7 or later on x86-64 or Arm64")
        self._descriptors: list[tuple[int, Any]] = []
        self._unused_output = (ctypes.c_uint64 * 3)()  # Where yes-or-no scans put their run.
        self._misses_holes = False  # If true, absent pages count as written. See `_self_test`.
        try:
            self._open(number)
            self._self_test()
        except OSError as error:
            self.close()
            reraise_interrupt(error)
            if error.errno in (errno.EPERM, errno.EACCES):
                remedy = "in Docker, allow userfaultfd in the seccomp profile"
            else:
                remedy = "it needs Linux 6.7 or later, built with userfaultfd, and not gVisor"
            raise UnavailableError(f"{error}; {remedy}") from error

    def _open(self, number: int) -> None:
        libc = ctypes.CDLL(None, use_errno=True)
        self._uffd = libc.syscall(number, os.O_CLOEXEC | os.O_NONBLOCK | _USER_MODE_ONLY)
        if self._uffd < 0:
            raise OSError(ctypes.get_errno(), f"userfaultfd: {os.strerror(ctypes.get_errno())}")
        self._descriptors.append((self._uffd, _identity(self._uffd)))
        fcntl.ioctl(self._uffd, _UFFDIO_API, bytearray(struct.pack("3Q", 0xAA, _FEATURES, 0)))
        self._pagemap = os.open("/proc/self/pagemap", os.O_RDONLY)
        self._descriptors.append((self._pagemap, _identity(self._pagemap)))
        self._madvise = libc.madvise
        self._madvise.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int

    def close(self) -> None:
        self._uffd = self._pagemap = -1
        while self._descriptors:
            descriptor, identity = self._descriptors.pop()
            if _identity(descriptor) == identity:  # The program may have closed and reused it.
                os.close(descriptor)

    def register(self, span: Span) -> None:
        """Register pages without protecting them. They count as written until re-armed."""
        argument = struct.pack("4Q", span[0], span[1] - span[0], _MODE_WP, 0)
        _ioctl(self._uffd, _UFFDIO_REGISTER, bytearray(argument))

    def unregister(self, span: Span) -> None:
        argument = struct.pack("2Q", span[0], span[1] - span[0])
        _ioctl(self._uffd, _UFFDIO_UNREGISTER, bytearray(argument))

    def scan_arguments(self, span: Span) -> tuple[bytearray, ...]:
        """Arguments for `any_written`, which a caller can keep for the next hit."""
        output = ctypes.addressof(self._unused_output)
        written = _scan_argument(span, 0, output, 1, 1, _WRITTEN_PAGES)
        if self._misses_holes:
            return written, _scan_argument(span, 0, output, 1, 1, _ABSENT_PAGES)
        return (written,)

    def any_written(self, scans: tuple[bytearray, ...]) -> bool:
        """Whether the scans find a written page. They stop at the first, and re-arm nothing."""
        for scan in scans:
            try:  # This repeats `_ioctl`, to save every hit a call.
                if fcntl.ioctl(self._pagemap, _PAGEMAP_SCAN, scan):
                    return True
            except OSError as error:
                reraise_interrupt(error)
                raise KernelError(*error.args) from None
        return False

    def is_registered(self, address: int) -> bool:
        try:
            self.any_written(self.scan_arguments((address, address + PAGE)))
        except KernelError:
            return False
        return True

    def rearm(self, span: Span) -> Runs:
        """The runs written since the last call, which are protected again in the same step."""
        if not self._misses_holes:
            return self._scan(span, _WP_MATCHING, _WRITTEN_PAGES)
        holes = self._scan(span, 0, _ABSENT_PAGES)
        return np.concatenate([holes, self._scan(span, _WP_MATCHING, _WRITTEN_PAGES)])

    def huge_pages(self, span: Span) -> list[Span]:
        return list(map(tuple, self._scan(span, 0, _HUGE_PAGES).tolist()))

    def small_pages(self, span: Span) -> list[Span]:
        return list(map(tuple, self._scan(span, 0, _SMALL_PAGES).tolist()))

    def collapse(self, spans: list[Span]) -> None:
        """Put unregistered ranges back on huge pages, on another thread, as that copies them."""

        def work() -> None:
            for start, stop in spans:
                self._madvise(start, stop - start, _MADV_COLLAPSE)

        with ignoring(RuntimeError):  # At exit no thread can start, and none is needed.
            _thread.start_new_thread(work, ())

    def _scan(self, span: Span, flags: int, kind: _PageFilter) -> Runs:
        (start, stop), found = span, []
        while start < stop:  # A full vector ends the walk early.
            vector = np.empty((_MAX_RUNS, 3), np.int64)  # Each row is a struct page_region.
            argument = _scan_argument((start, stop), flags, address(vector), _MAX_RUNS, 0, kind)
            found.append(vector[: _ioctl(self._pagemap, _PAGEMAP_SCAN, argument), :2])
            start = _SCAN.unpack(argument)[4]
        return found[0] if len(found) == 1 else np.concatenate(found)

    def _self_test(self) -> None:
        # Some kernels miss MADV_DONTNEED on a whole huge page. Such pages are then absent. Where a
        # huge page is too large to try, the kernel is assumed to be one of those.
        if HUGE_PAGE <= _MAX_SELF_TEST_BYTES and self._sees_changes():
            return
        self._misses_holes = True
        if not self._sees_changes():
            raise KernelError(errno.EIO, "the kernel missed a write in the self-test")

    def _sees_changes(self) -> bool:
        """Whether scans report a store, a system call's write and a dropped page."""
        huge = HUGE_PAGE if HUGE_PAGE <= _MAX_SELF_TEST_BYTES else PAGE
        memory = aligned_bytes(huge + 2 * PAGE)
        memory[::PAGE] = 1
        start = address(memory)
        span = start, start + memory.size

        def store() -> None:
            memory[huge] = 2

        def system_call() -> None:
            with open("/proc/self/stat", "rb", buffering=0) as file:
                file.readinto(memory[-PAGE:].data)

        def drop() -> None:
            self._madvise(start, huge, mmap.MADV_DONTNEED)

        self.register(span)
        self.rearm(span)
        scans = self.scan_arguments(span)
        for change in (store, system_call, drop):
            if self.any_written(scans):
                return False
            change()
            if not self.any_written(scans) or not len(self.rearm(span)):
                return False
        return True
