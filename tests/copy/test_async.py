import asyncio
import contextlib
import gc
import pickle
import queue
import threading
import weakref

import numpy as np
import pytest
from support import KiB, MiB, eventually, host, random, run_python
from transfer_support import break_call, is_pinned, pinned_copy

import memotable
from memotable import download_async, upload, upload_async
from memotable.concurrency.reaper import reaper
from memotable.copy.staging import pending
from memotable.copy.staging.pins import pins_of
from memotable.testing import EmulatedBackend

SOURCES = {
    "small": lambda: random(4 * KiB),
    "large": lambda: random(3 * MiB),
    "strided": lambda: random(6 * MiB)[::2],
    "pinned": lambda: pinned_copy(random(3 * MiB)),
}


@pytest.fixture
def stream(controls):
    memotable.reclaim()  # an unlock left over from another test would wait for the hold
    return controls.create_stream()


@pytest.mark.parametrize("kind", SOURCES)
def test_a_dropped_source_lives_until_its_bytes_have_arrived(backend, controls, stream, kind):
    a = SOURCES[kind]()
    values, alive, start = a.copy(), weakref.ref(a), a.ctypes.data
    out = upload(0 * values)
    host(out)
    with controls.hold(stream):
        transfer = upload_async(a, out, stream=stream)
        assert not transfer.done()
        assert (transfer.array is out, repr(transfer)) == (True, "<Transfer in flight>")
        del a, transfer
        gc.collect()
        assert alive() is not None
        assert (backend.driver.pinned_span(start) is not None) == (kind in ("large", "pinned"))
    eventually(lambda: alive() is None and backend.driver.pinned_span(start) is None)
    assert np.array_equal(host(out), values)


@pytest.mark.parametrize("kind", SOURCES)
def test_a_download_keeps_both_sides(backend, controls, stream, kind):
    out = SOURCES[kind]()
    values = out + 1
    d = upload(values)
    host(d)
    alive = weakref.ref(d)
    with controls.hold(stream):
        transfer = download_async(d, out, stream=stream)
        del d
        assert not transfer.done()
        assert np.array_equal(out, values - 1)
        assert alive() is not None
    assert transfer.wait() is out
    assert np.array_equal(out, values)
    assert (transfer.done(), repr(transfer)) == (True, "<Transfer done>")
    assert is_pinned(backend, out) == (kind == "pinned")
    eventually(lambda: alive() is None)


@pytest.mark.parametrize("kind", SOURCES)
def test_no_collection_is_needed_for_either_side_to_go(backend, kind):
    gc.disable()
    try:
        a, out = SOURCES[kind](), SOURCES[kind]()
        d = upload_async(a).wait()
        download_async(d, out).add_done_callback(id)
        sides = list(map(weakref.ref, (a, d, out)))
        del a, d, out
        eventually(lambda: all(side() is None for side in sides))
    finally:
        gc.enable()


def test_callbacks_run_on_an_ordinary_thread_and_may_call_memotable(controls, stream, caplog):
    a, seen = random(KiB), queue.SimpleQueue()

    def callback(transfer):
        seen.put((threading.current_thread().name, memotable.download(transfer.wait())))

    with controls.hold(stream):
        transfer = upload_async(a, stream=stream)
        transfer.add_done_callback(lambda _: 1 / 0)
        transfer.add_done_callback(callback)
        assert seen.empty()
    thread, values = seen.get(timeout=10)
    assert thread.startswith("memotable-callbacks")
    assert np.array_equal(values, a)
    assert "ZeroDivisionError" in caplog.text
    transfer.add_done_callback(callback)
    assert seen.get_nowait()[0] == threading.current_thread().name
    with pytest.raises(TypeError, match="callable"):
        transfer.add_done_callback(None)
    with pytest.raises(TypeError, match="pickled"):
        pickle.dumps(transfer)


