"""memotable never joins or breaks a CUDA graph capture."""

import numpy as np
import pytest
from lifetimes import Recorder, allocated, in_threads, no_gc
from support import PER_THREAD, MiB, eventually, random, same

import memotable
from memotable import MemoTable
from memotable.api import store_of
from memotable.cuda.emulator.framework import EmulatedStream
from memotable.resources import DriverResource, PoolResource


def test_another_thread_may_use_a_table_during_a_capture(emulator):
    class Plain:
        idle_bytes = 0

        def allocate(self, nbytes, stream):
            return emulator.driver.malloc(nbytes)

        def deallocate(self, ptr, nbytes, stream):
            emulator.driver.free(ptr)

        def trim(self):
            return 0

    def work():
        for x in (np.ones(4), random(3 * MiB)):
            same(table.shared(x), x)
            x[0] = 0
            same(table.asarray(x), x)

    with MemoTable(backend=emulator, resource=Plain()) as table:
        with emulator.capture(emulator.create_stream()):
            in_threads(work)
        assert table.stats().refreshes == 2


def test_a_call_on_a_capturing_stream_is_an_error_that_spares_the_capture(emulator):
    cached, stream = np.ones(4), emulator.create_stream()
    with MemoTable(backend=emulator) as table:
        table.shared(cached)
        with emulator.capture(stream):
            for method in (table.asarray, table.shared, table.lookup, table.buffer):
                for x in (cached, np.ones(5)):
                    with pytest.raises(memotable.MemoTableError, match="capturing"):
                        method(x)
        assert (len(table), table.stats().hits) == (1, 0)


def test_the_legacy_stream_is_refused_while_a_blocking_stream_captures(emulator):
    capture = emulator.capture(EmulatedStream(emulator.framework, PER_THREAD))
    with capture, pytest.raises(memotable.MemoTableError, match="capturing"):
        memotable.upload(np.ones(4), stream=0, backend=emulator)


@pytest.mark.parametrize("resource", [PoolResource, DriverResource])
def test_a_release_during_a_capture_spares_it(emulator, resource):
    stream = emulator.create_stream()
    with MemoTable(backend=emulator, resource=resource(emulator)) as table:
        x, y = np.ones(4), np.ones(8)
        table.shared(x, stream=stream)
        table.shared(y)
        with emulator.capture(stream):
            del x, y
            eventually(lambda: allocated(emulator) == 32)
            assert "32 B waits for a held or capturing stream" in str(table.reclaim())
        eventually(lambda: allocated(emulator) == 0)


@pytest.mark.cuda
@pytest.mark.parametrize("resource", [PoolResource, DriverResource])
def test_a_graph_is_captured_and_replayed_while_cached_arrays_are_collected(backend, resource):
    cupy, recorder = backend.xp, Recorder(resource(backend), backend)
    stream, counter = cupy.cuda.Stream(non_blocking=True), cupy.zeros(4)
    counter += 1  # loads the kernel
    with MemoTable(backend=backend, resource=recorder) as table, no_gc():
        x, y, kept = np.ones(4), np.ones(8), np.ones(16)
        table.shared(x, stream=stream), table.shared(y), table.shared(kept)
        backend.driver.synchronize_context()
        with stream:
            stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
            try:
                counter += 1
                del x, y
                eventually(lambda: len(recorder.live) == 2)
                assert len(table) == 1
                with pytest.raises(memotable.MemoTableError, match="capturing"):
                    table.shared(kept)
                counter += 1
            finally:
                graph = stream.end_capture()
            graph.launch(stream)
            graph.launch(stream)
        same(counter, np.full(4, 5.0))
        eventually(lambda: len(recorder.live) == 1)


@pytest.mark.parametrize("per_thread", [False, True])
def test_a_capture_on_a_borrowed_stream_is_spared_too(emulator, per_thread):
    stream = emulator.create_stream()
    handle = PER_THREAD if per_thread else stream.ptr
    capture = emulator.capture(EmulatedStream(emulator.framework, handle))
    with capture, pytest.raises(memotable.MemoTableError, match="capturing"):
        memotable.upload(np.ones(4), stream=handle, backend=emulator)


@pytest.mark.cuda
@pytest.mark.parametrize("per_thread", [False, True])
def test_a_real_capture_on_a_borrowed_stream_is_spared(table, per_thread):
    cupy, x = table.xp, np.ones(4)
    stream = cupy.cuda.Stream.ptds if per_thread else cupy.cuda.Stream(non_blocking=True)
    counter = table.asarray(x)
    counter += 1  # This loads the kernel.
    table.reclaim()
    table.backend.driver.synchronize_context()
    with stream, no_gc():
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        try:
            counter += 1
            with pytest.raises(memotable.MemoTableError, match="capturing"):
                table.shared(x, stream=None if per_thread else stream.ptr)
        finally:
            graph = stream.end_capture()
        graph.launch(stream)
    same(counter, x + 2)


@pytest.mark.parametrize("gives_way", [False, True])
def test_a_refresh_on_another_stream_spares_a_capture(emulator, gives_way):
    def work():
        for stream in emulator.create_stream(), emulator.create_stream(), None:
            x[0] += 1
            same(table.asarray(x, stream=stream), x)
        table.reclaim(evict=True)

    x = random(MiB)
    with MemoTable(backend=emulator) as table:
        store_of(table).gives_way = gives_way
        with emulator.capture(emulator.create_stream()):
            in_threads(work)
        assert table.stats().refreshes == 2
