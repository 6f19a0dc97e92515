"""Hooked JAX against stock JAX. Without a GPU, JAX's CPU device stands in for one."""

import pickle
import warnings
import weakref
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from signals import count_points
from support import MiB, random, sample_size, why_no_cuda

import memotable
from memotable.diagnostics.traffic import Reason, traffic
from memotable.hook import rules
from memotable.libraries.jax import arrays
from memotable.libraries.jax import hook as adapter

jax = pytest.importorskip("jax")
jnp = jax.numpy
GPU = not why_no_cuda()
if GPU and jax.default_backend() != "gpu":
    pytest.skip("this JAX cannot use the GPU", allow_module_level=True)
DEVICE = jax.devices()[0]


@pytest.fixture
def hooked(hooking, monkeypatch):
    if not GPU:
        monkeypatch.setattr(arrays, "is_cuda", lambda device: True)
    monkeypatch.setattr(adapter, "MIN_BYTES", MiB)
    monkeypatch.setattr(adapter, "MIN_UNCACHED_BYTES", MiB)
    monkeypatch.setattr(rules, "engine_helps", lambda: True)
    monkeypatch.setattr(adapter, "wait_or_decline", lambda a, _: a.block_until_ready())
    monkeypatch.setattr(arrays.CompileBudget, "pays_for_program", lambda *_: True)
    return lambda: hooking("jax")


def describe(array):
    values = hash(np.array(array).tobytes())
    return type(array), array.aval, array.sharding, array.committed, array.format.layout, values


def outcome(call):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            result = call()
        except Exception as error:
            return type(error)
        return [describe(leaf) for leaf in jax.tree.leaves(result)]


def sent(table):
    return table.stats().bytes_uploaded


identity = jax.jit(lambda a: a)
second = jax.jit(lambda unused, small, tree: (tree["a"][0] * 1, small))
donating = jax.jit(lambda a: a[::-1], donate_argnums=0)
on_one = jax.sharding.NamedSharding(jax.sharding.Mesh([DEVICE], "x"), jax.sharding.PartitionSpec())
UPLOADS = {
    "device_put": jax.device_put,
    "device_put on a device": lambda a: jax.device_put(a, DEVICE),
    "device_put with a sharding": lambda a: jax.device_put(a, on_one),
    "device_put of a tree": lambda a: jax.device_put([3, {"a": a}, np.ones(2)])[1]["a"],
    "asarray": lambda a: jnp.asarray(a),
    "asarray with its dtype": lambda a: jnp.asarray(a, jax.dtypes.canonicalize_dtype(a.dtype)),
    "array": lambda a: jnp.array(a),
    "jit": identity,
    "jit of a tree": lambda a: second(a[:1], 2.0, {"a": [a]})[0],
    "jit that donates": lambda a: donating(a),
}
OTHERS = [
    lambda a: jnp.asarray(a, "float16"),
    lambda a: jnp.array(a, ndmin=5),
    lambda a: jnp.asarray(a, copy=False),
    lambda a: jnp.asarray(a, device=DEVICE),
    lambda a: jnp.array(a, order="F"),
    lambda a: jax.jit(lambda: jnp.asarray(a))(),
    lambda a: jax.vmap(identity)(a),
    lambda a: jax.eval_shape(jnp.array, a).shape[0] * jnp.ones(1),
    lambda a: identity.lower(a).compile()(a),
]
VIEWS = [
    lambda a: a,
    lambda a: a.T,
    lambda a: a[::-1, 1:],
    lambda a: np.broadcast_to(a[0], a.shape),
    lambda a: np.ma.array(a, mask=True),
]


@settings(
    max_examples=sample_size(50, 100),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    st.sampled_from([*UPLOADS.values(), *OTHERS]),
    st.sampled_from(["?", "u1", "i4", ">i4", "i8", "u8", "f4", "f8", "c16", "bfloat16", "int4"]),
    st.sampled_from(VIEWS),
    st.booleans(),
)
def test_uploads_agree(hooked, upload, dtype, view, x64):
    a = view(random(5 * MiB).astype(dtype).reshape(80, 128, 128))
    with jax.enable_x64(x64):
        expected = [outcome(lambda: upload(a)) for _ in range(2)]  # The second takes the C++ path.
        with hooked():
            assert [outcome(lambda: upload(a)) in expected for _ in range(4)] == [True] * 4


