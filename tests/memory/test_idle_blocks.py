"""The native list of idle blocks, under the real interposer and on the fake driver."""

import textwrap

import pytest
from fake_driver import run_on_fake_driver
from support import MiB

pytest.importorskip("cuda.bindings")
pytestmark = pytest.mark.native

PRELUDE = """
import ctypes, os, sys, threading
import numpy as np
from fake_arrays import use_bare_arrays
from fake_driver import cu, fake
from lifetimes import in_threads
from support import MiB, eventually, random
import memotable
from memotable._native import loader
from memotable.api import store_of
from memotable.cache import giving_way
from memotable.concurrency.reaper import reaper

OUT_OF_MEMORY = 2
giving_way._PERIOD_S = 1000  # Only the interposer frees anything here.
assert loader.engine().start_interposer(16) is None
primary, backend = cu.start(), use_bare_arrays()
table = memotable.MemoTable()
store = store_of(table)
store.gives_way = True

def free_as_seen():
    cu.cuMemGetInfo_v2(ctypes.byref(free := ctypes.c_size_t()), ctypes.byref(ctypes.c_size_t()))
    return free.value

def cached(count, nbytes=16 * MiB):
    xs = [random(nbytes, seed=seed) for seed in range(count)]
    for x in xs * 2:
        assert np.array_equal(table.asarray(x).get(), x)
    table.reclaim()
    return xs

def allocate(nbytes):
    return cu.new("cuMemAlloc_v2", nbytes)

def create(nbytes):
    return cu.new("cuMemCreate", nbytes, np.int32([1, 0, 1, 0, 0, 0, 0, 0]), 0)

def try_to_allocate(nbytes):
    return cu.result("cuMemAlloc_v2", ctypes.byref(ctypes.c_uint64()), nbytes)

table.reclaim()
FREE = fake.free_memory(0)
"""


def run(code, **environment):
    code = PRELUDE + textwrap.dedent(code)
    return run_on_fake_driver(code, FAKE_CUDA_MEMORY=256 * MiB, **environment)


def test_idle_entries_count_as_free_for_others_and_as_used_for_memotable():
    run("""
        xs = cached(4)
        assert free_as_seen() == FREE
        assert backend.mem_info()[0] == table.reclaim().free_after == FREE - 64 * MiB
        table.clear(), table.reclaim()
        assert free_as_seen() == fake.free_memory(0) == FREE
    """)


@pytest.mark.parametrize(
    "allocation",
    [
        "allocate(nbytes)",
        "cu.new('cuMemAllocAsync', nbytes, 0)",
        "create(nbytes)",
    ],
)
def test_a_failing_allocation_frees_the_least_recently_used(allocation):
    run(f"""
        xs = cached(6)
        table.asarray(xs[0])
        table.reclaim()
        nbytes, synchronizations = 180 * MiB, fake.calls("cuCtxSynchronize")
        {allocation}
        assert fake.calls("cuCtxSynchronize") == synchronizations
        stats = table.stats()
        assert (stats.device_bytes, stats.evictions) == (32 * MiB, 4)
        assert [x in table for x in xs] == [True, False, False, False, False, True]
        assert free_as_seen() == FREE - nbytes
        assert all(np.array_equal(table.asarray(x).get(), x) for x in xs)
    """)


def test_another_device_keeps_its_entries_and_the_callers_context_stays_current():
    run(
        """
        xs = cached(2)
        other = cu.start(1)
        assert try_to_allocate(300 * MiB) == OUT_OF_MEMORY
        assert store.stats().device_bytes == 32 * MiB == FREE - fake.free_memory(0)
        create(240 * MiB)
        assert (cu.new("cuCtxGetCurrent"), len(table)) == (other, 0)
        """,
        FAKE_CUDA_DEVICES=2,
    )


@pytest.mark.parametrize("is_dropped", [False, True])
def test_a_free_waits_for_queued_copies_and_holds_up_nobody_else(is_dropped):
    run(f"""
        xs = cached(2, 32 * MiB)
        streams = [cu.new("cuStreamCreate", 1) for _ in range(3)]
        results = []
        with fake.holding(streams[1]):
            copies = [table.asarray(xs[0], stream=stream) for stream in streams]
            cu.cuStreamDestroy_v2(streams[2])
            if {is_dropped}:
                table.discard(xs[0]), table.stats()

            def take_all():
                cu.start()
                results.append(allocate(FREE - 100 * MiB))

            (thread := threading.Thread(target=take_all)).start()
            eventually(fake.waiters)
            # A call finds the loss at once, and other streams run.
            assert table.lookup(xs[0], stream=streams[0]) is None
            table.stats(), cu.cuStreamSynchronize(streams[0])
            assert results == []
        thread.join()
        assert len(results) == 1
        assert all(np.array_equal(copy.get(), xs[0]) for copy in copies)
        del copies
        cu.cuMemFree_v2(results[0]), table.reclaim()
        assert fake.free_memory(0) == FREE
    """)


