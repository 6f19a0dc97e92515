"""Making CuPy's allocations go through the reclaim stages, and count against the table."""

import functools
from collections.abc import Callable
from typing import Any

from memotable.concurrency.interrupts import ignoring
from memotable.errors import MemoTableError
from memotable.hook import rules
from memotable.hook.patches import Patches
from memotable.hook.state import HookState
from memotable.libraries.cupy.framework import OUT_OF_MEMORY
from memotable.memory import reclaim_stages
from memotable.pressure.looks import looks

Allocator = Callable[[int], Any]


class AllocatorGuard:
    """Wraps the global allocator, and those that are set later, also with `using_allocator`."""

    def __init__(self, cupy: Any, state: HookState) -> None:
        self._state = state
        self._cuda = cupy.cuda
        memory = cupy.cuda.memory
        self._get, self._set = memory.get_allocator, memory.set_allocator
        self._get_local = memory._get_thread_local_allocator
        self._set_local = memory._set_thread_local_allocator
        self._active = False

    def patch(self, patches: Patches) -> None:
        memory, self._active = self._cuda.memory, True

        @functools.wraps(self._set)  # With its name, it can be pickled for a worker.
        def set_allocator(allocator: Allocator | None = None) -> None:
            self._set(allocator)  # CuPy checks it, and takes None for its plain allocator.
            self._set(self._guarded(self._get()))

        @functools.wraps(self._get)
        def get_allocator() -> Any:
            return _unguarded(self._get())

        def set_local(allocator: Allocator | None) -> None:
            self._set_local(allocator and self._guarded(allocator))

        for module in self._cuda, memory:
            patches.set(module, "set_allocator", set_allocator)
            patches.set(module, "get_allocator", get_allocator)
        patches.set(memory, "_set_thread_local_allocator", set_local)
        self._change_global(self._guarded)

    def renew(self) -> None:
        """Catch an allocator that was set through a name imported before the hook went in."""
        is_guarded = hasattr(self._get(), "_memotable_guard")
        if not is_guarded and self._active and self._get_local() is None:
            self._set(self._guarded(self._get()))

    def remove(self) -> None:
        if self._active:
            self._active = False
            self._change_global(_unguarded)

    def _change_global(self, change: Callable[[Any], Any]) -> None:
        local = self._get_local()
        self._set_local(None)  # CuPy refuses the change inside `using_allocator`.
        try:
            self._set(change(self._get()))
        finally:
            self._set_local(local and change(local))

    def _guarded(self, allocator: Allocator) -> Allocator:
        allocator = _unguarded(allocator)
        pool: Any = getattr(allocator, "__self__", None)
        limit = pool.get_limit if isinstance(pool, self._cuda.MemoryPool) else None

        def allocate(nbytes: int) -> Any:
            try:
                memory = allocator(nbytes)
            except Exception as error:
                if not self._active or not _is_out_of_memory(error) or reclaim_stages.is_retrying():
                    raise
                memory = None  # The retry must not see this traceback, which can hold arrays.
            if memory is None:
                memory = self._retry(allocator, nbytes)
            if nbytes >= rules.MIN_BYTES and limit is not None and limit():
                self._share_limit()
            return memory

        vars(allocate).update(_memotable_guard=True, __wrapped__=allocator)
        return allocate

    def _share_limit(self) -> None:
        if self._active and (store := self._state.store) is not None:
            with ignoring(MemoTableError):
                store.enforce_caps()

    def _retry(self, allocator: Allocator, nbytes: int) -> Any:
        if (store := self._state.store) is not None:
            framework = store.backend.framework
            with ignoring(MemoTableError), store.backend.current() as context:
                return reclaim_stages.retry_with_reclaim(
                    context, nbytes, lambda: framework.call_allocator(allocator, nbytes)
                )
        looks.give_back_other_pools("cupy")
        return allocator(nbytes)  # The error must be the allocator's own.


def _unguarded(allocator: Any) -> Any:
    return allocator.__wrapped__ if hasattr(allocator, "_memotable_guard") else allocator


def _is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, MemoTableError):  # It is from `using_resource`, which has reclaimed.
        return False
    return isinstance(error, MemoryError) or getattr(error, "status", None) == OUT_OF_MEMORY
