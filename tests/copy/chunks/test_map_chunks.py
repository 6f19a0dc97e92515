import threading

import numpy as np
import pytest
from support import KiB, MiB, eventually, host, random
from transfer_support import SOURCES, matrix, pinned_copy

import memotable
from memotable import map_chunks
from memotable.resources import CachingResource, DriverResource, PoolResource, TrackingResource
from memotable.testing import EmulatedBackend


def double(d):
    return d * 2


@pytest.fixture
def tracked(backend):
    return TrackingResource(PoolResource(backend))


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("destination", SOURCES)
def test_every_layout(backend, source, destination):
    a, out = SOURCES[source](matrix()), SOURCES[destination](0 * matrix())
    assert map_chunks(double, a, out, chunk=10) is out
    assert np.array_equal(out, 2 * matrix())
    assert np.array_equal(a, matrix())


@pytest.mark.parametrize("layout", SOURCES)
@pytest.mark.parametrize("streams", [1, 2, 3, 20])
def test_in_place(backend, layout, streams):
    def increment(d):
        d += 1

    a = SOURCES[layout](matrix())
    assert np.array_equal(map_chunks(increment, a, chunk=10, streams=streams), matrix() + 1)
    assert np.array_equal(a, matrix())
    assert map_chunks(increment, a, a, chunk=10, streams=streams) is a
    assert np.array_equal(a, matrix() + 1)


@pytest.mark.parametrize(
    ("chunk", "lengths"),
    [(50, [50, 50, 3]), ("1KiB", [42, 42, 19]), ("1B", [1] * 103), (None, [103]), (999, [103])],
)
def test_chunk_is_rows_or_a_size(backend, chunk, lengths):
    assert map_chunks(len, matrix(), chunk=chunk, collect=True) == lengths


@pytest.mark.parametrize(
    "fn",
    [
        lambda d: d.astype(np.float64),
        lambda d: d.sum(axis=1),
        lambda d: d[:, ::-2],
        lambda d: d.copy(order="F"),
        lambda d: d[:, :0],
        lambda d: d,
    ],
)
def test_results_of_another_dtype_shape_or_layout(backend, fn):
    result, expected = map_chunks(fn, matrix(), chunk=10), fn(matrix())
    assert result.dtype == expected.dtype
    assert np.array_equal(result, expected)


def test_chunks_of_many_staging_pieces(backend):
    a = random(21 * MiB)
    assert np.array_equal(map_chunks(double, a, chunk="5MiB"), 2 * a)


def test_collect(backend):
    a = matrix()
    sums = map_chunks(lambda d: d.sum(), a, chunk=50, collect=True)
    assert [(type(s), s.shape) for s in sums] == [(np.ndarray, ())] * 3
    assert sums == [a[:50].sum(), a[50:100].sum(), a[100:].sum()]
    picked = map_chunks(lambda d: d[d % 97 == 0], a, chunk=7, collect=True)
    assert np.array_equal(np.concatenate(picked), a[a % 97 == 0])
    mixed = map_chunks(lambda d: (d.min(), {"n": len(d)}, [d.max()]), a, chunk=100, collect=True)
    assert mixed == [(0, {"n": 100}, [599]), (600, {"n": 3}, [617])]
    assert type(mixed[0][2][0]) is np.ndarray


def test_collect_keeps_the_byte_order_of_a_view_on_the_device(backend):
    chunks = map_chunks(lambda d: d.view(">i4"), matrix(), chunk=50, collect=True)
    assert np.array_equal(np.concatenate(chunks), matrix().view(">i4"))


def test_empty_inputs(backend):
    result = map_chunks(pytest.fail, np.empty((0, 3), np.int8))
    assert (result.shape, result.dtype) == ((0, 3), np.int8)
    assert map_chunks(pytest.fail, [], collect=True) == []
    assert map_chunks(double, np.empty((5, 0)), chunk=2).shape == (5, 0)


def test_memmaps_larger_than_the_device_are_never_locked(tmp_path):
    small = EmulatedBackend(memory="1MiB")
    values = random(4 * MiB)
    values.tofile(tmp_path / "in")
    a = np.memmap(tmp_path / "in", np.int32, "r")
    out = np.memmap(tmp_path / "out", np.int32, "w+", shape=a.shape)

    def fn(d):
        assert small.driver.pinned_span(a.ctypes.data) is None
        return d + 1

    assert map_chunks(fn, a, out, backend=small) is out
    assert np.array_equal(out, values + 1)
    assert small.errors == []


def test_interleaved_columns_do_not_overlap(backend):
    a = matrix()
    map_chunks(double, a[:, 0], a[:, 1], chunk=10)
    assert np.array_equal(a[:, 1], 2 * matrix()[:, 0])


