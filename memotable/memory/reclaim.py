"""`reclaim`: all the reclaim stages in turn, measured against the driver."""

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from memotable import tracing
from memotable.concurrency.interrupts import ignoring
from memotable.concurrency.reaper import reaper
from memotable.cuda.context import Backend
from memotable.cuda.device import Cache
from memotable.cuda.resource import in_cupy_pool
from memotable.errors import MemoTableError
from memotable.libraries.memory import LibraryMemory
from memotable.memory import reclaim_stages
from memotable.memory.block import State
from memotable.sizes import MiB, format_size, parse_size

_MEM_INFO_STEP_BYTES = 2 * MiB  # the step in which cuMemGetInfo moves
_MIN_EXPLAINED_BYTES = 16 * MiB


@dataclass(frozen=True, kw_only=True)
class Reclaimed:
    """What one `reclaim` gave back, beside what the driver saw.

    `str()` explains what does not add up. When much memory stays, it names what holds that and the
    call that would free it.

    Attributes:
        device: The device's number.
        entries: The number of entries removed.
        freed_bytes: memotable's bytes given back to the driver.
        foreign_bytes: Bytes given back by CuPy, PyTorch and Numba.
        free_before: The device's free bytes before, from `cuMemGetInfo`.
        free_after: The device's free bytes after.
        total: The device's size in bytes.
        retained_bytes: What memotable still holds on the device.
        satisfied: Whether `need` was met. True if there was none.
        seconds: How long it took, without any search for holders.
    """

    device: int
    entries: int
    freed_bytes: int
    foreign_bytes: int
    free_before: int
    free_after: int
    total: int
    retained_bytes: int
    satisfied: bool
    seconds: float
    _idle_bytes: int = field(default=0, repr=False)
    _pending_bytes: int = field(default=0, repr=False)
    _foreign_left: int = field(default=0, repr=False)  # Other libraries' pools still hold these.
    _pinned_bytes: int = field(default=0, repr=False)  # Pinned host memory that they freed.
    _leftovers: tuple[str, ...] = field(default=(), repr=False)

    @property
    def driver_bytes(self) -> int:
        """`free_after` minus `free_before`. Other threads and processes show in it too."""
        return self.free_after - self.free_before

    def _is_worth_explaining(self) -> bool:
        left = self.retained_bytes - self._idle_bytes - self._pending_bytes + self._foreign_left
        return left >= max(_MIN_EXPLAINED_BYTES, (self.freed_bytes + self.foreign_bytes) // 16)

    def __str__(self) -> str:
        size = format_size
        pools = f" and {size(self.foreign_bytes)} from other pools" if self.foreign_bytes else ""
        lines = [
            f"device {self.device}: freed {size(self.freed_bytes)} "
            f"({self.entries} {'entry' if self.entries == 1 else 'entries'}){pools} "
            f"in {self.seconds * 1000:.0f} ms; the driver saw {size(self.driver_bytes)}, "
            f"and has {size(self.free_after)} free of {size(self.total)}"
        ]
        gap = self.driver_bytes - self.freed_bytes - self.foreign_bytes
        if gap:
            why = "other threads, libraries and processes show in its figure too"
            why = "its figure moves in steps of 2 MiB" if abs(gap) <= _MEM_INFO_STEP_BYTES else why
            lines.append(f"the driver saw {size(abs(gap))} {'more' if gap > 0 else 'less'}: {why}")
        if self._pinned_bytes:
            lines.append(f"other libraries unpinned {size(self._pinned_bytes)} of host memory")
        if self._idle_bytes:
            lines.append(f"evict=True would free {size(self._idle_bytes)} more, in idle entries")
        if self._pending_bytes:
            lines.append(f"{size(self._pending_bytes)} waits for a held or capturing stream")
        if self._leftovers:
            lines += self._leftovers
        elif (rest := self.retained_bytes - self._idle_bytes - self._pending_bytes) > 0:
            lines.append(f"{size(rest)} is retained: memotable.report() says who holds it")
        if not self.satisfied:
            lines.append("that is less free memory than was needed")
        return "\n  ".join(lines)


def explained(result: Reclaimed, explain: Callable[[], Iterable[str]]) -> Reclaimed:
    """If much is left beside what came back, add the lines from `explain` to the result's text."""
    if result._is_worth_explaining():
        with ignoring(Exception):  # The memory has come back, whatever happens to the explanation.
            return replace(result, _leftovers=tuple(explain()))
    return result


class _Pass:
    """One backend's part of a `reclaim`. It takes its first readings before the collection."""

    def __init__(self, backend: Backend, device: int | None) -> None:
        backend.driver.refuse_if_forked()
        ordinal = None if device is None else backend.check_device(device)
        if not reaper.exclusively(self._measure, backend, ordinal):
            self._measure(backend, ordinal)

    def _measure(self, backend: Backend, ordinal: int | None) -> None:
        # Finishing deferred work is part of the pass, so it must come after these readings.
        self.context = backend.on_device(ordinal, catch_up=False)
        self.device = self.context.device
        self.removed, self.released = self.device.entries_removed, self.device.released_bytes
        with self.context:
            backend.driver.synchronize_stream(self.context.stream.handle)  # Earlier frees end.
            self.free, self.idle = self._free_bytes(), self._idle_pool_bytes()
            self.foreign = self._foreign_pool_bytes()

    def _idle_pool_bytes(self) -> int:
        resources = self.device.resources.outermost()
        return sum(r.idle_bytes for r in resources if not in_cupy_pool(r))

    def _free_bytes(self) -> int:
        return self.device.note_free(self.context.driver.mem_info()[0])

    def _foreign_pool_bytes(self) -> int:
        context = self.context
        pools = context.framework.foreign_pools(self.device.ordinal) if context.primary else {}
        return sum(pool.live + pool.cached for pool in pools.values())

    def _release_extras(self, caches: bool) -> int:
        """Trim other libraries' pinned pools and `caches`. Return the pinned bytes freed."""
        context, unpinned = self.context, 0
        for library in (
            context.framework.libraries if reclaim_stages.may_trim_foreign(context) else ()
        ):
            if caches:
                library.clear_caches(self.device.ordinal)
            before = _pinned_bytes(library)
            library.trim_pinned()
            unpinned += max(before - _pinned_bytes(library), 0)
        return unpinned

    def _free_and_trim(self) -> int:
        reclaim_stages.finish_frees(self.context)
        reclaim_stages.trim(self.context)
        reclaim_stages.trim_foreign(self.context)
        return self._free_bytes()

    def finish(
        self, only: Sequence[Cache] | None, evict: bool, need: int, clear: bool, start: float
    ) -> Reclaimed:
        device = self.device
        caches = [cache for cache in device.caches if only is None or cache in only]
        with self.context:
            self.context.backend.sweep()  # Dead entries must not count as evictions.
            if evict:
                reclaim_stages.evict(caches, math.inf)
            unpinned = self._release_extras(clear)
            free = self._free_and_trim()
            for _ in range(1000):  # Other threads may refill the tables for ever.
                if free >= need or not reclaim_stages.evict(caches, need - free):
                    break
                free = self._free_and_trim()
            idle, held = self._idle_pool_bytes(), reclaim_stages.bytes_by_state(device)
            foreign = self._foreign_pool_bytes()
            device.note("reclaim")
            return Reclaimed(
                device=device.ordinal,
                entries=device.entries_removed - self.removed,
                freed_bytes=max(device.released_bytes - self.released + self.idle - idle, 0),
                foreign_bytes=max(self.foreign - foreign, 0),
                free_before=self.free,
                free_after=free,
                total=device.total,
                retained_bytes=sum(held.values()) + idle,
                satisfied=free >= need,
                seconds=time.perf_counter() - start,
                _idle_bytes=sum(cache.idle_bytes() for cache in caches),
                _pending_bytes=held[State.PENDING],
                _foreign_left=foreign,
                _pinned_bytes=unpinned,
            )


def _pinned_bytes(library: LibraryMemory) -> int:
    with ignoring(AttributeError):  # An older release has no figures.
        cache = library.pinned_cache()
        return 0 if cache is None else cache.nbytes or 0
    return 0


def trim_pools(backend: Backend) -> None:
    """Trim the pools of a backend that `reclaim` does not report on, such as a closed table's."""
    with contextlib.suppress(MemoTableError):  # The caller did not ask about this backend.
        context = backend.on_device(None)
        with context:
            reclaim_stages.finish_frees(context)
            reclaim_stages.trim(context)


def reclaim(
    backends: Sequence[Backend],
    only: Sequence[Cache] | None,
    evict: bool,
    need: int | str | None,
    device: int | None,
    caches: bool,
) -> Reclaimed:
    """Run a pass on each backend. Evictions come from `only`, or from all tables.

    With `caches`, the other libraries drop their own caches too.
    """
    wanted = parse_size(0 if need is None else need, "need")
    start = time.perf_counter()
    passes = [_Pass(backend, device) for backend in backends]
    reclaim_stages.collect()
    results = [p.finish(only, evict, wanted.of(p.device.total), caches, start) for p in passes]
    # There are several only where tests have made emulators of their own.
    result, *others = [r for r in results if r.entries or r.freed_bytes] or results[:1]
    for other in others:
        sums = {
            name: value + getattr(result, name)
            for name, value in vars(other).items()
            if name not in ("device", "satisfied", "seconds")
        }
        result = replace(result, satisfied=result.satisfied and other.satisfied, **sums)
    tracing.log("reclaim", "%s", result)
    return result
