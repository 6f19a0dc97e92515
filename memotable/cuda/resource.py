"""The `Resource` protocol for sources of device memory, and questions about a chain of them.

memotable's own resources are in `memory/resources/`.
"""

import weakref
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

from memotable.cuda.framework import Cap


@runtime_checkable
class Resource(Protocol):
    """A source of device memory. Any object with these four members will do.

    It is called with the owning context current, and with `stream` as an integer handle.
    """

    def allocate(self, nbytes: int, stream: int) -> int:
        """Return a pointer to device memory that work queued on `stream` may use.

        Args:
            nbytes: The block's size in bytes.
            stream: The integer handle of the stream that will use the block.

        Raises:
            MemoryError: There is no room.
        """

    def deallocate(self, ptr: int, nbytes: int, stream: int) -> None:
        """Take a block back. Work queued on `stream` may still be using it.

        Args:
            ptr: A pointer from `allocate`.
            nbytes: The size that it was allocated with.
            stream: The integer handle of the stream with the block's last work.
        """

    def trim(self) -> int:
        """Give idle memory back, and return how many bytes that was."""

    @property
    def idle_bytes(self) -> int:
        """The bytes that the resource holds but has not handed out."""


def chain(resource: Resource) -> list[Any]:
    """`resource`, its upstream, and so on."""
    links: list[Any] = [resource]
    while (link := getattr(links[-1], "upstream", None)) is not None and len(links) < 100:
        links.append(link)
    return links


class ManagedResource:
    """What memotable's own resources can say beyond the `Resource` protocol.

    Their `allocate` and `deallocate` are atomic, as `concurrency/interrupts.py` defines that.
    """

    outlives_context = False  # Its blocks must still be freed after their context has died.
    from_driver = False  # It refuses only when the driver does.

    @property
    def in_library_pool(self) -> bool:
        """Whether its bytes are counted as part of the array library's pool already."""
        return False

    def cap(self) -> Cap | None:
        """A limit of its own, at which it refuses however empty the device is."""
        return None

    def forget(self, context_id: int, ptr: int) -> None:
        """The block at `ptr` has gone with its context, and must not be freed."""


def is_ours(resource: Resource) -> bool:
    """Whether no link is a user's, so that its calls are atomic and its limits are known."""
    return all(type(link).__module__.startswith("memotable.") for link in chain(resource))


def outlives_context(resource: Resource) -> bool:
    source = chain(resource)[-1]
    return isinstance(source, ManagedResource) and source.outlives_context


def in_cupy_pool(resource: Resource) -> bool:
    source = chain(resource)[-1]
    return isinstance(source, ManagedResource) and source.in_library_pool


class ResourceSet:
    """The resources that may hold idle memory. Users' may lack hashes or weak references."""

    def __init__(self) -> None:
        self._members: dict[int, Callable[[], Any]] = {}

    def add(self, resource: Resource) -> None:
        known = self._members.get(id(resource))
        if known is None or known() is not resource:
            weak = type(resource).__weakrefoffset__
            self._members[id(resource)] = weakref.ref(resource) if weak else lambda: resource

    def outermost(self) -> list[Resource]:
        """The resources that nothing wraps. An adaptor's figures include its upstream's."""
        alive = {}
        for key, member in list(self._members.items()):
            if (resource := member()) is not None:
                alive[key] = resource
            elif self._members.get(key) is member:
                self._members.pop(key, None)
        inner = {id(link) for resource in alive.values() for link in chain(resource)[1:]}
        return [resource for key, resource in alive.items() if key not in inner]
