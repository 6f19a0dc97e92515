"""Which shared libraries have allocated device memory, from the interposer's records."""

import bisect
import functools
import os
import struct
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from types import FrameType

from memotable._native import loader
from memotable.host.mappings import code_mappings
from memotable.libraries.memory import of_all_libraries
from memotable.libraries.modules import imported

# These only pass a call on, so the library that called them is the one to name.
_GO_BETWEENS = "libcuda.so", "libcudart", "libffi", "_ctypes."


def bytes_by_file(device: int) -> Counter[str]:
    """The live allocations that the hook has seen. Stream-ordered pools are not among them."""
    totals: Counter[str] = Counter()
    if loader.why_unavailable() or not (records := loader.engine().list_allocations()):
        return totals
    by_stack: Counter[tuple[int, ...]] = Counter()
    layout = f"{4 + loader.engine().CALLER_COUNT}Q"
    for _, _, its_device, nbytes, *stack in struct.iter_unpack(layout, records):
        by_stack[tuple(stack)] += nbytes * (its_device == device)
    file_at, ours = _finder(), os.path.realpath(loader.engine().__file__)
    for addresses, nbytes in by_stack.items():
        callers = (
            file
            for file in map(file_at, addresses)
            if file and file != ours and not os.path.basename(file).startswith(_GO_BETWEENS)
        )
        totals[next(callers, "")] += nbytes
    return +totals


def has_peers(device: int) -> bool:
    """Whether a kernel may be waiting for another process, so that no pool may be trimmed unasked.

    A free waits for all kernels. One of NCCL's may be waiting for a peer, and that peer for a call
    that the program has yet to make.
    """
    distributed = imported("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return True
    return any("nccl" in file or "nvshmem" in file for file in bytes_by_file(device))


@functools.lru_cache(maxsize=256)
def pool_of(file: str) -> str | None:
    """The library whose pool takes its memory through this file."""
    names = (each.name for each in of_all_libraries() if _contains_any(file, each.allocator_files))
    return next(names, None)


def is_in_allocator() -> bool:
    """Whether this thread is inside an allocator: one in Python, or one that has called Python."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if pool_of(frame.f_code.co_filename):
            return True
        frame = frame.f_back
    addresses, file_at = memoryview(loader.engine().native_stack()).cast("Q"), _finder()
    return any(map(pool_of, set(map(file_at, addresses))))


def _contains_any(text: str, parts: Iterable[str]) -> bool:
    return any(part in text for part in parts)


def _finder() -> Callable[[int], str]:
    """A function from an address of code to its file, or to "". `dladdr` is far slower."""
    mappings = code_mappings()

    def file_at(address: int) -> str:
        index = bisect.bisect(mappings, address, key=lambda mapping: mapping[0]) - 1
        return mappings[index][2] if index >= 0 and address < mappings[index][1] else ""

    return file_at
