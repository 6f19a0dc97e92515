"""The tensors of a safetensors file, as CPU tensors over a mapping that goes with them."""

import functools
import json
import mmap
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

# A file with another dtype is left to the library.
_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_LENGTH_BYTES = 8  # A file starts with its header's length.


class File(NamedTuple):
    """A file as it was when the library checked it. This keeps nothing open."""

    path: str
    identity: tuple[int, ...]

    @classmethod
    def at(cls, path: str) -> "File":
        return cls(path, _identity(os.stat(path)))

    def map_tensors(self, torch: Any, names: Sequence[str]) -> Iterator[tuple[str, Any]]:
        """Raise OSError if the path leads to another file by now, or the file has changed."""
        start, header = _header(self)
        with open(self.path, "rb") as opened:
            self.check(opened.fileno())
            mapping = mmap.mmap(opened.fileno(), 0, mmap.MAP_PRIVATE)
        dtypes = [getattr(torch, _DTYPES[header[name]["dtype"]]) for name in names]
        for name, dtype in zip(names, dtypes, strict=True):
            first, stop = header[name]["data_offsets"]
            place = {"offset": start + first, "count": (stop - first) // dtype.itemsize}
            if first == stop:
                flat = torch.empty(0, dtype=dtype)
            else:
                flat = torch.frombuffer(mapping, dtype=dtype, **place)
            yield name, flat.view(header[name]["shape"])

    def check(self, descriptor: int) -> None:
        if _identity(os.fstat(descriptor)) != self.identity:
            raise OSError(f"{self.path} has changed")


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns


@functools.lru_cache(8)
def _header(file: File) -> tuple[int, dict[str, Any]]:
    """Where the data starts, and the tensors by name."""
    with open(file.path, "rb") as opened:
        file.check(opened.fileno())
        length = int.from_bytes(opened.read(_LENGTH_BYTES), "little")
        return _LENGTH_BYTES + length, json.loads(opened.read(length))
