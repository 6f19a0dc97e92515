"""Hits, refreshes and first uploads."""

import itertools
import json
import mmap
import os
from collections.abc import Iterator

import cupy
import numpy as np

import memotable
from benchmarks.harness import Case, Row, equals, in_new_process, race, random, size
from benchmarks.peers import fastest, peers, pinned_copy
from memotable.sizes import GiB, KiB, MiB

NEVER_SLOWER = 1 / 1.2
DIGESTS, TRUSTED = ", digests only", ", trusted"


def hit(a: np.ndarray, method: str = "shared", validate: str = "auto") -> Case:
    table = memotable.MemoTable(validate=validate)
    call = getattr(table, method)

    def check(result: cupy.ndarray) -> None:
        equals(a)(result)
        assert table.stats().bytes_uploaded == a.nbytes

    return Case(lambda: call(a), check)


def one_changed(a: np.ndarray, validate: str = "auto") -> Case:
    table, rng = memotable.MemoTable(validate=validate), np.random.default_rng(1)

    def write() -> None:
        a[rng.integers(a.size)] ^= 1

    def check(result: cupy.ndarray) -> None:
        equals(a)(result)
        assert table.stats().hits == 0

    return Case(lambda: table.shared(a), check, write)


def first_uploads(a: np.ndarray) -> dict[str, Case]:
    """They share one table, so that none finds the array watched by another."""
    table, second_calls = memotable.MemoTable(), 0

    def check(result: cupy.ndarray) -> None:
        equals(a)(result)
        assert len(table) == 1
        assert table.stats().hits == second_calls

    def upload_once() -> None:
        nonlocal second_calls
        second_calls += 1
        table.clear()
        table.shared(a)

    return {
        "shared": Case(lambda: table.shared(a), check, table.clear),
        "asarray": Case(lambda: table.asarray(a), check, table.clear),
        "digests only": Case(lambda: table.shared(a, validate="digest"), check, table.clear),
        "second call": Case(lambda: table.shared(a), check, upload_once),
        "upload": Case(lambda: memotable.upload(a), equals(a), table.clear),
    }


def without_huge_pages(a: np.ndarray) -> np.ndarray:
    mapping = mmap.mmap(-1, a.nbytes, flags=mmap.MAP_PRIVATE)
    mapping.madvise(15)  # This is MADV_NOHUGEPAGE, which some builds of Python lack.
    copy = np.frombuffer(mapping, a.dtype)
    copy[:] = a
    return copy


def against_peers(a: np.ndarray, rows: dict[str, tuple[Case, float | None]]) -> Iterator[Row]:
    """Race each row's case beside the peers' uploads of `a`."""
    times = race({name: case for name, (case, _) in rows.items()} | peers(a))
    for name, (_, target) in rows.items():
        yield Row(name, times[name], *fastest(times), target)


def against_cupy(name: str, a: np.ndarray, target: float, *others: str) -> Row:
    """A first upload by `shared`, with the other ways as notes."""
    ours = first_uploads(a)
    cases = {way: ours[way] for way in ("shared", *others)}
    cases["CuPy"] = Case(lambda: cupy.asarray(a))
    times = race(cases, 7 if a.nbytes < GiB else 3)
    return Row(name, times.pop("shared"), "CuPy", times.pop("CuPy"), target, times)


def _first_gibibyte(a: np.ndarray) -> Iterator[Row]:
    others, name = peers(a), "first upload, 1 GiB"
    times = race(first_uploads(a) | others | {"pinned": pinned_copy(a)})
    peer, notes = fastest(times), {who: times[who] for who in others}
    yield Row("pinned copy, 1 GiB (the limit)", times["pinned"], *peer, notes=notes)
    yield Row(name, times["shared"], *peer, 4)
    yield Row(f"{name}, against the limit", times["shared"], "pinned copy", times["pinned"], 0.6)
    yield Row(f"{name}, asarray", times["asarray"], *peer, 4)
    yield Row(name + DIGESTS, times["digests only"], *peer)


def _repeated_gibibyte(a: np.ndarray) -> Iterator[Row]:
    same, changed = "shared, unchanged, 1 GiB", "shared, one element changed, 1 GiB"
    rows: dict[str, tuple[Case, float | None]] = {
        same: (hit(a), 250),
        same + TRUSTED: (hit(a, validate="trust"), None),
        "asarray, unchanged, 1 GiB": (hit(a, "asarray"), 100),
        same + DIGESTS: (hit(a, validate="digest"), 4),
        changed: (one_changed(a.copy()), 300),
        changed + DIGESTS: (one_changed(a.copy(), "digest"), None),
    }
    yield from against_peers(a, rows)
    b = without_huge_pages(a)
    yield from against_peers(b, {f"{same}, no huge pages": (hit(b), 200)})


def smaller() -> Iterator[Row]:
    """Hits on 1 MiB and 4 KiB."""
    for nbytes, target in (MiB, 3), (4 * KiB, 1):
        a, name = random(nbytes), f"shared, unchanged, {size(nbytes)}"
        rows: dict[str, tuple[Case, float | None]] = {
            name: (hit(a), target),
            name + DIGESTS: (hit(a, validate="digest"), None),
            name + TRUSTED: (hit(a, validate="trust"), None),
            name.replace("shared", "asarray"): (hit(a, "asarray"), None),
        }
        yield from against_peers(a, rows)


def main() -> Iterator[Row]:
    """The headline: each path for 1 GiB, against the fastest of the peers."""
    a = random(GiB)
    yield from _first_gibibyte(a)
    yield from _repeated_gibibyte(a)
    strided = random(2 * GiB).reshape(16384, -1)[:, ::2]
    for name, b in ("strided", strided), ("big-endian", a.view(">i4")):
        yield against_cupy(f"first upload, 1 GiB, {name}", b, 5)


def sweep(sizes: list[int], label: str = "") -> Iterator[Row]:
    for nbytes in sizes:
        a = random(nbytes) if nbytes <= GiB else np.tile(random(GiB), nbytes // GiB)
        name, others = f"first upload, {size(nbytes)}{label}", ("asarray", "digests only", "upload")
        yield against_cupy(name, a, NEVER_SLOWER, *others, "second call")
        cupy.get_default_pinned_memory_pool().free_all_blocks()


def sizes() -> Iterator[Row]:
    """First uploads must never lose much to cupy.asarray, also on two cores."""
    yield from sweep([*(4 * KiB * 4**power for power in range(9)), 8 * GiB])
    for row in in_new_process("uploads"):
        yield Row(**row)


if __name__ == "__main__":
    os.sched_setaffinity(0, itertools.islice(os.sched_getaffinity(0), 2))
    print(json.dumps([vars(row) for row in sweep([MiB, 16 * MiB], ", two cores")]))
