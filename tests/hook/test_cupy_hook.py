"""The hook's decisions, on the real `cupy` package with an emulated device under the table."""

import pickle
import threading
import weakref
from unittest.mock import Mock

import numpy as np
import pytest
from support import KiB, MiB, random

import memotable
from memotable.cache.stats import Waste
from memotable.device import stages
from memotable.frameworks.base import Cap
from memotable.hook import Hook, costs
from memotable.hook.admission import AdmissionFilter
from memotable.host.memory import extent
from memotable.resources import DriverResource, TrackingResource
from memotable.testing import EmulatedBackend
from memotable.traffic import Line, traffic

cupy = pytest.importorskip("cupy")
imported_earlier = cupy.asarray
STOCK = "left to CuPy"
LINK = costs._LINK
pytestmark = pytest.mark.usefixtures("slow_link", "clock")


def hook_cupy(table):
    hook = Hook(lambda: table, ["cupy"])
    hook.copier.start()
    return hook


@pytest.fixture
def stock_calls(monkeypatch):
    calls = []

    def array(*args, **options):
        calls.append((args[1:], options))
        return STOCK

    monkeypatch.setattr(cupy._core, "array", array)
    return calls


@pytest.fixture
def hooked(stock_calls, emulator):
    with memotable.MemoTable(backend=emulator) as table:
        hook = hook_cupy(table)
        yield table
        hook.remove()


@pytest.mark.parametrize("name", ["array", "asarray", "asanyarray", "imported earlier"])
def test_an_array_is_cached_once_it_is_seen_again(hooked, name):
    upload, x = getattr(cupy, name, imported_earlier), random(MiB)
    np.testing.assert_array_equal(upload(x), x)
    assert (len(hooked), weakref.getweakrefcount(x)) == (0, 0)
    upload(x)[:] = 0  # each result is the caller's own
    np.testing.assert_array_equal(upload(x), x)
    assert (len(hooked), hooked.stats().hits, hooked.stats().bytes_uploaded) == (1, 1, 2 * MiB)


def test_a_loop_over_a_large_array_is_mirrored_from_its_second_batch(hooked):
    x = random(64 * MiB).reshape(64, -1)
    for batch in [*x, *x, x[3, ::-1], x[:2].T]:
        np.testing.assert_array_equal(cupy.asarray(batch), batch)
    stats = hooked.stats()
    assert (stats.bytes_uploaded, stats.peak_bytes, len(hooked)) == (65 * MiB, 64 * MiB, 1)
    assert hooked.report(holders=False).to_dict()["waste"] == []


def test_the_parts_of_a_small_array_are_mirrored_only_once_they_repeat(hooked):
    x, entries = random(4 * MiB).reshape(4, -1), []
    for _ in range(3):
        for batch in x:
            cupy.asarray(batch)
        entries.append(len(hooked))
    assert (entries, hooked.stats().hits) == ([0, 1, 1], 4)


def test_thousands_of_separate_batches_are_all_recognized():
    admission, memory = AdmissionFilter(Waste(), threading.RLock()), random(4608 * 256)
    owners = [extent(part) for part in memory.reshape(4608, -1)]
    admitted = [
        sum(admission.admit(owner, owner, MiB, Line()) for owner in owners) for _ in range(2)
    ]
    assert admitted == [0, 4608]


@pytest.fixture
def rates_of_a_gpu(slow_link, monkeypatch):
    monkeypatch.setattr(costs, "_LINK", LINK)


@pytest.mark.parametrize(
    ("cores", "mib", "gains"),
    [
        (16, 1, False),
        (16, 4, False),
        (2, 32, False),
        pytest.param(16, 32, True, marks=pytest.mark.native),
    ],
)
def test_with_digests_alone_only_batches_that_gain_are_cached(
    hooked, no_watch, rates_of_a_gpu, monkeypatch, cores, mib, gains
):
    monkeypatch.setattr(costs, "usable_cores", lambda: cores)
    x = random(2 * mib * MiB).reshape(2, -1)
    for batch in [*x, *x, *x]:
        np.testing.assert_array_equal(cupy.asarray(batch), batch)
    stats = hooked.stats()
    assert [n > 0 for n in (stats.hits, stats.bytes_hashed, stats.peak_bytes)] == [gains] * 3


