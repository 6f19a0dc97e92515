"""Every view of an owner is served from its entry, and costs about what it reaches."""

import ctypes
import itertools

import numpy as np
import pytest
from changing import HIT, SIZES, call, paged, settle
from lifetimes import allocated, no_gc, unchecked_loans
from numpy.lib.stride_tricks import sliding_window_view
from support import KiB, MiB, eventually, host, pointer, random, same

import memotable
from memotable import MemoTable

VIEWS = {
    "slice": lambda x: x[3:-5],
    "transposed": lambda x: x.T,
    "reshaped": lambda x: x.reshape(4, -1, 2),
    "permuted": lambda x: x.reshape(-1, 4, 8).transpose(2, 0, 1),
    "reversed": lambda x: x[::-1, ::-1],
    "strided": lambda x: x[::3, 1::2],
    "column": lambda x: x[:, 7],
    "broadcast": lambda x: np.broadcast_to(x[5], (3, 7, 32)),
    "windows": lambda x: sliding_window_view(x[:9].ravel(), 5),
    "floats": lambda x: x.view("f4"),
    "wide": lambda x: x.view("i8")[:, ::-1],
    "odd bytes": lambda x: x.ravel().view("u1")[1:-3].view("i4")[::-1],
    "records": lambda x: x.view("i2,i2,i4,i8")[::-2],
    "big-endian": lambda x: x.view(">i4")[::-1],
    "big-endian complex": lambda x: x.view(">c8"),
    "element": lambda x: x[2, 3, ...],
}


def sent(table):
    return table.stats().bytes_uploaded


@pytest.mark.parametrize("nbytes", SIZES.values(), ids=SIZES)
@pytest.mark.parametrize("in_parts", [False, True])
@pytest.mark.parametrize("how", ["asarray", "shared", "lookup"])
def test_no_view_of_resident_bytes_sends_anything(table, how, in_parts, nbytes):
    x = random(nbytes).reshape(-1, 32)
    for part in np.array_split(x.ravel().view("u1"), 3 if in_parts else 1):
        table.asarray(part)
    before = table.stats()
    for view, order in itertools.product(VIEWS.values(), [None, "F"]):
        d = getattr(table, how)(view(x), order=order)
        same(d, view(x))
        assert how == "asarray" or pointer(d) % 256 == 0
    after = table.stats()
    assert (after.hits - before.hits, after.bytes_uploaded, len(table)) == (
        2 * len(VIEWS),
        nbytes,
        1,
    )
    assert after.device_bytes <= 2.5 * nbytes


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_are_right_in_a_context_of_the_users(emulator, view):
    x = random(4 * KiB).reshape(-1, 32)
    with MemoTable(backend=emulator) as table, emulator.use_context(emulator.create_context()):
        table.shared(x)
        assert call(table, view(x)) == HIT


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_without_the_kernel_each_view_is_cached_by_itself(table, monkeypatch, view):
    monkeypatch.setattr(table.backend.driver, "can_gather", lambda: False)
    monkeypatch.setattr(table.backend.driver, "gather", None)
    x = random(SIZES["medium"]).reshape(-1, 32)
    settle(table, view(x))
    x += 1
    assert call(table, view(x))[0] == "refresh"


EXACT = [*itertools.product("bBhHiIqQ", "bBhHiIqQfd"), "fd", "df", "FD", "DF"]


@pytest.mark.parametrize(("source", "target"), [tuple(p) for p in EXACT if p[0] != p[1]])
def test_a_cast_on_the_device_has_numpys_very_bits(table, source, target):
    bits = np.random.default_rng(0).integers(0, 256, 64 * KiB, np.uint8)
    x = bits.view(source)  # These include NaNs, subnormal numbers and ones that overflow.
    table.shared(x)
    with np.errstate(all="ignore"):
        expected = x[::-1].astype(target)
    assert host(table.asarray(x[::-1], target)).tobytes() == expected.tobytes()
    assert sent(table) == x.nbytes


@pytest.mark.parametrize("target", ["i4", "f2", "?"])
def test_other_casts_are_numpys_own_and_share_an_entry(table, target):
    x = np.linspace(-9, 9, 6000).reshape(-1, 30)
    table.shared(x)
    assert call(table, x, dtype=target) == ("miss", x.size * np.dtype(target).itemsize)
    assert [call(table, a, dtype=target) for a in (x[5:9], x.T, x[::-1])] == [HIT] * 3


