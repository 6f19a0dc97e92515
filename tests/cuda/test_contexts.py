"""Entries belong to a context: several devices, users' contexts, destruction and reset."""

import os

import numpy as np
import pytest
from lifetimes import Recorder, allocated, in_threads, no_daemon, raw_values
from support import KiB, MiB, eventually, pointer, random, run_python, same

import memotable
from memotable import MemoTable
from memotable.resources import DriverResource, PoolResource, TrackingResource


@pytest.fixture
def context(controls, backend):
    backend.driver.context_id()
    context = controls.create_context()
    yield context
    controls.destroy_context(context)


@pytest.mark.parametrize("owner_is_primary", [True, False])
@pytest.mark.parametrize("dropper_has_context", [True, False])
def test_the_last_reference_may_go_on_any_thread(
    backend, controls, context, owner_is_primary, dropper_has_context
):
    recorder = Recorder(DriverResource(backend), backend)

    def upload():
        x = random(4 * KiB)
        return [x, table.shared(x)], backend.driver.context_id()

    def drop():
        before = backend.driver.context_id() if dropper_has_context else None
        references.clear()
        table.stats()
        assert before is None or backend.driver.context_id() == before

    def in_context(job, inside):
        if not inside:
            return job()
        with controls.use_context(context):
            return job()

    with MemoTable(backend=backend, resource=recorder) as table:
        references, owner = in_context(upload, not owner_is_primary)
        in_threads(lambda: in_context(drop, dropper_has_context and owner_is_primary))
        table.reclaim()
        assert recorder.freed_under == [owner]


def test_a_release_leaves_a_thread_without_a_context_so(emulator):
    def drop():
        references.clear()
        assert len(table) == 0
        return emulator.driver._thread.contexts

    with MemoTable(backend=emulator) as table:
        table.shared((references := [np.ones(4)])[0])
        assert in_threads(drop) == [[]]
        assert allocated(emulator) == 0


def test_each_context_has_its_own_entry(table, controls, context):
    x = random(2 * MiB)
    outer = table.shared(x)
    with controls.use_context(context):
        assert x not in table
        inner = pointer(table.shared(x))
        assert np.array_equal(raw_values(inner, x), x)
    assert pointer(table.shared(x)) == pointer(outer) != inner
    assert len(table) == 2
    table.discard(x)
    assert len(table) == 0


def test_a_new_context_with_an_old_ones_handle_and_pointers_starts_afresh(table, controls):
    x, y = random(4 * KiB), random(4 * KiB, seed=1)
    table.backend.driver.context_id()
    old = controls.create_context()
    with controls.use_context(old):
        stale = table.shared(x)
    controls.destroy_context(old)
    new = controls.create_context()
    try:
        with controls.use_context(new):
            assert x not in table
            fresh = table.shared(y)
            if table.backend.name == "emulated":
                assert (new.handle, pointer(fresh)) == (old.handle, pointer(stale))
            del stale, x
            assert len(table) == 1
            assert np.array_equal(raw_values(pointer(fresh), y), y)
            assert table.backend.driver.allocation_size(pointer(fresh)) is not None
    finally:
        controls.destroy_context(new)
    assert (len(table), table.stats().device_bytes) == (0, 0)


def test_the_daemon_keeps_out_of_users_contexts(emulator):
    context = emulator.create_context()
    with MemoTable(backend=emulator) as table:
        x, y, z = np.ones(4), np.ones(8), np.ones(0)
        table.shared(y)
        with emulator.use_context(context):
            table.shared(x)
        del x, y
        eventually(lambda: allocated(emulator) == 32)
        with no_daemon():
            assert allocated(emulator) == 32
        table.shared(z)  # the next call, from any context
        assert allocated(emulator) == 0


@pytest.mark.parametrize("upstream", [DriverResource, PoolResource])
@pytest.mark.parametrize("reset", [False, True], ids=["destroyed", "reset"])
def test_a_dead_contexts_blocks_are_all_accounted_for(emulator, upstream, reset):
    resource = TrackingResource(upstream(emulator))
    scope = emulator.use_device(0) if reset else emulator.use_context(emulator.create_context())
    with MemoTable(backend=emulator, resource=resource) as table, no_daemon():
        x, stream = random(2 * MiB), None
        with scope as context:
            stream = emulator.create_stream()
            held = [table.shared(x), table.asarray(x), table.shared(x[1:], stream=stream.ptr)]
            table.shared(np.ones(4), stream=stream.ptr)
        emulator.destroy_context(context)
        assert len(table) == 0
        del held
        assert table.reclaim().retained_bytes == resource.current_bytes == allocated(emulator) == 0
        same(table.shared(x), x)


def test_each_device_has_its_own_entries_limit_and_counters(emulator):
    x, y = random(4 * KiB), random(4 * KiB, seed=1)
    with MemoTable(backend=emulator, limit=4 * KiB) as table:
        on_first = table.shared(x)
        with emulator.use_device(1):
            table.shared(x)
            same(table.shared(y), y)
            moved = table.asarray(on_first)
        same(moved, x)
        assert [table.stats(n).evictions for n in (0, 1, None)] == [0, 1, 1]
        assert (allocated(emulator, 0), allocated(emulator, 1)) == (4 * KiB, 8 * KiB)
        del y, moved
        eventually(lambda: allocated(emulator, 1) == 0)


def test_a_stream_of_another_context_is_refused(emulator):
    stream = emulator.create_stream()
    with MemoTable(backend=emulator) as table, emulator.use_device(1):
        with pytest.raises(ValueError, match="not current"):
            table.shared(np.ones(4), stream=stream)
        assert len(table) == 0


def test_a_copy_that_takes_a_kernel_is_refused_in_a_users_context(backend, controls, context):
    x = np.arange(8)
    with controls.use_context(context):
        own = backend.driver.context_id()
        d, other = memotable.upload(x), memotable.upload(-x)
        with pytest.raises(memotable.UnsupportedArrayError, match="primary context"):
            memotable.download(d[::2])
        assert np.array_equal(memotable.download(memotable.upload(d, other)), x)
        assert backend.driver.context_id() == own
        del d, other
        memotable.reclaim()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_does_not_leave_the_context_for_another_thread():
    code = """
        import os, threading
        from memotable.testing import EmulatedBackend

        def stay():
            with context:
                inside.set(), forked.wait()

        context = EmulatedBackend().current()
        pops, inside, forked = [], threading.Event(), threading.Event()
        context.driver.pop = lambda: pops.append(None)
        threading.Thread(target=stay).start(), inside.wait()
        if not (child := os.fork()):
            os._exit(len(pops))
        forked.set()
        print(os.waitpid(child, 0)[1])
    """
    assert run_python(code).stdout == "0\n"
