"""Which arrays get an entry, and which keep it. The same program always gets the same answers."""

import numpy as np
import pytest
from support import MiB, random

from memotable.copy.staging import stager
from memotable.diagnostics.traffic import Reason, traffic
from memotable.hook import rules

cupy = pytest.importorskip("cupy")


@pytest.fixture
def table(hooked_cupy, hashing_pays):
    return hooked_cupy


def upload(a):
    """Return whether the hook has made the copy, which must then be right."""
    if isinstance(result := cupy.asarray(a), str):
        return False
    np.testing.assert_array_equal(result, a)
    return True


def reasons():
    return [row["reason"] for row in traffic.rows()]


def test_a_loop_over_a_large_array_is_cached_from_its_second_batch(table):
    x = random(64 * MiB).reshape(64, -1)
    assert all(map(upload, [*x, *x, x[3, ::-1], x[:2].T]))
    stats = table.stats()
    assert (stats.bytes_uploaded, stats.peak_bytes, len(table)) == (65 * MiB, 64 * MiB, 1)
    assert table.report(holders=False).to_dict()["waste"] == []


def test_one_pass_over_a_mapped_file_makes_no_entry_but_a_second_does(table, tmp_path):
    random(64 * MiB).tofile(tmp_path / "volume")
    slabs, entries = np.memmap(tmp_path / "volume", "i4", "r").reshape(8, -1), []
    for _ in range(2):
        assert all(map(upload, slabs))
        entries.append(len(table))
    assert entries == [0, 1]


def test_the_parts_of_a_small_array_are_cached_only_once_they_repeat(table):
    x, entries = random(4 * MiB).reshape(4, -1), []
    for _ in range(3):
        assert all(map(upload, x))
        entries.append(len(table))
    assert (entries, table.stats().hits) == ([0, 1, 1], 4)


def test_many_separate_arrays_all_hit_in_their_third_pass(table):
    arrays = [np.full(MiB // 4, i, "i4") for i in range(200)]
    assert all(map(upload, arrays * 3))
    assert (table.stats().hits, reasons()) == (200, [Reason.FIRST.value[0]])


@pytest.mark.native
@pytest.mark.parametrize(("mib", "taken"), [(1, 1), (16, 5)])
def test_a_refilled_buffer_gets_no_entry_and_if_small_stays_with_the_library(table, mib, taken):
    x = random(mib * MiB)
    assert sum(upload(np.add(x, 1, out=x)) for _ in range(5)) == taken
    assert (table.stats().peak_bytes, table.stats().misses) == (0, 5)
    assert "index it on the device" in traffic.rows()[0]["remedy"]


def test_a_buffer_that_was_last_seen_long_ago_is_not_taken_for_refilled(table):
    arrays = [random(MiB, seed=i) for i in range(12)]
    assert all(upload(np.add(x, 1, out=x)) for x in arrays * 2)


def test_a_buffer_hits_once_it_is_no_longer_refilled(table):
    x = random(MiB)
    for step in range(20):
        upload(np.add(x, 1, out=x) if step < 10 else x)
    assert table.stats().hits == 9


@pytest.mark.watch
def test_a_few_changed_values_do_not_cost_the_entry(table):
    x = random(4 * MiB)
    for i in range(40):
        x[1] = i  # This lies between the sampled words.
        assert upload(x)
    assert (table.stats().refreshes, len(table)) == (38, 1)


@pytest.mark.parametrize(("hits", "is_kept"), [(2, False), (14, False), (15, True)])
def test_a_whole_rewrite_takes_fifteen_hits_to_afford(table, hits, is_kept):
    x = random(MiB)
    for _ in range(2 + hits):
        upload(x)
    assert upload(np.add(x, 1, out=x))
    assert (table.stats().hits, len(table)) == (hits, is_kept)


@pytest.mark.watch
def test_one_rewritten_batch_does_not_cost_the_entry_of_all(table):
    x = random(64 * MiB).reshape(64, -1)
    assert all(map(upload, x))
    x[5] += 1
    assert all(map(upload, x))
    assert (len(table), table.stats().hits >= 60) == (1, True)


def test_entries_that_die_unused_are_made_for_about_one_copy_in_150(table):
    memory, entries = bytearray(MiB), 0
    for _ in range(400):
        temporary = np.frombuffer(memory, np.int32)
        upload(temporary), upload(temporary)
        entries += len(table)
        del temporary
    assert 4 <= entries <= 7


def test_another_array_with_the_same_bytes_at_the_same_address_gets_no_entry(table):
    """So loading a file again takes no room on the device."""
    memory = bytearray(MiB)
    assert all(upload(np.frombuffer(memory, np.int32)) for _ in range(5))
    assert table.stats().peak_bytes == 0


def test_a_debt_stops_only_entries_of_its_own_size_and_is_repaid(table):
    temporary = random(MiB, seed=1)
    upload(temporary), upload(temporary)
    del temporary
    small, large = random(MiB), random(4 * MiB)
    for _ in range(3):
        upload(small), upload(large)
    assert (small in table, large in table) == (False, True)
    for _ in range(150):
        upload(small)
    assert small in table


@pytest.mark.parametrize(
    ("cores", "mib", "gains"),
    [(16, 4, False), (2, 32, False), pytest.param(16, 32, True, marks=pytest.mark.native)],
)
@pytest.mark.parametrize("is_mapped", [False, True])
def test_an_array_that_must_be_hashed_is_cached_only_where_that_pays(
    hooked_cupy, request, monkeypatch, tmp_path, cores, mib, gains, is_mapped
):
    monkeypatch.setattr(rules, "usable_cores", lambda: cores)
    x = random(mib * MiB)
    if is_mapped:
        x = np.memmap(tmp_path / "x", x.dtype, "w+", shape=x.shape)
    else:
        request.getfixturevalue("no_watch")
    assert all(map(upload, [x] * 3))
    stats = hooked_cupy.stats()
    assert [n > 0 for n in (stats.hits, stats.peak_bytes)] == [gains] * 2


@pytest.mark.watch
def test_with_a_watch_small_arrays_are_cached_whatever_hashing_costs(hooked_cupy):
    assert all(map(upload, [random(MiB)] * 3))
    assert hooked_cupy.stats().hits == 1


def test_only_lines_that_never_gain_are_waste(table):
    reused, rewritten = [random(MiB) for _ in range(3)], random(MiB)
    for _ in range(4):
        rewritten += 1
        for a in reused:
            cupy.asarray(a)
        cupy.asarray(rewritten)
    [row] = table.report(holders=False).to_dict()["waste"]
    assert (row["uploads"], row["nbytes"], row["cause"]) == (4, 4 * MiB, "new or rewritten")
    assert row["site"].startswith(__file__)
    assert sorted((row["calls"], row["hits"]) for row in traffic.rows()) == [(4, 0), (12, 6)]


def test_a_closed_table_leaves_every_copy_to_the_library(table):
    assert upload(x := random(MiB))
    table.close()
    assert not upload(x)


def test_an_interrupt_is_not_taken_for_a_refusal(table, stock_calls, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(stager, "send_bytes", interrupt)
    with pytest.raises(KeyboardInterrupt):
        upload(random(MiB))
    assert stock_calls == []
