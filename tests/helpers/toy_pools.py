"""Caching pools over the fake driver, which stand in for those of libraries that cannot run on it.

Each takes the place of one library's `LibraryMemory`, and fails with that library's own words.
"""

import contextlib
import sys
import time

from fake_driver import CudaError, cu

from memotable.libraries.memory import MemoryRange, PoolUsage, Segment
from memotable.libraries.modules import load
from memotable.pressure.looks import looks

MiB = 1 << 20
_MESSAGES = {
    "torch": lambda n: (
        f"CUDA out of memory. Tried to allocate {n / MiB:.2f} MiB. GPU 0 has a total"
    ),
    "cupy": lambda n: f"Out of memory allocating {n:,} bytes (allocated so far: 512 bytes).",
    "jax": lambda n: f"RESOURCE_EXHAUSTED: Out of memory while trying to allocate {n} bytes.",
}


class Array:
    def __init__(self, pool, segment, nbytes):
        self._free = pool.used.__delitem__, segment
        self.start, self.nbytes = segment, nbytes

    def __del__(self):
        self._free[0](self._free[1])


class ToyPool:
    """A segment serves one array at a time, and the rest of it is lost meanwhile."""

    def __init__(self, name, limit=None):
        self.name, self.size_limit = name, limit
        self.segments, self.used, self.trims = {}, {}, 0
        self.growth = 0  # A native pool has counted a segment before any Python can look.
        self.kind = type("Array", (Array,), {})
        memory = load(name, "memory").MEMORY
        for method in "pool", "trim", "caches_and_segments":
            setattr(memory, method, getattr(self, method))
        memory.limit = lambda device, total: self.size_limit
        memory.devices = lambda: [0] if self.segments else []
        memory.array_types = lambda: (self.kind,)
        memory.memory_of = lambda array: [MemoryRange(0, array.start, array.nbytes)]
        memory.describe = lambda array: ((array.nbytes,), "uint8")
        memory.run_without_user_hooks = lambda work: work()
        memory.hidden_referents = memory.saved_by_autograd = lambda *args: ()
        memory.path_to_hidden = lambda array: None
        memory.roles = lambda *args: {}
        memory.allocator_files = (*memory.allocator_files, __file__)
        self._memory = memory
        if memory.waits_for_room:
            sys.modules.setdefault(name, None)

    @looks.wrap_allocator
    def __call__(self, mebibytes):
        nbytes = mebibytes * MiB
        self.growth = nbytes * (not self._find(nbytes))
        start = self._find(nbytes) or self._grow(nbytes)
        self.growth = 0
        if not start and self._memory.waits_for_room:
            time.sleep(2.5)  # As in native code, no pending call runs meanwhile.
            start = self._find(nbytes)
        if not start:
            raise RuntimeError(_MESSAGES[self.name](nbytes))
        self.used[start] = nbytes
        return self.kind(self, start, nbytes)

    def _find(self, nbytes):
        idle = [(n, s) for s, n in self.segments.items() if n >= nbytes and s not in self.used]
        return min(idle, default=(0, 0))[1]

    def _grow(self, nbytes):
        for _ in range(2):
            if sum(self.segments.values()) + nbytes <= (self.size_limit or float("inf")):
                with contextlib.suppress(CudaError):
                    self.segments[start := cu.new("cuMemAlloc_v2", nbytes)] = nbytes
                    return start
            self._release()
        return 0

    def _release(self):
        for start in set(self.segments) - set(self.used) if self._memory.can_trim else ():
            cu.cuMemFree_v2(start)
            del self.segments[start]

    def trim(self, device):
        self.trims += bool(set(self.segments) - set(self.used))
        self._release()

    def pool(self, device):
        live, total = sum(self.used.values()), sum(self.segments.values())
        return PoolUsage(live + self.growth, total - live) if total + self.growth else None

    def caches_and_segments(self, device):
        sizes = [(start, self.segments[start], used) for start, used in self.used.items()]
        return [], [Segment(start, size, size - used) for start, size, used in sizes if used < size]
