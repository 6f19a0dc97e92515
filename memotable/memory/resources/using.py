"""Serving CuPy's own allocations from a resource."""

import contextlib
import weakref
from collections import deque
from typing import Any

from memotable.concurrency.interrupts import Guard
from memotable.concurrency.reaper import reaper
from memotable.cuda.backends import get_backend
from memotable.cuda.context import Backend, Context
from memotable.cuda.driver import Stream
from memotable.cuda.resource import Resource
from memotable.errors import MemoTableError
from memotable.memory import allocator
from memotable.memory.block import Block, State
from memotable.memory.resources.base import attach, backend_under


class Scope:
    """Allocations that are freed in stream order, so that the next one can reuse them at once."""

    def __init__(self, backend: Backend, resource: Resource) -> None:
        self._backend = backend
        self._resource = resource
        self._returned: deque[weakref.ref[Any]] = deque()  # the references to dead leases
        self._lent: dict[int, tuple[object, Block, int]] = {}  # by the id of such a reference

    def lend(self, nbytes: int) -> tuple[int, object]:
        context = self._backend.current()
        stream = context.resolve(None)
        self._free_returned(context, stream)
        # The reaper frees any block that this scope does not.
        allocation = allocator.allocate(context, self._resource, nbytes, stream)
        lease = allocation.lend()
        watch = weakref.ref(lease, self._returned.append)
        self._lent[id(watch)] = watch, allocation.block, stream.key
        return allocation.ptr, lease

    def _free_returned(self, context: Context, stream: Stream) -> None:
        while self._returned:
            watch = self._returned.popleft() if self._returned else None  # A handler can empty it.
            _, block, key = self._lent.pop(id(watch), (None, None, None))
            if block is not None and key == stream.key and block.context is context:
                with context:
                    reaper.exclusively(_free_if_pending, block, stream)

    def close(self) -> None:
        if self._returned:
            with contextlib.suppress(MemoTableError):  # The stream is capturing, so leave them.
                context = self._backend.current()
                self._free_returned(context, context.resolve(None))


def _free_if_pending(block: Block, stream: Stream) -> None:
    if block.state is State.PENDING:
        block.free_on(stream.handle)


def using_resource(resource: Resource) -> contextlib.AbstractContextManager[Resource]:
    """Serve CuPy's own allocations on this thread from `resource`, inside a `with` block.

    Temporaries are included. Arrays that were made in the block stay valid after it.

    Args:
        resource: Where the memory comes from; see `memotable.resources`.

    Returns:
        A context manager that gives `resource`.
    """
    backend = get_backend(backend_under(resource))
    scope = Scope(backend, attach(resource, backend))
    lender = backend.framework.use_lender(scope.lend)

    def enter() -> Resource:
        lender.__enter__()
        return resource

    def leave() -> None:
        lender.__exit__(None, None, None)
        scope.close()

    return Guard(enter, leave)