@pytest.mark.filterwarnings("ignore:Some donated buffers")
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("upload", UPLOADS.values(), ids=UPLOADS)
def test_each_kind_of_upload_is_sent_twice_in_all_and_sees_a_change(hooked, upload, dtype):
    x = random(4 * MiB, dtype)
    upload(x)
    with hooked() as table:
        results = [upload(x) for _ in range(6)]
        assert table.stats().hits >= 3
        assert 0 < sent(table) <= 3 * results[0].nbytes
        x[1000] = 1234
        assert [int((each == 1234).sum()) for each in (results[-1], upload(x))] == [0, 1]


def test_small_operands_of_every_kind_work(hooked, monkeypatch):
    for profiling in False, True:
        monkeypatch.setattr(traffic, "profiling", profiling)
        with hooked():
            results = [jnp.ones(3) + other for other in (np.ones(3), np.float32(1), 1, jnp.ones(3))]
        np.testing.assert_array_equal(results, np.full((4, 3), 2))


@pytest.mark.parametrize(
    "flaw",
    [
        "memotable.libraries.jax.hook.ordinal_of",
        "memotable.libraries.jax.hook._nbytes",
        "memotable.libraries.jax.hook.JaxAdapter._only_narrows",
        "memotable.libraries.jax.hook.JaxAdapter._can_fetch",
        "memotable.libraries.jax.arrays.CompileBudget.note_upload",
        "memotable.hook.copies.owner_of",
        "memotable.diagnostics.traffic.Traffic.call_site",
        "memotable.diagnostics.traffic.SiteTotals.add",
    ],
)
@pytest.mark.filterwarnings("ignore:Some donated buffers")
def test_an_error_of_ours_never_reaches_the_program(hooked, monkeypatch, flaw):
    x = random(4 * MiB, "f8")
    with hooked():
        monkeypatch.setattr(flaw, lambda *_: 1 / 0)
        for upload in [*UPLOADS.values()] * 2:
            assert jax.device_get(upload(x)).sum(dtype="f8") == x.sum()


@pytest.mark.parametrize(
    ("check", "value"),
    [
        (jax.debug_nans, np.nan),
        (jax.debug_infs, np.inf),
        (partial(np.errstate, over="raise"), 1e300),
        (partial(np.errstate, under="raise"), 1e-300),
        (partial(np.errstate, over="warn"), 1e300),  # Warnings are errors here.
    ],
)
@pytest.mark.parametrize("name", ["device_put", "asarray", "array"])
def test_checks_of_the_values_raise_as_in_stock(hooked, check, value, name):
    """Jitted functions are left out, since stock JAX crashes when their cast raises."""
    x = random(4 * MiB, "f8")
    x[1000] = value

    def raises(scope):
        try:
            with scope:
                UPLOADS[name](x).block_until_ready()
        except (FloatingPointError, RuntimeWarning):
            return True
        return False

    def outcomes():
        return [raises(scope()) for scope in [partial(np.errstate, all="ignore"), check] * 4]

    expected = outcomes()
    with hooked() as table:
        with jax.enable_x64(True):  # A kernel could narrow this entry, and would report nothing.
            for _ in range(3):
                jax.device_put(x)
        assert table.stats().hits > 0
        assert outcomes() == expected


def test_donating_a_result_harms_no_later_one(hooked):
    x, negate = random(4 * MiB, "f4"), jax.jit(lambda a: -a, donate_argnums=0)
    with hooked() as table:
        for _ in range(4):
            np.testing.assert_array_equal(negate(put := jax.device_put(x)), -x)
            assert put.is_deleted()
        assert table.stats().hits >= 2


def test_jitted_functions_are_not_traced_again_and_keep_their_fast_path(hooked):
    traces, x = [], random(4 * MiB, "f4")

    @jax.jit
    def f(a):
        traces.append(1)
        return a + 1

    f(x)
    with hooked() as table:
        for _ in range(3):  # The first still takes the handler that was made before the patch.
            f(x)
        with jax.no_tracing():
            np.testing.assert_array_equal(f(x), x + 1)
            assert table.stats().hits == 1
        np.testing.assert_array_equal(f(jnp.asarray(x)), x + 1)
    before = table.stats()
    np.testing.assert_array_equal(f(x), x + 1)
    assert (traces, table.stats()) == ([1], before)