@pytest.mark.watch
def test_with_a_watch_small_batches_are_cached_whatever_hashing_costs(hooked, rates_of_a_gpu):
    x = random(MiB)
    for _ in range(3):
        cupy.asarray(x)
    assert hooked.stats().hits == 1


def test_a_sample_is_never_proof(hooked):
    x = random(MiB)
    for i in range(6):
        x[1] = i  # between the sampled elements
        np.testing.assert_array_equal(cupy.asarray(x), x)
    assert hooked.stats().refreshes == 4


def test_an_array_rewritten_each_time_is_never_cached(hooked):
    x = random(MiB)
    for _ in range(5):
        x += 1
        np.testing.assert_array_equal(cupy.asarray(x), x)
    assert hooked.stats().peak_bytes == 0


@pytest.mark.parametrize(("profiling", "looks"), [(False, range(30)), (True, [200])])
def test_a_resting_line_is_seldom_looked_up_yet_fully_counted(
    hooked, monkeypatch, profiling, looks
):
    monkeypatch.setattr(costs, "engine_wins", lambda nbytes: False)
    monkeypatch.setattr(traffic, "profiling", profiling)
    x, line, looked = random(MiB), Line(), []
    monkeypatch.setattr(traffic, "line", lambda *_: looked.append(1) or line)
    for _ in range(200):
        x += 1
        cupy.asarray(x)
    assert (line.calls, line.nbytes, len(looked) in looks) == (200, 200 * MiB, True)


def test_a_size_rests_when_all_its_lines_do(hooked, monkeypatch):
    monkeypatch.setattr(costs, "engine_wins", lambda nbytes: False)
    monkeypatch.setattr(traffic, "line", find := Mock(wraps=traffic.line))
    cupy.asarray(x := random(MiB))  # This line never runs again.
    for _ in range(400):
        x += 1
        cupy.asarray(x)
        x += 1
        cupy.asarray(x)
    calls = [row["calls"] for row in traffic.rows()]
    assert (len(calls), sum(calls), find.call_count < 150) == (3, 801, True)


@pytest.mark.watch
@pytest.mark.parametrize("start", [0, 100])
@pytest.mark.parametrize(("refills", "size"), [(2, MiB), (4, MiB), (8, 2 * MiB)])
def test_a_line_that_can_gain_ends_the_rest_of_its_size(hooked, monkeypatch, refills, size, start):
    monkeypatch.setattr(costs, "engine_wins", lambda nbytes: False)
    rewritten, steady, hits = random(size), random(size), []
    for step in range(600):
        for _ in range(refills):
            rewritten += 1
            cupy.asarray(rewritten)
        if step >= start:
            cupy.asarray(steady)
        hits.append(hooked.stats().hits)
    assert hits[-1] - hits[-151] == 150


@pytest.mark.watch
@pytest.mark.parametrize("hits_every", [50, 600])
def test_an_entry_that_is_seldom_hit_lets_its_size_rest(hooked, monkeypatch, hits_every):
    monkeypatch.setattr(costs, "engine_wins", lambda nbytes: False)
    rewritten, steady = random(MiB), random(MiB)
    for _ in range(3):
        cupy.asarray(steady)
    monkeypatch.setattr(traffic, "line", find := Mock(wraps=traffic.line))
    for step in range(600):
        rewritten += 1
        cupy.asarray(rewritten if step % hits_every else steady)
    assert (len(hooked), find.call_count < 100) == (1, True)