def test_a_cast_never_reads_what_the_view_skips(table):
    x = np.ones((64, 32))
    x[:, 0] = np.nan  # Its cast to an integer would warn.
    for rows in range(0, 64, 2):
        same(table.asarray(x[rows : rows + 2, 1:], "i4"), np.ones((2, 31), "i4"))


@pytest.mark.parametrize("how", ["asarray", "shared"])
def test_overlapping_windows_of_a_cached_array_take_no_more_room(table, how):
    x = random(16 * MiB)
    table.shared(x)
    for start in range(0, 56 * 65_537, 65_537):
        same(getattr(table, how)(x[start : start + MiB // 2]), x[start : start + MiB // 2])
    assert (sent(table), table.stats().hits) == (x.nbytes, 56)
    assert table.stats().peak_bytes <= x.nbytes + 2 * MiB


def test_an_aligned_slice_is_a_window_and_any_other_view_is_copied_once(table):
    x = random(MiB)
    whole = table.shared(x)
    assert pointer(table.shared(x[64:90_000])) == pointer(whole) + 256
    held = [table.shared(view) for view in (x[1:], x[::-1], x[2:])]
    assert [pointer(table.shared(view)) for view in (x[1:], x[::-1])] == list(
        map(pointer, held[:2])
    )
    last = pointer(held.pop())
    assert pointer(table.shared(x[2:])) == last


@pytest.mark.parametrize("how", ["asarray", "shared"])
@pytest.mark.parametrize("order", ["forward", "backward", "shuffled", "overlapping"])
def test_views_that_come_first_fill_the_entry(table, how, order):
    x, rng, length = random(8 * MiB), np.random.default_rng(0), 8 * KiB
    starts = np.arange(0, x.size, length)
    starts = {
        "forward": starts,
        "backward": starts[::-1],
        "shuffled": rng.permutation(starts),
        "overlapping": rng.integers(0, x.size, 300),
    }[order]
    for start in starts:
        same(getattr(table, how)(x[start : start + length]), x[start : start + length])
    call(table, x)
    assert (sent(table), len(table)) == (x.nbytes, 1)
    assert table.stats().peak_bytes <= 1.1 * x.nbytes


def test_a_slice_of_a_huge_array_costs_a_slice(emulator):
    x = np.zeros(3 << 30, np.uint8)
    with MemoTable(backend=emulator) as table:
        for start in range(0, x.size, 256 * MiB):
            x[start + 5] = 1
            settle(table, x[start : start + MiB])
        assert sent(table) == allocated(emulator) == table.stats().device_bytes == 12 * MiB


def test_columns_are_sent_alone_until_the_whole_is_cheaper(table):
    x = random(8 * MiB).reshape(-1, 64)
    for _ in range(20):
        call(table, x[:, 0])
    assert sent(table) == x.nbytes // 64
    for column in x.T:
        call(table, column)
    assert sent(table) <= 1.3 * x.nbytes
    assert (len(table), table.stats().device_bytes <= 1.02 * x.nbytes) == (1, True)
    x[::2] += 1
    assert call(table, x[:, 0]) == ("refresh", x.nbytes // 64)


@pytest.mark.parametrize("how", ["asarray", "shared"])
def test_tiny_rows_take_a_bounded_number_of_extents(table, how, monkeypatch):
    monkeypatch.setattr("memotable.cache.range_update._MAX_EXTENTS", 50)
    x = random(512 * KiB).reshape(-1, 4)
    for index in np.random.default_rng(0).integers(0, len(x), 500):
        same(getattr(table, how)(x[index]), x[index])
    [entry] = table._store.live_entries()
    assert 50 <= len(entry.owned) < 55
    call(table, x)
    assert call(table, x[7]) == HIT


def test_many_extents_are_joined_when_one_call_needs_them_all(table):
    x = random(4 * MiB).reshape(64, -1)
    for batch in x[::-1]:
        table.asarray(batch)
    same(table.asarray(x), x)
    [entry] = table._store.live_entries()
    assert (len(entry.extents), sent(table), table.stats().peak_bytes) == (1, x.nbytes, x.nbytes)


@pytest.mark.watch
def test_a_refresh_with_many_axes_is_one_copy_and_one_gather(table, monkeypatch):
    x = paged(4 * MiB)
    view = x.reshape((2,) * 20).transpose(np.random.default_rng(0).permutation(20))
    settle(table, view)
    x[5000:9000] = -1
    copies, copy = [], table.backend.driver.copy_to_device
    monkeypatch.setattr(table.backend.driver, "copy_to_device", lambda *a: copies.append(copy(*a)))
    assert call(table, view)[0] == "refresh"
    assert len(copies) <= 2


@pytest.mark.parametrize("how", ["asarray", "shared"])
@pytest.mark.parametrize("written", [100, 3 * MiB // 4], ids=["under the window", "elsewhere"])
def test_one_live_window_does_not_copy_the_whole_entry(emulator, how, written):
    x = paged(8 * MiB)
    with MemoTable(backend=emulator) as table, no_gc():
        settle(table, x)
        window, old = table.shared(x[: 128 * KiB]), x[: 128 * KiB].copy()
        x[written] = -1
        view = x if how == "asarray" else x[written // 64 * 64 :][: 128 * KiB]
        same(getattr(table, how)(view), view)
        table.stats()
        assert allocated(emulator) <= x.nbytes + 768 * KiB
        assert call(table, view) == HIT
        same(window, old)
        call(table, x)


def test_a_patch_beside_a_live_window_is_waited_for_on_that_windows_stream(emulator):
    x, (a, b) = paged(8 * MiB), (emulator.create_stream(), emulator.create_stream())
    with MemoTable(backend=emulator) as table:
        settle(table, x)
        window = table.shared(x[: MiB // 2], stream=a)
        x[MiB] = -1
        with emulator.hold(b), unchecked_loans():
            table.shared(x[MiB:], stream=b)
            copy = table.asarray(x[MiB:], stream=a)
        same(copy, x[MiB:])
        same(window, x[: MiB // 2])


def test_a_result_outlives_the_copy_that_a_refresh_makes_of_it(emulator):
    x, stream = paged(6 * MiB), emulator.create_stream()
    with MemoTable(backend=emulator) as table:
        old = table.shared(x)
        x[MiB] = -1
        table.lookup(x)
        with emulator.hold(stream), unchecked_loans():
            new = table.shared(x, stream=stream)
            del old
            table.stats()
        same(new, x)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_earlier_results_keep_their_values_and_the_entry_goes_with_its_owner(emulator, view):
    x = random(SIZES["medium"]).reshape(-1, 32)
    with MemoTable(backend=emulator) as table, no_gc():
        table.shared(x)
        earlier, old = table.shared(view(x)), view(x).copy()
        x += 1
        call(table, view(x))
        del x
        assert len(table) == 0
        same(earlier, old)
        del earlier
        eventually(lambda: allocated(emulator) == 0)


def test_paranoid_sees_a_write_to_a_derived_result(table, backend):
    x, zero = random(4 * KiB), np.zeros(1, np.int32)
    d = table.shared(x[::-1], validate="paranoid")
    backend.driver.copy_to_device(pointer(d), zero.ctypes.data, 4, 0)
    with pytest.raises(memotable.MemoTableError, match="someone wrote to it"):
        table.shared(x[::-1], validate="paranoid")


def test_an_inserted_slice_serves_the_views_inside_it(table):
    x = random(64 * KiB)
    table.insert(x[1000:5000], memotable.upload(x[1000:5000]))
    assert call(table, x[4000:1500:-1]) == HIT
    assert call(table, x) == ("miss", x.nbytes - 16_000)


def test_freeing_a_slices_buffer_spares_the_other_slices(table):
    x = random(64 * KiB)
    table.shared(x[:1000])
    table.buffer(x[8000:]).free()
    assert (x[:1000] in table, x[8000:] in table) == (True, False)


def test_copies_on_borrowed_streams_strand_no_memory(emulator):
    x = paged(MiB)
    with MemoTable(backend=emulator) as table:
        for i in range(20):
            x[5000], stream = i, emulator.create_stream()
            out = table.asarray(x, stream=stream.ptr)
            same(out, x)
        [entry] = table._store.live_entries()
        blocks = emulator.devices[0].blocks
        assert len(entry.owned) == 1
        assert len(blocks) <= 1 + 20  # Only the results wait for their streams.


def test_a_view_that_leaves_its_owner_is_cached_by_itself(table):
    x = random(4 * KiB)
    first = np.ctypeslib.as_array((ctypes.c_int32 * 1).from_address(x.ctypes.data))
    beyond = np.lib.stride_tricks.as_strided(first, (1000,), (4,))
    settle(table, beyond)
    x[900] = 0
    assert call(table, beyond)[0] == "refresh"


@pytest.mark.watch
def test_a_result_derived_while_the_watch_is_lost_is_not_reused(table):
    x = paged(8 * MiB)
    table.asarray(x[:1000]), table.asarray(x[MiB:])
    with memotable.pinned(x):
        pass
    table.shared(view := x[:2000][::-1])
    x[0] = -7
    table.asarray(x[:2000])
    same(table.shared(view), view)


def test_a_small_slice_does_not_keep_its_whole_array_on_the_device(emulator):
    x, y = random(2 * MiB), random(2 * MiB)
    with MemoTable(backend=emulator, limit=3 * MiB) as table:
        table.shared(x)
        small = table.shared(x[:1024])
        same(table.shared(y), y)
        assert allocated(emulator) == y.nbytes + small.nbytes


def test_derived_results_that_took_an_upload_count_against_the_limit(backend):
    arrays = [random(64 * KiB)[::-1] for _ in range(4)]
    with MemoTable(backend=backend, limit=3 * 64 * KiB) as table:
        held = [table.shared(x) for x in arrays[:3]]
        with pytest.raises(memotable.OutOfMemoryError, match="limit"):
            table.shared(arrays[3])
        assert (table.stats().device_bytes, table.stats().idle_bytes) == (3 * 64 * KiB, 0)
        for d, x in zip(held, arrays, strict=False):
            same(d, x)


def test_a_view_that_fits_only_once_is_cached_as_it_is_asked_for(backend):
    x = random(64 * KiB)[::-1]
    with MemoTable(backend=backend, limit=x.nbytes) as table:
        settle(table, x)
        with pytest.raises(memotable.OutOfMemoryError, match="limit"):
            table.shared(random(128 * KiB)[::-1])


def test_a_thin_column_is_sent_where_checking_would_hash_the_whole_array(table):
    x = random(16 * MiB).reshape(1024, -1)
    settle(table, x, validate="digest")
    hashed = table.stats().bytes_hashed
    settle(table, x[:, 5], validate="digest")
    assert table.stats().bytes_hashed - hashed <= 2 * x[:, 5].nbytes


def test_columns_across_two_extents_join_them_once(table):
    x = random(4 * MiB).reshape(1024, -1)
    table.asarray(x[:512]), table.asarray(x[512:])
    assert call(table, x[:, 5]) == HIT
    [entry] = table._store.live_entries()
    assert len(entry.extents) == 1


@pytest.mark.parametrize("view", [VIEWS["reversed"], VIEWS["slice"], lambda x: x[:, :30]])
def test_an_inserted_view_is_a_hit(table, view):
    x = random(64 * KiB).reshape(-1, 32)
    table.insert(view(x), memotable.upload(view(x)))
    assert (call(table, view(x)), len(table)) == (HIT, 1)


def test_freeing_or_inserting_a_slice_spares_the_array_around_it(backend):
    x = random(64 * KiB)
    with MemoTable(backend=backend, limit=x.nbytes, validate="trust") as table:
        table.shared(x)
        table.buffer(x[:10]).free()
        with pytest.raises(memotable.OutOfMemoryError):
            table.insert(x[:10], memotable.upload(x[:10]))
        assert call(table, x) == HIT


def test_a_shrinking_window_that_is_rewritten_leaves_no_old_extents_behind(table):
    x = paged(MiB)
    for turn in range(20):
        window = table.shared(x[256 * turn :])
        x[-1] += 1
    assert table.stats().device_bytes <= 1.1 * x.nbytes
    assert window[-1] == x[-1] - 1
    call(table, x)


def test_an_extent_that_moves_in_the_middle_of_a_refresh_is_not_written_afterwards(emulator):
    x = paged(16 * 64 * KiB).reshape(16, -1)
    with MemoTable(backend=emulator) as table:
        settle(table, x)
        held = [table.shared(x[7:9])]
        x[8, 0] = -1
        table.shared(x[7:9])  # The first extent now serves a range on each side of this one.
        held.append(table.shared(x[:7]))
        x[[3, 12], 0] = -1
        same(table.asarray(x), x)
        same(table.asarray(x), x)
