"""CuPy's adapter, on the real `cupy` package with an emulated device under the table."""

import pickle
import weakref

import numpy as np
import pytest
from support import KiB, MiB, random

import memotable
from memotable.cuda.framework import Cap
from memotable.diagnostics.traffic import traffic
from memotable.hook import Hook
from memotable.memory import reclaim_stages
from memotable.resources import DriverResource, TrackingResource
from memotable.testing import EmulatedBackend

cupy = pytest.importorskip("cupy")
imported_earlier = cupy.asarray
STOCK = "left to CuPy"
pytestmark = pytest.mark.usefixtures("hashing_pays", "fresh_traffic")


def hook_cupy(table):
    hook = Hook(lambda: table, ["cupy"])
    hook.state.start()
    return hook


@pytest.fixture
def hooked(hooked_cupy):
    return hooked_cupy


@pytest.mark.parametrize("name", ["array", "asarray", "asanyarray", "imported earlier"])
def test_an_array_is_cached_once_it_is_seen_again(hooked, name):
    upload, x = getattr(cupy, name, imported_earlier), random(MiB)
    np.testing.assert_array_equal(upload(x), x)
    assert (len(hooked), weakref.getweakrefcount(x)) == (0, 0)
    upload(x)[:] = 0  # each result is the caller's own
    np.testing.assert_array_equal(upload(x), x)
    assert (len(hooked), hooked.stats().hits, hooked.stats().bytes_uploaded) == (1, 1, 2 * MiB)


def test_snippets_with_one_name_have_their_own_lines(hooked):
    for blank in 1, 5:
        exec("\n" * blank + "cupy.asarray(x)", {"cupy": cupy, "x": random(MiB)})
    assert sorted(row["line"] for row in traffic.rows()) == ["<string>:2", "<string>:6"]


def test_the_tables_resource_serves_entries_but_not_results(stock_calls, emulator):
    tracker, x = TrackingResource(DriverResource(emulator)), random(MiB)
    table = memotable.MemoTable(resource=tracker)
    hook = hook_cupy(table)
    results = [cupy.asarray(x) for _ in range(3)]
    hook.remove()
    np.testing.assert_array_equal(results, [x] * 3)
    assert (tracker.allocations, table.stats().hits) == (1, 1)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: cupy.asarray(x[: 4 * KiB]),
        lambda x: cupy.asarray([x]),
        lambda x: cupy.asarray(x.view(np.recarray)),
        lambda x: cupy.asarray(np.ma.masked_less(x, 5)),
        lambda x: cupy.asarray(x, copy=False),
        lambda x: cupy.asarray(x, order="nonsense"),
        lambda x: cupy.asarray(x, dtype="nonsense"),
        lambda x: cupy.asarray(x, dtype="U4"),
        lambda x: cupy.asarray(x.view("M8[s]")),
        lambda x: cupy.asarray(x.view(np.complex64), np.float32),
        lambda x: cupy.array(x, ndmin=3),
        lambda x: cupy.array(x, subok=True),
    ],
)
def test_what_is_not_sped_up_goes_to_cupy(hooked, call):
    x = random(MiB)
    assert [call(x) for _ in range(3)] == [STOCK] * 3
    assert hooked.stats() == memotable.Stats()


def test_cupy_gets_the_arguments_unchanged(hooked, stock_calls):
    cupy.array([1], "f4", False, "F", False, 2, blocking=True)
    assert stock_calls == [(("f4", False, "F", False, 2, True), {})]


def test_locked_sources_captures_and_own_contexts_go_to_cupy(hooked, emulator):
    x = random(MiB)
    with memotable.pinned(x, backend=emulator):
        assert cupy.asarray(x) == STOCK
    with emulator.capture(emulator.create_stream()):
        assert cupy.asarray(x) == STOCK
    with emulator.use_context(emulator.create_context()):
        assert cupy.asarray(x) == STOCK
    np.testing.assert_array_equal(cupy.asarray(x), x)


