import contextlib
import functools
import gc
import sys
import threading

import numpy as np
import pytest
from lifetimes import Cycle, Recorder, allocated, in_threads, no_gc
from support import KiB, eventually, random, same

from memotable import MemoTable
from memotable.cache import admission, lru, range_update
from memotable.cache.entry import Extent
from memotable.concurrency.reaper import reaper
from memotable.detect.monitor import Monitor
from memotable.resources import PoolResource, TrackingResource


@pytest.fixture
def hostile():
    """A collection at every allocation, and threads that take turns all the time."""
    thresholds, interval = gc.get_threshold(), sys.getswitchinterval()
    with no_gc():
        gc.set_threshold(1)
        gc.enable()
        sys.setswitchinterval(1e-5)
        yield
        gc.set_threshold(*thresholds)
        sys.setswitchinterval(interval)


class Gate:
    """Stops the first thread that calls `method`, until it is opened."""

    def __init__(self, monkeypatch, target, method):
        self.reached, self.opened = threading.Event(), threading.Event()
        original = getattr(target, method)

        def gated(*arguments):
            if not self.reached.is_set():
                self.reached.set()
                assert self.opened.wait(20)
            return original(*arguments)

        monkeypatch.setattr(target, method, gated)

    def meanwhile(self, job):
        def run():
            assert self.reached.wait(20)
            try:
                return job()
            finally:
                self.opened.set()

        return run


@pytest.mark.parametrize("limit", [None, 24 * KiB])
def test_eight_threads_upload_arrays_held_in_cycles(backend, hostile, limit):
    resource = TrackingResource(PoolResource(backend))

    def work(number):
        for n in range(40):
            x = np.full(256, 1000 * number + n, np.int32)
            d = (table.shared, table.asarray)[n % 2](x)
            Cycle(x, d)
            same(d, x)

    with MemoTable(backend=backend, resource=resource, limit=limit) as table:
        in_threads(*(functools.partial(work, number) for number in range(8)))
        table.reclaim()
        stats = table.stats()
        assert (stats.entries, stats.device_bytes, stats.idle_bytes) == (0, 0, 0)
        assert (stats.misses, resource.current_bytes) == (320, 0)


def test_hits_race_with_eviction_discard_and_finalizers_that_call_the_table(backend, hostile):
    xs = [np.full(256, n, np.int32) for n in range(12)]
    resource = TrackingResource(PoolResource(backend))

    class Owner(Cycle):
        def __del__(self):
            self.contents[0].free()

    def work(number):
        for n in np.random.default_rng(number).integers(0, 12, 100):
            same(table.shared(xs[n]), xs[n])
            if n == 0:
                table.discard(xs[number])
            elif n < 4:
                Owner(table.buffer(xs[n]))

    with MemoTable(backend=backend, resource=resource, limit=10 * KiB) as table:
        in_threads(*(functools.partial(work, number) for number in range(4)))
        assert table.stats().peak_bytes <= 10 * KiB
        table.reclaim(evict=True)
        assert (len(table), resource.current_bytes) == (0, 0)


def test_threads_that_ask_at_once_share_one_upload(table):
    x, barrier = random(512 * KiB), threading.Barrier(8)

    def ask():
        barrier.wait()
        return table.shared(x)

    for d in in_threads(*[ask] * 8):
        same(d, x)
    assert (table.stats().misses, table.stats().hits) == (1, 7)


def test_an_upload_blocks_no_other_call(table, backend, monkeypatch):
    slow, cached, new = (random(4 * KiB, seed=n) for n in range(3))
    table.shared(cached)
    gate = Gate(monkeypatch, backend.driver, "copy_to_device")

    def others():
        same(table.shared(cached), cached)
        same(table.asarray(new), new)
        assert table.reclaim(evict=True).entries >= 2
        table.discard(slow)

    d, _ = in_threads(lambda: table.shared(slow), gate.meanwhile(others))
    same(d, slow)
    assert (len(table), table.stats().device_bytes) == (0, 0)


def test_closing_during_an_upload_leaves_its_result_and_nothing_else(emulator, monkeypatch):
    table, x = MemoTable(backend=emulator), random(4 * KiB)
    gate = Gate(monkeypatch, emulator.driver, "copy_to_device")
    results = in_threads(lambda: table.shared(x), gate.meanwhile(table.close))
    same(results[0], x)
    del results
    eventually(lambda: allocated(emulator) == 0)


