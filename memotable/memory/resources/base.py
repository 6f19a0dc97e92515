"""What the shipped resources have in common."""

import operator
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

from memotable.concurrency.interrupts import is_interrupt
from memotable.cuda.backends import get_backend
from memotable.cuda.context import Backend, Context
from memotable.cuda.resource import ManagedResource, Resource, chain, is_ours
from memotable.errors import ForeignPointerError

T = TypeVar("T")


def check_resource(resource: Any) -> Resource:
    """Refuse what is not a resource, saying what it lacks."""
    if isinstance(resource, type):
        raise TypeError(f"resource must be an instance, not the class {resource.__name__}")
    missing = [
        m for m in ("allocate", "deallocate", "trim") if not callable(getattr(resource, m, 0))
    ]
    if not hasattr(type(resource), "idle_bytes") and not hasattr(resource, "idle_bytes"):
        missing.append("idle_bytes")
    if missing:
        raise TypeError(
            f"this {type(resource).__name__} is not a memory resource: it has no "
            f"{', '.join(missing)}. A CuPy allocator goes in memotable.resources.CupyResource"
        )
    checked: Resource = resource
    return checked


def attach(resource: Any, backend: Backend) -> Resource:
    """Check `resource`, and give `backend` to those parts of it that were made without one."""
    for link in chain(check_resource(resource)):
        if isinstance(link, OnBackend):
            link._backend = link._backend or backend
            if link._backend is not backend:
                raise ValueError(
                    f"this {type(link).__name__} belongs to another backend: pass it the same "
                    "backend= as whatever uses it"
                )
    return check_resource(resource)


def backend_under(resource: object) -> Backend | None:
    links = chain(check_resource(resource))
    return next((r._backend for r in links if isinstance(r, OnBackend) and r._backend), None)


def check_size(nbytes: int) -> int:
    if (nbytes := operator.index(nbytes)) < 0:
        raise ValueError(f"cannot allocate {nbytes} bytes")
    if nbytes >> 63:  # The driver would see only the low bits.
        raise MemoryError(f"cannot allocate {nbytes} bytes")
    return nbytes


class OnBackend(ManagedResource):
    """A resource that talks to a device. Without a backend, it takes its first user's."""

    def __init__(self, backend: Backend | str | None) -> None:
        self._backend = None if backend is None else get_backend(backend)

    def _context(self) -> Context:
        if self._backend is None:
            self._backend = get_backend()
        backend = self._backend
        return backend.contexts.get(backend.driver.context_id()) or backend.current()


def was_not_freed(upstream: Resource, error: BaseException) -> bool:
    """Whether a block is known to be live still, after `upstream.deallocate` has raised."""
    return is_interrupt(error) and is_ours(upstream)


class LiveBlocks(Generic[T]):
    """The blocks that a resource has handed out, so that each can be freed only once."""

    def __init__(self, resource: object) -> None:
        self._name = type(resource).__name__
        self.out: dict[Hashable, T] = {}

    def look_up(self, key: Hashable, ptr: int) -> T:
        if key in self.out:
            return self.out[key]
        raise ForeignPointerError(
            f"{ptr:#x} is not a live block of this {self._name}: it came from another resource "
            "or context, or has been deallocated already"
        )

    def take(self, key: Hashable, ptr: int) -> T:
        """Remove a block, atomically. No lock is needed: threads switch only where handlers run."""
        value = self.look_up(key, ptr)
        del self.out[key]
        return value
