"""The ways to get memory back, for `reclaim`, and cheapest first for a failed allocation."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from memotable._native import loader
from memotable.concurrency.cleanup import warn_from_cleanup
from memotable.concurrency.interrupts import Guard, reraise_interrupt
from memotable.concurrency.locks import try_to_collect
from memotable.concurrency.reaper import reaper
from memotable.cuda.context import Context
from memotable.cuda.device import Cache, Device
from memotable.cuda.resource import Resource
from memotable.errors import BackendError, OutOfMemoryError
from memotable.memory.block import State
from memotable.memory.refusals import Refusal
from memotable.sizes import format_size

T = TypeVar("T")

_MAX_ROUNDS = 4


def collect() -> None:
    """Run a full garbage collection, even if automatic ones are off."""
    # Retry, since another thread's collection ends soon. Give up in the end, since a collection
    # that has called us from a finalizer cannot end first.
    for _ in range(200):
        if try_to_collect(2):
            return
        time.sleep(0.001)


def live_contexts(context: Context) -> list[Context]:
    contexts = list(context.backend.contexts.values())
    return [c for c in contexts if c.device is context.device and c.check_alive()]


def _capturing(context: Context) -> bool:
    """Only the interposer knows of other threads' captures."""
    if not loader.why_unavailable() and loader.engine().is_capturing():
        return True
    return context.driver.is_capturing(context.framework.current_stream().ptr)


def finish_frees(context: Context) -> None:
    """Wait for the work that pending frees on this device are waiting for, and free them."""
    # The waits are outside the reaper's lock, which other threads' calls need meanwhile.
    context.backend.sweep()
    for other in live_contexts(context):
        # Only a context synchronization shows that a borrowed stream is done, and that would break
        # a capture.
        if other.deferred and not _capturing(context):
            _wait_for_deferred(other)
    wait_for_pending(context.device)
    reaper.drain()


def wait_for_pending(device: Device) -> None:
    """Wait for the fences of the blocks that only queued work holds."""
    for block in list(device.pending):
        driver = block.context.driver
        if (fences := block.fences) and block.context.check_alive():
            # The reaper will meet a driver error too, and reports it.
            with block.context, contextlib.suppress(BackendError), driver.best_effort():
                for fence in fences:
                    driver.synchronize_event(fence)


def _wait_for_deferred(context: Context) -> None:
    deferred = {key: list(blocks) for key, blocks in context.deferred.copy().items()}
    with context, context.driver.best_effort():
        context.driver.synchronize_context()
        for key, blocks in deferred.items():
            reaper.exclusively(context.resume, key, None, blocks)
    reaper.drain()


def _wait_for_copies(context: Context) -> None:
    """Wait for the copies in flight, which hold device arrays that callers may have dropped."""
    for copy in list(context.backend.pending_copies):
        if copy.context.device is context.device:
            with context.driver.best_effort():
                copy.settle(wait=True)


def trim(context: Context) -> None:
    """Make every resource on this device give its idle memory back."""
    for other in live_contexts(context):
        with other:
            other.driver.synchronize_stream(other.stream.handle)  # Our frees are queued there.
            for resource in context.device.resources.outermost():
                try:
                    resource.trim()
                except Exception as error:
                    reraise_interrupt(error)
                    warn_from_cleanup(f"{type(resource).__name__}.trim() failed: {error!r}")


def may_trim_foreign(context: Context) -> bool:
    return context.primary and not _capturing(context)


def trim_foreign(context: Context) -> None:
    if may_trim_foreign(context):
        with context:
            context.framework.trim_foreign_pools(context.device.ordinal)


def evict(caches: Sequence[Cache], nbytes: float) -> int:
    """Drop idle entries, oldest first, until `nbytes` have gone. Returns how many were dropped."""
    count, caches = 0, list(caches)
    while nbytes > 0:
        ages = [(age, i) for i, cache in enumerate(caches) if (age := cache.oldest_use())]
        if not ages:
            break
        if (size := caches[oldest := min(ages)[1]].evict_oldest()) is None:
            del caches[oldest]  # It has nothing that can be evicted now.
        else:
            nbytes -= size
            count += 1
    return count


def _stages(context: Context, refusal: Refusal, thorough: bool) -> Iterator[None]:
    """Yield each time that there may be more room."""

    def free_and_trim() -> Iterator[None]:
        finish_frees(context)
        yield
        trim(context)
        yield

    def trim_others() -> Iterator[None]:
        if refusal.cap() is None:
            trim_foreign(context)
            yield

    def evictions() -> Iterator[None]:
        # Doubling keeps the rounds few, however small the entries are.
        for doublings in range(48):
            if not evict(refusal.helpful_caches(), max(refusal.nbytes, 1) << max(doublings - 2, 0)):
                return
            yield from free_and_trim()

    context.backend.sweep()
    yield
    trim(context)
    yield
    yield from trim_others()
    yield from free_and_trim()
    yield from evictions()
    if thorough:
        _wait_for_copies(context)
        collect()
        yield from free_and_trim()
        yield from trim_others()
        yield from evictions()


class _Thread(threading.local):
    retrying = False


_this_thread = _Thread()


def is_retrying() -> bool:
    """Whether a caller is going through the stages already, so that an allocator need not."""
    return _this_thread.retrying


def _retry(attempt: Callable[[], T]) -> T:
    mark = functools.partial(setattr, _this_thread, "retrying")
    with Guard(functools.partial(mark, True), functools.partial(mark, is_retrying())):
        return attempt()


def retry_with_reclaim(
    context: Context,
    nbytes: int,
    attempt: Callable[[], T],
    thorough: bool = True,
    resource: Resource | None = None,
) -> T:
    """Retry an allocation that `resource`, or by default the library's allocator, has refused.

    `attempt` is called after each reclaim stage. Only a `thorough` retry waits for copies in flight
    and collects garbage.
    """
    device, refusal, cause = context.device, Refusal(context, resource, nbytes), ""
    for _ in range(_MAX_ROUNDS):
        progress = device.released_bytes
        hopeless = refusal.is_hopeless()
        for _stage in [None] if hopeless else _stages(context, refusal, thorough):
            try:
                return _retry(attempt)
            except MemoryError as error:
                # Keep only the text: a traceback would tie our callers' frames in a cycle.
                cause = f"the allocator said: {error}"
        if hopeless or device.released_bytes == progress:
            break
    raise out_of_memory(context, nbytes, cause)


def bytes_by_state(device: Device) -> dict[State, int]:
    held = dict.fromkeys(State, 0)
    for block in list(device.blocks):
        held[block.state] += block.nbytes
    return held


def out_of_memory(context: Context, nbytes: int, cause: str) -> OutOfMemoryError:
    free, total = context.driver.mem_info()
    held = sum(bytes_by_state(context.device).values())
    in_use = held - sum(cache.idle_bytes() for cache in context.device.caches)
    return OutOfMemoryError(
        f"no room for {format_size(nbytes)} ({nbytes} bytes) on device {context.device.ordinal}"
        f"{f' ({cause})' if cause else ''}. The device has {format_size(free)} free of "
        f"{format_size(total)}; memotable holds {format_size(held)}, of which "
        f"{format_size(in_use)} is in use. Drop the device arrays that you no longer need "
        "(print(memotable.report()) names what holds them), raise the limit if there is one, or "
        "work in pieces with memotable.map_chunks"
    )
