"""Pinned copies and the chunk pipeline."""

import functools
from collections.abc import Callable, Iterator

import cupy
import cupyx
import numpy as np

import memotable
from benchmarks.harness import Case, Row, equals, race, random
from memotable.resources import CachingResource, PoolResource, TrackingResource
from memotable.sizes import GiB, MiB

CHUNK = 64 * MiB // 4  # rows


def transfers() -> Iterator[Row]:
    """Pinned copies and the chunked sort, for 1 GiB."""
    a = random(GiB)
    source, target = (memotable.empty_pinned(a.shape, a.dtype) for _ in range(2))
    raw, d = cupyx.empty_pinned(a.shape, a.dtype), cupy.empty_like(a)
    source[:] = raw[:] = a

    def up(call: Callable[[], object]) -> Case:
        return Case(call, lambda _: equals(a)(d), lambda: d.fill(-1))

    def down(call: Callable[[], object], out: np.ndarray) -> Case:
        return Case(call, equals(a), lambda: _spoil(out))

    uploads = {
        "upload from pinned memory": up(lambda: memotable.upload(source, d)),
        "upload_async from pinned memory": up(lambda: memotable.upload_async(source, d).wait()),
    }
    times = race(uploads | {"raw": up(lambda: d.set(raw))})
    for name in uploads:
        yield Row(name, times[name], "pinned copy", times["raw"], 0.95)
    downloads = {
        "download to pinned memory": down(lambda: memotable.download(d, target), target),
        "download_async to pinned memory": down(
            lambda: memotable.download_async(d, target).wait(), target
        ),
    }
    times = race(downloads | {"raw": down(lambda: d.get(out=raw), raw)})
    for name in downloads:
        yield Row(name, times[name], "pinned copy", times["raw"], 0.95)
    yield from _sorts(a, source, target)


def _spoil(out: np.ndarray) -> None:
    """So that a call cannot pass its check with the result of the one before."""
    out[::100_000] = -1


def _sorts(a: np.ndarray, source: np.ndarray, target: np.ndarray) -> Iterator[Row]:
    expected = np.empty_like(a)

    def plain() -> None:
        for start in range(0, a.size, CHUNK):
            chunk = cupy.asarray(a[start : start + CHUNK])
            chunk.sort()
            chunk.get(out=expected[start : start + CHUNK])

    def ours(x: np.ndarray, y: np.ndarray) -> Case:
        sort = functools.partial(memotable.map_chunks, cupy.ndarray.sort, x, y, chunk=CHUNK)
        return Case(sort, equals(expected), lambda: _spoil(y))

    up, down = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    there, back = cupy.empty_like(a), cupy.empty_like(a)

    def duplex() -> None:
        there.set(source, stream=up)
        back.get(stream=down, out=target, blocking=False)

    sides = {"pinned": (source, target), "pageable": (a, np.empty_like(a))}
    peers = {"loop": Case(plain), "duplex": Case(duplex)}
    times = race(peers | {name: ours(*pair) for name, pair in sides.items()})
    for name, goal in ("pinned", 10), ("pageable", 6):
        notes = {"late allocations": _late(*sides[name])}
        yield Row(f"chunked sort, {name}", times[name], "CuPy loop", times["loop"], goal, notes)
    yield Row("chunked sort, pinned", times["pinned"], "both ways", times["duplex"], 0.85)


def _late(a: np.ndarray, out: np.ndarray, streams: int = 3) -> int:
    """Allocations that reach the resource under the cache after the first round of chunks."""
    tracker, counts = TrackingResource(PoolResource()), []

    def sort(chunk: cupy.ndarray) -> cupy.ndarray:
        counts.append(tracker.allocations)
        return cupy.sort(chunk)

    resource = CachingResource(tracker)
    memotable.map_chunks(sort, a, out, chunk=CHUNK, streams=streams, resource=resource)
    assert counts[streams] > 2 * streams, "the temporaries did not come from the resource"
    return tracker.allocations - counts[streams]
