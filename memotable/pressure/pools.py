"""How much room each user of a device has left."""

from typing import NamedTuple

from memotable._native import loader
from memotable.concurrency.interrupts import ignoring
from memotable.libraries.memory import LibraryMemory, of_all_libraries

NATIVE_CODE = LibraryMemory()
"""This stands for all the code that allocates straight from the driver, such as NCCL."""
NATIVE_CODE.name = "native"


class Pool(NamedTuple):
    library: LibraryMemory
    live: int
    cached: int
    available: int  # It could take this much more from the driver, within its own limit.
    ceiling: int  # This is that limit, or the size of the device.

    @property
    def size(self) -> int:
        return self.live + self.cached

    @property
    def room(self) -> int:
        return self.available + self.cached


class Reading(NamedTuple):
    free: int  # Idle entries count as free.
    total: int
    pools: dict[str, Pool]  # By library. The last is that of `NATIVE_CODE`.

    @property
    def native(self) -> Pool:
        return self.pools[NATIVE_CODE.name]

    @property
    def live(self) -> int:
        return sum(pool.live for pool in self.pools.values())

    def others(self, pool: Pool) -> list[Pool]:
        """The other pools that can give memory back to the driver."""
        return [p for p in self.pools.values() if p is not pool and p.library.can_trim]


def read(device: int) -> Reading:
    """The device's primary context must be current."""
    _, total, allocated = loader.engine().device_memory(device)
    usages = []
    for library in of_all_libraries():
        with ignoring(Exception):  # A plugged-in allocator has no figures.
            if library.is_safe_to_poll and (usage := library.pool(device)) is not None:
                usages.append((library, usage, min(library.limit(device, total) or total, total)))
    # A pool may have grown or shrunk meanwhile, and that must not pass for native code's memory.
    free, _, allocated_now = loader.engine().device_memory(device)
    pools = {}
    for library, usage, ceiling in usages:
        available = max(min(free, ceiling - usage.live - usage.cached), 0)
        pools[library.name] = Pool(library, usage.live, usage.cached, available, ceiling)
    unpooled = max(min(allocated, allocated_now) - sum(pool.size for pool in pools.values()), 0)
    pools[NATIVE_CODE.name] = Pool(NATIVE_CODE, unpooled, 0, free, total)
    return Reading(free, total, pools)
