"""A block is neither freed nor changed under work on a stream that it was handed out for."""

import weakref

import numpy as np
import pytest
from lifetimes import Recorder, allocated, in_threads, no_gc, read_later
from support import PER_THREAD, KiB, MiB, eventually, pointer, random, same

import memotable
from memotable import MemoTable
from memotable.api import store_of
from memotable.resources import PoolResource


@pytest.fixture
def recorder(backend):
    with no_gc():  # others' garbage may wait for the device when it goes
        yield Recorder(PoolResource(backend), backend)


@pytest.fixture
def recorded(recorder, backend):
    with MemoTable(backend=backend, resource=recorder) as table:
        table.shared(random(MiB)[::2])  # first uses may wait for the device
        table.reclaim()
        yield table
    table.reclaim()


def blank(x):
    d = memotable.upload(np.zeros_like(x))
    same(d, np.zeros_like(x))
    return d


@pytest.mark.parametrize("validate", ["auto", "digest"])
@pytest.mark.parametrize("nbytes", [64 * KiB, 128 * KiB, MiB, 3 * MiB, 6 * MiB])
def test_the_first_hit_does_not_wait_for_the_callers_stream(recorded, controls, nbytes, validate):
    x, stream = random(nbytes), controls.create_stream()
    with controls.hold(stream):
        recorded.asarray(x, stream=stream, validate=validate)
        d = recorded.shared(x, stream=stream, validate=validate)
    assert recorded.stats().hits == 1
    same(d, x)


def test_a_whole_refresh_of_a_watched_array_does_not_wait_for_its_stream(recorded, controls):
    x, stream = random(MiB), controls.create_stream()
    recorded.shared(x, stream=stream), recorded.shared(x, stream=stream)
    with controls.hold(stream):
        x += 1
        d = recorded.shared(x, stream=stream)
    same(d, x)


def test_a_hit_waits_for_the_upload_and_its_reader_outlasts_everything(
    recorded, recorder, controls
):
    x, a, b = random(64 * KiB), controls.create_stream(), controls.create_stream()
    expected, seen = x.copy(), blank(x)
    with controls.hold(b):
        with controls.hold(a):
            recorded.shared(x, stream=a)
            read_later(recorded.backend, b, recorded.shared(x, stream=b, validate="trust"), seen)
        del x
        assert (len(recorded), len(recorder.live)) == (0, 1)
        others = [recorded.shared(np.zeros_like(expected), stream=a) for _ in range(3)]
    same(seen, expected)
    del others
    eventually(lambda: not recorder.live)


def test_a_hit_on_a_free_stream_waits_for_an_upload_on_a_held_one(recorded, controls):
    x, a, b = random(64 * KiB), controls.create_stream(), controls.create_stream()
    with controls.hold(a):
        recorded.asarray(x, stream=a)
        copy = recorded.asarray(x, stream=b)
        assert not b.done
    same(copy, x)


@pytest.mark.parametrize("kind", ["object", "handle", "per-thread", "legacy"])
def test_a_refresh_never_overtakes_a_queued_reader(recorded, controls, kind):
    x, stream, other = random(64 * KiB), controls.create_stream(), controls.create_stream()
    on = {"object": stream, "handle": stream.ptr, "per-thread": PER_THREAD, "legacy": 0}[kind]
    expected, seen = x.copy(), blank(x)
    recorded.shared(x, stream=other)
    with controls.hold(on):
        read_later(recorded.backend, on, recorded.shared(x, stream=on), seen)
        x[:] = 0
        fresh = recorded.shared(x, stream=other)
    same(seen, expected)
    same(fresh, x)


def test_a_block_used_on_the_held_legacy_stream_is_not_freed(recorded, recorder, controls):
    x = random(64 * KiB)
    expected, seen = x.copy(), blank(x)
    recorded.shared(x)
    with controls.hold(0):
        read_later(recorded.backend, 0, recorded.shared(x, validate="trust"), seen)
        del x
        assert (len(recorded), len(recorder.live)) == (0, 1)
    eventually(lambda: not recorder.live)
    same(seen, expected)


def test_a_stream_is_kept_alive_for_its_blocks_but_not_without_bound(emulator):
    x, alive = np.ones(4), []
    with MemoTable(backend=emulator) as table:
        for _ in range(100):
            stream = emulator.create_stream()
            alive.append(weakref.ref(stream))
            table.shared(x, stream=stream)
        del stream
        assert 1 <= sum(ref() is not None for ref in alive) <= 16
    assert not any(ref() for ref in alive)


def test_an_array_that_is_out_may_be_used_again_after_a_paranoid_check(emulator):
    x, (a, b) = random(4 * KiB), (emulator.create_stream(), emulator.create_stream())
    seen = np.zeros_like(x)
    with MemoTable(backend=emulator, validate="paranoid") as table:
        d = table.shared(x, stream=a)
        table.shared(x, stream=b)
        with emulator.hold(a):
            read_later(emulator, a, d, seen)
            del d
            table.clear()
            assert allocated(emulator) == x.nbytes
    assert np.array_equal(seen, x)


def test_a_paranoid_check_waits_for_an_upload_on_a_bare_handle(emulator, monkeypatch):
    x, (a, b) = random(4 * KiB), (emulator.create_stream(), emulator.create_stream())
    hold, synchronize = emulator.hold(a), emulator.driver.synchronize_stream

    def end_the_hold_if_waited_for(stream):
        if not b.done:
            hold.__exit__(None, None, None)
        synchronize(stream)

    with MemoTable(backend=emulator, validate="paranoid") as table:
        hold.__enter__()
        table.asarray(x, stream=a.ptr)
        monkeypatch.setattr(emulator.driver, "synchronize_stream", end_the_hold_if_waited_for)
        same(table.shared(x, stream=b), x)


