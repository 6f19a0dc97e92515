"""`torch.load`: a storage that is bound for a CUDA device is uploaded from the mapped file.

Stock reads each storage into new host memory first, which takes several times as long as the
upload. Here PyTorch still opens the archive, unpickles it and uploads. Only the source differs, and
each storage's mapping goes as soon as its upload has returned. Any record that is not plainly
whole is read by stock, so errors are stock's.

A read of a mapping gets SIGBUS if the file has been truncated, as another process's `torch.save`
does. So the file is mapped only under a *lease*, for which the kernel holds writers back.
"""

import mmap
import signal
import sys
import threading
import zipfile
from collections.abc import Callable
from functools import partial
from typing import Any

from memotable.hook import rules
from memotable.hook.fallback import examine
from memotable.hook.naming import FileListener
from memotable.libraries.torch.stand_ins import is_in_a_mode

if sys.platform == "linux":
    import fcntl

_LOCAL_HEADER = b"PK\x03\x04"
_ENCRYPTED_OR_PATCHED = 0x61  # These are flags of a zip record.


class _Load(threading.local):
    """What this thread's `torch.load` has reached. Each step takes what the one before has left."""

    file: Any = None  # PyTorch has opened this from a path.
    opened: "_MappedReader | None" = None  # This stands in for that file's reader.
    reader: "_MappedReader | None" = None  # Its unpickling is about to begin.


class MappedLoads:
    """Wrappers for the steps of `torch.load`, in the order in which it takes them."""

    def __init__(self, torch: Any, listener: FileListener) -> None:
        self._torch = torch
        self._listener = listener
        self._load = _Load()

    def wrap_open_file(self, stock: Callable[..., None]) -> Any:
        """A file that the caller has opened is left alone: mapping it would drop their locks."""

        def open_file(opener: Any, name: Any, mode: str) -> None:
            stock(opener, name, mode)
            self._load.file = opener.file_like if mode == "rb" else None

        return open_file

    def wrap_open_reader(self, stock: Callable[..., None]) -> Any:
        def open_reader(opener: Any, name_or_buffer: Any) -> None:
            stock(opener, name_or_buffer)
            file, self._load.file = self._load.file, None
            if file is name_or_buffer:
                self._load.opened = _MappedReader(self._torch, opener.file_like, file)

        return open_reader

    def wrap_load(self, stock: Callable[..., Any]) -> Any:
        def load(zip_file: Any, *args: Any, **options: Any) -> Any:
            opened, self._load.opened = self._load.opened, None
            self._load.reader = ours = opened if opened and opened.stock is zip_file else None
            return stock(ours or zip_file, *args, **options)

        return load

    def wrap_get_restore(self, stock: Callable[..., Any]) -> Any:
        """A reader maps nothing unless its storages are sure to pass through `restore`."""

        def get_restore_location(map_location: Any) -> Any:
            reader, self._load.reader = self._load.reader, None
            restore = stock(map_location)
            if reader is None or not examine(partial(reader.start_mapping, map_location), False):
                return restore
            return partial(self._restore, reader, restore, map_location)

        return get_restore_location

    def _restore(
        self, reader: "_MappedReader", stock: Any, map_location: Any, storage: Any, location: str
    ) -> Any:
        if (read := reader.stock_reads.pop(storage.data_ptr(), None)) is None:
            return stock(storage, location)
        target = location if map_location is None else map_location
        if type(target) is dict:
            target = target.get(location, location)
        try:
            if str(target).startswith("cuda"):
                result = self._listener.call(None, stock, storage, location)
                if result.data_ptr() != storage.data_ptr():  # A program can replace that step.
                    return result
        finally:
            reader.end_lease()
        return stock(read().untyped_storage(), location)  # It must not depend on the file.


class _MappedReader:
    """Stands in for a `PyTorchFileReader`."""

    def __init__(self, torch: Any, reader: Any, file: Any) -> None:
        self._torch, self.stock, self._file = torch, reader, file
        self._records: dict[int, zipfile.ZipInfo] = {}  # By the offsets of their headers.
        # For a storage that is mapped, by its address, the function that reads it as stock would.
        self.stock_reads: dict[int, Callable[[], Any]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stock, name)

    def start_mapping(self, map_location: Any) -> bool:
        """A function as `map_location` could keep a storage, and a byte swap would change it."""
        reader = self.stock
        is_plain = map_location is None or type(map_location) is dict
        is_named = type(map_location) in (str, self._torch.device)
        if not (is_plain or (is_named and str(map_location).startswith("cuda"))):
            return False
        order = reader.get_record("byteorder") if reader.has_record("byteorder") else None
        if order != sys.byteorder.encode() or is_in_a_mode(self._torch):
            return False
        with zipfile.ZipFile(self._file) as archive:
            records = {record.header_offset: record for record in archive.infolist()}
        # The reader's offsets are the file's only if the archive starts where the file does.
        self._records = records if 0 in records else {}
        return bool(self._records)

    def get_storage_from_record(self, name: str, nbytes: int, kind: Any) -> Any:
        read = partial(self.stock.get_storage_from_record, name, nbytes, kind)
        if not self._records or nbytes < rules.MIN_BYTES:
            return read()
        if (tensor := examine(partial(self._map, name, nbytes), None)) is None:
            self.end_lease()
            return read()
        self.stock_reads[tensor.data_ptr()] = read
        return tensor

    def _map(self, name: str, nbytes: int) -> Any:
        record = self._records[header := self.stock.get_record_header_offset(name)]
        is_raw = record.compress_type == zipfile.ZIP_STORED
        is_raw = is_raw and not record.flag_bits & _ENCRYPTED_OR_PATCHED
        if not (is_raw and record.file_size == record.compress_size == nbytes):
            return None
        start = header - header % mmap.ALLOCATIONGRANULARITY
        offset = self.stock.get_record_offset(name) - start
        self._take_lease()
        # This raises if the file is too short. A private mapping is writable, as PyTorch wants.
        mapping = mmap.mmap(self._file.fileno(), offset + nbytes, mmap.MAP_PRIVATE, offset=start)
        if mapping[header - start : header - start + len(_LOCAL_HEADER)] != _LOCAL_HEADER:
            return None
        return self._torch.frombuffer(mapping, dtype=self._torch.uint8, offset=offset)

    def _take_lease(self) -> None:
        """Raise OSError if the file is open for writing, is another user's, or is on a network.

        A lease that an interrupt leaves in place ends when PyTorch closes the file.
        """
        # A writer makes the kernel signal the lease's owner. This signal is ignored by default, and
        # then there is no owner.
        fcntl.fcntl(self._file, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(self._file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(self._file, fcntl.F_SETOWN, 0)

    def end_lease(self) -> None:
        examine(partial(fcntl.fcntl, self._file, fcntl.F_SETLEASE, fcntl.F_UNLCK), 0)