def test_the_public_names_are_hooked_if_cupy_changes_inside(monkeypatch, emulator):
    for name in "array", "asarray", "asanyarray":
        monkeypatch.setattr(cupy, name, lambda *args, **options: STOCK)
    core, x = cupy._core.array, random(MiB)
    hook = hook_cupy(memotable.MemoTable(backend=emulator))
    try:
        assert cupy._core.array is core
        assert cupy.asarray(x, "f8", "C").dtype == cupy.array(x, "f8", True).dtype == "f8"
        assert cupy.asanyarray([1]) == STOCK
    finally:
        hook.remove()
    assert cupy.asarray(x) == STOCK


@pytest.fixture
def small(stock_calls):
    """A hooked table whose idle entry leaves no room for 12 MiB, and an allocator that fails so."""
    backend, before = EmulatedBackend(memory="16MiB"), cupy.cuda.get_allocator()
    resource, x = DriverResource(backend), random(6 * MiB)
    with memotable.MemoTable(backend=backend) as table:
        table.shared(x)
        hook = hook_cupy(table)
        yield table, lambda nbytes: resource.allocate(nbytes)
        hook.remove()
        cupy.cuda.set_allocator(before)


def active_allocator(get=cupy.cuda.get_allocator):
    return get()


def test_an_allocator_set_later_climbs_the_ladder(small):
    table, allocator = small
    cupy.cuda.set_allocator(allocator)
    assert cupy.cuda.get_allocator() is allocator
    assert active_allocator()(12 * MiB)
    assert table.stats().evictions == 1


def test_a_scoped_allocator_climbs_the_ladder_and_keeps_its_own_error(small):
    table, allocator = small
    with cupy.cuda.using_allocator(allocator):
        assert active_allocator()(12 * MiB)
        with pytest.raises(MemoryError, match="emulated device") as caught:
            active_allocator()(12 * MiB)
    assert type(caught.value) is MemoryError
    assert table.stats().evictions == 1


def test_an_allocator_does_not_climb_the_ladder_inside_a_climb(small):
    (table, allocator), attempts = small, []

    def count(nbytes):
        attempts.append(nbytes)
        return allocator(nbytes)

    def allocate():
        return active_allocator()(15 * MiB)

    table.reclaim(evict=True)
    ballast = table.backend.driver.malloc(2 * MiB)
    with cupy.cuda.using_allocator(count):
        with pytest.raises(MemoryError):
            allocate()
        alone = len(attempts)
        with pytest.raises(MemoryError):
            reclaim_stages.retry_with_reclaim(table.backend.current(), 15 * MiB, allocate)
    table.backend.driver.free(ballast)
    assert 2 < len(attempts) - alone <= alone


def test_removal_leaves_the_users_allocator_and_cupys_functions(stock_calls, emulator):
    empty = cupy.cuda.MemoryPool.free_all_blocks
    before = cupy.cuda.get_allocator(), cupy._core.array, cupy.cuda.set_allocator
    hook = hook_cupy(memotable.MemoTable(backend=emulator))
    kept = cupy._core.array
    cupy.cuda.set_allocator(len)
    hook.remove()
    mine = active_allocator()
    cupy.cuda.set_allocator(before[0])
    assert (mine is len, cupy.cuda.MemoryPool.free_all_blocks is empty) == (True, True)
    assert (cupy._core.array, cupy.cuda.set_allocator) == before[1:]
    assert kept(random(MiB)) == STOCK


@pytest.mark.parametrize("kind", ["memmap", "DataFrame", "Series", "DataArray"])
def test_memmaps_and_labelled_arrays_hit_and_see_a_change(hooked, kind, tmp_path):
    x = random(2 * MiB).reshape(-1, 4)
    if kind == "memmap":
        obj = x = np.memmap(tmp_path / "x", x.dtype, "w+", shape=x.shape)
    elif kind == "DataArray":
        obj = pytest.importorskip("xarray").DataArray(x)
    else:
        x = x.reshape(-1) if kind == "Series" else np.asfortranarray(x)
        obj = getattr(pytest.importorskip("pandas"), kind)(x, copy=False)
    results = [cupy.asarray(obj) for _ in range(3)]
    np.testing.assert_array_equal(results, [x] * 3)
    assert (hooked.stats().hits, results[-1].flags.c_contiguous) == (1, True)
    x[5000] = 1234
    np.testing.assert_array_equal(cupy.asarray(obj), x)


