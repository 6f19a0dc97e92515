"""The memory that the processes of a run share.

Each keeps its counters there as it works, so they are up to date however it ends. The memory is a
file with no name, which children open through /proc and which goes with the last of them. It starts
with fixed records. Notes follow, as lines of JSON.
"""

import ctypes
import json
import mmap
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from memotable.cache.counters import Counters
from memotable.concurrency.fork import after_fork
from memotable.concurrency.interrupts import Guard, ignoring
from memotable.concurrency.locks import short_lock
from memotable.diagnostics.traffic import DriverCounts, SiteTotals
from memotable.pressure.totals import Totals

if sys.platform == "linux":
    import fcntl

_COUNTERS = list(vars(Counters()))


class TableRecord(ctypes.Structure, Counters):
    """The counters of one table on one device, and its part in the shared budget."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in _COUNTERS),
        ("process", ctypes.c_int64),
        ("device", ctypes.c_uint64),  # Ordinals differ between processes, so this is a hash.
        ("last_request", ctypes.c_double),  # This is 0 for a table outside the shared budget.
    )


class CountsRecord(ctypes.Structure):
    """What the interposer of one process has counted by itself."""

    _fields_ = (("process", ctypes.c_int64), ("counts", DriverCounts))


class OfferRecord(ctypes.Structure):
    """The idle entries of one process on one device. This is `Offer` in _native/siblings.h."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("process", "pid")),
        ("uuid", ctypes.c_ubyte * 16),
        *((name, ctypes.c_uint64) for name in ("nbytes", "wanted", "asked_ns")),
    )


class _Records(ctypes.Structure):
    """Pages that nobody touches take no memory."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("last_process", "tables_used", "lines_used")),
        *((name, ctypes.c_int64) for name in ("counts_used", "incomplete")),
        *((name, ctypes.c_int64) for name in ("offers_used", "reliefs_used")),
        ("offers", OfferRecord * (1 << 16)),
        ("reliefs", Totals * (1 << 16)),
        ("counts", CountsRecord * (1 << 16)),
        ("tables", TableRecord * (1 << 17)),
        ("lines", SiteTotals * (1 << 18)),
    )


_SIZE = ctypes.sizeof(_Records)


class Address(NamedTuple):
    path: str
    target: str  # Once the run has ended, the path may lead to some other process's file.


def _create_memory_file(name: str) -> int:
    """As `os.memfd_create`, which conda's Python lacks, since it is built against old headers."""
    libc = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None
    if libc is None or not hasattr(libc, "memfd_create"):
        raise OSError("this system has no memfd_create")
    if (descriptor := libc.memfd_create(name.encode(), 0)) < 0:
        raise OSError(number := ctypes.get_errno(), f"memfd_create: {os.strerror(number)}")
    return int(descriptor)


def create_ledger() -> Address:
    """Make an empty ledger. Its descriptor stays open for good, also across `exec`."""
    first = _create_memory_file(f"memotable-{os.urandom(8).hex()}")
    fd = fcntl.fcntl(first, fcntl.F_DUPFD, 3)  # It must not stand in for a closed stdin.
    os.close(first)
    os.ftruncate(fd, _SIZE)
    path = f"/proc/{os.readlink('/proc/self')}/fd/{fd}"
    return Address(path, os.readlink(path))


def open_ledger(address: Address) -> "Ledger | None":
    """None if the program has closed the descriptor that the address leads to."""
    with ignoring(OSError):
        return Ledger(address)
    return None


