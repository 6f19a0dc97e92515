"""Hooked Numba against stock Numba, on a GPU."""

import warnings

import numpy as np
import pytest
from support import MiB, random

from memotable.diagnostics.traffic import traffic

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    cuda = pytest.importorskip("numba.cuda")
pytestmark = [
    pytest.mark.cuda,
    pytest.mark.filterwarnings("ignore::numba.cuda.core.errors.NumbaPerformanceWarning"),
]


@pytest.fixture
def add():
    """Launches a kernel that adds its second argument to its first."""

    @cuda.jit
    def kernel(total, term):
        for i in range(cuda.grid(1), total.size, cuda.gridsize(1)):
            total[i] += term[i]

    return kernel[512, 256]


@pytest.fixture
def hooked(hooking, add):
    return lambda: hooking("numba")


def outcome(call):
    try:
        result = call()
    except Exception as error:
        return type(error), str(error)
    flags = result.flags
    return type(result), result.dtype, result.strides, flags.writeable, hash(result.tobytes())


def read_only(a):
    a.flags.writeable = False
    return a


VIEWS = [
    lambda a: a,
    lambda a: a.T,
    lambda a: a[1:],
    lambda a: a[:, ::2],
    lambda a: np.broadcast_to(a[0], a.shape),
    lambda a: read_only(a[:]),
]


@pytest.mark.parametrize(
    ("dtype", "view"),
    [("f4", view) for view in VIEWS] + [(d, np.transpose) for d in ["?", ">i4", "i4,f8", "M8[s]"]],
)
def test_copies_agree(hooked, dtype, view):
    a = view(random(4 * MiB).astype(dtype).reshape(2, -1))

    def refill():
        array = cuda.device_array(a.shape, a.dtype)
        array.copy_to_device(a)
        return array.copy_to_host(view(np.zeros(a.shape, a.dtype)) if a.flags.forc else None)

    calls = lambda: cuda.to_device(a).copy_to_host(), refill
    expected = [outcome(call) for call in calls]
    with hooked():
        assert [[outcome(call) for call in calls] for _ in range(3)] == [expected] * 3


def test_to_device_hits_and_sees_a_change(hooked):
    x = random(4 * MiB)
    with hooked() as table:
        arrays = [cuda.to_device(x) for _ in range(3)]
        assert table.stats().hits == 1
        x[1000] = 1234
        arrays[0].copy_to_device(x)
        assert [int((each.copy_to_host() == 1234).sum()) for each in arrays] == [1, 0, 0]
        assert table.stats().bytes_downloaded == 3 * x.nbytes


def test_a_kernels_host_arrays_are_counted_both_ways(hooked, add):
    total, term = np.zeros(MiB, np.int32), random(4 * MiB)
    with hooked():
        for _ in range(6):
            add(total, term)
    rows = sorted((row["library"], row["direction"], row["nbytes"]) for row in traffic.rows())
    assert rows == [("numba", way, 12 * term.nbytes) for way in ("download", "upload")]
    np.testing.assert_array_equal(total, 6 * term)


def test_hints_are_obeyed(hooked, add):
    total, term = np.zeros(MiB, np.int32), random(4 * MiB)
    with hooked() as table:
        add(cuda.In(total), cuda.In(term))
        assert (total.any(), table.stats().bytes_downloaded) == (False, 0)
        add(cuda.InOut(total), cuda.to_device(term))
        np.testing.assert_array_equal(total, term)
        before = table.stats()
        add(cuda.Out(total), cuda.to_device(term[:8].repeat(MiB // 8)))
        sent = table.stats().bytes_uploaded - before.bytes_uploaded
        assert (sent, table.stats().bytes_downloaded - before.bytes_downloaded) == (4 * MiB,) * 2


def test_a_hint_of_the_programs_own_needs_no_value(hooked):
    class Hint(cuda.args.ArgHint):
        def __init__(self):
            pass

    with hooked():
        assert cuda.dispatcher.wrap_arg(hint := Hint()) is hint


def test_numba_still_warns_of_host_arrays(hooked, add):
    total, term = np.zeros(MiB, np.int32), random(4 * MiB)

    def caught():
        with warnings.catch_warnings(record=True) as found:
            warnings.simplefilter("always")
            add(total, term)
        return [(w.category, str(w.message), w.filename) for w in found if "Host" in str(w.message)]

    expected = caught()
    with hooked():
        assert [caught() for _ in range(3)] == [expected] * 3
    assert len(expected) == 2


def test_streams_and_pinned_arrays_keep_their_order(hooked, controls):
    x, stream = random(4 * MiB), cuda.stream()
    pinned, target = cuda.pinned_array_like(x), cuda.device_array_like(x)
    with hooked() as table:
        source = [cuda.to_device(x, stream) for _ in range(2)][-1]
        with controls.hold(int(stream.handle)):
            source.copy_to_device(x, stream)
            source.copy_to_host(pinned, stream)
            target.copy_to_device(pinned, stream)
        np.testing.assert_array_equal(target.copy_to_host(stream=stream), x)
        assert table.stats().hits == 1