@pytest.mark.watch
def test_a_run_of_hits_keeps_its_size_awake_through_a_run_of_refills(hooked, monkeypatch):
    """Training batches are new each time, and those for validation are kept."""
    monkeypatch.setattr(costs, "engine_wins", lambda nbytes: False)
    rewritten, steady = random(MiB), random(MiB)
    for _ in range(5):
        for _ in range(30):
            cupy.asarray(steady)
        for _ in range(100):
            rewritten += 1
            cupy.asarray(rewritten)
    assert hooked.stats().hits == 148


def test_a_profile_finds_every_line_even_if_its_size_was_resting(hooked, monkeypatch):
    monkeypatch.setattr(costs, "engine_wins", lambda nbytes: False)
    x = random(MiB)
    for _ in range(150):
        x += 1
        cupy.asarray(x)
    monkeypatch.setattr(traffic, "profiling", True)
    cupy.asarray(x)
    assert sorted(row["calls"] for row in traffic.rows()) == [1, 150]


def test_snippets_with_one_name_have_their_own_lines(hooked):
    for blank in 1, 5:
        exec("\n" * blank + "cupy.asarray(x)", {"cupy": cupy, "x": random(MiB)})
    assert sorted(row["line"] for row in traffic.rows()) == ["<string>:2", "<string>:6"]


@pytest.mark.watch
def test_another_line_with_arrays_of_the_same_size_does_not_rest(hooked, monkeypatch):
    monkeypatch.setattr(costs, "engine_wins", lambda nbytes: False)
    rewritten, steady = random(MiB), random(MiB)
    for _ in range(100):
        rewritten += 1
        cupy.asarray(rewritten)
        cupy.asarray(steady)
    assert sorted((row["calls"], row["hits"]) for row in traffic.rows()) == [(100, 0), (100, 98)]


def test_only_lines_that_never_gain_are_waste(hooked):
    reused, rewritten = [random(MiB) for _ in range(3)], random(MiB)
    for _ in range(4):
        rewritten += 1
        for a in reused:
            cupy.asarray(a)
        cupy.asarray(rewritten)
    [row] = hooked.report(holders=False).to_dict()["waste"]
    assert (row["uploads"], row["nbytes"], row["cause"]) == (4, 4 * MiB, "new or rewritten")
    assert row["site"].startswith(__file__)


def test_the_tables_resource_serves_entries_but_not_results(stock_calls, emulator):
    tracker, x = TrackingResource(DriverResource(emulator)), random(MiB)
    table = memotable.MemoTable(resource=tracker)
    hook = hook_cupy(table)
    results = [cupy.asarray(x) for _ in range(3)]
    hook.remove()
    np.testing.assert_array_equal(results, [x] * 3)
    assert (tracker.allocations, table.stats().hits) == (1, 1)


def test_temporaries_that_look_alike_are_admitted_ever_less_often(hooked):
    memory, admitted = bytearray(MiB), 0
    for _ in range(200):
        temporary = np.frombuffer(memory, np.int32)
        cupy.asarray(temporary)
        admitted += len(hooked)
        del temporary
    assert 0 < admitted <= 8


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
        assert cupy.asarray(x) is STOCK
    with emulator.capture(emulator.create_stream()):
        assert cupy.asarray(x) is STOCK
    with emulator.use_context(emulator.create_context()):
        assert cupy.asarray(x) is STOCK
    np.testing.assert_array_equal(cupy.asarray(x), x)


def test_the_public_names_are_hooked_if_cupy_changes_inside(monkeypatch, emulator):
    for name in "array", "asarray", "asanyarray":
        monkeypatch.setattr(cupy, name, lambda *args, **options: STOCK)
    core, x = cupy._core.array, random(MiB)
    hook = hook_cupy(memotable.MemoTable(backend=emulator))
    try:
        assert cupy._core.array is core
        assert cupy.asarray(x, "f8", "C").dtype == cupy.array(x, "f8", True).dtype == "f8"
        assert cupy.asanyarray([1]) is STOCK
    finally:
        hook.remove()
    assert cupy.asarray(x) is STOCK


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
            stages.retry_with_reclaim(table.backend.runtime.current(), 15 * MiB, allocate)
    table.backend.driver.free(ballast)
    assert 2 < len(attempts) - alone <= alone