class Ledger:
    """A lock on byte 0 guards the records' allocation. Process n locks byte n while it lives."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._fd = self._open()
        self._identity = os.fstat(self._fd)
        self._records = _Records.from_buffer(mmap.mmap(self._fd, _SIZE))
        self._lock = short_lock()
        self.process = 0  # This process gets its number with its first record.
        after_fork(self._forget_number)

    def _open(self) -> int:
        if os.readlink(self.address.path) != self.address.target:
            raise FileNotFoundError("the run has ended, or has closed its ledger")
        return os.open(self.address.path, os.O_RDWR | os.O_APPEND)

    def _descriptor(self) -> int:
        """The program may have closed ours, and opened a file of its own with that number."""
        with ignoring(OSError):
            if os.path.samestat(os.fstat(self._fd), self._identity):
                return self._fd
        self._fd = self._open()
        if self.process:
            fcntl.lockf(self._fd, fcntl.LOCK_EX, 1, self.process)
        return self._fd

    def _forget_number(self) -> None:
        self.process = 0

    # Writing. None of this fails: what cannot be shared is kept privately, and the summary says so.

    def new_table(self) -> TableRecord:
        record: TableRecord = self._allocate("tables")[1] or TableRecord()
        return record

    def new_site(self, label: object) -> SiteTotals:
        index, record = self._allocate("lines")
        if record is not None:
            self.note("line", [index, label])
        return record or SiteTotals()

    def new_counts(self) -> Any:
        return (self._allocate("counts")[1] or CountsRecord()).counts

    def new_offer(self) -> OfferRecord:
        return self._allocate("offers")[1] or OfferRecord()

    def new_relief(self) -> Totals:
        return self._allocate("reliefs")[1] or Totals()

    def note(self, kind: str, value: object) -> None:
        line = json.dumps([kind, value]).encode() + b"\n"
        self._attempt(lambda fd: os.write(fd, line))

    def _allocate(self, kind: str) -> tuple[int, Any]:
        def allocate(fd: int) -> tuple[int, Any]:
            lock, unlock = (
                lambda: fcntl.lockf(fd, fcntl.LOCK_EX, 1),
                lambda: fcntl.lockf(fd, fcntl.LOCK_UN, 1),
            )
            with self._lock, Guard(lock, unlock):
                if not self.process:
                    self._records.last_process = number = self._records.last_process + 1
                    fcntl.lockf(fd, fcntl.LOCK_EX, 1, number)
                    self.process = number
                index = getattr(self._records, f"{kind}_used")
                record = getattr(self._records, kind)[index]
                record.process = self.process
                setattr(self._records, f"{kind}_used", index + 1)
                return index, record

        return self._attempt(allocate) or (0, None)

    def _attempt(self, write: Callable[[int], Any]) -> Any:
        with ignoring(OSError, IndexError):
            return write(self._descriptor())
        self._records.incomplete = 1
        return None

    # Reading

    @property
    def incomplete(self) -> bool:
        return bool(self._records.incomplete)

    def tables(self, start: int = 0) -> list[TableRecord]:
        tables: list[TableRecord] = self._records.tables[start : self._records.tables_used]
        return tables

    def counts(self) -> list[CountsRecord]:
        counts: list[CountsRecord] = self._records.counts[: self._records.counts_used]
        return counts

    def reliefs(self) -> list[Totals]:
        reliefs: list[Totals] = self._records.reliefs[: self._records.reliefs_used]
        return reliefs

    def offer_addresses(self) -> tuple[int, int]:
        """Where the offers lie, and their number. They stay valid for as long as this ledger."""
        start = ctypes.addressof(self._records)
        return start + _Records.offers.offset, start + _Records.offers_used.offset

    def line(self, index: int) -> SiteTotals:
        record: SiteTotals = self._records.lines[index]
        return record

    def notes(self, kind: str) -> Iterator[Any]:
        text = self._attempt(lambda fd: os.pread(fd, os.fstat(fd).st_size - _SIZE, _SIZE))
        for line in (text or b"").splitlines():
            try:
                its_kind, value = json.loads(line)
            except ValueError:  # Its writer was killed half way.
                self._records.incomplete = 1
            else:
                yield from [value] if its_kind == kind else ()

    def is_alive(self, process: int) -> bool:
        """Ask only about other processes, since a process never conflicts with its own locks."""
        with self._lock, ignoring(OSError):
            fd = self._descriptor()
            fcntl.lockf(fd, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, process)
            fcntl.lockf(fd, fcntl.LOCK_UN, 1, process)
            return False
        return True