# The signal handler stands for a finalizer too. It runs at each point of an executor's `submit`.
ENDING_INSIDE_AN_EXECUTOR = """
    import concurrent.futures, faulthandler, itertools, threading
    import numpy as np
    import memotable
    from lifetimes import no_daemon
    from signals import Striker
    from memotable.testing import EmulatedBackend

    faulthandler.dump_traceback_later(20, exit=True)
    emulator, called = EmulatedBackend(), threading.Semaphore(0)
    stream, executor = emulator.create_stream(), concurrent.futures.ThreadPoolExecutor(1)
    executor.submit(int).result()
    with no_daemon():
        for point in range(12):
            with emulator.hold(stream):
                transfer = memotable.upload_async(np.ones(4), stream=stream)
                transfer.add_done_callback(lambda _: called.release())
            passed = itertools.count()
            visit = lambda _: next(passed) == point and not transfer.done()
            Striker(visit).run(lambda: executor.submit(int))
            called.acquire()
"""


def test_a_copy_may_end_while_the_program_is_inside_an_executor():
    done = run_python(ENDING_INSIDE_AN_EXECUTOR)
    assert (done.returncode, done.stderr) == (0, "")


def test_callbacks_of_copies_that_have_ended_run_before_the_process_exits():
    done = run_python("""
        import sys, threading
        import numpy as np
        import memotable
        from memotable.testing import EmulatedBackend

        emulator = EmulatedBackend()
        with emulator.hold(stream := emulator.create_stream()):
            transfer = memotable.upload_async(np.ones(4), stream=stream)
            transfer.add_done_callback(sys.exit)
            transfer.add_done_callback(lambda _: threading.main_thread().join())
            transfer.add_done_callback(lambda _: print(sum(range(1 << 22)) > 0))
        transfer.wait()
    """)
    assert (done.returncode, done.stdout, done.stderr) == (0, "True\n", "")


def test_the_first_callback_may_come_from_an_exit_handler():
    done = run_python("""
        import atexit
        import numpy as np
        import memotable
        from lifetimes import no_daemon
        from memotable.testing import EmulatedBackend

        emulator = EmulatedBackend()

        @atexit.register
        def upload():
            with no_daemon():
                with emulator.hold(stream := emulator.create_stream()):
                    transfer = memotable.upload_async(np.ones(4), stream=stream)
                    transfer.add_done_callback(lambda _: print(sum(x for x in range(1 << 22)) > 0))
                transfer.wait()
    """)
    assert (done.returncode, done.stdout, done.stderr) == (0, "True\n", "")


def test_a_download_that_cannot_use_its_pinned_buffer_is_right(emulator, monkeypatch):
    a = random(4 * KiB)
    d, out = upload(a, backend=emulator), np.zeros(2 * a.size, a.dtype)[::2]
    monkeypatch.setattr(pins_of(emulator), "borrow", lambda span: None)  # Its lock is busy.
    assert np.array_equal(download_async(d, out).wait(), a)


def test_await_blocks_neither_the_loop_nor_behind_a_callback(controls, stream):
    a, awaited = random(KiB), threading.Event()

    async def main():
        with controls.hold(stream):
            transfer = upload_async(a, stream=stream)
            transfer.add_done_callback(lambda _: awaited.wait())
            given_up, task = (asyncio.ensure_future(transfer) for _ in range(2))
            await asyncio.sleep(0)
            given_up.cancel()
            assert not task.done()
        return await download_async(await asyncio.wait_for(task, 10))

    try:
        assert np.array_equal(asyncio.run(main()), a)
    finally:
        awaited.set()


async def awaited(transfer):
    return await transfer


def test_await_in_a_context_of_the_users(emulator):
    a = random(2 * MiB)
    with emulator.use_context(emulator.create_context()):
        d = asyncio.run(awaited(upload_async(a, backend=emulator)))
        assert np.array_equal(asyncio.run(awaited(download_async(d))), a)


def test_a_failed_copy_raises_and_its_memory_is_kept(emulator, monkeypatch):
    monkeypatch.setattr(pending, "leaked", [])
    a, stream, seen = random(2 * MiB), emulator.create_stream(), queue.SimpleQueue()
    alive = weakref.ref(a)
    with emulator.hold(stream):
        transfer = upload_async(a, stream=stream)
        transfer.add_done_callback(seen.put)
        del a
        with monkeypatch.context() as patch:
            break_call(patch, emulator, "event_done")
            assert seen.get(timeout=10) is transfer
        for finish in (transfer.wait, lambda: asyncio.run(awaited(transfer))):
            with pytest.raises(memotable.BackendError, match=r"copy failed: .*out of order"):
                finish()
        assert (transfer.done(), repr(transfer)) == (True, "<Transfer failed>")
        assert is_pinned(emulator, alive())
    pending.leaked[0][1].release()


