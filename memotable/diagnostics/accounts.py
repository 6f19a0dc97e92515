"""Splitting the driver's figure for a device, so that every byte is counted once."""

from collections.abc import Collection
from typing import Any

from memotable.concurrency.interrupts import ignoring
from memotable.cuda.context import Backend, Context
from memotable.cuda.device import Device
from memotable.cuda.driver import Driver
from memotable.cuda.resource import in_cupy_pool
from memotable.diagnostics.inventory import Inventory
from memotable.diagnostics.outside import describe_outside
from memotable.diagnostics.summary import CONTEXT_PARTS
from memotable.host.ranges import RangeSet
from memotable.libraries.catalog import ARRAY_LIBRARIES
from memotable.libraries.memory import PoolUsage, devices_of
from memotable.memory.block import Block, State


def describe_devices(
    backend: Backend, idle: Collection[Block], inventory: Inventory
) -> list[dict[str, Any]]:
    """A record for the current device, and for each that memotable or a library holds memory on.

    `idle` are the idle entries' blocks. The libraries' caches are added to `inventory`.
    """
    inventory.add_pinned(backend.framework.libraries)
    try:
        backend.register_current()  # `current` would collect garbage to make room.
    except MemoryError:  # Registering a new context allocates a byte, and the device is full.
        if not backend.devices:
            return [_describe_unused(backend, inventory)]
    in_use = devices_of(backend.framework.libraries)
    records = []
    for ordinal in sorted({*backend.devices, *in_use}):
        device = backend.devices.get(ordinal)
        contexts = [c for c in list(backend.contexts.values()) if c.device is device and not c.dead]
        contexts.sort(key=lambda context: (not context.primary, context.id))
        if contexts or (device is not None and device.blocks):
            with contexts[0] if contexts else backend.primary(ordinal) as current:
                records.append(_describe_used(current, contexts, idle, inventory))
        elif ordinal in in_use:  # Otherwise asking would start a context, of hundreds of MiB.
            with backend.driver.pushed(backend.driver.primary_handle(ordinal)):
                records.append(_describe_unused(backend, inventory))
    return records


def _describe_unused(backend: Backend, inventory: Inventory) -> dict[str, Any]:
    """The record of the current device, on which memotable holds nothing."""
    driver, framework = backend.driver, backend.framework
    with driver.relaxed():
        ordinal = driver.current_device()
        inventory.add_device(framework.libraries, ordinal, driver.mem_info()[1])
        return _record(driver, ordinal, [], 0, framework.foreign_pools(ordinal), inventory)


def _describe_used(
    current: Context, contexts: list[Context], idle: Collection[Block], inventory: Inventory
) -> dict[str, Any]:
    device, framework = current.device, current.framework
    held = {context: dict.fromkeys(CONTEXT_PARTS, 0) for context in contexts}
    foreign = framework.foreign_pools(device.ordinal) if current.primary else {}
    inventory.add_device(
        framework.libraries if current.primary else (), device.ordinal, device.total
    )
    blocks = [block for block in list(device.blocks) if block.state is not State.FREED]
    own = RangeSet()
    for span in sorted((b.ptr, b.ptr + b.nbytes) for b in blocks if b.source is None):
        own.add(span)
    for block in blocks:
        if block.source is not None and own.covers((block.ptr, block.ptr + 1)):
            continue  # This is an inserted array of ours, which its own block has counted.
        if (library := _pool_library(block)) and (pool := foreign.get(library)):
            foreign[library] = pool._replace(live=max(pool.live - block.nbytes, 0))
        if block.context not in held:  # a pool's block can outlive its context
            held[block.context] = dict.fromkeys(CONTEXT_PARTS, 0)
        held[block.context][_part_of(block, idle)] += block.nbytes
    rows = [{"id": c.id, "primary": c.primary, **parts} for c, parts in held.items()]
    record = _record(
        current.driver, device.ordinal, rows, _idle_pool_bytes(device), foreign, inventory
    )
    device.note_free(record["free_bytes"])
    return record


def _record(
    driver: Driver,
    ordinal: int,
    contexts: list[dict[str, Any]],
    pooled: int,
    foreign: dict[str, PoolUsage],
    inventory: Inventory,
) -> dict[str, Any]:
    free, total = driver.mem_info()
    split = {part: sum(context[part] for context in contexts) for part in CONTEXT_PARTS}
    split["pools"] = pooled
    ours = sum(split.values())
    split |= {f"{library}_pool": 0 for library in ARRAY_LIBRARIES}
    split |= {f"{library}_pool": pool.live + pool.cached for library, pool in foreign.items()}
    # Managed memory can be counted here and yet not be on the device.
    split["other"] = max(total - free - sum(split.values()), 0)
    outside = []
    if driver.name == "cuda":
        sizes = {library: split[f"{library}_pool"] for library in foreign}
        identity = driver.device_uuid(ordinal)
        outside = describe_outside(ordinal, identity, total - free, split["other"], sizes)
    return {
        "backend": driver.name,
        "device": ordinal,
        "name": driver.device_name(ordinal),
        "total_bytes": total,
        "free_bytes": free,
        "used_bytes": total - free,
        "memotable_bytes": ours,
        "split": split,
        "outside": outside,
        "pools": [
            {
                "library": library,
                "live_bytes": live,
                "cached_bytes": cached,
                "split_bytes": inventory.split_bytes.get((library, ordinal), 0),
                "limit_bytes": inventory.limits.get((library, ordinal)),
                "remedy": remedy,
            }
            for library, (live, cached, remedy) in foreign.items()
        ],
        "contexts": contexts,
    }


def _part_of(block: Block, idle: Collection[Block]) -> str:
    """Which of CONTEXT_PARTS the block counts under."""
    if block.state is State.KEPT:
        return "idle" if block in idle else "in_use"
    return "detached" if block.state is State.DETACHED else "pending"


def _pool_library(block: Block) -> str | None:
    """The library whose pool has counted this block already."""
    resource, source = block.resource, block.source
    if resource is not None:
        return "cupy" if in_cupy_pool(resource) else None
    return None if source is None else block.context.framework.pool_of(source)


def _idle_pool_bytes(device: Device) -> int:
    nbytes = 0
    for resource in device.resources.outermost():
        with ignoring(Exception):  # a user's broken resource must not cost the report
            nbytes += 0 if in_cupy_pool(resource) else int(resource.idle_bytes)
    return nbytes
