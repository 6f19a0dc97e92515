"""`ndarray.resize` and `mmap.resize` work on memory that memotable has seen."""

import ctypes
import mmap
import tracemalloc
import weakref

import numpy as np
import psutil
import pytest
from changing import HIT, SIZES, call, methods, settle
from lifetimes import no_daemon
from support import MiB, eventually, random, run_python, same

import memotable
from memotable._native import loader
from memotable.host import tokens
from memotable.host.memory import address, bytes_at
from memotable.libraries.inputs import keep_memory

needs_extension = pytest.mark.skipif(loader.extension() is None, reason="needs the extension")


def pin_for_a_while(table, x):
    with memotable.pinned(x):
        table.asarray(x)


def download_into(download):
    def use(table, x):
        table.shared(x)
        download(table.asarray(x), x)

    return use


USES = {
    "asarray": lambda table, x: [table.asarray(x) for _ in range(3)],
    "shared": lambda table, x: [table.shared(x) for _ in range(3)],
    "views": lambda table, x: [table.shared(x[::2]), table.asarray(x[1:], "f8")],
    "buffer": lambda table, x: table.buffer(x),
    "insert": lambda table, x: table.insert(x, memotable.upload(x)),
    "upload_async": lambda table, x: memotable.upload_async(x).wait(),
    "upload_async, polled": lambda table, x: eventually(memotable.upload_async(x).done),
    "download": download_into(memotable.download),
    "download_async": download_into(lambda d, x: memotable.download_async(d, x).wait()),
    "pinned": pin_for_a_while,
    "map_chunks": lambda table, x: memotable.map_chunks(lambda d: None, x, x, chunk=1 << 16).size,
    "report": lambda table, x: [table.shared(x), table.report()],
}


@needs_extension
@pytest.mark.parametrize("factor", [0.5, 3])
@pytest.mark.parametrize("nbytes", SIZES.values(), ids=SIZES)
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_an_array_can_be_resized_after_any_use(table, use, nbytes, factor):
    x = random(nbytes)
    expected = x.copy()
    with no_daemon():
        results = use(table, x)
        x.resize(int(x.size * factor))  # This also refuses an array that anything refers to.
    expected.resize(x.size)
    np.testing.assert_array_equal(x, expected)
    assert len(table) == 0
    settle(table, x)
    del results


