"""Which path a copy takes, what it waits for, and what the rings cost, as on 16 cores."""

import contextlib
import signal
import threading
import warnings

import numpy as np
import pytest
from lifetimes import in_threads
from support import MiB, host, random, run_python, same
from transfer_support import break_call

import memotable
from memotable import download, upload
from memotable._native import loader, tuning
from memotable.copy.staging import plain, stager
from memotable.host.image import Image
from memotable.host.memory import address_range

native = pytest.mark.native
SMALL, LARGE = 8 * MiB, 32 * MiB  # The sizes of the rings.


@pytest.fixture(autouse=True)
def many_cores(monkeypatch):
    monkeypatch.setattr(tuning, "usable_cores", lambda: 16)


@pytest.fixture
def no_plain_path(monkeypatch):
    for name in "send", "fetch", "digest_device":
        monkeypatch.setattr(plain, name, lambda *_: pytest.fail("a copy took the plain path"))


@native
@pytest.mark.parametrize("validate", ["auto", "digest", "paranoid"])
@pytest.mark.parametrize("dtype", [None, "f8", "i1"])
def test_the_engine_serves_large_strided_swapped_and_cast_arrays(
    table, no_plain_path, dtype, validate
):
    x = random(80 * MiB, ">i4").reshape(1024, -1)[:, ::2]
    for _ in range(2):
        d = table.shared(x, dtype=dtype, validate=validate)
    assert table.stats().hits == 1
    out = np.zeros(d.shape[::-1], d.dtype).T
    assert np.array_equal(download(d, out), x)


@pytest.mark.parametrize("dtype", ["f2", "?", "c8"])
def test_casts_that_only_numpy_can_do(table, dtype):
    x = random(9 * MiB, "f4") - 50
    assert np.array_equal(host(table.asarray(x, dtype)), x.astype(dtype))