def test_a_bare_handle_is_not_touched_again_since_it_may_be_destroyed(emulator):
    stream = emulator.create_stream()
    with MemoTable(backend=emulator) as table:
        table.shared(np.ones(4), stream=stream.ptr)
        del stream
        assert (len(table), allocated(emulator)) == (0, 32)
        assert table.reclaim().freed_bytes == 32


@pytest.mark.parametrize("per_thread", [False, True])
def test_blocks_do_not_pile_up_behind_an_uncertain_stream(recorded, recorder, controls, per_thread):
    stream = controls.create_stream()
    on = PER_THREAD if per_thread else stream.ptr
    for n in range(20):
        same(recorded.shared(np.full(4, n), stream=on), np.full(4, n))
        assert len(recorded) == 0
    assert len(recorder.live) <= 3
    recorded.reclaim()
    assert not recorder.live


def test_another_threads_per_thread_stream_is_another_stream(emulator):
    x = random(4 * KiB)
    expected, seen = x.copy(), np.zeros_like(x)
    with MemoTable(backend=emulator) as table:
        table.shared(x)
        with emulator.hold(PER_THREAD):
            read_later(emulator, PER_THREAD, table.shared(x, stream=PER_THREAD), seen)
            x[:] = 0
            in_threads(lambda: table.shared(x, stream=PER_THREAD))
    assert np.array_equal(seen, expected)


def test_the_current_stream_and_the_stream_protocol(recorded, controls):
    class Foreign:
        def __cuda_stream__(self):
            return 0, stream.ptr

    x, stream = random(4 * KiB), controls.create_stream()
    with stream:
        first = recorded.asarray(x)
    same(first, x)
    same(recorded.asarray(x, stream=Foreign()), x)


@pytest.mark.cuda
def test_a_release_beside_a_held_stream_blocks_no_launch(table, controls):
    busy, free = controls.create_stream(), controls.create_stream()
    x, counter = random(64 * MiB), table.xp.zeros(4)
    counter += 1  # loads the kernel
    table.reclaim()
    same(table.shared(x, stream=free), x)
    device = table.backend.current().device
    released = device.released_bytes
    with no_gc(), controls.hold(busy):
        del x
        eventually(lambda: device.released_bytes >= released + 64 * MiB, seconds=5)
        with free:
            counter += 1
        free.synchronize()
    same(counter, np.full(4, 2.0))


def test_a_change_is_patched_in_place_only_if_no_array_is_out(table):
    x = random(4 * KiB)
    first = pointer(table.shared(x))
    x[0] = 0
    held = table.shared(x)
    x[1] = 0
    assert pointer(held) == first != pointer(table.shared(x))


class Foreign:
    """A stream whose real owner may destroy it while this object lives."""

    def __init__(self, handle):
        self.__cuda_stream__ = lambda: (0, handle)


def test_an_unknown_stream_object_is_not_trusted_to_keep_its_handle(emulator):
    stream = emulator.create_stream()
    with MemoTable(backend=emulator) as table:
        table.shared(np.ones(4), stream=Foreign(stream.ptr))
        del stream
        assert table.reclaim().freed_bytes == 32


@pytest.mark.cuda
@pytest.mark.parametrize("route", ["cupy", "torch", "using_resource"])
def test_an_external_stream_may_be_destroyed_before_its_blocks_go(table, monkeypatch, route):
    from cuda.bindings import driver as cu

    driver, x, touched = table.backend.driver, random(MiB), []
    driver.context_id()
    handle = driver.create_stream()
    if route == "cupy":
        d = table.shared(x, stream=table.xp.cuda.Stream.from_external(Foreign(handle)))
    elif route == "torch":
        stream = pytest.importorskip("torch").cuda.get_stream_from_external(handle, 0)
        d = table.shared(x, stream=stream)
    else:
        with memotable.using_resource(PoolResource()):
            d = memotable.upload(x, stream=handle)
    same(d, x)
    record = driver.record_unless_capturing

    def spy(event, stream):
        return touched.append(stream) or True if stream == handle else record(event, stream)

    monkeypatch.setattr(driver, "record_unless_capturing", spy)
    cu.cuStreamDestroy(handle)
    del x, d
    table.reclaim()
    assert (touched, table.backend.current().deferred) == ([], {})


@pytest.mark.cuda
def test_cupys_and_pytorchs_own_streams_are_trusted(backend):
    context, own = backend.current(), backend.create_stream()
    pooled = pytest.importorskip("torch").cuda.Stream()
    wrapped = map(backend.xp.cuda.Stream.from_external, (own, pooled))
    assert [context.resolve(s).borrowed for s in (own, pooled, *wrapped)] == [False] * 4


def test_hits_on_a_borrowed_stream_do_not_pile_up_events(emulator):
    x, stream = np.ones(4), emulator.create_stream()
    with MemoTable(backend=emulator) as table:
        for _ in range(200):
            table.asarray(x, stream=stream.ptr)
        [entry] = store_of(table).entries
        [extent] = entry.owned
        assert table.stats().hits == 199
        assert len(extent.block.fences) < 50
