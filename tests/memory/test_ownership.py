"""What is dropped is released by itself, and users' code never runs under our locks."""

import asyncio
import gc
import signal
import sys
import threading
import weakref

import numpy as np
import pytest
from lifetimes import Cycle, Recorder, allocated, in_threads, no_daemon, no_gc
from signals import Timeout
from support import KiB, MiB, eventually, random
from transfer_support import is_pinned

import memotable
from memotable.concurrency.interrupts import Guard, ignoring
from memotable.concurrency.locks import Rank, may_wait_for, new_lock, short_lock
from memotable.concurrency.reaper import reaper
from memotable.copy.staging.pins import pins_of
from memotable.host.tokens import token_of
from memotable.memory import allocator
from memotable.memory.block import State
from memotable.resources import PoolResource


def allocate(emulator, stream=None):
    context = emulator.current()
    return allocator.allocate(context, PoolResource(emulator), KiB, context.resolve(stream))


def test_a_dropped_allocation_goes_after_its_arrays_and_their_work(emulator):
    stream = emulator.create_stream()
    allocation = allocate(emulator, stream)
    block, lease = allocation.block, allocation.lend()
    with emulator.hold(stream):
        del allocation
        reaper.drain()
        assert block.state is State.DETACHED
        del lease
        reaper.drain()
        assert (block.state, allocated(emulator)) == (State.PENDING, KiB)
    eventually(lambda: allocated(emulator) == 0)


def test_an_allocation_in_a_garbage_cycle_outlasts_its_finalizers(emulator):
    seen = []

    class User(Cycle):
        def __del__(self):
            reaper.drain()
            seen.append(allocated(emulator))

    User(allocate(emulator))
    gc.collect()
    reaper.drain()
    assert (seen, allocated(emulator)) == ([KiB], 0)


def test_a_dropped_pin_keeps_its_memory_until_it_is_unpinned(backend):
    a, seen = random(MiB), []
    start = a.ctypes.data
    with no_daemon():
        pin = pins_of(backend).acquire(backend.current(), a)
        weakref.finalize(token_of(a), lambda: seen.append(backend.driver.pinned_span(start)))
        del a, pin
        assert backend.driver.pinned_span(start)
        assert seen == []
    eventually(lambda: seen == [None])


def test_a_pin_that_is_shared_again_before_the_reaper_comes_stays(emulator):
    a, pins = random(MiB), pins_of(emulator)
    with no_daemon():
        pins.acquire(emulator.current(), a)
        again = pins.borrow((a.ctypes.data, a.ctypes.data + 1))
        reaper.drain()
    assert is_pinned(emulator, a)
    again.release()
    assert not is_pinned(emulator, a)


def inserted(backend, table, dying):
    dying(d := memotable.upload(x := random(KiB), backend=backend))
    table.insert(x, d)


def stream_of_a_block(backend, table, dying):
    dying(stream := backend.create_stream())
    table.shared(random(KiB), stream=stream)


def source_of_a_copy(backend, table, dying):
    dying(a := random(2 * MiB))
    memotable.upload_async(a, backend=backend)


def resource_of_a_table(backend, table, dying):
    dying(resource := Recorder(PoolResource(backend), backend))
    memotable.MemoTable(backend=backend, resource=resource).asarray(random(KiB))


@pytest.mark.parametrize(
    "use", [inserted, stream_of_a_block, source_of_a_copy, resource_of_a_table]
)
def test_users_objects_die_under_no_lock_of_ours(emulator, use):
    free = []

    def dying(obj):
        weakref.finalize(obj, lambda: free.append(may_wait_for(Rank.ENTRY)))

    with memotable.MemoTable(backend=emulator) as table:
        use(emulator, table, dying)
        eventually(lambda: free or table.reclaim(need=0) is None, seconds=120)
    assert free == [True]


def test_a_finalizer_that_blocks_the_daemon_blocks_no_caller(emulator):
    users_lock, blocked, stream = threading.RLock(), threading.Event(), emulator.create_stream()

    def finalizer():
        blocked.set()
        with users_lock:
            pass

    async def copy():
        with emulator.hold(stream):
            task = asyncio.ensure_future(memotable.upload_async(np.ones(4), stream=stream))
            await asyncio.sleep(0)
        return await task

    def program():
        with users_lock, memotable.MemoTable(backend=emulator) as table:
            weakref.finalize(a := random(2 * MiB), finalizer)
            with emulator.hold(stream):
                memotable.upload_async(a, stream=stream)
                del a
            assert blocked.wait(10)
            table.stats()
            assert asyncio.run(copy()).all()

    in_threads(program)


