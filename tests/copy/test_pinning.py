import contextlib
import gc
import itertools
import weakref

import numpy as np
import pytest
from lifetimes import no_daemon
from support import KiB, MiB, eventually, host, random
from transfer_support import break_call, is_pinned

import memotable
from memotable import download, empty_pinned, pinned, upload
from memotable.detect.registry import registry
from memotable.host.memory import address_range, aligned_bytes
from memotable.host.tokens import token_of


def round_trip(a):
    return np.array_equal(download(upload(a)), a)


def test_consecutive_and_nested_scopes(backend):
    a = random(MiB)
    for _ in range(2):
        with pinned(a) as same:
            assert same is a
            with pinned(a), pinned(a[10:]):
                assert round_trip(a)
            assert is_pinned(backend, a)
        assert not is_pinned(backend, a)
    assert round_trip(a)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_overlapping_owners_can_leave_in_any_order(backend, order):
    memory = aligned_bytes(MiB).base.base.obj
    whole = np.frombuffer(memory, np.uint8)
    whole[:] = random(MiB, np.uint8)
    parts = [np.frombuffer(memory, np.uint8, 512 * KiB, i * 256 * KiB) for i in range(3)]
    scopes = [contextlib.ExitStack() for _ in parts]
    for scope, part in zip(scopes, parts, strict=True):
        scope.enter_context(pinned(part))
    for step, leaving in enumerate(order):
        for i in order[step:]:
            assert is_pinned(backend, parts[i])
            assert is_pinned(backend, parts[i][-1:])
        assert round_trip(whole)
        scopes[leaving].close()
    assert not any(is_pinned(backend, whole[i:]) for i in range(0, MiB, 64 * KiB))


def test_a_slice_locks_its_whole_owner_so_that_others_copies_work(backend):
    a = random(MiB)
    with pinned(a[1000:2000]), pinned(a[1500:3000:2]):
        assert is_pinned(backend, a)
        assert is_pinned(backend, a[-1:])
        assert np.array_equal(host(backend.xp.asarray(a)), a)
    assert not is_pinned(backend, a[1500:])


def test_an_empty_array(backend):
    with pinned(np.empty((0, 3))) as a:
        assert round_trip(a)


@pytest.mark.parametrize("mode", ["r", "r+", "c"])
@pytest.mark.filterwarnings("ignore:.*cannot page-lock.*cuMemHostRegister")  # up to the file system
def test_of_a_memmap_only_the_range_asked_for_is_locked(backend, tmp_path, mode):
    random(MiB).tofile(tmp_path / "a")
    a = np.memmap(tmp_path / "a", np.int32, mode)
    with pinned(a[: 64 * KiB]):
        assert is_pinned(backend, a) or backend.name == "cuda"
        assert not is_pinned(backend, a[-1:])
        assert round_trip(a[: 64 * KiB])
        assert round_trip(a)
    assert not is_pinned(backend, a)


@pytest.mark.parametrize("part", [slice(None), slice(256 * KiB), slice(256 * KiB, None)])
def test_memory_that_other_code_has_locked_stays_locked(backend, part):
    a = aligned_bytes(MiB)
    a[:] = random(MiB, np.uint8)
    backend.driver.context_id()
    backend.driver.pin(theirs := address_range(a[part]), False)
    try:
        with pinned(a):
            assert is_pinned(backend, a)
            assert is_pinned(backend, a[-1:])
            assert round_trip(a)
        assert is_pinned(backend, a) == (part.start is None)
        assert is_pinned(backend, a[-1:]) == (part.stop is None)
    finally:
        backend.driver.unpin(theirs[0])


def test_a_refused_lock_warns_with_the_cause(emulator, monkeypatch):
    a, locked = random(3 * MiB), list(registry.pinned.values())
    break_call(monkeypatch, emulator, "pin")
    with pytest.warns(RuntimeWarning, match="out of order") as seen, pinned(a, backend=emulator):
        assert np.array_equal(download(upload(a, backend=emulator)), a)
    assert seen[0].filename == __file__
    with pytest.raises(memotable.BackendError, match="out of order"):
        empty_pinned(9, backend=emulator)
    assert set(registry.pinned.values()) <= set(locked)


