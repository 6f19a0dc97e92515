"""Two readings of the device memory in use. Neither starts CUDA, a context or a library."""

import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import ModuleType

from memotable.concurrency.interrupts import ignoring
from memotable.cuda.backends import get_backend
from memotable.cuda.context import all_backends
from memotable.diagnostics.holders import HolderQuery, find_holders
from memotable.diagnostics.inventory import Inventory
from memotable.diagnostics.search.allocations import KnownBlock
from memotable.errors import BackendError
from memotable.libraries.catalog import ARRAY_LIBRARIES
from memotable.libraries.memory import LibraryMemory, devices_of, of_all_libraries
from memotable.memory.block import Block, State

# Values to name by these names: {"<fixture>": {"model": m}} gives paths like "<fixture>.model".
Namespaces = Mapping[str, Mapping[str, object]]

_SEARCH_TIMEOUT_S = 60.0  # A verdict should not depend on how busy the machine is.
# A path that starts in a library's own globals, such as "<entry> in the cache of jax._src.f".
_IN_A_LIBRARY = re.compile(rf"(^| (of|set) )({'|'.join(ARRAY_LIBRARIES)}|cupyx|jaxlib)\.")


def live_bytes() -> int:
    """The bytes that the libraries' pools and memotable have handed out, on all devices.

    This is cheap. It includes workspaces and garbage, and counts some shared memory twice.
    """
    nbytes = sum(block.nbytes for block in _blocks_in_use())
    for library, device in _library_devices():
        with ignoring(Exception), _selecting(library, device):
            nbytes += pool.live if (pool := library.pool(device)) else 0
    return nbytes


def bytes_by_holder(namespaces: Namespaces) -> Counter[str]:
    """Search the heap for the program's own holders, leaving out garbage and libraries' caches."""
    inventory = Inventory()
    for library, device in _library_devices():
        with _selecting(library, device):
            inventory.add_device([library], device)
    claims = [KnownBlock(block.ptr, block.nbytes) for block in _blocks_in_use()]
    for _, _, cache in inventory.caches:
        if not cache.estimated:  # A guessed block may be an array's. If not, it has no holder.
            claims += [KnownBlock(b.start, b.nbytes, is_cache=True) for b in cache.blocks]
    with _as_modules(namespaces):
        found = find_holders(HolderQuery(claims=claims, strays=0), _SEARCH_TIMEOUT_S)
    held = Counter({"smaller holders": sum(total.nbytes for total in found.unnamed)})
    for row in found.rows:
        if row.largest.kind != "cycle" and not _IN_A_LIBRARY.search(row.path):
            held[row.path] += row.total.nbytes
    return +held


def _blocks_in_use() -> list[Block]:
    """memotable's own allocations, without idle entries and pending frees."""
    devices = [device for backend in all_backends() for device in list(backend.devices.values())]
    return [
        block
        for device in devices
        for block in list(device.blocks)
        if block.ptr and not block.freed
        if block.state is State.DETACHED or block.lease() is not None
    ]


def _library_devices() -> list[tuple[LibraryMemory, int]]:
    return [(each, device) for each in of_all_libraries() for device in sorted(devices_of([each]))]


def _selecting(library: LibraryMemory, device: int) -> AbstractContextManager[None]:
    """Only CuPy answers for the current device. It holds memory there, so the context exists."""
    if library.name == "cupy":
        with ignoring(BackendError):
            driver = get_backend("cuda").driver
            return driver.pushed(driver.primary_handle(device))
    return nullcontext()


@contextmanager
def _as_modules(namespaces: Namespaces) -> Iterator[None]:
    """The search starts at modules, so these paths are shorter than any through pytest."""
    try:
        for name, values in namespaces.items():
            sys.modules[name] = ModuleType(name)
            vars(sys.modules[name]).update(values)
        yield
    finally:
        for name in namespaces:
            sys.modules.pop(name, None)