@needs_extension
@pytest.mark.parametrize("validate", ["auto", "trust"])
def test_an_array_that_returns_to_its_size_is_not_taken_for_the_old_one(table, validate):
    x = np.ones(MiB, np.int32)
    earlier = table.shared(x, validate=validate)
    x.resize(MiB // 2)
    x.resize(MiB)
    same(table.shared(x, validate=validate), x)
    same(earlier, np.ones(MiB, np.int32))


@needs_extension
def test_pinned_memory_stays_in_place_when_its_array_is_resized(table, backend):
    x = random(4 * MiB)
    values, start = x.copy(), address(x)
    with memotable.pinned(x):
        x.resize(2 * x.size)
        assert backend.driver.pinned_span(start) is not None
        assert bytes_at(start, start + values.nbytes) == values.tobytes()
        np.testing.assert_array_equal(x[: values.size], values)
        x += 1
        same(table.asarray(x), x)
    assert backend.driver.pinned_span(start) is None


@needs_extension
def test_a_copy_in_flight_reads_the_memory_that_it_was_given(controls):
    x, stream = random(4 * MiB), controls.create_stream()
    values = x.copy()
    with controls.hold(stream):
        transfer = memotable.upload_async(x, stream=stream)
        x.resize(4 * x.size, refcheck=False)
        x[:] = 0
    same(transfer.wait(), values)


@needs_extension
@pytest.mark.parametrize("resized", [False, True])
def test_held_memory_is_freed_when_the_hold_ends(resized):
    x, resident = np.ones(128 * MiB, np.uint8), lambda: psutil.Process().memory_info().rss
    held, token, before = keep_memory(x[1:]), weakref.ref(tokens.token_of(x)), resident()
    if resized:
        x.resize(8)
    del x
    assert (token() is not None, resident() > before - 64 * MiB) == (True, True)
    del held
    assert (token(), resident() < before - 64 * MiB) == (None, True)


@needs_extension
def test_an_array_with_a_token_behaves_as_before():
    from numpy._core.multiarray import get_handler_name

    x = np.arange(1 << 16)[::-1].astype(">i8")  # Sorting this takes space from its allocator.
    name, token = get_handler_name(x), weakref.ref(tokens.token_of(x))
    x.sort()
    assert (get_handler_name(x), token() is tokens.token_of(x)) == (name, True)
    tracemalloc.start()
    try:
        x.resize(3, refcheck=False)
    finally:
        tracemalloc.stop()
    assert (x.tolist(), token()) == ([0, 1, 2], None)
    token = weakref.ref(tokens.token_of(x))
    x.__setstate__(np.arange(5).__reduce__()[2])
    assert (x.tolist(), token()) == ([0, 1, 2, 3, 4], None)


def test_an_array_may_die_while_an_exception_is_on_its_way(table):
    def uploaded():
        table.shared(x := np.ones(8))
        return x

    with pytest.raises(IndexError):
        uploaded()[8]
    assert len(table) == 0


def test_without_the_extension_a_resize_is_refused_and_nothing_dangles():
    done = run_python("""
        import sys
        sys.modules["memotable._native.engine"] = None
        import numpy as np, memotable, pytest
        x = np.ones(100)
        with memotable.pinned(x), pytest.raises(ValueError, match="resize"):
            x.resize(200, refcheck=False)
        memotable.shared(x)
        memotable.discard(x)
        x.resize(200)
        print(memotable.download(memotable.shared(x)).sum())
    """)
    assert (done.stdout, done.stderr) == ("100.0\n", "")


def from_torch(memory, offset=0):
    torch = pytest.importorskip("torch")
    return torch.frombuffer(memory, dtype=torch.uint8, offset=offset)


def from_ctypes(memory):
    return np.ctypeslib.as_array((ctypes.c_uint8 * len(memory)).from_buffer(memory))


def upload_and_hit(table, a):
    table.asarray(a)
    before = table.stats().hits
    table.asarray(a)
    assert table.stats().hits == before + 1


@pytest.mark.watch
@pytest.mark.parametrize(
    "over",
    [lambda m: np.frombuffer(m, np.uint8, offset=64), from_ctypes, lambda m: from_torch(m, 64)],
)
def test_an_mmap_can_be_resized_as_soon_as_its_array_has_gone(table, over):
    memory = mmap.mmap(-1, 8 * MiB, flags=mmap.MAP_PRIVATE)
    with no_daemon():
        upload_and_hit(table, a := over(memory))
        assert methods(table) == ["watch"]
        del a
        memory.resize(16 * MiB)
    assert len(memory) == 16 * MiB


@pytest.mark.parametrize("over", [lambda m: m, lambda m: np.ndarray(len(m), "u1", m), from_torch])
def test_an_mmap_can_be_resized_under_an_owner_that_does_not_prevent_it(table, over):
    memory = mmap.mmap(-1, 8 * MiB, flags=mmap.MAP_PRIVATE)
    upload_and_hit(table, a := over(memory))
    memory.resize(16 * MiB)
    memory[-1] = 7
    a = over(memory)
    assert call(table, a)[0] == "miss"
    assert call(table, a) == HIT


@pytest.mark.parametrize("direction", ["up", "down"])
def test_an_mmap_can_be_resized_as_soon_as_its_copy_has_ended(direction):
    d = memotable.upload(np.ones(2 * MiB, np.uint8))
    for _ in range(50):  # This is a race with the daemon.
        memory = mmap.mmap(-1, 2 * MiB, flags=mmap.MAP_PRIVATE)
        if direction == "up":
            with memotable.pinned(memory):
                memotable.upload_async(memory).wait()
        else:
            memotable.download_async(d, np.frombuffer(memory, np.uint8)).wait()
        memory.resize(4 * MiB)
    assert len(memory) == 4 * MiB
