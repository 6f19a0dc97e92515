"""Emulated device memory. The scheduler's lock guards all of it."""

import bisect
import mmap
import sys
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from memotable.host import Array
from memotable.host.memory import address, map_private
from memotable.sizes import KiB, MiB

POISON = 0xDD
_ALIGNMENT_BYTES = 256
_SLAB_BYTES = 4 * MiB
_MAX_SLAB_BLOCK_BYTES = 256 * KiB
# A larger block has only its ends poisoned, and the rest is dropped.
_MAX_POISONED_BYTES = 16 * MiB


@dataclass(eq=False)
class Pool:
    device: "Device"
    keep: int
    used: int = 0
    idle: int = 0
    destroyed: bool = False

    def shrink(self, keep: int) -> None:
        spare = max(self.idle - keep, 0)
        self.idle -= spare
        self.device.used -= spare


@dataclass(eq=False)
class Device:
    ordinal: int
    total: int
    heap: "Heap"
    used: int = 0
    pools: list[Pool] = field(default_factory=list)
    listed: dict[Any, None] = field(default_factory=dict)  # each `Listing`, oldest first
    freed_bytes: int = 0  # of listed blocks

    def has_room(self, nbytes: int) -> bool:
        return self.used - sum([pool.idle for pool in self.pools]) + nbytes <= self.total

    def make_room(self, nbytes: int, asker: Pool | None = None) -> None:
        """Like the driver, take idle memory from other pools before giving up."""
        nbytes -= 0 if asker is None else asker.idle
        for pool in self.pools:
            if pool is not asker:
                pool.shrink(max(pool.idle - max(self.used + nbytes - self.total, 0), 0))
        if self.used + nbytes > self.total:
            raise MemoryError(f"the emulated device has no {nbytes} bytes free")


@dataclass(eq=False)
class Cell:
    """Addresses that stay mapped for good, so that a dangling pointer reads poison."""

    data: Array
    mapping: mmap.mmap | None  # if it has one to itself
    nbytes: int = 0  # 0 while free
    generation: int = 0  # tells a block from a later one at the same address
    device: int = 0
    owner: object = None  # a context or a pool
    # The owner while a free is under way. An interrupted free is repeated, so the address must not
    # be used again until a free has returned.
    freeing_owner: object = None

    def __post_init__(self) -> None:
        self.ptr = address(self.data)


class Heap:
    """Hands out the most recently freed address of a size first, as the driver does."""

    def __init__(self) -> None:
        self.cells: dict[int, Cell] = {}
        self._starts: list[int] = []
        self._free: dict[int, list[Cell]] = {}
        self._slab: Array = np.empty(0, np.uint8)

    def allocate(self, nbytes: int, device: int, owner: object) -> int:
        """Take a cell of at least `nbytes`, atomically, and return its address."""
        size = -(-nbytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
        free = self._free.setdefault(size, [])
        if not free or free[-1].freeing_owner is not None:
            free.append(self._carve(size))
        cell = free[-1]
        del free[-1]
        cell.nbytes, cell.device, cell.owner = nbytes, device, owner
        cell.generation += 1
        return cell.ptr

    def release(self, cell: Cell) -> None:
        """Poison a cell and put it on its free list, atomically."""
        free = self._free.setdefault(cell.data.size, [])
        is_large = cell.nbytes > _MAX_POISONED_BYTES
        if cell.mapping is not None and sys.platform == "linux" and is_large:
            cell.mapping.madvise(mmap.MADV_DONTNEED)
            cell.data[: 64 * KiB] = cell.data[-64 * KiB :] = POISON
        else:
            cell.data.fill(POISON)
        cell.nbytes, cell.owner = 0, None
        free += (cell,)

    def find(self, ptr: int) -> Cell | None:
        """The cell, live or free, that holds `ptr`."""
        index = bisect.bisect_right(self._starts, ptr)
        if index:
            cell = self.cells[self._starts[index - 1]]
            if ptr < cell.ptr + cell.data.size:
                return cell
        return None

    def _carve(self, size: int) -> Cell:
        if size > _MAX_SLAB_BLOCK_BYTES:
            mapping = map_private(size)
            cell = Cell(np.frombuffer(mapping, np.uint8), mapping)
        else:
            if self._slab.size < size:
                self._slab = np.frombuffer(map_private(_SLAB_BYTES), np.uint8)
            cell, self._slab = Cell(self._slab[:size], None), self._slab[size:]
        cell.data[: 64 * KiB] = POISON  # New memory is not zeroed.
        self.cells[cell.ptr] = cell
        bisect.insort(self._starts, cell.ptr)
        return cell