def test_labelled_arrays_that_expose_no_memory_go_to_cupy(hooked):
    pandas, x = pytest.importorskip("pandas"), random(2 * MiB)
    mixed, nullable = pandas.DataFrame({"a": x, "b": x / 2}), pandas.Series(x, dtype="Int32")
    assert [cupy.asarray(mixed), cupy.asarray(nullable)] == [STOCK] * 2
    assert cupy.asarray(pandas.Series(x), "f4") == STOCK


def test_many_axes_and_a_dtypes_spelling_are_kept(hooked):
    x = np.ones((1,) * 32 + (1 << 18,), "l")
    results = [cupy.asarray(x, dtype) for dtype in (None, None, None, "q")]
    assert [(each.ndim, each.dtype.char) for each in results] == [(33, "l")] * 3 + [(33, "q")]


def test_the_patched_functions_can_be_pickled(hooked):
    patched = cupy.cuda.set_allocator, cupy.cuda.get_allocator, cupy.ndarray.get, cupy._core.array
    assert pickle.loads(pickle.dumps(patched)) == patched


@pytest.mark.parametrize("kind", ["MemoryPool", "MemoryAsyncPool"])
def test_emptying_a_pool_releases_the_hooks_entries_but_reclaim_does_not(hooked, kind):
    """The call is given no pool, so that CuPy's own part fails before it needs a GPU."""
    pool = getattr(cupy.cuda, kind)
    by_hook, explicit = random(MiB), random(MiB, seed=1)
    cupy.asarray(by_hook), cupy.asarray(by_hook), hooked.asarray(explicit)
    for package, kept in ("memotable.libraries", True), ("program", False):
        with pytest.raises(TypeError):
            exec("pool.free_all_blocks(None)", {"__name__": package, "pool": pool})
        assert (by_hook in hooked, explicit in hooked) == (kept, True)


def test_accelerates_emptying_after_each_weight_releases_nothing(hooked):
    code = "def clear(): pool.free_all_blocks(None)\ndef set_module_tensor_to_device(): clear()"
    exec(code, scope := {"__name__": "accelerate.utils", "pool": cupy.cuda.MemoryPool})
    cupy.asarray(x := random(MiB)), cupy.asarray(x)
    for name, entries in ("set_module_tensor_to_device", 1), ("clear", 0):
        with pytest.raises(TypeError):
            scope[name]()
        assert len(hooked) == entries


def test_the_pools_limit_holds_for_the_pool_and_the_table_together(hooked, monkeypatch):
    used = [2 * MiB]
    monkeypatch.setattr(hooked.backend.framework, "cap_of", lambda: Cap(None, 6 * MiB, used[0]))
    arrays = [random(2 * MiB, seed=i) for i in range(6)]
    for x in arrays * 3:
        np.testing.assert_array_equal(cupy.asarray(x), x)
    assert hooked.stats().peak_bytes == 4 * MiB
    used[0] = 4 * MiB
    cupy.asarray(random(MiB))
    assert hooked.stats().device_bytes == 2 * MiB


def test_an_allocator_that_cannot_retry_gets_the_room_of_idle_entries(stock_calls):
    backend, x = EmulatedBackend(memory="256MiB"), random(64 * MiB)
    with memotable.MemoTable(backend=backend) as table:
        hook = hook_cupy(table)
        cupy.asarray(x), cupy.asarray(x)
        table.reclaim()
        assert table.stats().idle_bytes == x.nbytes
        backend.driver.free(backend.driver.malloc(240 * MiB))
        np.testing.assert_array_equal(cupy.asarray(x), x)
        hook.remove()
    assert backend.errors == []
