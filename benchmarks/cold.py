"""The first upload in a new process."""

import json
import statistics
import sys
import time
from collections.abc import Iterator

import cupy
import numpy as np

import memotable
from benchmarks.harness import Row, in_new_process, size, synchronize
from benchmarks.uploads import NEVER_SLOWER
from memotable.sizes import GiB, KiB, MiB


def cold() -> Iterator[Row]:
    """The first upload of a process that has a context, and has not yet used either library."""
    for nbytes in 4 * KiB, 64 * MiB, GiB:
        runs = [
            in_new_process("cold", "memotable", nbytes) | in_new_process("cold", "CuPy", nbytes)
            for _ in range(3)
        ]
        times = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
        name = f"first upload in a new process, {size(nbytes)}"
        yield Row(name, times.pop("memotable"), "CuPy", times.pop("CuPy"), NEVER_SLOWER, times)


def _once(who: str, nbytes: int) -> dict[str, float]:
    a, times = np.arange(nbytes // 4, dtype=np.int32), {}
    cupy.cuda.runtime.free(0)  # creates the context
    start = time.perf_counter()
    if who == "memotable":
        table = memotable.default_table()
        times["of that, imports"] = time.perf_counter() - start
        result = table.shared(a)
    else:
        result = cupy.asarray(a)
    synchronize()
    times[who] = time.perf_counter() - start
    assert np.array_equal(result.get(), a)
    return times


if __name__ == "__main__":
    print(json.dumps(_once(sys.argv[1], int(sys.argv[2]))))