def test_two_failing_allocations_both_get_room():
    run("""
        [x], stream = cached(1, 64 * MiB), cu.new("cuStreamCreate", 1)
        filler = allocate(FREE - 160 * MiB)
        results = []

        def take():
            cu.start()
            results.append(try_to_allocate(40 * MiB))

        threads = [threading.Thread(target=take) for _ in range(2)]
        with fake.holding(stream):
            copy = table.asarray(x, stream=stream)
            with reaper.lock:
                calls = fake.calls("cuMemAlloc_v2")
                [thread.start() for thread in threads]
                eventually(lambda: fake.calls("cuMemAlloc_v2") >= calls + 2 and fake.waiters())
        [thread.join() for thread in threads]
        assert results == [0, 0]
    """)


@pytest.mark.parametrize("caller", ["take()", "in_threads(take)"])
def test_giving_way_spares_a_capture(caller):
    """A new thread has no context, and cuMemCreate needs none."""
    run(f"""
        [x], stream = cached(1, 64 * MiB), cu.new("cuStreamCreate", 0)
        table.asarray(x, stream=stream)
        table.reclaim()

        def take():
            create(220 * MiB)
            cu.cuThreadExchangeStreamCaptureMode(mode := np.int32([0]))
            assert mode[0] == 0

        cu.cuStreamBeginCapture_v2(stream, 0)
        {caller}
        cu.cuStreamEndCapture(stream, ctypes.byref(ctypes.c_uint64()))
        assert len(table) == 0
    """)


def test_a_dead_context_is_left_to_python():
    run("""
        xs = cached(2)
        with reaper.lock:
            cu.cuDevicePrimaryCtxReset_v2(0), cu.start()
            assert try_to_allocate(250 * MiB) == OUT_OF_MEMORY
            assert free_as_seen() == fake.free_memory(0)
            store.release_hook_entries()
        table.reclaim()
        assert (len(table), fake.free_memory(0)) == (0, FREE)
    """)


@pytest.mark.parametrize("call", ["cuEventSynchronize", "cuMemFreeAsync", "cuCtxPushCurrent"])
def test_a_block_that_cannot_be_freed_stays_its_owners(call):
    run(f"""
        [x] = cached(1)
        with reaper.lock:
            fake.fail("{call}", 1, 999)
            assert try_to_allocate(250 * MiB) == OUT_OF_MEMORY
        assert np.array_equal(table.asarray(x).get(), x)
        table.reclaim()
        assert (store.stats().misses, free_as_seen()) == (1, FREE)
    """)


def test_a_lent_entry_stays_until_its_array_has_gone():
    run("""
        [x] = cached(1)
        d = table.shared(x)
        assert (try_to_allocate(250 * MiB), free_as_seen()) == (OUT_OF_MEMORY, FREE - 16 * MiB)
        assert np.array_equal(d.get(), x)
        del d
        with backend.current() as context:
            store.giving_way(context).look()
        assert (try_to_allocate(250 * MiB), len(table)) == (0, 0)
    """)


@pytest.mark.parametrize("native", ["1", "0"])
def test_the_release_gives_the_driver_the_hooks_entries(native):
    run(
        """
        xs, stream = cached(3), cu.new("cuStreamCreate", 1)
        first, *others = store.live_entries()
        first.is_explicit = True
        for entry in others:
            entry.is_explicit = False
        synchronizations = fake.calls("cuCtxSynchronize")
        cu.cuStreamBeginCapture_v2(stream, 0)
        store.release_hook_entries()
        cu.cuStreamEndCapture(stream, ctypes.byref(ctypes.c_uint64()))
        assert fake.calls("cuCtxSynchronize") == synchronizations
        assert (fake.free_memory(0), len(table)) == (FREE - 16 * MiB, 1)
        """,
        MEMOTABLE_NATIVE=native,
    )


