"""JAX's arrays, its pool and its compiled programs."""

import os
from collections.abc import Sequence
from typing import Any

from memotable.concurrency.interrupts import reraise_interrupt
from memotable.libraries import peek
from memotable.libraries.memory import (
    HOST,
    LibraryCache,
    LibraryMemory,
    MemoryRange,
    PoolUsage,
    Segment,
)
from memotable.libraries.modules import imported


def ordinal_of(device: Any) -> int:
    """The number of a CUDA device, or HOST."""
    return int(device.local_hardware_id) if device.platform in ("gpu", "cuda") else HOST


class JaxMemory(LibraryMemory):
    name = "jax"
    allocator_files = ("xla_cuda_plugin",)
    can_trim = False
    waits_for_room = True
    limit_setting = "XLA_PYTHON_CLIENT_MEM_FRACTION"
    out_of_memory_message = (
        r"RESOURCE_EXHAUSTED.*?to allocate (request for )?(?P<size>[\d.]+) ?(?P<unit>[bBKMGT])"
    )

    def array_types(self) -> tuple[type, ...]:
        return peek.imported_classes("jax._src.array", "ArrayImpl")

    def memory_of(self, array: Any) -> Sequence[MemoryRange]:
        """Only a single-shard array has memory. A sharded one is counted through its shards."""
        shards = _shards(array)
        if not shards or shards[0] is not array:
            return ()
        sharding = array.sharding
        (device,) = sharding.device_set
        ordinal = HOST if (sharding.memory_kind or "").endswith("_host") else ordinal_of(device)
        try:
            start = array.unsafe_buffer_pointer() if array.is_ready() else 0
            return (MemoryRange(ordinal, start, array.on_device_size_in_bytes()),)
        except RuntimeError as error:  # Its computation failed, or another thread has donated it.
            reraise_interrupt(error)
            return ()

    def hidden_referents(self, array: Any) -> Sequence[object]:
        return _shards(array)

    def path_to_hidden(self, array: Any) -> str:
        return ""  # A path to a shard ends at the array that the user knows.

    def describe(self, array: Any) -> tuple[tuple[int, ...], str]:
        return tuple(array.aval.shape), array.aval.dtype.name

    def devices(self) -> list[int]:
        return [ordinal for ordinal in _started_devices() if self.pool(ordinal)]

    def pool(self, device: int) -> PoolUsage | None:
        stats = _memory_stats(device)
        live = stats.get("bytes_in_use", 0)
        total = max(stats.get("pool_bytes", 0), live)
        return PoolUsage(live, total - live, _pool_remedy()) if total else None

    def limit(self, device: int, total: int) -> int | None:
        return _memory_stats(device).get("bytes_limit")

    def caches_and_segments(self, device: int) -> tuple[list[LibraryCache], list[Segment]]:
        found = _started_devices().get(device)
        if found is None or not found.client.live_executables():
            return [], []
        remedy = "reclaim(caches=True) drops them and their constants, and JAX then compiles anew"
        return [LibraryCache("JAX's compiled programs", None, remedy)], []

    def clear_caches(self, device: int) -> None:
        if device in _started_devices():
            imported("jax").clear_caches()


def _memory_stats(device: int) -> dict[str, int]:
    found = _started_devices().get(device)
    return (found and found.memory_stats()) or {}  # The platform allocator keeps none.


def _pool_remedy() -> str:
    """The settings that would shrink the pool, less any that the environment has already."""
    if os.environ.get("XLA_PYTHON_CLIENT_ALLOCATOR", "").lower() == "platform":
        # That allocator has no pool, so JAX has not seen the setting.
        return "JAX never gives that back: its allocator was chosen too late, after JAX had started"
    remedy = "JAX never gives that back: start it with XLA_PYTHON_CLIENT_ALLOCATOR=platform"
    if os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") in ("false", "False", "0"):
        return remedy
    return f"{remedy}, or with XLA_PYTHON_CLIENT_PREALLOCATE=false to take only what it needs"


def _shards(array: Any) -> Sequence[Any]:
    return getattr(array, "_arrays", None) or ()  # A deleted array has none.


def _started_devices() -> dict[int, Any]:
    """The GPUs of the backends that have started. `jax.devices` would start every backend."""
    clients = dict(peek.module_globals("jax._src.xla_bridge").get("_backends", {}))
    devices = [device for client in clients.values() for device in client.local_devices()]
    return {ordinal: device for device in devices if (ordinal := ordinal_of(device)) != HOST}


MEMORY = JaxMemory()