def test_removal_leaves_the_users_allocator_and_cupys_functions(stock_calls, emulator):
    before = cupy.cuda.get_allocator(), cupy._core.array, cupy.cuda.set_allocator
    hook = hook_cupy(memotable.MemoTable(backend=emulator))
    kept = cupy._core.array
    cupy.cuda.set_allocator(len)
    hook.remove()
    mine = active_allocator()
    cupy.cuda.set_allocator(before[0])
    assert mine is len
    assert (cupy._core.array, cupy.cuda.set_allocator) == before[1:]
    assert kept(random(MiB)) is STOCK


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
    assert cupy.asarray(pandas.Series(x), "f4") is STOCK


def test_many_axes_and_a_dtypes_spelling_are_kept(hooked):
    x = np.ones((1,) * 32 + (1 << 18,), "l")
    results = [cupy.asarray(x, dtype) for dtype in (None, None, None, "q")]
    assert [(each.ndim, each.dtype.char) for each in results] == [(33, "l")] * 3 + [(33, "q")]


def test_the_patched_functions_can_be_pickled(hooked):
    patched = cupy.cuda.set_allocator, cupy.cuda.get_allocator, cupy.ndarray.get, cupy._core.array
    assert pickle.loads(pickle.dumps(patched)) == patched


@pytest.mark.parametrize("view", [lambda a: a, lambda a: a.T], ids=["C", "F"])
def test_set_hits_and_sees_a_change(hooked, view):
    x = random(MiB).reshape(512, -1)
    target = view(hooked.asarray(np.zeros_like(x)))
    hooked.clear()
    for _ in range(3):
        cupy.ndarray.set(target, x)
    assert hooked.stats().hits == 1
    x[100, 100] = 1234
    cupy.ndarray.set(target, arr=x)
    np.testing.assert_array_equal(target, x)


@pytest.mark.parametrize("view", [lambda a: a, lambda a: a.T, lambda a: a[::2]])
@pytest.mark.parametrize("order", "CFa")
def test_get_takes_the_engine(hooked, view, order):
    x = random(2 * MiB).reshape(512, -1)
    source, expected = view(hooked.asarray(x)), np.array(view(x), order=order.upper())
    result = cupy.ndarray.get(source, order=order)
    np.testing.assert_array_equal(result, expected, strict=True)
    assert (result.strides, result.flags.owndata) == (expected.strides, True)
    out = np.empty_like(expected)
    assert cupy.ndarray.get(source, out=out) is out
    np.testing.assert_array_equal(out, expected)
    assert hooked.stats().bytes_downloaded == 2 * expected.nbytes


@pytest.mark.parametrize("dtype", [">i4", ">i2,<i2"])
def test_get_and_set_swap_no_bytes(hooked, dtype):
    x = random(2 * MiB)
    array, out = hooked.asarray(x).view(dtype), np.empty_like(x.view(dtype))
    for result in cupy.ndarray.get(array), cupy.ndarray.get(array, out=out):
        assert (result.dtype, result.tobytes() == x.tobytes()) == (dtype, True)
    cupy.ndarray.set(array, x[::-1].view(dtype))
    np.testing.assert_array_equal(array.view(x.dtype), x[::-1])


def test_a_download_into_a_trusted_array_is_noticed(stock_calls, emulator):
    x, table = random(2 * MiB), memotable.MemoTable(backend=emulator, validate="trust")
    hook = hook_cupy(table)
    table.shared(x)
    cupy.ndarray.get(table.asarray(np.zeros(MiB // 4, x.dtype)), out=x[: MiB // 4])
    hook.remove()
    np.testing.assert_array_equal(table.shared(x), x)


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
