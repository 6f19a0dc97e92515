"""Hooked CuPy against stock CuPy, on a real GPU."""

import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import GiB, MiB, host, random

import memotable

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("hashing_pays", "fresh_traffic")]
cupy = pytest.importorskip("cupy")

DTYPES = ["?", "i1", "u2", ">i4", "i8", "f2", "f4", ">f8", "c8", "i4,f8", "M8[s]"]
VIEWS = [
    lambda a: a,
    lambda a: a.T,
    lambda a: a[::-1],
    lambda a: a[:, 1:],
    lambda a: a.transpose(1, 2, 0),
    lambda a: a.reshape(-1, 1),
    lambda a: a.reshape(-1)[::2],
    lambda a: np.broadcast_to(a[0], a.shape),
]
OPTIONS = {
    "dtype": st.sampled_from([None, "f4", ">i8", bool, "c16", "U3", "nonsense"]),
    "order": st.sampled_from([None, "C", "F", "A", "K", "f", "nonsense"]),
    "copy": st.sampled_from([None, True, False]),
    "blocking": st.booleans(),
}


def outcome(name, a, options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            d = getattr(cupy, name)(a, **options)
        except Exception as error:
            return type(error)
    values = d.get(order="A").tobytes("A")
    return type(d), d.shape, d.strides, d.dtype, d.base, type(d.data.mem), values


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(["array", "asarray", "asanyarray"]),
    st.sampled_from(DTYPES),
    st.sampled_from(VIEWS),
    st.fixed_dictionaries({}, optional=OPTIONS),
)
def test_hooked_and_stock_calls_agree(name, dtype, view, options):
    base = random(5 * MiB)[: 96 * 100 * 128].astype(dtype).reshape(96, 100, 128)
    a = view(base)
    before = outcome(name, a, options)
    with memotable.install():
        assert [outcome(name, a, options) == before for _ in range(3)] == [True] * 3
        base[0, 50, 64] = base[0, 0, 0]
        after = outcome(name, a, options)
    assert (after == outcome(name, a, options)) is True


def copied(call):
    try:
        result = call()
    except Exception as error:
        return type(error), str(error)
    flags = result.flags.writeable, result.flags.owndata
    return type(result), result.dtype, result.strides, flags, hash(result.tobytes())


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(["?", "f2", "f4", "c8"]),
    st.sampled_from(VIEWS[:7]),
    st.sampled_from(VIEWS[:7]),
    st.sampled_from(["C", "F", "A", "f", "nonsense"]),
)
def test_set_and_get_agree(dtype, host_view, device_view, order):
    base = random(10 * MiB)[: 128**3].astype(dtype).reshape(128, 128, 128)
    source = device_view(cupy.asarray(base))

    def refill():
        target = device_view(cupy.zeros_like(base))
        target.set(host_view(base))
        return target.get()

    calls = (
        refill,
        lambda: source.get(order=order),
        lambda: cupy.asnumpy(source, out=host_view(np.zeros_like(base))),
    )
    expected = [copied(call) for call in calls]
    with memotable.install():
        assert [[copied(call) for call in calls] for _ in range(3)] == [expected] * 3


@pytest.mark.native
def test_set_hits_and_sees_a_change_and_get_is_counted():
    x = random(4 * MiB)
    target = cupy.empty_like(x)
    with memotable.install() as table:
        for _ in range(3):
            target.set(x)
        x[100] = 1234
        target.set(arr=x)
        np.testing.assert_array_equal(target.get(), x)
        assert (table.stats().hits, table.stats().bytes_downloaded) == (1, x.nbytes)


def test_free_all_blocks_releases_the_hooks_entries():
    x = random(4 * MiB)
    with memotable.install() as table:
        cupy.asarray(x), cupy.asarray(x)
        table.reclaim()
        assert len(table) == 1
        cupy.get_default_memory_pool().free_all_blocks()
        assert len(table) == 0


@pytest.mark.native
def test_a_download_into_a_registered_inner_row_shows_in_the_next_upload():
    rows = np.ones((2048, 4096), np.float32)
    row = rows[1001]
    with memotable.install():
        cupy.cuda.runtime.hostRegister(row.ctypes.data, row.nbytes, 0)
        try:
            for step in range(5):
                cupy.full(row.shape, step, np.float32).get(out=row)
                assert (cupy.asarray(rows)[1001] == step).all()
        finally:
            cupy.cuda.runtime.hostUnregister(row.ctypes.data)


def test_a_pools_limit_holds_for_the_pool_and_the_table_together():
    arrays, pool = [random(32 * MiB, seed=i) for i in range(6)], cupy.cuda.MemoryPool()
    pool.set_limit(size=96 * MiB)
    with memotable.install() as table, cupy.cuda.using_allocator(pool.malloc):
        for x in arrays * 2:
            cupy.asarray(x)
        assert table.stats().peak_bytes == 64 * MiB
        everything = cupy.empty(96 * MiB, np.uint8)
        assert (table.stats().device_bytes, pool.used_bytes()) == (0, everything.nbytes)


def test_results_come_from_the_current_allocator_on_the_current_stream(controls):
    x, pool, stream = random(8 * MiB), cupy.cuda.MemoryPool(), controls.create_stream()
    table = memotable.MemoTable(resource=memotable.resources.PoolResource())
    with memotable.install(table), cupy.cuda.using_allocator(pool.malloc), stream:
        results = [cupy.asarray(x) for _ in range(3)]
        assert (pool.used_bytes(), table.stats().hits) == (3 * x.nbytes, 1)
        with controls.hold(stream):
            late = cupy.asarray(x)
            assert not stream.done
    for result in [*results, late]:
        np.testing.assert_array_equal(host(result), x)


@pytest.mark.whole_device
def test_a_program_that_fitted_still_fits(controls):
    x = random(GiB, np.int64)
    with memotable.install() as table:
        for _ in range(2):
            cupy.asarray(x)
        free = memotable.reclaim().free_after
        assert len(table) == 1
        everything = cupy.empty(free + GiB // 2, np.uint8)
        assert table.stats().evictions == 1
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
            cupy.asarray(x)
        del everything
    memotable.reclaim()


def test_a_solver_that_writes_into_what_it_uploaded():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        sigpy = pytest.importorskip("sigpy")
    rng = np.random.default_rng(0)
    weights, y, start = rng.random((3, 1024, 512)) + 1

    def solve():
        operator = sigpy.linop.Multiply(y.shape, weights)
        x, rhs = sigpy.to_device(start, 0), sigpy.to_device(y, 0)
        return sigpy.app.LinearLeastSquares(operator, rhs, x=x, max_iter=3, show_pbar=False).run()

    expected = solve().get()
    with memotable.install() as table:
        for _ in range(3):
            np.testing.assert_array_equal(solve().get(), expected)
        assert table.stats().hits > 0
