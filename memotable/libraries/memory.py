"""What the report and `reclaim` ask about one array library's memory."""

import functools
from collections.abc import Callable, Iterable, Iterator, MutableSequence, Sequence
from typing import Any, NamedTuple

from memotable.concurrency.interrupts import ignoring
from memotable.libraries.catalog import ARRAY_LIBRARIES
from memotable.libraries.modules import load

HOST = -1  # The device number of host memory.

# What a library's arrays can be for.
MODEL_ROLES = "weights", "gradients", "optimizer state"
ACTIVATIONS, OLD_GRAPHS = "activations", "graphs of earlier losses"


class MemoryRange(NamedTuple):
    """A whole allocation, which views share with their base."""

    device: int
    start: int  # 0 if asking for the address would wait for the device.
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
    nbytes: int | None  # None if the library does not tell.
    remedy: str
    blocks: Sequence[MemoryRange] = ()  # The pool's live allocations that make it up.
    estimated: bool = False  # The blocks were guessed, so some may belong to arrays.


class LibraryMemory:
    """One library's arrays, pools and caches. Each default says that the library has none."""

    name: str
    allocator_files: tuple[str, ...] = ()  # Parts of the paths of its allocator's code.
    is_safe_to_poll = True  # Its pool can be asked for its size at any moment, on any thread.
    can_trim = True  # Its pool can give memory back to the driver.
    waits_for_room = False  # Its allocator waits for frees on other threads before it fails.
    limit_setting = ""  # What a user changes to raise its pool's limit.
    # A pattern for its error. It may have the groups "size", "unit" (a letter) and "device".
    out_of_memory_message = ""

    # Arrays. These methods run none of a user's code, whatever a subclass overrides, and they
    # never wait for the device.

    def array_types(self) -> tuple[type, ...]:
        """The classes whose instances own memory. There are none until the library is imported."""
        return ()

    def inner_types(self) -> tuple[type, ...]:
        """The classes that own memory inside an array. They count as arrays if a user holds one."""
        return ()

    def borrower_types(self) -> tuple[type, ...]:
        """The classes that refer to others' arrays, as optimizers do, and so are blamed last."""
        return ()

    def run_without_user_hooks(self, work: Callable[[], None]) -> None:
        """Run `work` with the user's overrides off. Only `work` calls the array methods below."""
        work()

    def memory_of(self, array: Any) -> Iterable[MemoryRange]:
        return ()

    def describe(self, array: Any) -> tuple[tuple[int, ...], str]:
        """The shape and the name of the dtype."""
        raise NotImplementedError

    def hidden_referents(self, array: Any) -> Sequence[object]:
        """What the array refers to in a way that the garbage collector cannot see."""
        return ()

    def path_to_hidden(self, array: Any) -> str | None:
        """How a path spells the step to a hidden referent, as in ".grad". None for the default."""
        return None

    def saved_by_autograd(
        self, arrays: Sequence[Any], seen: dict[int, object], links: MutableSequence[int]
    ) -> Iterator[tuple[int, Sequence[object]]]:
        """What autograd graphs keep, a batch at a time, each with its array's position.

        `seen` is the library's own record of the nodes that earlier calls have covered. `links`
        gets the ids of both ends of each reference in a graph, and of that from an array to it.
        """
        return iter(())

    def roles(self, device: int, error: BaseException, deadline: float) -> dict[str, int]:
        """The bytes in each of the roles above, in a program that `error` has ended."""
        return {}

    # Pools and caches. Where these take a device, its primary context is current.

    def devices(self) -> Iterable[int]:
        """The devices on which the library holds memory, and which thus have a context already."""
        return ()

    def pool(self, device: int) -> PoolUsage | None:
        return None

    def limit(self, device: int, total: int) -> int | None:
        """The most that the pool may take of a device that has `total` bytes, if that is set."""
        return None

    def caches_and_segments(self, device: int) -> tuple[list[LibraryCache], list[Segment]]:
        """The library's caches, and the partly used segments that its pool cannot free."""
        return [], []

    def fragmentation_remedy(self) -> str:
        return "make the arrays that live long before the large temporaries"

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
    """Each library's `MEMORY`. This imports no library and starts none."""
    return tuple(load(library, "memory").MEMORY for library in ARRAY_LIBRARIES)


def devices_of(libraries: Iterable[LibraryMemory]) -> set[int]:
    """The devices on which any of them holds memory."""
    devices: set[int] = set()
    for library in libraries:
        with ignoring(Exception):  # Some libraries are asked through private interfaces.
            devices.update(library.devices())
    return devices
