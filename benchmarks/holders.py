"""The holder search among a million objects and 100,000 device arrays. It needs no GPU.

Run it as `python -m benchmarks.holders [library]`. PyTorch's and JAX's CPU arrays
stand in for a device's, and CuPy's lie over addresses that are never read.
"""

import argparse
import gc
import statistics
import subprocess
import sys
import time
from typing import Any

import numpy as np

import memotable
from memotable.libraries.jax import memory as jax_memory
from memotable.libraries.torch import memory as torch_memory
from memotable.testing import EmulatedBackend

OBJECTS, ARRAYS, NBYTES = 1_000_000, 100_000, 1024
RUNS = 3
backend = EmulatedBackend()


class Node:
    def __init__(self, number: int) -> None:
        self.values = [number]


def emulated() -> list[Any]:
    host = np.empty(NBYTES, np.uint8)
    return [memotable.upload(host, backend=backend) for _ in range(ARRAYS)]


def cupy() -> list[Any]:
    import cupy

    memories = (cupy.cuda.UnownedMemory((n + 1) << 20, NBYTES, None, 0) for n in range(ARRAYS))
    return [cupy.ndarray(NBYTES, "u1", cupy.cuda.MemoryPointer(each, 0)) for each in memories]


def torch() -> list[Any]:
    import torch

    torch_memory.ordinal_of = lambda device: 0
    return [torch.empty(NBYTES, dtype=torch.uint8) for _ in range(ARRAYS)]


def autograd() -> list[Any]:
    """One sum, whose graph has two nodes for each tensor that it has saved."""
    import torch

    torch_memory.ordinal_of = lambda device: 0
    leaf, total = torch.ones(NBYTES // 4, requires_grad=True), 0
    for _ in range(ARRAYS - 2):
        total = total + leaf.exp()
    return [total]


def jax() -> list[Any]:
    import jax

    jax_memory.ordinal_of = lambda device: 0
    zeros, cpu = np.zeros(NBYTES, np.uint8), jax.devices("cpu")[0]
    return jax.block_until_ready([jax.device_put(zeros.copy(), cpu) for _ in range(ARRAYS)])


LIBRARIES = {make.__name__: make for make in (emulated, cupy, torch, autograd, jax)}


def measure(library: str) -> str:
    history = LIBRARIES[library]()
    heap = [Node(n) for n in range(max(OBJECTS - len(gc.get_objects()), 0) // 2)]
    table, objects = memotable.MemoTable(backend=backend), len(gc.get_objects())
    path = "history in a local of measure()"
    samples, complete = [], 0
    for _ in range(RUNS):
        start = time.perf_counter()
        gc.collect()
        middle = time.perf_counter()
        report = table.report()
        end, data = time.perf_counter(), report.to_dict()
        samples.append((data["search"]["seconds"], end - middle, middle - start))
        if data["search"]["complete"]:
            complete += 1
            largest = data["holders"][0]
            assert (largest["path"], largest["nbytes"]) == (path, ARRAYS * NBYTES)
        del data
    del heap, history
    search, whole, collection = map(statistics.median, zip(*samples, strict=True))
    return (
        f"{library:9} {objects:,} objects: search {search:.2f} s, whole report {whole:.2f} s, "
        f"gc.collect {collection:.2f} s; {complete} of {RUNS} searches were complete"
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.holders", description=__doc__)
    parser.add_argument("library", nargs="?", choices=LIBRARIES, help="by default, each in turn")
    if (library := parser.parse_args().library) is None:
        for library in LIBRARIES:  # Each gets a process whose heap has no other library in it.
            subprocess.run([sys.executable, "-m", "benchmarks.holders", library], check=True)
        return
    try:
        print(measure(library))
    except ModuleNotFoundError as error:
        print(f"{library:9} skipped, because {error.name} is not installed")


if __name__ == "__main__":
    main()