def test_a_copy_whose_context_is_destroyed_fails_and_lets_go(emulator):
    a, context = random(2 * MiB), emulator.create_context()
    alive = weakref.ref(a)
    with emulator.use_context(context):
        stream = emulator.create_stream()
        hold = emulator.hold(stream)
        hold.__enter__()
        transfer = upload_async(a, stream=stream)
    emulator.destroy_context(context)
    del a
    with pytest.raises(memotable.BackendError, match="context was destroyed"):
        transfer.wait()
    assert alive() is None
    assert pins_of(emulator).nbytes == 0


@pytest.mark.native
def test_an_upload_to_an_idle_stream_neither_pins_nor_takes_a_temporary(emulator, monkeypatch):
    a = random(5 * MiB)
    out = upload(0 * a, backend=emulator)
    for name in "copy_on_device", "unpin":
        monkeypatch.setattr(emulator.driver, name, pytest.fail)
    monkeypatch.setattr(pins_of(emulator), "acquire", pytest.fail)
    assert np.array_equal(upload_async(a, out).wait(), a)


def test_memory_that_cannot_be_locked_is_staged(emulator, monkeypatch):
    break_call(monkeypatch, emulator, "pin")
    a = random(5 * MiB)
    assert np.array_equal(download_async(upload_async(a, backend=emulator).wait()).wait(), a)


def test_an_upload_needs_no_room_for_a_second_copy():
    small, a = EmulatedBackend(memory="3MiB"), random(4 * MiB)[::2]
    assert np.array_equal(upload_async(a, backend=small).wait(), a)
    assert small.errors == []


def test_an_allocation_waits_for_dropped_transfers_before_it_fails():
    small, a = EmulatedBackend(memory="3MiB"), random(2 * MiB)
    stream, wait = small.create_stream(), small.driver.synchronize_event
    with contextlib.ExitStack() as held:
        held.enter_context(small.hold(stream))
        small.driver.synchronize_event = lambda event: (held.close(), wait(event))
        upload_async(a, stream=stream)
        assert np.array_equal(upload(a, backend=small), a)
    assert small.errors == []


def test_transfers_reuse_their_events(emulator, monkeypatch):
    a, create, made = random(KiB), emulator.driver.create_event, []
    monkeypatch.setattr(emulator.driver, "create_event", lambda: made.append(1) or create())
    for _ in range(100):
        upload_async(a, backend=emulator).wait()
        reaper.drain()
    assert len(made) < 10


def test_many_threads_wait_for_the_same_copies(backend):
    a, wrong = random(2 * MiB), []
    d = upload(a)
    transfers = [download_async(d, np.zeros(2 * len(a), a.dtype)[::2]) for _ in range(8)]

    def wait():
        wrong.extend(t for t in transfers if not np.array_equal(t.wait(), a))

    threads = [threading.Thread(target=wait) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert wrong == []
    eventually(lambda: not backend.pending_copies)


def test_fork_and_exit_with_a_copy_in_flight():
    result = run_python(
        """
        import gc, os, warnings, numpy as np, memotable
        warnings.simplefilter("ignore", DeprecationWarning)
        backend = memotable.default_table().backend
        a, stream = np.ones(1 << 20), backend.create_stream()
        with backend.hold(stream):
            with memotable.pinned(np.ones(100)):
                transfer = memotable.upload_async(a, stream=stream)
                child = os.fork()
            if not child:
                try:
                    transfer.wait()
                except memotable.BackendError:
                    del a, transfer
                    gc.collect()
                    os._exit(len(backend.errors))
                os._exit(9)
        assert os.waitpid(child, 0)[1] == 0 and transfer.wait().all()
        hold = backend.hold(stream)
        hold.__enter__()
        memotable.download_async(transfer.array, a, stream=stream)
        """,
        MEMOTABLE_BACKEND="emulated",
    )
    assert (result.returncode, result.stderr) == (0, "")