def test_a_collection_that_is_stuck_under_the_reapers_lock_blocks_no_caller(emulator):
    users_lock, blocked = threading.RLock(), threading.Event()

    class Handle(Cycle):
        def __del__(self):
            blocked.set()
            with users_lock:
                pass

    def program():
        with users_lock, memotable.MemoTable(backend=emulator) as table:
            table.reclaim()  # This starts the daemon.
            Handle()
            reaper.defer(gc.collect, 2)
            assert blocked.wait(10)
            assert table.stats().entries == 0

    with no_gc():
        in_threads(program)


def test_a_finalizer_under_a_short_lock_does_not_wait_for_the_pins(emulator, monkeypatch):
    inside, go_on, pin = threading.Event(), threading.Event(), emulator.driver.pin
    x = random(2 * MiB)
    memotable.upload(x[::2], backend=emulator)  # This makes the staging buffers.

    def slow_pin(span, read_only):
        if not inside.is_set():
            inside.set()
            assert go_on.wait(10)
        pin(span, read_only)

    def finalizer():
        assert inside.wait(10)
        with short_lock():
            transfer = memotable.upload_async(x, backend=emulator)
        go_on.set()
        assert np.array_equal(transfer.wait(), x)

    monkeypatch.setattr(emulator.driver, "pin", slow_pin)
    in_threads(lambda: memotable.empty_pinned(4, backend=emulator), finalizer)


def raise_timeout(number, frame):
    raise Timeout


def forget_the_frame(number, frame):
    del frame
    raise Timeout


def uninstall_itself(*arguments):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise Timeout


@pytest.mark.parametrize("handler", [raise_timeout, forget_the_frame, uninstall_itself])
def test_a_handlers_error_is_told_from_one_of_the_same_class(handler):
    with ignoring(OSError):
        raise_timeout(0, None)
    previous = signal.signal(signal.SIGTERM, handler)
    try:
        with pytest.raises(Timeout), ignoring(OSError):
            signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, previous)


def test_a_signal_inside_a_users_resource_comes_out_and_frees_nothing_twice(emulator):
    class Interrupted(Recorder):
        def deallocate(self, ptr, nbytes, stream):
            super().deallocate(ptr, nbytes, stream)
            raise_timeout(0, sys._getframe())

    resource = Interrupted(PoolResource(emulator), emulator)
    with memotable.MemoTable(backend=emulator, resource=resource) as table, no_daemon():
        table.shared(x := np.ones(4))
        with pytest.warns(RuntimeWarning, match="leaked 32"), pytest.raises(Timeout):
            table.discard(x)
        assert table.reclaim().retained_bytes == 0
    assert len(resource.freed_under) == 1


def test_a_guard_is_left_even_if_entering_fails_and_again_if_leaving_does():
    left = []

    def leave():
        left.append(None)
        if len(left) == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), Guard(lambda: 1 / 0, leave):
        pass
    assert len(left) == 2


def test_locks_are_reentrant_and_exclusive():
    with (lock := new_lock()), lock:
        assert in_threads(lambda: lock.acquire(blocking=False)) == [False]
    assert in_threads(lambda: lock.acquire(blocking=False)) == [True]


@pytest.mark.cuda
def test_a_dropped_event_is_destroyed(backend):
    driver = backend.driver
    driver.create_event()
    before = len(driver._events)
    for _ in range(100):
        driver.record(driver.create_event(), 0)
    assert len(driver._events) <= before


def test_a_chore_that_is_interrupted_is_run_again():
    runs = []

    def chore(_):
        runs.append(None)
        if len(runs) == 1:
            raise KeyboardInterrupt

    with no_daemon():
        reaper.defer(chore, None)
        with pytest.raises(KeyboardInterrupt):
            reaper.drain()
        reaper.drain()
    assert len(runs) == 2
