"""Properties over random strided views."""

import math

import numpy as np
from changing import call, paged
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided
from support import KiB, MiB, same

import memotable
from memotable.detect.monitor import MIN_EAGER_WATCH_BYTES, MIN_WATCH_BYTES
from memotable.host.image import Image
from memotable.host.layout import Layout
from memotable.host.memory import address, address_range, merge, subtract
from memotable.host.packing import pack
from memotable.host.ranges import RangeMap, RangeSet

MEMORY = np.arange(2000, dtype=np.int32)
quick = settings(deadline=None, database=None, suppress_health_check=list(HealthCheck))


@st.composite
def tiny_views(draw):
    """Any strides at all: negative, zero, unaligned and overlapping."""
    axes = draw(
        st.lists(st.tuples(st.integers(1, 6), st.integers(-90, 90)), min_size=1, max_size=4)
    )
    return as_strided(MEMORY[1000:], *zip(*axes, strict=True))


def addresses(view):
    return address(view) + np.tensordot(view.strides, np.indices(view.shape), 1).ravel()


@quick
@given(tiny_views(), st.integers(-50, 500), st.integers(1, 200))
def test_the_range_for_some_addresses_holds_every_element_at_them(view, offset, length):
    at, low = addresses(view), address_range(view)[0] + offset
    image = Image.of(view, Layout.of(view, "f8", "C"))
    start, stop = image.offsets((low, low + length))
    found = set(range(start // 8, stop // 8))
    touched = set(np.flatnonzero((low < at + 4) & (at < low + length)))
    assert image.bounds == (at.min(), at.max() + 4)
    assert image.ascends == (np.diff(at) >= 4).all()
    assert touched <= found <= set(range(view.size))
    if image.ascends and found:
        assert touched == found
        assert image.addresses((start, stop)) == (at[min(found)], at[max(found)] + 4)


@quick
@given(tiny_views(), st.sampled_from("CF"), st.data())
def test_any_run_of_elements_can_be_gathered(view, order, data):
    start = data.draw(st.integers(0, view.size - 1))
    count = data.draw(st.integers(1, view.size - start))
    layout = Layout.of(view, None, order)
    gathered = np.empty(count, view.dtype)
    pack(Image.of(view, layout), 4 * start, gathered.view(np.uint8))
    assert np.array_equal(gathered, view.ravel(order)[start : start + count])


spans = st.builds(lambda start, n: (start, start + n), st.integers(0, 40), st.integers(1, 15))


@quick
@given(spans, st.lists(spans, max_size=5))
def test_span_arithmetic_agrees_with_sets(span, others):
    def points(some):
        return [i for one in some for i in range(*one)]

    assert points(merge(others)) == sorted(set(points(others)))
    assert points(subtract(span, others)) == sorted(set(range(*span)) - set(points(others)))


@quick
@given(st.lists(st.tuples(spans, st.sampled_from([None, "a", "b"])), max_size=8), spans)
def test_range_maps_and_sets_agree_with_a_dict(changes, asked):
    mapped, joined, model = RangeMap(), RangeSet(), {}
    for span, value in changes:
        if value is None:
            mapped.replace(span), joined.replace(span)
        else:
            mapped.put(span, value), joined.add(span)
        model |= dict.fromkeys(range(*span), value)
    inside = {i: model[i] for i in range(*asked) if model.get(i)}
    assert {i: v for start, stop, v in mapped.within(asked) for i in range(start, stop)} == inside
    assert joined.spans(asked) == merge((i, i + 1) for i in inside)
    assert mapped.gaps(asked) == joined.gaps(asked) == subtract(asked, joined.spans(asked))


@st.composite
def views(draw):
    """A base of about a threshold's size, and a view of it as slicing and transposing make."""
    nbytes = draw(
        st.sampled_from(
            [
                KiB,
                MIN_WATCH_BYTES,
                5 * MIN_WATCH_BYTES,
                MIN_EAGER_WATCH_BYTES,
                MIN_EAGER_WATCH_BYTES + 3 * MiB,
            ]
        )
    )
    dtype = np.dtype(draw(st.sampled_from(["u1", "i2", ">i4", "f8"])))
    inner = draw(st.lists(st.sampled_from([1, 2, 3, 7]), max_size=2))
    shape = [nbytes // dtype.itemsize // math.prod(inner) + draw(st.integers(-1, 4)), *inner]
    shape, skip = draw(st.permutations(shape)), draw(st.sampled_from([0, 1, 4000]))
    base = paged(skip + math.prod(shape) * dtype.itemsize, np.uint8)[skip:].view(dtype)
    base[:] = np.arange(base.size, dtype=np.uint8)
    steps = st.sampled_from([1, 1, 1, -1, 2, -3])
    cuts = [slice(draw(st.integers(0, 1)) if n > 1 else 0, None) for n in shape]
    view = base.reshape(shape)[tuple(cuts)][tuple(slice(None, None, draw(steps)) for _ in shape)]
    view = view.transpose(draw(st.permutations(range(view.ndim))))
    return base, np.broadcast_to(view, (2, *view.shape)) if draw(st.integers(0, 5)) == 5 else view


places = st.one_of(st.floats(0, 1), st.sampled_from([0.0, 1.0]))
writes = st.lists(st.tuples(places, st.sampled_from([1, 1, 3000, 1 << 30])), max_size=2)
asks = st.sampled_from(["auto", "auto", "auto", "digest", "paranoid", "lookup", "copy"])


@settings(quick, max_examples=60)
@given(
    views(),
    st.sampled_from([None, None, "f4"]),
    st.sampled_from([None, "C", "F"]),
    st.lists(st.tuples(writes, asks), min_size=3, max_size=8),
)
def test_every_answer_holds_the_values_of_its_time(backend, arrays, dtype, order, steps):
    (base, view), options, kept = arrays, {"dtype": dtype, "order": order}, None
    with memotable.MemoTable(backend=backend) as table:
        for changes, ask in steps:
            for place, count in changes:
                base[int(place * (base.size - 1)) :][:count] += 1
            if ask == "copy":
                same(table.asarray(view, **options), view, dtype)
            elif ask != "lookup":
                call(table, view, validate=ask, **options)
            elif (found := table.lookup(view, **options)) is not None:
                kept = found, view.copy()
            if kept is not None:
                same(*kept, dtype)
        call(table, view, **options)
        assert call(table, view, validate="digest", **options) == ("hit", 0)
