"""Every layout and dtype that an ndarray can have."""

import numpy as np
import pytest
from changing import HIT, SIZES, call, settle
from numpy.lib.stride_tricks import as_strided, sliding_window_view
from support import MiB, host, random, same

import memotable

sizes = pytest.mark.parametrize("nbytes", SIZES.values(), ids=SIZES)

VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.T,
    "reversed": lambda x: x[::-1, ::-1],
    "every other row": lambda x: x[::2],
    "without the first column": lambda x: x[:, 1:],
    "one column": lambda x: x[:, 3],
    "one row, two axes": lambda x: x[:1],
    "permuted": lambda x: x.reshape(-1, 4, 8).transpose(1, 0, 2),
    "new axes": lambda x: x[None, ::-1, None, :, None],
    "broadcast row": lambda x: np.broadcast_to(x[0], x.shape),
    "broadcast column": lambda x: np.broadcast_to(x[:, :1], x.shape),
    "broadcast matrix": lambda x: np.broadcast_to(x, (2, *x.shape)),
    "broadcast scalar": lambda x: np.broadcast_to(x[0, 0, ...], x.shape),
    "windows": lambda x: sliding_window_view(x.ravel(), 3),
    "square of windows": lambda x: as_strided(x, (200, 200), (12, 8)),
    "unaligned": lambda x: x.ravel().view(np.uint8)[1:-3].view(np.int32),
    "big-endian": lambda x: x.view(">i4"),
    "0-d": lambda x: x[1, 1, ...],
    "one element": lambda x: x[1:2, 1:2],
}


@sizes
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_fresh_view_hits_until_its_base_changes(table, nbytes, view):
    x = random(nbytes).reshape(-1, 32)
    kind, sent = call(table, view(x))
    assert kind == "miss"
    assert 0 < sent <= min(1.04 * view(x).nbytes, x.nbytes)
    assert call(table, view(x)) == HIT
    x[:2] += 1
    x[-1] += 1
    assert call(table, view(x))[0] == "refresh"
    assert call(table, view(x)) == HIT
    same(table.asarray(view(x)), view(x))


def test_views_that_start_at_one_address_never_collide(table):
    x = np.arange(16.0).reshape(4, 4)
    views = [x, x.T, x[0], x[:, 0], x[:2], x[::2], x[0, 0, ...], x[:0], x[:, :0], x[0, :1]]
    views += [x.view(np.int64), x.view(">f8"), x.ravel(), np.broadcast_to(x[0], (4, 4))]
    for view in views:
        call(table, view)
    assert table.stats().bytes_uploaded == x.nbytes
    assert [call(table, view) for view in views] == [HIT] * len(views)


@pytest.mark.parametrize("validate", ["auto", "digest", "trust", "paranoid"])
@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (0, 3, 2), (1,), (1, 1, 1), (5, 1)])
@pytest.mark.parametrize("options", [{}, {"dtype": "f4", "order": "F"}], ids=["as is", "cast"])
def test_degenerate_shapes(table, shape, options, validate):
    x = np.full(shape, 7.0)
    settle(table, x, validate=validate, **options)
    assert call(table, x, **options) == HIT
    same(table.asarray(x, **options), x, options.get("dtype"))


@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize("code", "?bhilqBHILQefdFD")
def test_numeric_dtypes(table, code, byteorder):
    x = np.arange(50).astype(np.dtype(code).newbyteorder(byteorder))
    settle(table, x)
    x[0] = 1
    assert call(table, x) == ("refresh", x.nbytes)


def test_bfloat16(table):
    x = np.arange(100).astype(pytest.importorskip("ml_dtypes").bfloat16)
    d = table.shared(x)
    assert d.dtype == x.dtype
    assert host(d).tobytes() == x.tobytes()
    assert x in table


