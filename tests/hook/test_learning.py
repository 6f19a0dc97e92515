"""What the hook learns from each line's timings. The clock moves only as the tests say."""

import inspect
import mmap
import threading

import numpy as np
import pytest
from clocked_library import COPY, Library
from support import MiB, random

import memotable
from memotable.api import store_of
from memotable.cache import giving_way
from memotable.hook import costs
from memotable.hook.copies import DeclinedError
from memotable.traffic import Reason, traffic


@pytest.fixture
def library(emulator, clock, slow_link):
    with memotable.MemoTable(backend=emulator) as table:
        yield Library(table, clock)


def reasons():
    return [row["reason"] for row in traffic.rows()]


def new_twice(i, x, upload):
    for a in [x + i] * 2:
        upload(a)


def new_thrice(i, x, upload):
    for a in [x + i] * 3:
        upload(a)


def nearly_half_rewritten(i, x, upload):
    x[: x.size * 45 // 100] = i
    upload(x)


def rewritten_then_twice(i, x, upload):
    x.fill(i)
    for _ in range(2):
        upload(x)


@pytest.mark.watch
@pytest.mark.parametrize(
    "step", [new_twice, new_thrice, nearly_half_rewritten, rewritten_then_twice]
)
def test_a_loop_that_cannot_gain_loses_little(library, clock, step):
    x, calls = random(MiB), []

    def upload(a):
        calls.append(len(library.table) and costs.write_faults(a.nbytes * 45 // 100))
        np.testing.assert_array_equal(library.upload(a), a)

    for i in range(400):
        step(i, x, upload)
    faults = sum(calls) if step is nearly_half_rewritten else 0
    assert len(calls) * COPY / (clock.now + faults) > 0.96


@pytest.fixture
def rewriting(library, clock, monkeypatch):
    """As on an H100, the faults of a watched rewrite take as long as about 15 copies."""
    monkeypatch.setattr(costs, "_WRITE_FAULT", 12e-6)

    def run(x, rewrites, passes, batches, step=1, dtype=None):
        """The loop's time, as a share of what its copies would take uncached."""
        for i in range(rewrites):
            methods = [mirror.monitor.method for mirror in store_of(library.table).mirrors]
            clock.now += costs.write_faults(x.nbytes) * ("watch" in methods)
            x.fill(i)
            for batch in np.split(x[::step], batches) * passes:
                result = library.upload(batch, dtype)
                assert result[-1] == i
        return clock.now / (rewrites * passes * batches * result.nbytes / MiB * COPY)

    return run


@pytest.mark.watch
@pytest.mark.parametrize("batches", [1, 4])
@pytest.mark.parametrize("passes", [2, 3, 4, 8])
def test_a_buffer_whose_hits_do_not_pay_for_its_faults_loses_little(rewriting, passes, batches):
    assert rewriting(random(batches * MiB), 600 // passes, passes, batches) < 1.05


@pytest.mark.watch
@pytest.mark.parametrize(("step", "dtype", "passes"), [(1, "f4", 22), (16, None, 40)])
def test_faults_are_those_of_the_host_pages_and_not_of_the_result(rewriting, step, dtype, passes):
    assert rewriting(np.zeros(step * MiB // 4), 2000 // passes, passes, 1, step, dtype) < 1.15


@pytest.mark.watch
def test_what_finds_no_room_is_charged_no_faults(library, rewriting):
    x, library.table.limit = random(16 * MiB), 12 * MiB
    for i in range(40):
        x[5000] += i % 4 == 3
        assert library.upload(x)[5000] == x[5000]
    assert library.table.stats().bytes_uploaded < 40 * x.nbytes / 3


@pytest.mark.watch
@pytest.mark.parametrize("passes", [2, 6, 10])
def test_a_rewrite_that_several_batches_find_is_charged_once(library, rewriting, passes):
    x = random(16 * MiB)
    rewriting(x, 1, passes, 16)
    [policy] = library.copier._policies.values()
    before, batches = policy.debt, np.split(x, 16)
    x += 1
    while len(library.table):
        library.upload(batches.pop(0))
    assert policy.debt - before == pytest.approx(costs.write_faults(x.nbytes), rel=0.05)


@pytest.mark.watch
@pytest.mark.parametrize("batches", [1, 4])
def test_a_buffer_that_is_seldom_rewritten_keeps_its_entry(library, rewriting, batches):
    assert rewriting(random(batches * MiB), 6, 40, batches) < 0.45
    stats = library.table.stats()
    assert stats.refreshes == 5 * batches
    assert stats.bytes_uploaded == (7 * batches + 2) * MiB  # One pass and two trials had no entry.


@pytest.mark.watch
def test_one_rewritten_batch_does_not_cost_the_entry_of_all(library, rewriting):
    x = random(8 * MiB)
    rewriting(x, 1, 2, 8)
    sent = library.table.stats().bytes_uploaded
    x[: x.size // 8] = 1
    for batch in np.split(x, 8) * 2:
        np.testing.assert_array_equal(library.upload(batch), batch)
    assert library.table.stats().bytes_uploaded - sent < 2 * MiB


@pytest.mark.watch
def test_an_array_that_is_not_watched_is_charged_no_faults(library, rewriting, monkeypatch):
    monkeypatch.setattr(costs, "hashing_pays", lambda nbytes: True)
    assert rewriting(np.frombuffer(mmap.mmap(-1, MiB), "i4"), 20, 4, 1) < 0.35


@pytest.mark.watch
def test_a_line_that_has_lost_caches_again_when_its_arrays_stay(library):
    x = random(MiB)
    arrays = [*(a for i in range(4) for a in [x + i] * 2)]
    entries = []
    for _ in range(400):
        library.upload(arrays.pop(0) if arrays else x)
        entries.append(len(library.table))
    assert (entries[10], entries[-1]) == (0, 1)
    assert library.table.stats().hits > 100


@pytest.mark.watch
def test_a_line_pays_its_debt_while_it_rests(library, monkeypatch):
    monkeypatch.setattr(costs, "engine_wins", lambda nbytes: False)
    x = random(MiB)
    arrays = [*(a for i in range(4) for a in [x + i] * 2)]
    for _ in range(1000):
        library.upload(arrays.pop(0) if arrays else x)
    assert library.table.stats().hits > 100


@pytest.mark.watch
def test_one_pause_while_a_copy_is_examined_does_not_end_caching(library, clock, monkeypatch):
    def pausing(nbytes):
        clock.now += pauses.pop(0) if pauses else 0
        return False

    monkeypatch.setattr(costs, "engine_wins", pausing)
    pauses, arrays = [0, 0.3], [random(MiB, seed=i) for i in range(7)]
    for x in arrays * 3:
        library.upload(x)
    assert (pauses, library.table.stats().hits) == ([], 7)


@pytest.mark.watch
def test_mirrors_that_have_yet_to_pay_are_no_debt(library):
    batches = [random(MiB, seed=i) for i in range(60)]
    for batch in batches * 3:
        library.upload(batch)
    [row] = traffic.rows()
    assert (row["calls"], row["hits"], row["bytes_spared"]) == (180, 60, 60 * MiB)
    assert row["line"].rpartition(":")[0] == inspect.getfile(Library)
    assert row["reason"] == Reason.FIRST.value[0]


@pytest.mark.watch
def test_many_small_arrays_get_entries_as_fast_as_those_pay(library, monkeypatch):
    monkeypatch.setattr(costs, "MOST_AT_STAKE", 10 * COPY)
    batches, entries = [random(MiB, seed=i) for i in range(40)], []
    for _ in range(14):
        for batch in batches:
            library.upload(batch)
        entries.append(len(library.table))
    assert (entries[:2], entries[-1]) == ([0, 5], 40)
    assert reasons() == [Reason.GRADUAL.value[0]]


@pytest.mark.watch
@pytest.mark.parametrize("source", ["file", "shared memory"])
def test_mapped_memory_is_cached_only_where_hashing_pays(library, monkeypatch, tmp_path, source):
    monkeypatch.setattr(costs, "hashing_pays", lambda nbytes: nbytes > MiB)
    with (tmp_path / "weights").open("w+b") as file:
        file.truncate(5 * MiB)
        mapping = mmap.mmap(file.fileno() if source == "file" else -1, 5 * MiB)
    small, large = np.frombuffer(mapping, "u1", MiB), np.frombuffer(mapping, "u1", offset=MiB)
    for _ in range(5):
        library.upload(small)
    assert (len(library.table), reasons()) == (0, [Reason.MAPPED.value[0]])
    for _ in range(3):
        library.upload(large)
    assert (len(library.table), library.table.stats().hits) == (1, 1)


@pytest.mark.watch
def test_small_arrays_are_not_held_to_the_pace_of_large_ones(library):
    """One line sends all of an offloaded model's weights."""
    library.latency, library.stock = 3 * COPY, 100 * COPY
    weights = [random(32 * MiB), *(random(MiB, seed=i) for i in range(4))]
    for weight in weights * 12:
        library.upload(weight)
    assert (len(library.table), library.table.stats().hits) == (5, 48)  # Two were trials.


@pytest.mark.watch
def test_what_small_temporaries_lose_does_not_keep_a_large_array_out(library):
    x, large = random(MiB), random(4 * MiB)
    for i in range(4):
        new_twice(i, x, library.upload)
    for _ in range(3):
        library.upload(large)
    assert (len(library.table), library.table.stats().hits) == (1, 1)


@pytest.fixture
def delays(library, clock, monkeypatch):
    """Each copy on the device takes the next of these seconds, until none are left."""
    delays, on_device = [], library.table.backend.driver.copy_on_device

    def slow(*args):
        clock.now += delays.pop(0) if delays else 0
        on_device(*args)

    monkeypatch.setattr(library.table.backend.driver, "copy_on_device", slow)
    return delays


@pytest.mark.watch
@pytest.mark.parametrize("seconds", [[0, 0, 1], [0, 1, 1, 1], [0, 0, *[1] * 9]])
def test_hits_that_are_held_up_do_not_cost_a_mirror(library, delays, seconds):
    x = random(MiB)
    delays += seconds
    for _ in range(14):
        library.upload(x)
    assert (library.table.stats().hits, delays) == (12, [])


@pytest.mark.watch
def test_a_mirror_whose_every_hit_is_slow_is_given_up(library, delays):
    x = random(MiB)
    delays += [0, *[1] * 9]
    for _ in range(10):
        library.upload(x)
    assert (len(library.table), library.table.stats().hits < 6) == (0, True)


@pytest.mark.watch
def test_filling_the_gaps_between_windows_is_no_loss(library, delays):
    x, length = random(64 * MiB), 4 * MiB // 4
    delays += [8 * COPY] * 40
    for start in range(0, 8 * length, length // 4):
        library.upload(x[start : start + length])
    assert len(library.table) == 1


@pytest.mark.parametrize(("stock", "share"), [(0.5 * COPY, 0.96), (2 * COPY, 0.04)])
@pytest.mark.parametrize("direction", ["upload", "download"])
def test_the_quicker_copy_makes_nearly_all(library, monkeypatch, stock, share, direction):
    monkeypatch.setattr(costs, "engine_wins", lambda nbytes: False)
    library.stock, arrays = stock, [random(MiB) for _ in range(6)]
    for x in arrays * 50:
        x += 1
        np.testing.assert_array_equal(getattr(library, direction)(x), x)
    stats = library.table.stats()
    assert library.stock_calls / 300 == pytest.approx(share, abs=0.02)
    assert stats.bytes_uploaded + stats.bytes_downloaded == 300 * MiB


def test_a_buffer_that_the_program_refills_stays_on_its_core(library, monkeypatch):
    monkeypatch.setattr(costs, "engine_wins", lambda nbytes: False)
    library.stock, buffers = 2 * COPY, [random(MiB), random(MiB)]
    for x in buffers * 50:
        x += 1
        library.upload(x)
    [row] = traffic.rows()
    assert (library.stock_calls, row["calls"], row["reason"]) == (99, 100, Reason.NEW.value[0])
    assert library.table.stats().misses < 30  # The line has come to rest.


@pytest.mark.watch
def test_a_line_that_rests_still_caches_what_can_gain(library, monkeypatch):
    monkeypatch.setattr(costs, "engine_wins", lambda nbytes: False)
    x, large, hits = random(MiB), random(4 * MiB), []
    for i in range(700):
        if i < 100:
            x += 1
        library.upload(large if 100 <= i < 103 else x)
        hits.append(library.table.stats().hits)
    assert (hits[99], hits[102], hits[-1] - hits[-11]) == (0, 1, 10)


@pytest.mark.parametrize("direction", ["upload", "download"])
def test_a_line_whose_library_is_quicker_loses_little_to_being_examined(
    library, clock, monkeypatch, direction
):
    def slow(nbytes):
        clock.now += COPY / 2
        return False

    monkeypatch.setattr(costs, "engine_wins", slow)
    monkeypatch.setattr(costs, "MOST_AT_STAKE", 10 * COPY)
    library.stock, arrays = 0.9 * COPY, [random(MiB) for _ in range(7)]
    for x in arrays * 300:
        x += 1
        getattr(library, direction)(x)
    assert 2100 * library.stock / clock.now > 0.96


def test_a_race_is_run_again(library, monkeypatch):
    monkeypatch.setattr(costs, "engine_wins", lambda nbytes: False)
    x, counts = random(MiB), []
    for i in range(200):
        library.stock = COPY / 2 if i < 20 else 2 * COPY
        library.download(x)
        counts.append(library.stock_calls)
    assert (counts[60], counts[190] - counts[100]) == (58, 0)


@pytest.mark.parametrize("refusal", [DeclinedError(Reason.PINNED), ZeroDivisionError()])
def test_a_line_that_is_always_declined_is_seldom_examined(library, refusal):
    library.refusal, x = refusal, random(MiB)
    for _ in range(300):
        np.testing.assert_array_equal(library.upload(x), x)
    assert (library.stock_calls, library.asked < 15) == (300, True)
    assert reasons() == [getattr(refusal, "reason", Reason.UNMATCHED).value[0]]


def test_an_interrupt_is_not_taken_for_a_refusal(library):
    library.refusal = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        library.upload(random(MiB))
    assert library.stock_calls == 0


def test_a_closed_table_leaves_every_copy_to_the_library(library):
    library.upload(x := random(MiB))
    library.table.close()
    np.testing.assert_array_equal(library.download(library.upload(x)), x)
    assert library.stock_calls == 2


def test_shuffled_batches_get_their_remedy(library):
    x, rng = random(4 * MiB).reshape(256, -1), np.random.default_rng(0)
    for _ in range(5):
        library.upload(x[rng.permutation(256)[:64]])
    [row] = traffic.rows()
    assert "index it on the device" in row["remedy"]


def test_small_copies_are_recorded_as_such(library):
    library.upload(random(64))
    assert (reasons(), library.copier.store) == ([Reason.SMALL.value[0]], None)


@pytest.mark.watch
def test_downloads_are_remembered_only_while_they_come_back(library):
    x, kept, entries = random(4 * MiB), [], []
    for i in range(12):
        kept.append(library.download(x + i))
        entries.append(len(library.table))
        if 3 <= i < 8:
            np.testing.assert_array_equal(library.upload(kept[-1]), x + i)
    assert (entries, library.table.stats().hits) == ([0, 0, 0, 0, 1, 2, 3, 4, 5, 5, 5, 5], 4)


@pytest.mark.watch
def test_what_the_first_entry_sets_up_is_not_held_against_its_line(library, clock, monkeypatch):
    x, has_slabs, delays = random(4 * MiB), giving_way.has_slabs, [0.01]

    def slow_at_first(context):
        clock.now += delays.pop() if delays else 0
        return has_slabs(context)

    monkeypatch.setattr(giving_way, "has_slabs", slow_at_first)
    for _ in range(10):
        x = library.download(library.upload(x))
    assert (delays, library.table.stats().hits) == ([], 8)


def test_an_array_that_others_could_write_to_is_never_remembered(library):
    for _ in range(4):
        library.upload(library.download(random(4 * MiB), new=False))
    assert library.table.stats().hits == 0


@pytest.mark.watch
@pytest.mark.parametrize("method", ["copy_on_device", "copy_to_host"])
def test_a_write_on_the_device_cannot_part_a_download_from_its_mirror(library, monkeypatch, method):
    d, driver = random(4 * MiB), library.table.backend.driver
    copy = getattr(driver, method)

    def copy_and_write(*args):
        copy(*args)
        np.add(d, 1, out=d)

    monkeypatch.setattr(driver, method, copy_and_write)
    for _ in range(3):
        host = library.download(d)
        np.testing.assert_array_equal(library.upload(host), host)
    assert library.table.stats().hits == 2


def test_a_thread_without_a_context_is_given_none(library, emulator):
    handles = []

    def work():
        library.upload(random(MiB))
        handles.append(emulator.driver.current_handle())

    (thread := threading.Thread(target=work)).start()
    thread.join()
    assert (handles, library.stock_calls) == ([0], 0)