def test_a_profile_shows_a_jitted_functions_batches_that_are_too_small(hooked, monkeypatch):
    monkeypatch.setattr(adapter, "MIN_BYTES", 8 * MiB)
    monkeypatch.setattr(traffic, "profiling", True)
    x, f = random(2 * MiB, "f4"), jax.jit(lambda a: a + 1)
    with hooked():
        for _ in range(5):
            np.testing.assert_array_equal(f(x), x + 1)
    [row] = [row for row in traffic.rows() if row["direction"] == "upload"]
    assert (row["calls"], row["nbytes"], row["reason"]) == (5, 10 * MiB, Reason.SMALL.value[0])


def test_transfer_guards_still_refuse(hooked):
    x = random(4 * MiB, "f8")

    def outcomes():
        with jax.transfer_guard("disallow"):
            found = [
                outcome(lambda up=up: [up(x)][:0]) for up in UPLOADS.values() for _ in range(3)
            ]
        return found

    expected = outcomes()
    with hooked():
        for up in UPLOADS.values():
            up(x), up(x)
        assert outcomes() == expected
    assert jax.errors.JaxRuntimeError in expected


@pytest.mark.parametrize("scope", [jax.disable_jit, jax.ensure_compile_time_eval])
def test_results_never_share_memory(hooked, scope):
    a, b = (random(4 * MiB + 4 * len(scope.__name__), "f4", seed) for seed in (0, 1))
    with hooked(), scope():
        results = [jax.device_put(each) for each in (a, b, a, b, a, b)]
    np.testing.assert_array_equal(results, [a, b] * 3)


@pytest.mark.parametrize("explicit", [False, True])
def test_an_interrupted_upload_has_ended_before_jax_gets_its_memory_back(
    hooked, table, monkeypatch, explicit
):
    driver, steps = table.backend.driver, []
    own, synchronize = table.backend.current().stream.handle, driver.synchronize_stream

    def interrupted(*args):
        steps.append("queued")
        raise KeyboardInterrupt

    monkeypatch.setattr("memotable.hook.copies.send_whole", interrupted)
    monkeypatch.setattr("memotable.hook.explicit.fill", interrupted)
    monkeypatch.setattr(driver, "synchronize_stream", lambda s: (steps.append(s), synchronize(s)))
    put = partial(memotable.jax.device_put, table=table) if explicit else jax.device_put
    with hooked(), pytest.raises(KeyboardInterrupt):
        put(random(4 * MiB, "f4"))
    assert steps[-2:] == ["queued", own]


def test_the_first_allocation_is_booked_as_starting(hooked):
    with hooked():
        for x in random(4 * MiB, "f4"), random(4 * MiB, "f4", seed=1):
            jax.device_put(x)
        jax.device_put(x + 1)
    rows = sorted(traffic.rows(), key=lambda row: row["calls"])
    assert [row["seconds_starting"] > 0 for row in rows] == [False, True]


def test_a_busy_device_keeps_jaxs_own_copy(hooked, monkeypatch):
    busy = SimpleNamespace(is_ready=lambda: False)
    monkeypatch.setattr(adapter, "wait_or_decline", lambda *_: arrays.wait_or_decline(busy, 0))
    x = random(4 * MiB, "f4")
    with hooked() as table:
        for _ in range(3):
            np.testing.assert_array_equal(jax.device_put(x), x)
        assert sent(table) == 0
    [row] = [row for row in traffic.rows() if row["direction"] == "upload"]
    assert row["reason"] == Reason.OVERLAPPED.value[0]


def test_ever_new_shapes_are_soon_left_to_jax(hooked, monkeypatch):
    shapes, zeros, x = [], arrays.zeros, random(4 * MiB, "f4")

    def compiling(shape, *rest):
        shapes.append(shape)
        return zeros(shape, *rest)

    monkeypatch.setattr(arrays, "zeros", compiling)
    with hooked():
        for n in range(x.size - 40, x.size):
            np.testing.assert_array_equal(jax.device_put(x[:n]), x[:n])
    assert len(shapes) == 4


