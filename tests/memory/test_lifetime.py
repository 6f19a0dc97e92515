"""Device memory goes when nothing can use it any more: not sooner, and with no further call."""

import gc
import weakref

import numpy as np
import pytest
from lifetimes import Cycle, Recorder, allocated, no_daemon, no_gc
from support import KiB, MiB, eventually, host, random, same

from memotable import MemoTable
from memotable.concurrency.reaper import reaper
from memotable.memory.resources.sources import _DelayedTrim
from memotable.resources import PoolResource


@pytest.fixture
def recorder(backend):
    with no_gc():  # so that a reference cycle of ours would show
        yield Recorder(PoolResource(backend), backend)


@pytest.fixture
def recorded(recorder, backend):
    with MemoTable(backend=backend, resource=recorder) as table:
        yield table


@pytest.mark.parametrize("nbytes", [4 * KiB, 5 * MiB])
def test_memory_follows_the_host_array_with_no_further_call(recorded, recorder, nbytes):
    x = random(nbytes)
    alive = weakref.ref(x)
    recorded.shared(x[1:])
    recorded.asarray(x[1:])
    del x
    assert alive() is None
    eventually(lambda: not recorder.live)
    assert len(recorder.freed_under) == 2


def test_a_view_keeps_the_memory_after_the_entry_has_gone(recorded, recorder):
    view = recorded.shared(random(4 * KiB))[10:20]
    recorded.reclaim()
    assert (len(recorded), len(recorder.live)) == (0, 1)
    same(view, random(4 * KiB)[10:20])
    del view
    eventually(lambda: not recorder.live)


def test_a_dead_table_releases_its_entries(recorder, backend):
    table, x, y = MemoTable(backend=backend, resource=recorder), np.ones(4), np.ones(5)
    table.shared(x)
    held = table.shared(y)
    del table
    eventually(lambda: len(recorder.live) == 1)
    same(held, y)
    assert weakref.getweakrefcount(x) == 0


def test_a_superseded_block_goes_with_its_last_array(recorded, recorder):
    x = np.zeros(4)
    old = recorded.shared(x)
    x[0] = 1
    new = recorded.shared(x)
    assert (recorded.stats().device_bytes, len(recorder.live)) == (32, 2)
    same(old, np.zeros(4))
    del old
    eventually(lambda: len(recorder.live) == 1)
    same(new, x)


def test_a_finalizer_in_a_garbage_cycle_still_sees_its_array(recorded, recorder):
    seen = []

    class Reader(Cycle):
        def __del__(self):
            seen.append((len(recorded), len(recorder.live), host(self.contents[0]).tolist()))

    Reader(recorded.shared(np.ones(4)))
    gc.collect()
    assert seen == [(0, 1, [1, 1, 1, 1])]
    eventually(lambda: not recorder.live)


def test_a_call_from_inside_an_upload_of_the_same_array_does_without_the_entry(emulator):
    x, inner = random(4 * KiB), []

    class Reentrant(Recorder):
        def allocate(self, nbytes, stream):
            if not inner:
                inner.append(None)
                inner[:] = table.shared(x), table.lookup(x)
            return super().allocate(nbytes, stream)

    with MemoTable(backend=emulator, resource=Reentrant(PoolResource(emulator), emulator)) as table:
        same(table.shared(x), x)
        same(inner[0], x)
        assert (inner[1], len(table)) == (None, 1)


def test_an_idle_pool_returns_its_memory_to_the_driver(emulator):
    with MemoTable(backend=emulator) as table:
        table.shared(random(MiB))
        eventually(lambda: emulator.mem_info()[0] == emulator.mem_info()[1])
        assert allocated(emulator) == 0


def test_a_pool_that_was_waiting_for_quiet_is_still_trimmed_after_a_reset(emulator):
    x, y = random(MiB), random(MiB)
    with MemoTable(backend=emulator) as table:
        table.shared(x), table.shared(y)
        table.discard(y)
        with emulator.use_device(0) as primary:
            pass
        emulator.destroy_context(primary)
        assert len(table) == 0
        eventually(lambda: emulator.mem_info()[0] == emulator.mem_info()[1])


def test_a_pool_that_waits_for_quiet_is_not_polled(emulator, monkeypatch):
    looks, advance = [], _DelayedTrim.advance
    monkeypatch.setattr(_DelayedTrim, "advance", lambda pool: looks.append(pool) or advance(pool))
    with MemoTable(backend=emulator) as table:
        table.shared(random(MiB))
        eventually(lambda: emulator.mem_info()[0] == emulator.mem_info()[1])
    assert 1 <= sum(pool.context.driver is emulator.driver for pool in looks) <= 2


def test_calls_do_not_wake_the_daemon_for_work_that_it_polls_already(emulator):
    stream = emulator.create_stream()
    with MemoTable(backend=emulator) as table, no_gc(), no_daemon(), emulator.hold(stream):
        table.shared(np.ones(4), stream=stream)
        table.stats()
        rings = reaper._wakeups.qsize()
        for _ in range(20):
            table.stats()
        assert reaper._wakeups.qsize() <= rings
