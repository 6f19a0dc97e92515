"""`torch.load`: a storage that is bound for a CUDA device is uploaded from the mapped file.

Stock reads each storage into new host memory first, which takes several times as long as the
upload. Here PyTorch still opens the archive, unpickles it and uploads. Only the source differs, and
each storage's mapping goes as soon as its upload has returned. Any record that is not plainly
whole is read by stock, so errors are stock's.
"""

import io
import mmap
import sys
import zipfile
from collections.abc import Callable
from functools import partial
from typing import Any

from memotable.hook import rules
from memotable.hook.fallback import examine
from memotable.hook.naming import FileListener
from memotable.libraries.torch.stand_ins import is_in_a_mode

_READ = "_memotable_read"  # A mapped storage has this attribute, which reads it as stock would.
_LOCAL_HEADER = b"PK\x03\x04"
_ENCRYPTED_OR_PATCHED = 0x61  # These are flags of a zip record.


class MappedLoads:
    """Wrappers for the parts of `torch.serialization` that a load goes through."""

    def __init__(self, torch: Any, listener: FileListener) -> None:
        self._torch = torch
        self._listener = listener
        self._files: dict[Any, Any] = {}  # The file of each open `PyTorchFileReader`.

    def wrap_open(self, stock: Callable[..., None]) -> Any:
        def open_reader(opener: Any, name_or_buffer: Any) -> None:
            stock(opener, name_or_buffer)
            if type(name_or_buffer) is io.BufferedReader and type(name_or_buffer.raw) is io.FileIO:
                self._files[opener.file_like] = name_or_buffer

        return open_reader

    def wrap_close(self, stock: Callable[..., None]) -> Any:
        def close_reader(opener: Any, *error: object) -> None:
            self._files.pop(opener.file_like, None)
            return stock(opener, *error)

        return close_reader

    def wrap_load(self, stock: Callable[..., Any]) -> Any:
        def load(zip_file: Any, map_location: Any, *args: Any, **options: Any) -> Any:
            reader = examine(partial(self._mapped_reader, zip_file, map_location), zip_file)
            return stock(reader, map_location, *args, **options)

        return load

    def _mapped_reader(self, reader: Any, map_location: Any) -> Any:
        """A function as `map_location` could keep the storage, and a byte swap would change it."""
        is_plain = map_location is None or type(map_location) is dict
        is_named = type(map_location) in (str, self._torch.device)
        may_upload = is_plain or (is_named and str(map_location).startswith("cuda"))
        if not may_upload or (file := self._files.get(reader)) is None:
            return reader
        order = reader.get_record("byteorder") if reader.has_record("byteorder") else None
        if order != sys.byteorder.encode() or is_in_a_mode(self._torch):
            return reader
        with zipfile.ZipFile(file) as archive:
            records = {record.header_offset: record for record in archive.infolist()}
        # The reader's offsets are the file's only if the archive starts where the file does.
        return _MappedReader(self._torch, reader, file, records) if 0 in records else reader

    def wrap_restore(self, stock: Callable[..., Any]) -> Any:
        def default_restore_location(storage: Any, location: Any) -> Any:
            if (read := getattr(storage, "__dict__", {}).pop(_READ, None)) is None:
                return stock(storage, location)
            if isinstance(location, str) and location.startswith("cuda"):
                return self._listener.call(None, stock, storage, location)
            return stock(read().untyped_storage(), location)  # It must not depend on the file.

        return default_restore_location


class _MappedReader:
    """Stands in for a `PyTorchFileReader`. The records are by the offsets of their headers."""

    def __init__(
        self, torch: Any, reader: Any, file: io.BufferedReader, records: dict[int, zipfile.ZipInfo]
    ) -> None:
        self._torch, self._reader, self._file, self._records = torch, reader, file, records

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reader, name)

    def get_storage_from_record(self, name: str, nbytes: int, kind: Any) -> Any:
        read = partial(self._reader.get_storage_from_record, name, nbytes, kind)
        is_large = nbytes >= rules.MIN_BYTES
        tensor = examine(partial(self._map, name, nbytes), None) if is_large else None
        if tensor is None:
            return read()
        setattr(tensor.untyped_storage(), _READ, read)
        return tensor

    def _map(self, name: str, nbytes: int) -> Any:
        record = self._records[header := self._reader.get_record_header_offset(name)]
        is_raw = (
            record.compress_type == zipfile.ZIP_STORED
            and not record.flag_bits & _ENCRYPTED_OR_PATCHED
        )
        if not (is_raw and record.file_size == record.compress_size == nbytes):
            return None
        start = header - header % mmap.ALLOCATIONGRANULARITY
        offset = self._reader.get_record_offset(name) - start
        # This raises if the file is too short. A private mapping is writable, as PyTorch wants.
        mapping = mmap.mmap(self._file.fileno(), offset + nbytes, mmap.MAP_PRIVATE, offset=start)
        if mapping[header - start : header - start + 4] != _LOCAL_HEADER:
            return None
        return self._torch.frombuffer(mapping, dtype=self._torch.uint8, offset=offset)
