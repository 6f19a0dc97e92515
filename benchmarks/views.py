"""Loops over the views of one large array, under the hook."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import cupy
import numpy as np

import memotable
from benchmarks.harness import Case, Row, equals, race, random, synchronize
from memotable.sizes import MiB

PASSES = 6


def _loop(fetch: Callable[[slice], Any], parts: list[slice]) -> int:
    total = cupy.zeros((), np.int64)
    for part in parts:
        total += fetch(part).max()
    return int(total)


def compare(name: str, x: np.ndarray, parts: list[slice], target: float) -> Row:
    expected, peaks = sum(int(x[part].max()) for part in parts), []

    def unmodified() -> int:
        return _loop(lambda part: cupy.asarray(x[part]), parts)

    def hooked() -> int:
        with memotable.install() as table:  # Each run has a new table, and pays for clearing it.
            result = unmodified()
        peaks.append(table.stats().peak_bytes / x.nbytes)
        return result

    def rewritten() -> int:
        return _loop(cupy.asarray(x).__getitem__, parts)

    def check(result: int) -> None:
        assert result == expected

    ways = {"hooked": hooked, "stock": unmodified, "rewritten": rewritten}
    times = race({way: Case(run, check) for way, run in ways.items()}, 3)
    notes = {"rewritten": times["rewritten"], "peak over the array": max(peaks)}
    return Row(name, times["hooked"], "stock", times["stock"], target, notes)


def views() -> Iterator[Row]:
    """Six passes over 512 MiB from a cold table, beside the loop with resident data."""
    x = random(512 * MiB)
    for mib, target in (1, 2.5), (16, 5):
        length = mib * MiB // x.itemsize
        parts = [slice(start, start + length) for start in range(0, x.size, length)]
        yield compare(f"batches of {mib} MiB", x, parts * PASSES, target)
    starts = np.random.default_rng(0).integers(0, x.size - length, len(parts) * PASSES).tolist()
    yield compare("16 MiB at random offsets", x, [slice(s, s + length) for s in starts], 5)


def epochs() -> Iterator[Row]:
    """Four epochs over 4,608 separate arrays of 1 MiB, from a cold table."""
    batches = [batch.copy() for batch in np.tile(random(512 * MiB), 9).reshape(4608, -1)]
    laps: dict[str, float] = {}

    def run(who: str) -> None:
        for epoch in 1, 2, 3, 4:
            start = time.perf_counter()
            for batch in batches:
                result = cupy.asarray(batch)
            synchronize()
            laps[f"{who}, epoch {epoch}"] = time.perf_counter() - start
        equals(batch)(result)

    def hooked() -> None:
        with memotable.install() as table:
            run("hooked")
        laps["hits"] = table.stats().hits

    times = race({"hooked": Case(hooked), "stock": Case(lambda: run("stock"))}, 1)
    yield Row("four epochs of 4,608 arrays", times["hooked"], "stock", times["stock"], 1, laps)