@sizes
def test_bits_are_compared_and_not_values(table, nbytes):
    x = np.zeros(nbytes // 8)
    x[1] = np.nan
    table.shared(x)
    assert x in table
    x[0] = -0.0
    assert host(table.shared(x)).tobytes() == x.tobytes()


PADDED = np.dtype([("a", "u1"), ("b", "f8"), ("c", "i2", (3,))], align=True)
RECORDS = {
    "void": np.dtype("V12"),
    "packed": np.dtype([("a", "u1"), ("b", "f8")]),
    "padded": PADDED,
    "nested": np.dtype([("p", PADDED), ("q", "u1")], align=True),
    "big-endian": np.dtype([("a", ">i2"), ("b", ">f8")]),
    "big-endian and padded": PADDED.newbyteorder(">"),
}


@sizes
@pytest.mark.parametrize("step", [1, -2])
@pytest.mark.parametrize("dtype", RECORDS.values(), ids=RECORDS)
def test_records_hit_whatever_is_in_their_padding(table, dtype, step, nbytes):
    count = nbytes // dtype.itemsize
    raw = np.random.default_rng(0).integers(1, 100, count * dtype.itemsize, np.uint8)
    x = raw.view(dtype)[::step]
    settle(table, x)
    assert call(table, x, validate="digest") == call(table, x, validate="paranoid") == HIT
    x[0] = x[1]
    assert call(table, x)[0] == "refresh"
    assert call(table, x) == HIT


def test_one_field_and_some_fields_of_a_record(table):
    x = np.ones(20_000, PADDED)
    for fields in ("b", "c", ["a", "c"]):
        settle(table, x[fields])
        x["b"][5] += 1
        x["c"][5] += 1
        assert call(table, x[fields])[0] == "refresh"


def test_renaming_fields_in_place_gives_the_new_names(table):
    x = np.ones(4, [("a", "i4"), ("b", "f4")])
    earlier = table.shared(x)
    x.dtype.names = "c", "d"
    assert table.shared(x).dtype.names == ("c", "d")
    assert earlier.dtype.names == ("a", "b")


def test_an_element_larger_than_a_staging_buffer(table):
    x = random(15 * MiB).view(f"V{5 * MiB}")
    settle(table, x)
    x.view(np.int32)[-1] = 0
    assert call(table, x)[0] == "refresh"
    assert 0 < table.stats().bytes_uploaded - x.nbytes <= 5 * MiB


@sizes
@pytest.mark.parametrize(
    ("source", "target"),
    [("f8", "f4"), ("i1", "c16"), (">f4", "i8"), ("f4", ">f8"), ("g", "f8"), ("m8[s]", "i8")],
)
def test_casts(table, source, target, nbytes):
    x = random(nbytes // 4, source)
    assert call(table, x, dtype=target) == ("miss", x.size * np.dtype(target).itemsize)
    assert call(table, x, dtype=target) == HIT
    x[-1] = 0
    assert call(table, x, dtype=target)[0] == "refresh"
    same(table.asarray(x, target), x, target)


def test_equivalent_requests_share_an_entry(table):
    x = np.arange(6.0).reshape(2, 3)
    settle(table, x)
    assert call(table, x, dtype=float, order="C") == call(table, x, dtype="<f8", order="k") == HIT
    assert call(table, x, dtype="f4") == call(table, x, order="F") == HIT
    assert call(table, x, dtype="i4")[0] == "miss"


@sizes
@pytest.mark.parametrize("order", [None, "K", "A", "C", "F", "f"])
def test_order(table, order, nbytes):
    x = random(nbytes).reshape(-1, 32)
    for a, kept in (x, "C"), (x.T, "F"), (x.T[::2], "C"):
        wanted = kept if order in (None, "K", "A") else order.upper()
        for d in table.shared(a, order=order), table.asarray(a, order=order):
            assert (d.flags.c_contiguous, d.flags.f_contiguous) == (wanted == "C", wanted == "F")
            same(d, a)
        x[-1, 0] += 1
        assert call(table, a, order=order)[0] == "refresh"


@pytest.mark.cuda
@pytest.mark.parametrize("order", [None, "C", "F"])
def test_the_result_is_laid_out_as_by_cupy(table, order):
    for name, view in VIEWS.items():
        a = view(random(SIZES["small"]).reshape(-1, 32))
        ours, theirs = table.asarray(a, order=order), table.xp.asarray(a, order=order)
        assert (ours.shape, ours.strides) == (theirs.shape, theirs.strides), name
        assert ours.dtype == theirs.dtype, name


@pytest.mark.parametrize(
    ("a", "dtype", "message"),
    [
        (np.zeros(3, "M8[s]"), None, r"datetime64.*view\('int64'\)"),
        (np.zeros(3, "m8[s]"), None, r"timedelta64.*view\('int64'\)"),
        (np.array(["ab"]), None, r"U2.*view\('uint32'\)"),
        (np.array([b"ab"]), None, r"S2.*view\('uint8'\)"),
        (np.array(["ab"], "T"), None, "StringDType.*encode"),
        (np.array([{}]), None, "object.*numeric dtype"),
        (np.zeros(3, [("a", "O")]), None, "'O'.*numeric dtype"),
        (np.zeros(3, "g"), None, "float64"),
        (np.zeros(3, "G"), None, "complex128"),
        (np.zeros(3), object, "object.*numeric dtype"),
        (np.zeros(3), "(2,)f4", "numeric dtype"),
        (np.zeros(3), "V", "cannot be converted"),
        (np.zeros(3, PADDED), float, "cannot be converted.*one field"),
    ],
)
def test_what_no_device_holds_is_refused_before_anything_is_allocated(backend, a, dtype, message):
    resource = memotable.resources.TrackingResource(memotable.resources.DriverResource(backend))
    with memotable.MemoTable(resource=resource, backend=backend) as table:
        for ask in table.asarray, table.shared:
            with pytest.raises(memotable.UnsupportedArrayError, match=message):
                ask(a, dtype=dtype)
        assert (len(table), resource.peak_bytes) == (0, 0)


def test_a_bad_order_or_dtype_is_named(table):
    with pytest.raises(ValueError, match=r"order must be .* not 'Z'"):
        table.shared(np.ones(3), order="Z")
    for a in np.ones(3), [1, 2]:
        with pytest.raises(TypeError, match=r"^data type 'banana' not understood"):
            table.shared(a, dtype="banana")


def test_a_cast_that_fails_half_way_leaves_nothing(table):
    x = np.full(400_000, b"1.5")
    x[-1] = b"x"
    with pytest.raises(ValueError, match="could not convert"):
        table.shared(x, dtype=float)
    assert (len(table), table.stats().device_bytes) == (0, 0)