@pytest.mark.parametrize("validate", ["auto", "digest", "trust"])
def test_tables_see_what_was_written_to_out(backend, validate):
    a, out = random(MiB), pinned_copy(np.zeros(MiB // 4, np.int32))
    with memotable.MemoTable(validate=validate) as table:
        table.shared(out)
        map_chunks(double, a, out, chunk="300KiB")
        assert np.array_equal(host(table.shared(out)), 2 * a)


def test_chunks_that_fn_keeps_stay_intact(backend, tracked):
    kept = []
    map_chunks(kept.append, matrix(), chunk=10, resource=tracked)
    assert np.array_equal(np.concatenate([host(d) for d in kept]), matrix())
    kept.clear()
    memotable.reclaim()
    assert tracked.current_bytes == 0


def test_fn_may_carry_device_arrays_from_chunk_to_chunk(backend):
    a, xp = random(4 * MiB), backend.xp
    running = xp.zeros(64 * KiB, np.int32)

    def accumulate(d):
        return xp.add(running, d, out=running)

    result = map_chunks(accumulate, a, chunk=len(running))
    assert np.array_equal(result, a.reshape(-1, len(running)).cumsum(axis=0).ravel())


@pytest.mark.parametrize("cached", [False, True])
def test_nothing_is_allocated_after_the_first_round(backend, tracked, cached):
    counts = []

    def fn(d):
        counts.append(tracked.allocations)
        return backend.xp.sort(d) + 1

    a, resource = random(4 * MiB + 400), CachingResource(tracked) if cached else tracked
    result = map_chunks(fn, a, chunk=64 * KiB, resource=resource)
    parts = np.split(a, range(64 * KiB, len(a), 64 * KiB))
    assert np.array_equal(result, np.concatenate([np.sort(part) + 1 for part in parts]))
    assert set(counts[3:]) == {tracked.allocations}
    resource.trim()
    assert tracked.current_bytes == 0


@pytest.mark.cuda
def test_the_temporaries_of_a_sort_come_from_the_resource(backend, tracked):
    a, seen = random(32 * MiB), []

    def fn(d):
        before = backend.xp.get_default_memory_pool().used_bytes(), tracked.current_bytes
        result = backend.xp.sort(d)
        assert backend.xp.get_default_memory_pool().used_bytes() <= before[0]
        seen.append(tracked.current_bytes - before[1])
        return result

    result = map_chunks(fn, a, chunk="4MiB", resource=tracked)
    assert np.array_equal(result, np.sort(a.reshape(8, -1)).ravel())
    assert seen[0] >= 8 * MiB  # the result, and the sort's own buffer
    assert not any(seen[1:])


def test_pinned_copies_overlap_the_compute(emulator):
    a, out = (memotable.empty_pinned(40, np.int32, backend=emulator) for _ in range(2))
    a[:], log = np.arange(40), []

    def spy_on(name):
        copy = getattr(emulator.driver, name)
        setattr(emulator.driver, name, lambda *args: (log.append((name, args[-1])), copy(*args)))

    spy_on(up := "copy_to_device")
    spy_on(down := "copy_to_host")

    def fn(d):
        log.append(("fn", emulator.framework.current_stream().ptr))

    map_chunks(fn, a, out, chunk=10, backend=emulator)
    run = "fn"
    x, y, z = dict.fromkeys(stream for _, stream in log)
    assert log == [
        *[(up, x), (up, y), (run, x), (down, x), (up, z), (run, y), (down, y)],
        *[(up, x), (run, z), (down, z), (run, x), (down, x)],
    ]
    assert np.array_equal(out, a)


@pytest.mark.native
def test_a_pageable_upload_goes_on_while_fn_blocks(emulator, monkeypatch):
    monkeypatch.setattr("memotable.copy.staging.stager._MAX_PLAIN_BYTES", 0)
    a, copy = np.arange(30), emulator.driver.copy_to_device
    in_fn, sent, met = threading.Event(), [], []

    def late_copy(*args):
        if len(sent) == 1:
            met.append(in_fn.wait(10))
        sent.append(copy(*args))

    def fn(d):
        in_fn.set()
        eventually(lambda: len(sent) > 1)

    emulator.driver.copy_to_device = late_copy
    assert np.array_equal(map_chunks(fn, a, chunk=10, backend=emulator), a)
    assert met == [True]


def test_in_a_context_of_the_users(emulator):
    tracked = TrackingResource(DriverResource(emulator))
    with emulator.use_context(emulator.create_context()):
        assert np.array_equal(map_chunks(double, matrix(), chunk=9, resource=tracked), 2 * matrix())
    assert (tracked.allocations, tracked.current_bytes) == (6, 0)
