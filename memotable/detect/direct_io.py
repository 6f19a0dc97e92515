"""Whether a device may be writing to this process's memory behind the write watch.

The kernel pins pages for direct I/O, for io_uring's buffers and for RDMA. Taking a pin counts as a
write, but the device's writes cause no fault. So a page may be trusted only if it was not pinned
at the moment when it was protected. Linux does not say which pages are pinned, but /proc shows what
could pin them, such as a file opened with O_DIRECT. While the process has one, digests are used.
A FUSE file counts too, since its server can make reads direct without that flag.
"""

import errno
import functools
import os
import re
import sys
import time

from memotable.concurrency.interrupts import reraise_interrupt
from memotable.host.mappings import has_shared_mapping
from memotable.host.procfs import call_with_fd, read_all

if sys.platform == "linux":
    import fcntl

_FD_CAUSES = {
    "anon_inode:[io_uring]": "the process uses io_uring",
    "anon_inode:[vfio-device]": "the process drives a device through VFIO",
}
_FUSE_MOUNT = re.compile(rb"^(\d+) .* - fuse(?:blk)?[. ]", re.MULTILINE)
_MOUNT_ID = re.compile(rb"\nmnt_id:\s*(\d+)")
_NONZERO_VMPIN = re.compile(rb"\nVmPin:\s*[1-9]")


def why_writes_may_be_unseen() -> str | None:
    """Why a device may be writing to this process's memory, or None if none can be.

    Call this after protecting pages and before reading them. A pin that is taken later marks its
    pages as written, and one that has ended by now has finished writing.
    """
    try:
        return _check_descriptors() or _check_counters()
    except OSError as error:
        reraise_interrupt(error)
        return f"direct I/O cannot be ruled out ({error.strerror})"


@functools.lru_cache(maxsize=1)
def _fuse_mounts(second: int) -> frozenset[bytes]:
    """Their ids. The list is slow to read, so it is kept for that second."""
    return frozenset(_FUSE_MOUNT.findall(_read("/proc/self/mountinfo")))


def _is_on(name: str, mounts: frozenset[bytes]) -> bool:
    """`fstat` would ask the server, which may be slow, or be this process."""
    return not mounts.isdisjoint(_MOUNT_ID.findall(_read(f"/proc/self/fdinfo/{name}")))


def _check_descriptors() -> str | None:
    fuse_mounts = _fuse_mounts(int(time.monotonic()))
    for name in os.listdir("/proc/self/fd"):
        try:
            flags = fcntl.fcntl(int(name), fcntl.F_GETFL)
            is_readable = flags & os.O_ACCMODE != os.O_WRONLY
            if is_readable and flags & os.O_DIRECT:
                return "the process has a file open for direct reads"
            if is_readable and fuse_mounts and _is_on(name, fuse_mounts):
                return "the process has a FUSE file open, whose reads may be direct"
            # Files from `open` have O_LARGEFILE too, so this test saves most `readlink` calls.
            is_candidate = flags & ~os.O_NONBLOCK == os.O_RDWR
            if is_candidate and (cause := _FD_CAUSES.get(os.readlink(f"/proc/self/fd/{name}"))):
                return cause
        except OSError as error:  # The descriptor may be closed by now, as `listdir`'s own is.
            if error.errno not in (errno.EBADF, errno.ENOENT):
                raise
    return None


def _check_counters() -> str | None:
    if _NONZERO_VMPIN.search(_read("/proc/self/status")):
        return "the process has memory pinned for a device, as by RDMA"
    # A read through Linux AIO goes on after its file has been closed. The count is the whole
    # system's, and is quicker to get than the mappings.
    try:
        may_use_aio = int(_read("/proc/sys/fs/aio-nr")) > 0
    except FileNotFoundError:
        may_use_aio = True
    return "the process uses Linux AIO" if may_use_aio and has_shared_mapping(b"/[aio]") else None


def _read(path: str) -> bytes:
    # For a file in /proc/sys, the kernel allocates and zeroes as many bytes as are asked for.
    return call_with_fd(path, read_all, 2048)