def test_a_download_that_jax_has_begun_is_not_made_twice(hooked, monkeypatch):
    monkeypatch.setattr(rules, "engine_helps", lambda: False)
    array = jnp.ones(MiB)
    with hooked() as table:
        assert (jax.device_get(array).all(), table.stats().bytes_downloaded) == (True, 0)


def test_waiting_for_an_array_ends_when_it_is_ready_or_time_is_up():
    class Array:
        def __init__(self, answers):
            self.is_ready = iter(answers).__next__

    arrays.wait_or_decline(Array([False, False, True]), 60)
    with pytest.raises(arrays.DeclinedError):
        arrays.wait_or_decline(Array([False]), -1)


def test_uncached_uploads_are_taken_once_those_of_their_shape_outweigh_a_compilation():
    budget, (a, b) = arrays.CompileBudget(), (np.empty((n, 32 * MiB), "u1") for n in (2, 3))
    answers = [budget.pays_for_program(each) for each in (a, a, b, a, b, a, a)]
    assert answers == [False] * 5 + [True] * 2


@pytest.mark.parametrize("dtype", ["?", "f4", "bfloat16"])
def test_downloads_take_the_engine_unless_jax_has_begun_its_own(hooked, dtype):
    x = random(8 * MiB).astype(dtype).reshape(16, -1)
    expected = jax.device_get(jnp.array(x))
    with hooked() as table:
        result = jax.device_get(array := jnp.array(x))
        assert (table.stats().bytes_downloaded, jax.device_get(array) is result) == (x.nbytes, True)
        (begun := jnp.array(x)).copy_to_host_async()
        np.testing.assert_array_equal(jax.device_get(begun), x)
        assert table.stats().bytes_downloaded == x.nbytes
    np.testing.assert_array_equal(result, x, strict=True)
    assert (result.strides, result.flags.writeable) == (expected.strides, False)


def test_a_prefetched_array_dies_without_a_callback_that_would_discard_an_interrupt(hooked):
    with hooked():
        arrays = [jnp.array(random(MiB))]
        arrays[0].copy_to_host_async()
        array, points = weakref.ref(arrays[0]), count_points(arrays.clear)
    assert (array(), [place[0].co_qualname for place in points]) == (None, [])


def test_the_users_line_is_the_source_of_what_is_traced(hooked):
    from jax._src.source_info_util import user_frame

    with hooked():
        [equation] = jax.make_jaxpr(lambda a: jnp.array(a, "i4"))(np.ones(3, "f4")).eqns[-1:]
        assert pickle.loads(pickle.dumps(jnp.array)) is jnp.array
    assert user_frame(equation.source_info.traceback).file_name == __file__


@pytest.mark.parametrize("device", [None, DEVICE])
@pytest.mark.parametrize(
    "make",
    [
        lambda x: x,
        lambda x: x.T[::-1],
        lambda x: x.astype("f8"),
        lambda x: x[:0],
        lambda x: x[0, 0, ...],
    ],
)
def test_device_put_agrees_with_jaxs_and_sends_once(table, make, device):
    a = make(random(MiB).reshape(512, -1))
    first = memotable.jax.device_put(a, device, table=table)
    before, second = sent(table), memotable.jax.device_put(a, device, table=table)
    assert describe(first) == describe(second) == describe(jax.device_put(a, device))
    assert sent(table) == before
    assert not a.size or first.unsafe_buffer_pointer() != second.unsafe_buffer_pointer()


def test_device_put_gives_a_constant_inside_a_trace(table):
    x = random(MiB)
    result = jax.jit(lambda n: memotable.jax.device_put(x, table=table) + n)(1)
    np.testing.assert_array_equal(result, x + 1)


def test_an_emulated_table_gives_a_cpu_array_also_beside_a_gpu(emulator):
    x = random(MiB)
    with memotable.MemoTable(backend=emulator) as table:
        result = memotable.jax.device_put(x, table=table)
    assert (result.device.platform, result.committed) == ("cpu", False)
    np.testing.assert_array_equal(result, x)


def test_device_put_names_what_it_refuses(table):
    with pytest.raises(TypeError, match=r"jax\.Device or None, not int"):
        memotable.jax.device_put(np.ones(3), 0, table=table)
    with pytest.raises(memotable.UnsupportedArrayError, match="no dtype"):
        memotable.jax.device_put(np.zeros(3, "i4,f4"), table=table)
