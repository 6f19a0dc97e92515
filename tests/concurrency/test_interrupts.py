"""Each kind of public call is interrupted at every point where a signal can land.

A run takes minutes, so by default a sample of the points is struck. POINTS=all strikes them all,
and SEED picks the sample, the visit to each point and the error.
"""

import contextlib
import gc
import itertools
import os
import signal
import warnings
import weakref

import numpy as np
import pytest
from lifetimes import allocated, no_daemon, no_gc
from signals import Striker, Timeout, count_points, expose_returns, strikers, unraisable_errors
from soak import soak
from support import KiB, MiB, pointer, same, sample_size, why_no_cuda

import memotable
from memotable.api import store_of
from memotable.concurrency.interrupts import always, reraise_interrupt
from memotable.concurrency.locks import Rank, is_held_here, may_wait_for
from memotable.concurrency.reaper import reaper
from memotable.copy.staging.pins import pins_of
from memotable.cuda.backends import get_backend
from memotable.hook import copies
from memotable.hook.adapter import Adapter, find_array_owner
from memotable.hook.naming import UploadListener
from memotable.hook.state import HookState
from memotable.host.layout import Layout
from memotable.resources import CachingResource, DriverResource, PoolResource, TrackingResource
from memotable.testing import EmulatedBackend

pytestmark = pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="needs SIGUSR1")

SMALL, LARGE, PINNED = 4 * KiB, 160 * KiB, MiB  # The second is watched, and the third is pinned.
SAMPLE = 30
CALLS = {}


