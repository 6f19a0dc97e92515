"""Chunks that are large enough for the engine's threads to copy them while `fn` runs."""

import contextlib
import shutil
import subprocess
import threading

import numpy as np
import pytest
from support import MiB, eventually, random, run_python
from transfer_support import break_call, reclaim

import memotable
from memotable import map_chunks
from memotable._native import loader
from memotable.resources import DriverResource, TrackingResource

# The emulator's own operations are Python code. With no stream held, these do the same in C.
OPERATIONS_IN_C = """
#include <string.h>
int copy(void *to, const void *from, size_t nbytes) { return memcpy(to, from, nbytes), 0; }
int succeed(void) { return 0; }
"""

COLLECTING = """
import ctypes, gc, sys, threading
import numpy as np
import memotable
from memotable.cuda.backends import get_backend

if sys.argv[1:]:
    library, names = ctypes.CDLL(sys.argv[1]), ["copy"] * 2 + ["succeed"] * 6
    table = tuple(ctypes.cast(library[name], ctypes.c_void_p).value for name in names)
    get_backend().driver.engine_table = lambda events: (table, tuple(map(id, events)))

lock, finalized, stuck = threading.RLock(), [], set()

class Garbage:
    def __init__(self):
        self.cycle = self

    def __del__(self):
        if lock.acquire(blocking=False):
            finalized.append(None)
            lock.release()
        else:
            stuck.add(threading.get_ident())

def litter(phase, info):
    if phase == "stop":
        Garbage()

a = np.arange(1 << 20)
gc.callbacks.append(litter)
gc.set_threshold(1)
with lock:
    results = [memotable.map_chunks(lambda d: d + 1, a, chunk=size) for size in ("1MiB", "99KiB")]
gc.callbacks.clear()
assert all(np.array_equal(result, a + 1) for result in results)
assert finalized
# No call waits for a collection on the reaper's thread.
assert stuck <= {t.ident for t in threading.enumerate() if t.name == "memotable-reaper"}
"""


def test_no_finalizer_runs_on_a_thread_that_the_call_waits_for(backend, tmp_path):
    arguments = []
    if backend.name == "emulated" and not loader.why_unavailable():
        if not shutil.which("cc"):
            pytest.skip("needs a C compiler")
        arguments.append(str(tmp_path / "operations.so"))
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", *arguments]
        subprocess.run(command, input=OPERATIONS_IN_C, text=True, check=True)
    done = run_python(COLLECTING, *arguments)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("streams", [1, 2, 3, 9])
def test_strided_and_swapped_chunks(backend, streams):
    a = random(12 * MiB).astype(">i4")[::2]
    out = np.zeros(2 * len(a), ">i4")[::-2]
    map_chunks(lambda d: d + 1, a, out, chunk="1MiB", streams=streams)
    assert np.array_equal(out, a + 1)


def test_more_results_than_there_are_rings(backend):
    a = random(3 * MiB)
    results = map_chunks(lambda d: [d + i for i in range(9)], a, chunk="1MiB", collect=True)
    assert np.array_equal(np.concatenate(results, axis=1), a + np.arange(9)[:, None])


def test_without_a_free_ring_the_caller_copies(emulator, monkeypatch):
    monkeypatch.setattr(emulator.driver, "ring", lambda index: None)
    a = random(4 * MiB)
    assert np.array_equal(map_chunks(lambda d: d + 1, a, chunk="1MiB", backend=emulator), a + 1)


@pytest.mark.native
def test_a_download_goes_on_while_fn_blocks(emulator):
    a, copy = random(2 * MiB), emulator.driver.copy_to_host
    out, half, turns, in_fn, met = 0 * a, len(a) // 2, iter(range(2)), threading.Event(), []

    def fn(d):
        if next(turns):
            in_fn.set()
            eventually(lambda: np.array_equal(out[:half], a[:half]))

    emulator.driver.copy_to_host = lambda *args: (met.append(in_fn.wait(10)), copy(*args))
    map_chunks(fn, a, out, chunk=half, backend=emulator)
    assert set(met) == {True}


@pytest.mark.native
def test_downloads_that_wait_for_fns_work_leave_rings_for_uploads(emulator):
    a, turns, threads, copy = random(4 * MiB), iter(range(4)), set(), emulator.driver.copy_to_device

    def fn(d):
        turn = next(turns)
        if turn == 0:
            held.enter_context(emulator.hold(None))
        elif turn == 3:
            held.close()
        return [d] * 9

    emulator.driver.copy_to_device = lambda *args: (threads.add(threading.get_ident()), copy(*args))
    with contextlib.ExitStack() as held:
        map_chunks(fn, a, chunk="1MiB", streams=9, collect=True, backend=emulator)
    assert threads
    assert threading.get_ident() not in threads


@pytest.mark.parametrize("call", ["copy_to_device", "copy_to_host"])
def test_a_failed_copy_raises_and_leaks_nothing(emulator, monkeypatch, call):
    tracked = TrackingResource(DriverResource(emulator))
    break_call(monkeypatch, emulator, call, after=2)
    with pytest.raises(memotable.BackendError, match="out of order"):
        map_chunks(lambda d: d + 1, random(6 * MiB), chunk="1MiB", resource=tracked)
    reclaim(emulator)
    assert tracked.current_bytes == 0


@pytest.mark.native
def test_an_error_from_fn_waits_for_the_copy_that_is_running(emulator):
    tracked, copy = TrackingResource(DriverResource(emulator)), emulator.driver.copy_to_host
    turns, begun, left, seen = iter(range(2)), threading.Event(), threading.Event(), []

    def slow_copy(*args):
        if not begun.is_set():
            begun.set()
            seen.append(left.wait(0.2))  # It is set only if the call fails to wait.
        copy(*args)

    def fn(d):
        if next(turns):
            raise KeyError(begun.wait(10))

    emulator.driver.copy_to_host = slow_copy
    with pytest.raises(KeyError, match="True") as caught:
        map_chunks(fn, random(2 * MiB), chunk="1MiB", resource=tracked)
    left.set()
    assert seen == [False], caught