@pytest.mark.parametrize("how", ["asarray", "shared"])
@pytest.mark.parametrize("first", [None, "f4"])
@pytest.mark.parametrize("count", [10, 1_000_000])
def test_a_cast_that_is_cached_still_raises_when_asked_to(table, count, first, how):
    x, call = np.ones(count), getattr(table, how)
    x[count // 2] = 1e300
    with np.errstate(over="ignore"):
        call(x, dtype=first), call(x, dtype="f4")
    assert table.stats().hits == 1
    with np.errstate(over="raise"), pytest.raises(FloatingPointError):
        call(x, dtype="f4")


@pytest.mark.parametrize("count", [10, 1_000_000])
def test_a_cast_warns_or_raises_as_numpy_would(table, count):
    x = np.ones(count)
    x[count // 2] = 1e300
    with pytest.warns(RuntimeWarning, match="overflow encountered in cast"):
        assert host(table.asarray(x.copy(), "f4"))[count // 2] == np.inf
    with np.errstate(over="raise"), pytest.raises(FloatingPointError):
        table.asarray(x.copy(), "f4")
    with np.errstate(over="ignore"), warnings.catch_warnings(action="error"):
        table.asarray(x.copy(), "f4")


def test_an_element_that_is_too_large_to_hash_in_a_ring(emulator):
    x = random(45 * MiB).view(f"V{9 * MiB}")[::4]
    with memotable.MemoTable(backend=emulator, validate="paranoid") as table:
        assert [table.shared(x).tobytes() == x.tobytes() for _ in range(2)] == [True, True]
    assert emulator.driver.ring_bytes() <= LARGE


def test_digests_work_if_xxhash_exports_nothing():
    done = run_python("""
        import numpy as np, memotable
        from memotable._native import loader
        loader.hash_functions = lambda: None
        table, x = memotable.MemoTable(validate="paranoid"), np.arange(5_000_000)
        for _ in range(3):
            x[77] += 1
            table.shared(x)
            assert np.array_equal(memotable.download(table.shared(x)), x)
        assert table.stats().hits == 3
    """)
    assert done.returncode == 0, done.stderr


def test_hash_functions_that_disagree_with_xxhash_are_not_used(monkeypatch):
    monkeypatch.setattr("xxhash.xxh3_128_intdigest", lambda data: 0)
    assert loader.hash_functions.__wrapped__() is None


@native
def test_rings_are_made_only_as_needed(emulator):
    sizes = []
    for nbytes in MiB // 16, 2 * MiB, 3 * MiB, 50 * MiB, 50 * MiB, 2 * MiB:
        host(upload(random(nbytes), backend=emulator))
        sizes.append(emulator.driver.ring_bytes() // MiB)
    assert sizes == [0, 8, 8, 40, 40, 40]


@native
def test_copies_go_on_while_held_streams_have_every_ring(emulator):
    x, y = random(9 * MiB), random(2 * MiB)
    with contextlib.ExitStack() as holds:
        late = []
        for a in [y] * 4 + [x] * 3:
            holds.enter_context(emulator.hold(stream := emulator.create_stream()))
            late.append((upload(a, stream=stream), a))
        assert emulator.driver.ring_bytes() == 128 * MiB
        assert np.array_equal(download(upload(x[::-2], backend=emulator)), x[::-2])
        assert emulator.driver.ring_bytes() == 128 * MiB
    for d, a in late:
        same(d, a)


@native
def test_an_upload_that_fits_a_ring_does_not_wait_for_its_stream(controls):
    x, stream = random(30 * MiB), controls.create_stream()
    values, out = x.copy(), upload(0 * x)
    host(out)
    memotable.reclaim()  # An unpin that is left over from another test would wait for the hold.
    with controls.hold(stream):
        upload(x, out, stream=stream)
        x[:] = 0
    assert np.array_equal(host(out), values)


@native
def test_the_rings_of_a_destroyed_context_are_let_go(emulator):
    x = random(2 * MiB)
    for _ in range(3):
        with emulator.use_context(context := emulator.create_context()):
            same(upload(x, backend=emulator), x)
            assert emulator.driver.ring_bytes() == SMALL
        emulator.destroy_context(context)


@native
@pytest.mark.parametrize("call", ["copy_to_device", "copy_to_host", "record", "event_done"])
def test_a_failed_copy_leaves_its_ring_usable(emulator, monkeypatch, call):
    x = random(40 * MiB)
    with monkeypatch.context() as patch:
        break_call(patch, emulator, call, after=2)
        with pytest.raises(memotable.BackendError, match="out of order"):
            download(upload(x, backend=emulator))
    same(upload(x, stream=emulator.create_stream()), x)
    assert emulator.driver.ring_bytes() == LARGE


@native
@pytest.mark.cuda
def test_the_drivers_result_code_becomes_an_error(backend):
    x, context = random(2 * MiB), backend.current()
    with pytest.raises(memotable.BackendError, match="staged copy failed with CUDA_ERROR_INVALID"):
        stager.fetch(context, Image.of_bytes(*address_range(x)), 0, context.stream)
    assert np.array_equal(download(upload(x)), x)


@pytest.mark.parametrize("nbytes", [4096, 2 * MiB, 40 * MiB])
@pytest.mark.parametrize("step", [1, 2])
def test_copies_leave_a_capture_on_another_stream_intact(emulator, nbytes, step):
    x, stream = random(step * nbytes)[::step], emulator.create_stream()
    out = np.zeros(step * x.size, x.dtype)[::step]
    with emulator.capture(emulator.create_stream()):
        download(upload(x, stream=stream), out, stream=stream)
        new = download(upload(x, stream=stream), stream=stream)
    assert np.array_equal(out, x)
    assert np.array_equal(new, x)


def test_many_threads_copy_at_once(backend):
    def job(seed):
        x, stream = random((3 + 2 * seed) * MiB, seed=seed), backend.create_stream()
        trips = (download(upload(x, stream=stream), stream=stream) for _ in range(5))
        return all(np.array_equal(result, x) for result in trips)

    assert in_threads(*[lambda seed=seed: job(seed) for seed in range(9)]) == [True] * 9


def test_no_python_thread_is_started_for_a_copy_or_a_digest(table):
    table.shared(random(8))
    before, x = set(threading.enumerate()), random(40 * MiB)[::2]
    for _ in range(2):
        download(table.shared(x, validate="digest"))
    assert set(threading.enumerate()) <= before


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")
def test_interrupts_at_any_moment_lose_no_ring():
    done = run_python("""
        import random, signal
        import numpy as np
        import memotable

        def interrupt(*_):
            if armed:
                raise KeyboardInterrupt

        x = np.arange(2**17)[::-1]
        d, out, armed, interrupts = memotable.upload(x), x.copy()[::-1], False, 0
        signal.signal(signal.SIGALRM, interrupt)
        while interrupts < 1500:
            try:
                armed = True
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 1e-3))
                for _ in range(5):  # A finalizer can swallow the interrupt.
                    memotable.download(memotable.upload(x, d), out)
                armed = False
            except KeyboardInterrupt:
                armed, interrupts = False, interrupts + 1
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert np.array_equal(memotable.download(memotable.upload(x, d)), x)
        assert memotable.default_table().backend.driver.ring_bytes() <= 40 << 20
    """)
    assert done.returncode == 0, done.stderr


def test_a_finalizer_at_exit_may_copy():
    done = run_python("""
        import gc, os
        import numpy as np
        import memotable
        from memotable.testing import EmulatedBackend

        class Late:
            def __del__(self, download=memotable.download, write=os.write):
                write(1, b"%d" % download(self.d)[-1])

        gc.disable()
        late = Late()
        late.d, late.me = memotable.upload(np.full(2**21, 7), backend=EmulatedBackend()), late
        del late
    """)
    assert (done.returncode, done.stdout) == (0, "7"), done.stderr


def test_without_the_engine_copies_work_and_doctor_says_so():
    code = """
        import sys
        sys.modules["memotable._native.engine"] = None
        sys.modules.update(dict.fromkeys(["torch", "jax", "numba"]))  # They are slow to import.
        import numpy as np, memotable.run.commands
        x = np.arange(3_000_000)[::-1]
        assert np.array_equal(memotable.download(memotable.shared(x)), x)
        memotable.run.commands.main(["doctor"])
    """
    for setting, cause in ("0", "MEMOTABLE_NATIVE=0"), ("", "it was not built"):
        done = run_python(code, MEMOTABLE_NATIVE=setting)
        assert f"copy engine             unavailable: {cause}" in done.stdout, done.stderr