def numbers(nbytes, start=0):
    return np.arange(start, start + nbytes // 4, dtype=np.int32)


def call(set_up):
    """Register a function that prepares a scene, and returns the call to interrupt in it."""
    CALLS[set_up.__name__] = set_up
    return set_up


class Scene:
    """A table, and host arrays that must upload rightly whatever has happened."""

    def __init__(self, backend, stream):
        self.backend, self.stream, self.hosts, self.held = backend, stream, [], []
        self.spare = None  # This is a device array whose values do not matter.
        self.tracker = TrackingResource(PoolResource(backend))
        self.table = memotable.MemoTable(backend=backend)

    def use(self, **options):
        self.table.close()
        self.table = memotable.MemoTable(backend=self.backend, **options)

    def host(self, nbytes):
        self.hosts.append(numbers(nbytes, start=len(self.hosts)))
        return self.hosts[-1]

    def cached(self, nbytes, hold=False):
        x = self.host(nbytes)
        for _ in range(3):
            d = self.table.shared(x)
        if hold:
            self.held.append((d, x.copy()))
        return x

    def device(self, nbytes):
        x = numbers(nbytes, start=9)
        d = memotable.upload(x, backend=self.backend)
        self.held.append((d, x))
        self.backend.driver.synchronize_stream(0)
        return d

    def check_values(self):
        for d, values in self.held:
            same(d, values)
        for x in self.hosts:
            same(self.table.shared(x), x)
            x[len(x) // 2] += 1
            same(self.table.asarray(x), x)


@call
def small_miss(s):
    x = s.host(SMALL)
    return lambda: s.table.asarray(x)


@call
def large_miss(s):
    x = s.host(LARGE)
    return lambda: s.table.shared(x, stream=s.stream)


@call
def second_call(s):
    s.table.shared(x := s.host(LARGE))
    return lambda: s.table.shared(x)


@call
def hit(s):
    x = s.cached(LARGE)
    return lambda: (s.table.shared(x, stream=s.stream), s.table.lookup(x), s.table.asarray(x[::2]))


@call
def refresh_in_place(s):
    x = s.cached(LARGE)
    x[[0, 20_000]] = -1
    return lambda: s.table.shared(x, stream=s.stream)


@call
def refresh_of_a_digest(s):
    x = s.cached(SMALL)
    x[9] = -1
    return lambda: s.table.shared(x)


@call
def refresh_under_a_result(s):
    x = s.cached(LARGE, hold=True)
    x[20_000] = -1
    return lambda: s.table.shared(x)


def through_the_hook(s, ptr):
    """An upload and a download, as an adapter makes them, for the device memory at `ptr`."""
    state, library = HookState(lambda: s.table), Adapter(None, None)
    library.name, context = "toy", s.backend.current()

    def upload(a):
        def ours(copy):
            copy.send(context, Layout.of(a), ptr, context.stream)

        copies.upload(library, state, a, ours, pytest.fail)

    def download(a):
        def ours(store):
            copies.fetch(store, context, a, ptr, context.stream)

        copies.download(library, state, a.nbytes, tuple, ours, pytest.fail)

    return upload, download


@call
def hooked_copies(s):
    s.spare = memotable.upload(x := s.host(MiB), backend=s.backend)
    s.backend.driver.synchronize_stream(0)
    upload, download = through_the_hook(s, pointer(s.spare))
    upload(x)

    def round_trip():
        s.hosts.append(new := np.empty_like(x))
        upload(x), download(new)

    return round_trip


@call
def named_uploads(s):
    """The interposer's calls, for an array that gets an entry and then hits."""
    s.spare = memotable.upload(x := s.host(MiB), backend=s.backend)
    library = Adapter(None, None)
    library.name = "toy"
    listener = UploadListener(library, HookState(lambda: s.table), find_array_owner)

    def upload():
        answer = listener.ask(x, (x.ctypes.data, x.nbytes, pointer(s.spare), 1, 0))
        listener.note((0, int(answer[0]), x.nbytes, 0.0, 0.0, 0), answer)

    upload()
    return lambda: (upload(), upload())


@call
def borrowed_stream(s):
    s.table.shared(numbers(SMALL), stream=s.stream.ptr)
    reaper.drain()
    x = s.host(SMALL)
    return lambda: s.table.shared(x, stream=s.stream.ptr)


@call
def eviction(s):
    s.use(limit=2 * SMALL, resource=s.tracker)
    s.cached(SMALL), s.cached(SMALL)
    x = s.host(SMALL)
    return lambda: s.table.shared(x)


@call
def refused_allocation(s):
    s.use(resource=TrackingResource(s.tracker, limit=2 * SMALL))
    s.cached(SMALL), s.cached(SMALL)
    x = s.host(SMALL)
    return lambda: s.table.shared(x)


@call
def deferred_frees(s):
    s.use(resource=s.tracker)
    x, dying = s.cached(SMALL), [numbers(LARGE)]
    dying.append(s.table.shared(dying[0], stream=s.stream))
    return lambda: (dying.clear(), s.table.shared(x))


@call
def caching_resource(s):
    s.tracker = TrackingResource(DriverResource(s.backend))
    s.use(resource=CachingResource(s.tracker, max_idle=SMALL))
    x, y = s.cached(SMALL), s.cached(SMALL)
    return lambda: (s.table.discard(x), s.table.discard(y), s.table.shared(x))


def giving_way(s, nbytes):
    store_of(s.table).gives_way = True
    x = s.host(nbytes)
    s.table.asarray(x)
    return x


def lose_idle_entries(backend):
    """Only the emulator is squeezed, since a real card may be shared."""
    if backend.name == "emulated":
        with contextlib.suppress(MemoryError):
            backend.driver.malloc(backend.mem_info()[1] + 1)


@call
def entry_that_gives_way(s):
    store_of(s.table).gives_way = True
    x = s.host(SMALL)
    return lambda: s.table.asarray(x)


@call
def idle_hit_and_refresh(s):
    x, y = giving_way(s, LARGE), giving_way(s, SMALL)
    x[20_000] = -1
    return lambda: [s.table.asarray(a, stream=s.stream.ptr) for a in (y, x, x[::-1])]


@call
def loan_of_an_idle_entry(s):
    x = giving_way(s, LARGE)
    with s.backend.current() as context:
        look = store_of(s.table).giving_way(context).look

    def lend_and_list_again():
        s.table.shared(x, stream=s.stream)
        with context:
            look()

    return lend_and_list_again


@call
def lost_entry(s):
    x, _ = giving_way(s, SMALL), giving_way(s, SMALL)
    lose_idle_entries(s.backend)
    return lambda: (s.table.asarray(x), len(s.table))


@call
def release_of_hook_entries(s):
    giving_way(s, SMALL), giving_way(s, LARGE)
    return store_of(s.table).release_hook_entries


@call
def buffer(s):
    x = s.cached(SMALL)

    def use():
        with s.table.buffer(x, stream=s.stream) as buffer:
            buffer.__cuda_array_interface__  # noqa: B018

    return use


@call
def insert(s):
    d = memotable.upload(x := s.host(SMALL), backend=s.backend)
    return lambda: s.table.insert(x, d)


@call
def clear_and_reclaim(s):
    s.cached(SMALL), s.cached(LARGE, hold=True), s.cached(SMALL)
    return lambda: (s.table.reclaim(need="100%"), s.table.clear(), s.table.stats())


@call
def upload(s):
    x, out = s.host(LARGE), memotable.upload(numbers(LARGE // 2), backend=s.backend)
    return lambda: (memotable.upload(x, backend=s.backend), memotable.upload(x[::2], out))


@call
def download(s):
    pairs = [(s.device(nbytes), s.cached(nbytes)) for nbytes in (SMALL, LARGE)]
    return lambda: [memotable.download(d, out) for d, out in pairs]


@call
def staged_copies(s):
    x, d, out = s.host(PINNED), s.device(PINNED), s.host(PINNED)
    return lambda: (s.table.shared(x, validate="digest"), memotable.download(d, out))


@call
def upload_async(s):
    x = s.host(PINNED)
    return lambda: [memotable.upload_async(a, stream=s.stream).wait() for a in (x, x[::8])]


@call
def download_async(s):
    d, outs = s.device(LARGE), (s.cached(LARGE), s.host(2 * LARGE)[::2])
    return lambda: [memotable.download_async(d, out, stream=s.stream).wait() for out in outs]


@call
def pinned(s):
    x = s.cached(LARGE)

    def use():
        with memotable.pinned(x, backend=s.backend):
            memotable.upload(x, backend=s.backend)
            memotable.upload_async(x, stream=s.stream)

    return use


@call
def empty_pinned(s):
    return lambda: (memotable.empty_pinned(MiB, "u1", backend=s.backend).size, len(s.table))


@call
def using_resource(s):
    x = s.host(SMALL)

    def use():
        with memotable.using_resource(s.tracker):
            for _ in range(2):
                memotable.upload(x, stream=s.stream)

    return use


@call
def map_chunks(s):
    x, out = s.host(SMALL), s.cached(SMALL)
    return lambda: memotable.map_chunks(
        lambda chunk: chunk, x, out, chunk=400, streams=2, resource=s.tracker
    )


@call
def map_chunks_in_the_background(s):
    x = s.host(3 * MiB)
    return lambda: memotable.map_chunks(lambda chunk: chunk, x, chunk="1MiB", resource=s.tracker)


@pytest.fixture
def place():
    """A backend and a stream. An emulator is the test's own, so that its books start empty."""
    backend = EmulatedBackend() if why_no_cuda() else get_backend()
    if backend.name == "emulated":
        expose_returns(backend.driver)
    memotable.reclaim()
    return backend, backend.create_stream()


def thread_state(backend):
    driver, framework = backend.driver, backend.framework
    driver.exchange_capture_mode(mode := driver.exchange_capture_mode())
    if backend.name == "emulated":
        return mode, framework.current_stream().ptr, len(driver._thread.contexts)
    from cuda.bindings import driver as cu

    stack = []
    while (popped := cu.cuCtxPopCurrent())[0] == 0 and int(popped[1]):
        stack.append(popped[1])
    for context in reversed(stack):
        cu.cuCtxPushCurrent(context)
    return mode, framework.current_stream().ptr, len(stack), framework.current_allocator()


def books(backend):
    device = backend.current().device
    on_device = allocated(backend) if backend.name == "emulated" else None
    pinned, copies = pins_of(backend).nbytes, len(backend.pending_copies)
    listed = len(backend.driver._devices[0].listed) if backend.name == "emulated" else None
    return len(device.blocks), device.entry_bytes, on_device, pinned, copies, listed


@contextlib.contextmanager
def scene_for(name, backend, stream):
    scene, before = Scene(backend, stream), books(backend)
    with no_daemon():
        action = [CALLS[name](scene)]
    yield scene, action
    addresses = [x.ctypes.data for x in scene.hosts]
    action.clear(), scene.held.clear()
    scene.spare = None
    scene.table.clear()
    scene.table.reclaim()
    assert not any(map(backend.driver.pinned_span, addresses))
    assert (len(scene.table), scene.table.stats().device_bytes) == (0, 0)
    assert (books(backend), scene.tracker.current_bytes) == (before, 0)
    assert getattr(backend, "errors", []) == []
    scene.table.close()


def strike(name, backend, stream, striker, discarded):
    with scene_for(name, backend, stream) as (scene, action):
        before, raised = thread_state(backend), None
        with no_daemon():
            try:
                striker.run(action[0])
            except (Timeout, KeyboardInterrupt) as error:
                raised = error  # A debugger or a notebook keeps it, and all its frames.
        assert (raised is None, discarded) == (striker.struck is None, [])
        assert thread_state(backend) == before
        assert may_wait_for(Rank.ENTRY), "a lock is still held"
        assert not any(is_held_here(entry.lock) for entry in store_of(scene.table).entries)
        if backend.name == "emulated":
            assert all(each._state == "idle" for each in backend.driver._devices[0].listed)
        if "async" in name:  # An interrupt does not cancel a copy that has started.
            backend.driver.synchronize_stream(stream.ptr)
            reaper.drain()
        scene.check_values()
        del raised


@pytest.mark.parametrize("name", CALLS)
def test_a_signal_may_land_anywhere(name, place, monkeypatch):
    # On a GPU each reclaim would end in a slow search for holders, which has a test of its own.
    monkeypatch.setattr("memotable.memory.reclaim._MIN_EXPLAINED_BYTES", 1 << 62)
    discarded, struck, failures = unraisable_errors(monkeypatch), 0, []
    with no_gc(), warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", ResourceWarning)  # A file that is dropped closes itself.
        for _ in range(2):  # The first run also starts threads and fills buffers.
            with scene_for(name, *place) as (_, action), no_daemon():
                points = count_points(action[0])
        most = sample_size(SAMPLE, len(points))
        for striker in strikers(points, os.environ.get("SEED", "0"), most):
            try:
                strike(name, *place, striker, discarded)
                assert [str(warning.message) for warning in warned] == []
            except Exception as error:
                line = error.__traceback__
                while line.tb_next and line.tb_next.tb_frame.f_code.co_filename == __file__:
                    line = line.tb_next
                failures.append(f"{striker.struck}\n    line {line.tb_lineno}: {error!r:.300}")
                discarded.clear(), warned.clear()
            struck += striker.struck is not None
            if len(failures) == 5:
                break
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
    assert struck >= most / 2 > 10  # Some points go once the interpreter has specialized the code.


@pytest.mark.parametrize("resource", [PoolResource, DriverResource])
def test_the_emulators_own_allocations_and_frees_are_atomic(emulator, resource):
    x, y = numbers(SMALL), numbers(SMALL, 1)
    with memotable.MemoTable(resource=resource(emulator)) as table, no_gc(), no_daemon():
        for point in itertools.count():
            table.shared(x)
            passed = itertools.count()
            striker = Striker(lambda _, n=point, passed=passed: next(passed) == n, inside=True)
            with contextlib.suppress(Timeout):
                striker.run(lambda: (table.clear(), table.shared(x)))
            d = table.shared(y)
            table.discard(x), table.reclaim()
            same(d, y)
            assert (allocated(emulator), emulator.errors) == (SMALL, [])
            assert emulator.mem_info()[0] == emulator.mem_info()[1] - SMALL
            del d
            table.clear()
            if not striker.struck:
                break
    assert point > 100


def test_a_clean_up_that_fails_does_not_hide_the_interrupt_that_started_it():
    def fail():
        raise memotable.BackendError("the context is broken")

    def swallow_errors(work):
        try:
            with always(fail):
                work()
        except Exception as error:
            reraise_interrupt(error)
            return "swallowed"

    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        swallow_errors(interrupt)
    try:
        interrupt()
    except KeyboardInterrupt:  # A caller that is handling one must not get it again.
        outcome = swallow_errors(int)
    assert outcome == "swallowed"


def test_a_backend_dies_without_a_callback_that_would_discard_an_interrupt():
    gc.collect()
    with no_gc(), no_daemon():
        driver = weakref.ref(EmulatedBackend().driver)
        points = count_points(gc.collect)
    assert (driver(), [place[0].co_qualname for place in points]) == (None, [])


def test_the_model_survives_signals_and_faults():
    totals = soak(operations=2000)
    assert totals["interrupts"] > 20
    assert totals["faults"] > 0