def test_room_that_another_threads_check_holds_is_waited_for(emulator, monkeypatch):
    x, y = random(4 * KiB), random(4 * KiB, seed=1)
    with MemoTable(backend=emulator, limit=4 * KiB) as table, no_gc():
        table.shared(x)
        assert table.stats().idle_bytes == 4 * KiB
        gate = Gate(monkeypatch, Monitor, "quick_check")

        class Opener(Cycle):
            def __del__(self):  # the collection comes just before the wait
                gate.opened.set()

        def ask():
            Opener()
            return table.shared(y)

        same(in_threads(lambda: table.asarray(x), gate.meanwhile(ask))[1], y)


@pytest.mark.parametrize("bare", [False, True], ids=["stream", "handle"])
def test_a_reclaim_that_waits_for_a_stream_blocks_no_other_call(emulator, monkeypatch, bare):
    stream = emulator.create_stream()
    with MemoTable(backend=emulator) as table, no_gc():
        gate = Gate(
            monkeypatch, emulator.driver, "synchronize_context" if bare else "synchronize_event"
        )
        hold = emulator.hold(stream)
        hold.__enter__()
        table.shared(np.ones(4), stream=stream.ptr if bare else stream)

        def others():
            table.clear()
            assert table.stats().misses == 1
            hold.__exit__(None, None, None)

        assert in_threads(table.reclaim, gate.meanwhile(others))[0].retained_bytes == 0


@pytest.mark.parametrize("call", ["free", "reclaim"])
def test_a_finalizer_under_the_tables_lock_does_not_wait_for_the_daemon(emulator, call):
    recorder = Recorder(PoolResource(emulator), emulator)
    table, references = MemoTable(backend=emulator, resource=recorder), [np.ones(4), np.ones(8)]
    table.shared(references[0])
    buffer, stream = table.buffer(references[1]), emulator.create_stream()
    table.shared(np.ones(2), stream=stream.ptr)
    assert len(table) == 2

    def daemon_is_at_work():
        if free := reaper.lock.acquire(blocking=False):
            reaper.lock.release()
        return not free

    def finalizer():
        with table._store.lock:
            references.clear()
            eventually(daemon_is_at_work)
            buffer.free() if call == "free" else table.reclaim()

    with no_gc():
        in_threads(finalizer)
        buffer.free()
        table.reclaim()
    assert not recorder.live


def test_a_finalizer_under_the_tables_lock_does_not_wait_for_an_entry(emulator, monkeypatch):
    table, x = MemoTable(backend=emulator), np.ones(4)
    gate = Gate(monkeypatch, emulator.driver, "copy_to_device")

    def finalizer():
        with table._store.lock:  # which the upload needs in order to end
            gate.opened.set()
            return table.shared(x)

    for d in in_threads(lambda: table.shared(x), gate.meanwhile(finalizer)):
        same(d, x)


def test_the_room_of_a_replaced_extent_goes_to_no_other_thread(emulator, monkeypatch):
    x, y = random(3 * KiB), random(3 * KiB)
    with MemoTable(backend=emulator, limit=4 * KiB) as table:
        held = table.shared(x)
        x[0] = 0
        gate = Gate(monkeypatch, Extent, "retire")
        in_threads(lambda: table.shared(x), gate.meanwhile(lambda: table.asarray(y)))
        assert (table.stats().peak_bytes, held[0] != 0) == (3 * KiB, True)


def test_two_threads_that_need_each_others_room_do_not_wait_for_each_other(emulator, monkeypatch):
    arrays, both = [random(6 * KiB) for _ in range(2)], threading.Barrier(2, timeout=20)
    monkeypatch.setattr(admission, "_ENTRY_TIMEOUT_S", 1000)
    meetings, reserve = iter(range(2)), admission.reserve

    def together(*arguments):
        if next(meetings, None) is not None:
            both.wait()
        return reserve(*arguments)

    with MemoTable(backend=emulator, limit=8 * KiB) as table, no_gc():
        for x in arrays:
            table.shared(x[: x.size // 2])
        monkeypatch.setattr(range_update, "reserve", together)

        def ask(x):
            with contextlib.suppress(MemoryError):  # The other thread may still hold its result.
                same(table.shared(x), x)
                return True

        assert any(in_threads(*(functools.partial(ask, x) for x in arrays)))


def test_a_finalizer_under_the_tables_lock_does_not_wait_for_an_eviction(emulator, monkeypatch):
    table, (x, y, z) = MemoTable(backend=emulator, limit=4 * KiB), [random(3 * KiB) for _ in "xyz"]
    table.shared(x)
    gate = Gate(monkeypatch, lru.DeviceLRU, "remember_ghost")

    def finalizer():
        with table._store.lock:  # The eviction needs this in order to end.
            gate.opened.set()
            return table.asarray(z)

    same(in_threads(lambda: table.asarray(y), gate.meanwhile(finalizer))[1], z)
