"""What the report and `reclaim` ask about one array library's memory."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from memotable.libraries.catalog import ARRAY_LIBRARIES
from memotable.libraries.modules import load

HOST = -1  # This stands for a device's number where the memory is the host's.


class Memory(NamedTuple):
    """A whole allocation, which views share with their base."""

    device: int
    start: int  # This is 0 if asking for it would wait for the device.
    nbytes: int


class PoolUsage(NamedTuple):
    """The bytes that a library has taken from the driver on one device."""

    live: int
    cached: int
    remedy: str = "reclaim() frees the blocks that no array shares"


class Segment(NamedTuple):
    """One of the driver's allocations that a pool has split. It can only go back whole."""

    start: int
    nbytes: int
    cached: int


class LibraryCache(NamedTuple):
    """Memory that a library keeps for itself, and that no array accounts for."""

    name: str
    nbytes: int | None  # This is None if the library does not tell.
    remedy: str
    blocks: Sequence[Memory] = ()  # These are the pool's live allocations that it consists of.
    estimated: bool = False  # The blocks only look like its own, so some may be arrays'.


class LibraryMemory:
    """The defaults suit a library that has nothing of the kind."""

    name: str

    # Arrays. These methods run none of a user's code, whatever a subclass overrides, and they
    # never wait for the device.

    def array_types(self) -> tuple[type, ...]:
        """The classes whose instances own memory. There are none until the library is imported."""
        return ()

    def inner_types(self) -> tuple[type, ...]:
        """The classes that own memory inside an array. They count as arrays if a user holds one."""
        return ()

    def borrower_types(self) -> tuple[type, ...]:
        """The classes that refer to other objects' arrays, and so are blamed for them last."""
        return ()

    def while_reading(self, work: Callable[[], None]) -> None:
        """Run `work`. The methods below in this group are called only from there."""
        work()

    def memory_of(self, array: Any) -> Iterable[Memory]:
        return ()

    def describe(self, array: Any) -> tuple[tuple[int, ...], str]:
        """The shape and the name of the dtype."""
        raise NotImplementedError

    def hidden_by(self, array: Any) -> Sequence[object]:
        """What the array refers to in a way that the garbage collector cannot see."""
        return ()

    def hidden_step(self, array: Any) -> str | None:
        """How a path spells the step to those objects. None leaves that to the general rules."""
        return None

    def graphs(
        self, arrays: Sequence[Any], seen: dict[int, object]
    ) -> Iterator[tuple[int, Sequence[object]]]:
        """What autograd graphs keep, a batch at a time, each with its array's position.

        `seen` is the library's own record of the nodes that earlier calls have covered.
        """
        return iter(())

    # Pools and caches. Where these take a device, its primary context is current.

    def devices(self) -> Iterable[int]:
        """Those on which it holds memory, and which therefore have a context already."""
        return ()

    def pool(self, device: int) -> PoolUsage | None:
        return None

    def survey(self, device: int) -> tuple[list[LibraryCache], list[Segment]]:
        """Its caches on the device, and the segments whose cached part live arrays hold back."""
        return [], []

    def pinned_cache(self) -> LibraryCache | None:
        return None

    def trim(self, device: int) -> None:
        """Finish deferred frees, and give the pool's idle memory back to the driver."""

    def trim_pinned(self) -> None:
        """Give idle pinned host memory back."""

    def clear_caches(self, device: int) -> None:
        """Drop what the library can make again. `trim` then gives the memory back."""


@functools.cache
def of_all_libraries() -> tuple[LibraryMemory, ...]:
    """This imports no library and starts none. One that is not in use holds nothing."""
    return tuple(load(library, "memory").MEMORY for library in ARRAY_LIBRARIES)
