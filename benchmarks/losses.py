"""Loops that cannot gain from the hook, with and without the watch, and on two cores."""

import itertools
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import memotable
from benchmarks.harness import Row, in_new_process, random, size, synchronize
from benchmarks.peers import uploaders
from memotable.sizes import KiB, MiB

TARGET = 0.95
Upload = Callable[[np.ndarray], Any]


def _one_use(up: Upload, a: np.ndarray, i: int) -> None:
    up(a + i)


def _look_alikes(up: Upload, a: np.ndarray, i: int) -> None:
    up(a + 1)


def _new_twice(up: Upload, a: np.ndarray, i: int) -> None:
    up(new := a + i), up(new)


def _new_thrice(up: Upload, a: np.ndarray, i: int) -> None:
    up(new := a + i), up(new), up(new)


def _rewritten(up: Upload, a: np.ndarray, i: int) -> None:
    a += 1
    up(a)


def _rewritten_then_twice(up: Upload, a: np.ndarray, i: int) -> None:
    a.fill(i)
    up(a), up(a)


def _rewritten_then_four_times(up: Upload, a: np.ndarray, i: int) -> None:
    a.fill(i)
    up(a), up(a), up(a), up(a)


def _rewritten_then_twice_in_quarters(up: Upload, a: np.ndarray, i: int) -> None:
    a.fill(i)
    for quarter in np.split(a, 4) * 2:
        up(quarter)


def _nearly_half_rewritten(up: Upload, a: np.ndarray, i: int) -> None:
    a[: a.size * 45 // 100] = i
    up(a)


_LOOPS = (
    _one_use,
    _look_alikes,
    _new_twice,
    _new_thrice,
    _rewritten,
    _rewritten_then_twice,
    _rewritten_then_four_times,
    _rewritten_then_twice_in_quarters,
    _nearly_half_rewritten,
)
_STEPS = {4 * KiB: 2000, 256 * KiB: 300, MiB: 200, 4 * MiB: 60, 64 * MiB: 4}


def _loss(where: str, library: str, step: Callable[..., None], nbytes: int) -> Row:
    """Whole loops, host work included, alternating so that drift hits both alike."""
    up, a, steps = uploaders()[library], random(nbytes), _STEPS[nbytes]

    def timed(part: range) -> float:
        start = time.perf_counter()
        for i in part:
            step(up, a, i)
            synchronize()
        return time.perf_counter() - start

    def loop() -> tuple[float, float]:
        """The mean time of a step: over the whole loop, and over its second half."""
        first, second = map(timed, (range(steps // 2), range(steps // 2, steps)))
        return (first + second) / steps, 2 * second / steps

    stock, hooked = [], []
    for _ in range(5):
        stock.append(loop())
        with memotable.install():
            hooked.append(loop())
    (theirs, their_half), (ours, our_half) = np.median([stock, hooked], axis=1).tolist()
    name = f"{where}{library}, {step.__name__.replace('_', ' ').strip()}, {size(nbytes)}"
    return Row(name, ours, "stock", theirs, TARGET, {"second half": their_half / our_half})


def _rows(where: str, libraries: list[str]) -> Iterator[Row]:
    for library, nbytes in itertools.product(libraries, _STEPS):
        for step in _LOOPS if nbytes >= MiB else [_one_use]:
            yield _loss(where, library, step, nbytes)


def losses() -> Iterator[Row]:
    """Loops that cannot gain from the hook. Each starts with nothing learned."""
    yield from _rows("", [name for name in ("CuPy", "PyTorch") if name in uploaders()])
    cores = len(os.sched_getaffinity(0))
    for where, count, watch in ("digests: ", cores, "0"), ("two cores: ", 2, "1"):
        rows = in_new_process("losses", where, count, MEMOTABLE_WATCH=watch)
        yield from (Row(**row) for row in rows)


if __name__ == "__main__":
    os.sched_setaffinity(0, itertools.islice(os.sched_getaffinity(0), int(sys.argv[2])))
    print(json.dumps([vars(row) for row in _rows(sys.argv[1], ["CuPy"])]))
