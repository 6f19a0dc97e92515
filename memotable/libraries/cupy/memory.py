"""CuPy's arrays, its device and pinned pools, and its cuFFT plan caches."""

import contextlib
import functools
import gc
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from operator import is_
from typing import Any

from memotable.libraries import peek
from memotable.libraries.memory import LibraryCache, LibraryMemory, MemoryRange, PoolUsage, Segment
from memotable.libraries.modules import imported


def allocator_of(cupy: Any) -> Callable[[int], Any]:
    """The current allocator, without the hook's wrapper."""
    allocator: Callable[[int], Any] = cupy.cuda.get_allocator()
    return getattr(allocator, "__wrapped__", allocator)


def pools() -> list[Any]:
    """The default pool, and the current allocator's if that is another."""
    if (cupy := imported("cupy")) is None:
        return []
    default = cupy.get_default_memory_pool()
    current = getattr(allocator_of(cupy), "__self__", None)
    kinds = cupy.cuda.MemoryPool, cupy.cuda.MemoryAsyncPool
    if isinstance(current, kinds) and current is not default:
        return [default, current]
    return [default]


def limit_of(pool: Any) -> int | None:
    """The async pool's limit only says how much it keeps, and refuses nothing."""
    return (isinstance(pool, imported("cupy").cuda.MemoryPool) and pool.get_limit()) or None


class CupyMemory(LibraryMemory):
    name = "cupy"
    allocator_files = ("/cupy_backends/",)
    limit_setting = "the pool's set_limit, or CUPY_GPU_MEMORY_LIMIT"
    out_of_memory_message = r"Out of memory allocating (?P<size>[\d,]+) (?P<unit>b)ytes"

    @functools.cached_property
    def _array_class(self) -> type:
        return self.array_types()[0]

    def array_types(self) -> tuple[type, ...]:
        return peek.imported_classes("cupy._core.core", "_ndarray_base")

    def inner_types(self) -> tuple[type, ...]:
        # `cupy.cuda.alloc` and cuFFT's plans have bare pointers.
        return peek.imported_classes("cupy.cuda.memory", "MemoryPointer")

    def memory_of(self, array: Any) -> Sequence[MemoryRange]:
        cls = self._array_class
        is_array = peek.is_a(array, cls)
        pointer = peek.field(array, cls, "data") if is_array else array
        if pointer is None or (memory := pointer.mem) is None or not memory.ptr:
            return ()  # It is empty, or another thread is still building it.
        # Memory that another library owns may have no size.
        nbytes = memory.size or (peek.field(array, cls, "nbytes") if is_array else 0)
        return (MemoryRange(memory.device_id, memory.ptr, nbytes),)

    def describe(self, array: Any) -> tuple[tuple[int, ...], str]:
        cls = self._array_class
        if not peek.is_a(array, cls):
            return (sum(memory.nbytes for memory in self.memory_of(array)),), "bytes"
        return peek.field(array, cls, "shape"), peek.field(array, cls, "dtype").name

    def devices(self) -> list[int]:
        return [device for device, pool in _device_pools() if pool.total_bytes()]

    def pool(self, device: int) -> PoolUsage | None:
        figures = [(pool.used_bytes(), pool.total_bytes()) for pool in pools()]
        live, total = sum(live for live, _ in figures), sum(total for _, total in figures)
        return PoolUsage(live, max(total - live, 0)) if total else None

    def limit(self, device: int, total: int) -> int | None:
        return limit_of(pools()[-1])

    def caches_and_segments(self, device: int) -> tuple[list[LibraryCache], list[Segment]]:
        areas = {
            (area.mem.ptr, area.mem.size)
            for _, _, plan in _cached_plans()
            for area in _work_areas(plan, device)
        }
        plans = LibraryCache(
            "CuPy's cuFFT plan cache",
            sum(nbytes for _, nbytes in areas),
            "reclaim(caches=True) frees it",
            [MemoryRange(device, start, nbytes) for start, nbytes in areas],
        )
        cached: Counter[tuple[int, int]] = Counter()
        for chunk in _free_chunks(device):
            if chunk.size < chunk.mem.size:
                cached[chunk.mem.ptr, chunk.mem.size] += chunk.size
        segments = [Segment(*whole, nbytes) for whole, nbytes in cached.items()]
        return [plans] if plans.nbytes else [], segments

    def pinned_cache(self) -> LibraryCache | None:
        if (cupy := imported("cupy")) is None:
            return None
        # The pool tells only how many idle blocks it has. It keeps them in lists, by their size.
        idle = sum(
            size * len(blocks)
            for table in _fields(cupy.get_default_pinned_memory_pool(), dict)
            for size, blocks in peek.items(table)
            if type(blocks) is list
        )
        return (
            LibraryCache("CuPy's idle pinned blocks", idle, "reclaim() frees them")
            if idle
            else None
        )

    def trim(self, device: int) -> None:
        for pool in pools():
            pool.free_all_blocks()

    def trim_pinned(self) -> None:
        if cupy := imported("cupy"):
            cupy.get_default_pinned_memory_pool().free_all_blocks()

    def clear_caches(self, device: int) -> None:
        for cache, key, plan in _cached_plans():
            # CuPy drops a plan for several GPUs from the calling thread's caches, whoever has it.
            if _work_areas(plan, device) and (plan.gpus is None or cache is _own_plan_cache()):
                with contextlib.suppress(KeyError):  # Its thread has dropped it meanwhile.
                    del cache[key]


def _fields(obj: object, cls: type) -> list[Any]:
    """The fields of a Cython object that have this type. Python has no other way to read them."""
    return [value for value in gc.get_referents(obj) if isinstance(value, cls)]


def _device_pools() -> list[tuple[int, Any]]:
    """Each device's number and pool. A `MemoryPool` keeps them in a tuple once it is used."""
    plain = [pool for pool in pools() if isinstance(pool, imported("cupy").cuda.MemoryPool)]
    return [pair for pool in plain for each in _fields(pool, tuple) for pair in enumerate(each)]


def _free_chunks(device: int) -> Iterator[Any]:
    for ordinal, pool in _device_pools():
        # The method takes the pool's lock. If CuPy lacks it, no array is blamed for cached memory.
        list_chunks = getattr(pool, "_debug_arena_get_index", None)
        if ordinal == device and list_chunks is not None:
            streams = [stream for arenas in _fields(pool, dict) for stream in list(arenas)]
            yield from (chunk for stream in streams for _, chunk in list_chunks(stream))


def _cached_plans() -> list[tuple[Any, Any, Any]]:
    """Each cuFFT plan with its cache and key. Only the collector can list all threads' caches."""
    kinds = peek.imported_classes("cupy.fft._cache", "PlanCache")
    if not kinds or imported("cupy.cuda.cufft") is None:  # The first transform imports that.
        return []
    caches = list(peek.tracked_objects(lambda types: map(is_, types, repeat(kinds[0]))))
    return [(cache, key, node.plan) for cache in caches for key, node in list(cache)]


def _own_plan_cache() -> Any:
    return imported("cupy.fft._cache").get_plan_cache()


def _work_areas(plan: Any, device: int) -> list[Any]:
    areas = plan.work_area if isinstance(plan.work_area, list) else [plan.work_area]
    return [area for area in areas if area is not None and area.device_id == device]


MEMORY = CupyMemory()