def test_memory_that_cannot_be_unlocked_is_never_freed(emulator, monkeypatch):
    a = random(KiB)
    alive = weakref.ref(token_of(a))
    break_call(monkeypatch, emulator, "unpin")
    with pytest.warns(RuntimeWarning, match="unlocking it failed"), pinned(a, backend=emulator):
        del a
    gc.collect()
    assert alive() is not None


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("theirs", [False, True])
def test_leaving_waits_for_copies_in_flight(emulator, monkeypatch, step, theirs):
    a, stream = np.zeros(1000, np.int32), emulator.create_stream()
    d, wait = upload(a[::step] + 1, backend=emulator), emulator.driver.synchronize_event
    if theirs:
        emulator.driver.pin(address_range(a), False)
    with contextlib.ExitStack() as held:
        held.enter_context(emulator.hold(stream))
        monkeypatch.setattr(emulator.driver, "synchronize_event", lambda e: (held.close(), wait(e)))
        with pinned(a, backend=emulator):
            memotable.download_async(d, a[::step], stream=stream)
            assert not a.any()
        assert a[::step].all()
        assert is_pinned(emulator, a) == theirs


def test_a_scope_unlocks_after_an_error(backend):
    with pytest.raises(KeyError), pinned(a := random(MiB)):
        raise KeyError
    assert not is_pinned(backend, a)


def test_a_lock_goes_with_its_context(emulator):
    a, context = random(MiB), emulator.create_context()
    with contextlib.ExitStack() as scope:
        with emulator.use_context(context):
            scope.enter_context(pinned(a, backend=emulator))
        emulator.destroy_context(context)
        with pinned(a, backend=emulator):
            scope.close()
            assert is_pinned(emulator, a)
    assert not is_pinned(emulator, a)
    assert address_range(a) not in registry.pinned.values()


def test_only_host_arrays_can_be_pinned(backend):
    for wrong in ([1, 2], upload([1, 2])):
        with pytest.raises(memotable.UnsupportedArrayError, match="only host"), pinned(wrong):
            pass


@pytest.mark.parametrize(
    ("shape", "dtype", "order"),
    [(5, float, "C"), ((3, 4), "i2", "F"), ((), bool, "C"), ((0, 2), "f4", "C")],
)
def test_empty_pinned_is_like_empty(backend, shape, dtype, order):
    a, model = empty_pinned(shape, dtype, order), np.empty(shape, dtype, order)
    assert (type(a), a.shape, a.dtype) == (np.ndarray, model.shape, model.dtype)
    assert (a.strides, a.flags.writeable) == (model.strides, True)
    assert not a.size or is_pinned(backend, a)


def test_empty_pinned_is_locked_until_its_last_view_goes(backend):
    a = empty_pinned(3 * MiB, np.uint8)
    view, start = a[5:].view(np.int8), a.ctypes.data
    with pinned(a):
        del a
    memotable.reclaim()
    assert is_pinned(backend, view)
    del view
    eventually(lambda: backend.driver.pinned_span(start) is None)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ((-1,), ValueError),
        ((2.5,), TypeError),
        ((2, object), memotable.UnsupportedArrayError),
        ((2, float, "K"), ValueError),
        ((1 << 56,), MemoryError),
        ((1 << 70,), MemoryError),
    ],
)
def test_empty_pinned_refuses(backend, arguments, error):
    with pytest.raises(error):
        empty_pinned(*arguments)


@pytest.mark.parametrize("call", [memotable.upload, memotable.download_async])
def test_a_finalizer_may_copy_an_array_that_is_being_unpinned(emulator, monkeypatch, call):
    a, unpin, results = random(2 * MiB), emulator.driver.unpin, []
    arguments = (a,) if call is memotable.upload else (memotable.upload(a, backend=emulator), a)

    def with_a_finalizer(start):
        monkeypatch.undo()
        results.append(call(*arguments, backend=emulator))
        unpin(start)

    with no_daemon(), memotable.pinned(a, backend=emulator):
        monkeypatch.setattr(emulator.driver, "unpin", with_a_finalizer)
    [result] = results
    assert np.array_equal(result if call is memotable.upload else result.wait(), random(2 * MiB))
    assert not is_pinned(emulator, a)
