"""Bad input, failures and progress, and the reuse of `fn`'s temporaries."""

import io
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from support import KiB, MiB
from transfer_support import break_call, matrix, reclaim

import memotable
from memotable import map_chunks
from memotable.concurrency.reaper import reaper
from memotable.copy.chunks.block_pool import BlockPool
from memotable.resources import DriverResource, TrackingResource


@pytest.fixture
def tracked(backend):
    return TrackingResource(DriverResource(backend))


A = matrix()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"fn": None}, TypeError, "callable"),
        ({"a": np.float32(1)}, ValueError, "0-d"),
        ({"a": np.array(["x"])}, memotable.UnsupportedArrayError, "dtype"),
        ({"out": A[1:].copy()}, ValueError, "103 rows"),
        ({"out": A[::-1]}, ValueError, "overlaps"),
        ({"a": A[:-1], "out": A[1:]}, ValueError, "overlaps"),
        ({"out": np.broadcast_to(np.int32(0), A.shape)}, ValueError, "read-only"),
        ({"out": []}, TypeError, "NumPy array"),
        ({"out": A.copy(), "collect": True}, ValueError, "no out"),
        ({"chunk": 0}, ValueError, "1 or more"),
        ({"chunk": "0MiB"}, ValueError, "empty"),
        ({"chunk": 2.5}, TypeError, "whole number"),
        ({"chunk": "big"}, ValueError, "512MiB"),
        ({"streams": 0}, ValueError, "streams"),
        ({"progress": "yes"}, TypeError, "progress"),
        ({"resource": object()}, TypeError, "not a memory resource"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(tracked, arguments, error, message):
    with pytest.raises(error, match=message):
        map_chunks(**{"fn": pytest.fail, "a": A, "resource": tracked, **arguments})
    assert tracked.allocations == 0


def test_a_device_array_is_refused(backend):
    with pytest.raises(memotable.UnsupportedArrayError, match="on the device already"):
        map_chunks(pytest.fail, memotable.upload(A))


@pytest.mark.parametrize(
    ("fn", "out", "error", "message"),
    [
        (lambda d: d[1:], None, ValueError, "got 50 rows"),
        (lambda d: d.sum(), None, ValueError, "collect=True"),
        (len, None, TypeError, "collect=True"),
        (lambda d: d[:, : len(d)], None, ValueError, "first chunk's result"),
        (lambda d: d if len(d) > 3 else d / 2, None, ValueError, "dtype float64"),
        (lambda d: d / 2, A.copy(), ValueError, "but out has"),
    ],
)
def test_bad_results(tracked, fn, out, error, message):
    with pytest.raises(error, match=message):
        map_chunks(fn, A, out, chunk=50, resource=tracked)
    memotable.reclaim()
    assert tracked.current_bytes == 0


def test_a_new_result_must_fit_in_ram(backend, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=KiB))
    calls = []
    with pytest.raises(MemoryError, match="memmap as out"):
        map_chunks(lambda d: calls.append(len(d)), A, chunk=10)
    assert calls == [10]
    assert np.array_equal(map_chunks(lambda d: d[:, 0], A, chunk=10), A[:, 0])
    assert np.array_equal(map_chunks(lambda d: d, A, 0 * A, chunk=10), A)


@pytest.mark.parametrize("kind", [ZeroDivisionError, KeyboardInterrupt])
def test_an_error_from_fn_names_the_chunk_and_leaks_nothing(backend, tracked, kind):
    a, out = np.stack([A, 0 * A])
    current = backend.framework.current_stream().ptr

    def fn(d):
        if int(d[0, 0]) == A[40, 0]:
            del d
            raise kind("from fn")

    with memotable.pinned(a), memotable.pinned(out), pytest.raises(kind) as caught:
        map_chunks(fn, a, out, chunk=10, resource=tracked)
    assert tracked.current_bytes == 0
    assert backend.driver.pinned_span(a.ctypes.data) is None
    assert backend.framework.current_stream().ptr == current
    assert np.array_equal(out[:40], A[:40])
    assert not out[40:].any()
    if kind is ZeroDivisionError:
        assert "chunk 4 of 11 (rows 40:50)" in caught.value.__notes__[0]


@pytest.mark.parametrize("call", ["copy_to_device", "copy_to_host", "copy_on_device", "malloc"])
@pytest.mark.parametrize("after", [0, 4])
def test_a_failed_driver_call_raises_and_leaks_nothing(emulator, monkeypatch, call, after):
    tracked = TrackingResource(DriverResource(emulator))
    break_call(monkeypatch, emulator, call, after)
    with pytest.raises(memotable.BackendError, match="out of order"):
        map_chunks(lambda d: d + 1, A, chunk=10, resource=tracked)
    reclaim(emulator)
    assert tracked.current_bytes == 0


def test_progress_goes_to_a_callable(backend):
    seen = []
    map_chunks(lambda d: d, A, chunk=25, progress=lambda *counts: seen.append(counts))
    assert seen == [(25, 103), (50, 103), (75, 103), (100, 103), (103, 103)]


@pytest.mark.parametrize("terminal", [False, True])
def test_the_bar_shows_only_on_a_terminal(backend, monkeypatch, terminal):
    monkeypatch.setattr("sys.stderr", stderr := io.StringIO())
    stderr.isatty = lambda: terminal
    map_chunks(lambda d: d, A, chunk=25, progress=True)
    assert ("100%  103 of 103 rows" in stderr.getvalue()) == terminal
    assert stderr.getvalue()[-1:] == "\n" * terminal


@pytest.fixture
def pool(backend):
    here = backend.current()
    stream, tracked = here.resolve(None), TrackingResource(DriverResource(backend), limit="8MiB")
    pool = BlockPool(here, tracked, [stream], stream)
    pool.tracked, pool.next = tracked, lambda last=False: pool.begin(stream, last)
    yield pool
    pool.close()
    reaper.drain()
    assert tracked.current_bytes == 0


def test_a_repeated_pattern_allocates_once_even_where_best_fit_would_not(pool):
    for scale, last in [(KiB, False), (KiB, False), (10, True)]:
        pool.next(last)
        pool.lend(100 * scale)
        first, second = pool.lend(50 * scale), pool.lend(60 * scale)
        assert first[0] != second[0]
        del first
        assert pool.lend(100 * scale)[0] != second[0]
        del second
        assert pool.tracked.allocations == 2


def test_a_small_request_does_not_tie_up_a_large_block(pool):
    large = pool.lend(MiB)[0]
    pool.next()
    assert pool.lend(8)[0] != large


def test_blocks_that_a_chunk_did_not_use_are_let_go(pool):
    pool.lend(MiB)
    for _ in range(2):
        pool.next()
        pool.lend(KiB)
    memotable.reclaim()
    assert pool.tracked.current_bytes == KiB


def test_idle_blocks_make_way_for_a_larger_one(pool):
    pool.lend(3 * MiB)
    pool.lend(7 * MiB)
    assert pool.tracked.current_bytes == 7 * MiB
    with pytest.raises(memotable.OutOfMemoryError):
        pool.lend(9 * MiB)