def test_a_read_takes_one_python_call_and_one_event():
    run("""
        xs, context = cached(1), backend.current()
        [[extent]] = [entry.owned for entry in store.live_entries()]
        stream, calls = context.resolve(cu.new("cuStreamCreate", 1)), []
        with reaper.lock:
            extent.allocation.read(stream, int)
            before = fake.calls("cu"), fake.calls("cuEventRecord")
            sys.setprofile(lambda frame, event, _: calls.append(event))
            extent.allocation.read(stream, int)
            sys.setprofile(None)
            assert (fake.calls("cu"), fake.calls("cuEventRecord")) == (before[0] + 1, before[1] + 1)
        assert calls.count("call") == 1
    """)


def test_no_interrupt_leaves_a_block_taken():
    run("""
        import contextlib, itertools
        from signals import Striker, Timeout

        context = backend.current()
        for point in itertools.count():
            xs, passed = cached(1, 2 * MiB), itertools.count()
            [[extent]] = [entry.owned for entry in store.live_entries()]
            stream = context.resolve(cu.new("cuStreamCreate", 1))
            striker = Striker(lambda place: next(passed) == point)
            with contextlib.suppress(Timeout):
                striker.run(lambda: extent.allocation.read(stream, int))
            assert (try_to_allocate(300 * MiB), fake.free_memory(0)) == (OUT_OF_MEMORY, FREE)
            assert len(table) == 0
            if not striker.struck:
                break
        assert point > 5
    """)


def test_an_allocation_waits_a_moment_for_a_block_in_use_and_then_gives_up():
    run("""
        xs, context = cached(1), backend.current()
        [[extent]] = [entry.owned for entry in store.live_entries()]
        result = extent.allocation.read(context.stream, try_to_allocate, 250 * MiB)
        assert (result, len(table)) == (OUT_OF_MEMORY, 1)
        assert (try_to_allocate(250 * MiB), len(table)) == (0, 0)
    """)


def test_threads_allocate_while_others_hit():
    run("""
        def hit(seed):
            cu.start()
            xs = [random(MiB, seed=seed + n) for n in range(4)]
            streams = [backend.create_stream(), backend.create_stream().ptr, 2]
            try:
                for turn in range(300):
                    x = xs[turn // 5 % 4]
                    x[turn] += turn % 7 == 0
                    assert np.array_equal(table.asarray(x, stream=streams[turn % 3]).get(), x)
            finally:
                hitting.pop()

        def starve():
            cu.start()
            while hitting:
                assert try_to_allocate(300 * MiB) == OUT_OF_MEMORY
                threading.Event().wait(0.05)

        giving_way._PERIOD_S, hitting = 0.01, [None] * 3
        in_threads(*[lambda seed=seed: hit(seed) for seed in (0, 10, 20)], starve, starve)
        stats = table.stats()
        assert stats.hits > 0 < stats.evictions, stats
        table.clear(), table.reclaim()
        assert free_as_seen() == fake.free_memory(0) == FREE
    """)


def test_a_forked_child_and_an_exit_leave_a_free_in_progress_alone():
    run("""
        xs, stream = cached(2), cu.new("cuStreamCreate", 1)
        fake.hold(stream)
        copy = table.asarray(xs[0], stream=stream)
        threading.Thread(target=create, args=(230 * MiB,), daemon=True).start()
        eventually(fake.waiters)
        if not (child := os.fork()):
            store.release_hook_entries(), table.clear(), reaper.drain()
            sys.exit(0)
        assert os.waitpid(child, 0)[1] == 0
    """)


def test_the_room_of_a_dead_arrays_entry_is_free_at_once():
    run("""
        xs = cached(1, 64 * MiB)
        xs.clear()
        reaper.drain()
        with reaper.lock:  # The daemon would trim the pool a second later.
            assert (fake.free_memory(0) <= FREE - 64 * MiB, free_as_seen()) == (True, FREE)
            create(208 * MiB)
    """)


def test_an_allocation_that_fits_waits_for_no_queued_hit():
    run("""
        (x, y), stream = cached(2), cu.new("cuStreamCreate", 1)
        with fake.holding(stream):
            copy = table.asarray(x, stream=stream)
            allocate(fake.free_memory(0) - 2 * MiB)
            assert table.stats().evictions == 1
        assert (x in table, y in table) == (True, False)
    """)
