"""Numba's device arrays, and its deferred frees."""

from typing import Any

from memotable.concurrency.interrupts import reraise_interrupt
from memotable.libraries import peek
from memotable.libraries.memory import LibraryMemory, MemoryRange, PoolUsage

_DRIVER = "numba.cuda.cudadrv.driver"


class NumbaMemory(LibraryMemory):
    name = "numba"
    allocator_files = "/cudadrv/driver.py", "-packages/cuda/bindings/", "-packages/cuda/core/"
    out_of_memory_message = r"^CudaAPIError .*CUDA_ERROR_OUT_OF_MEMORY"

    def array_types(self) -> tuple[type, ...]:
        return peek.imported_classes("numba.cuda.cudadrv.devicearray", "DeviceNDArrayBase")

    def memory_of(self, array: Any) -> list[MemoryRange]:
        classes = peek.module_globals(_DRIVER)
        memory: Any = _attributes(array).get("gpu_data")
        try:
            if peek.is_a(memory, classes["OwnedPointer"]):
                memory = _attributes(memory)["_mem"]  # This is a weak proxy of the allocation.
            elif not peek.is_a(memory, classes["MemoryPointer"]):
                return []
            if not _is_on_device(memory) or not (start := memory.device_pointer_value):
                return []
            return [MemoryRange(memory.context.device.id, start, memory.size)]
        except (ReferenceError, AttributeError, KeyError) as error:  # Its context has been reset.
            reraise_interrupt(error)
            return []

    def describe(self, array: Any) -> tuple[tuple[int, ...], str]:
        attributes = _attributes(array)
        return tuple(attributes["shape"]), attributes["dtype"].name

    def devices(self) -> list[int]:
        return [device for device in _contexts() if self.pool(device)]

    def pool(self, device: int) -> PoolUsage | None:
        if (context := _contexts().get(device)) is None:
            return None
        # An external memory manager, such as RMM's, need not keep these records.
        records = _attributes(context.memory_manager)
        allocations = list(records.get("allocations", {}).values())
        queue = list(_attributes(records.get("deallocations")).get("_cons", ()))
        live = sum(memory.size for memory in allocations if _is_on_device(memory))
        cached = sum(int(size) for free, _, size in queue if free.__name__ == "cuMemFree")
        return (
            PoolUsage(live, cached, "reclaim() makes the frees that Numba has put off")
            if live + cached
            else None
        )

    def trim(self, device: int) -> None:
        if (context := _contexts().get(device)) is not None:
            for owner in context.memory_manager, context:
                # Inside `numba.cuda.defer_cleanup`, this does nothing, as the user has asked.
                if (queue := _attributes(owner).get("deallocations")) is not None:
                    queue.clear()


def _attributes(obj: object) -> dict[str, Any]:
    return peek.instance_dict(obj) or {}


def _is_on_device(memory: Any) -> bool:
    return not isinstance(memory, peek.module_globals(_DRIVER)["MappedMemory"])


def _contexts() -> dict[int, Any]:
    """The existing contexts, by device. Numba's calls would start the driver or make one."""
    devices = dict(_attributes(peek.module_globals(_DRIVER).get("driver")).get("devices", {}))
    contexts = {ordinal: device.primary_context for ordinal, device in devices.items()}
    return {ordinal: context for ordinal, context in contexts.items() if context is not None}


MEMORY = NumbaMemory()
