"""Naming a device's memory that lies outside all pools: by shared library, and by process."""

import functools
import os
import uuid
from collections import Counter
from typing import Any

import psutil

from memotable.concurrency.interrupts import ignoring
from memotable.diagnostics.summary import count
from memotable.libraries import native_code
from memotable.sizes import MiB, format_size

# The driver's figure and NVML's differ a little, and no context is this small.
_MIN_PROCESS_BYTES = 64 * MiB


def describe_outside(
    device: int, identity: bytes | None, used: int, outside: int, pools: dict[str, int]
) -> list[dict[str, Any]]:
    """Split `outside`, which is a part of `used`, largest first. `pools` are by library.

    Each part's `kind` is "library", "context", "processes", or "unknown" where the driver does not
    tell those two apart.
    """
    parts, left = [], outside

    def add(kind: str, name: str, nbytes: int) -> None:
        nonlocal left
        if (nbytes := min(nbytes, left)) > 0:
            parts.append({"kind": kind, "name": name, "nbytes": nbytes})
            left -= nbytes

    for name, nbytes in _bytes_by_library(device, pools).most_common():
        add("library", name, nbytes)
    processes = {} if identity is None else _bytes_by_process(identity)
    # In a container the ids may be the host's. This process has a context, so it must be listed.
    own = processes.pop(os.getpid(), None) or (len(processes) == 1 and processes.popitem()[1])
    if not own or own < used - left:
        add("unknown", "contexts, loaded code and other processes", left)
    else:
        if used - own >= _MIN_PROCESS_BYTES:
            add("processes", _name_processes(processes), used - own)
        add("context", "this process's context and loaded code", left)
    return sorted(parts, key=lambda part: -part["nbytes"])


def _bytes_by_library(device: int, pools: dict[str, int]) -> Counter[str]:
    totals, pooled = Counter[str](), Counter(pools)
    with ignoring(OSError):
        for file, nbytes in native_code.bytes_by_file(device).items():
            pool = native_code.pool_of(file) or ""
            pooled[pool] -= (in_pool := min(nbytes, pooled[pool]))
            totals[_title(file)] += nbytes - in_pool
    return totals


def _title(file: str) -> str:
    """An extension module's own name says little, so it gets its package's too."""
    name = os.path.basename(file)
    _, is_installed, inside = file.rpartition("-packages/")
    return inside if is_installed and not name.startswith("lib") else name or "unknown code"


@functools.cache
def _nvml() -> Any:
    import pynvml

    pynvml.nvmlInit()
    return pynvml


def _bytes_by_process(identity: bytes) -> dict[int, int]:
    for prefix in "GPU", "MIG":
        with ignoring(Exception):  # NVML may be missing, or refuse, as it does under WSL.
            handle = _nvml().nvmlDeviceGetHandleByUUID(f"{prefix}-{uuid.UUID(bytes=identity)}")
            return _processes_on(handle)
    return {}


def _processes_on(handle: object) -> dict[int, int]:
    processes = _nvml().nvmlDeviceGetComputeRunningProcesses(handle)
    return {each.pid: each.usedGpuMemory or 0 for each in processes}


def describe_gpus() -> list[tuple[int, str]]:
    """The free bytes of each of the machine's devices, and a line on it. This needs no context."""
    with ignoring(Exception):
        return list(map(_describe_gpu, range(_nvml().nvmlDeviceGetCount())))
    return []


def _describe_gpu(index: int) -> tuple[int, str]:
    handle = _nvml().nvmlDeviceGetHandleByIndex(index)
    free, processes = _nvml().nvmlDeviceGetMemoryInfo(handle).free, _processes_on(handle)
    users = f", and is in use by {_name_processes(processes)}" if processes else ""
    return free, f"GPU {index} has {format_size(free)} free{users}"


def _name_processes(processes: dict[int, int]) -> str:
    """The largest, and the number of the rest."""
    if not processes:
        return "other processes"
    text = f"process {(pid := max(processes, key=processes.__getitem__))}"
    with ignoring(psutil.Error):
        text += f" ({psutil.Process(pid).name()})"
    others = len(processes) - 1
    return f"{text} and {count(others, 'other')}" if others else text
