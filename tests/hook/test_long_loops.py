"""Whichever way of copying is quickest on a host, no loop goes on losing to its library.

Times are in copies of 1 MiB by the engine. They are near those of an H100's host.
"""

import itertools

import numpy as np
import pytest
from clocked_library import COPY, Library
from support import MiB, random

import memotable
from memotable.api import store_of
from memotable.hook import copies, costs
from memotable.traffic import Line, traffic

pytestmark = pytest.mark.watch


@pytest.fixture
def library(emulator, clock, slow_link, monkeypatch):
    def finding(*args):
        clock.now += COPY / 5
        return find(*args)

    find = traffic.line
    monkeypatch.setattr(traffic, "line", finding)
    monkeypatch.setattr(costs, "engine_wins", lambda nbytes: False)
    with memotable.MemoTable(backend=emulator) as table:
        yield Library(table, clock)


def speed(library, arrays):
    """Upload these, and return the speed as a share of the library's own."""
    began, calls = library.clock.now, 0
    for a in arrays:
        assert library.upload(a)[-1] == a[-1]
        calls += 1
    return calls * library.stock / (library.clock.now - began)


def rewrites(library, x, calls, passes):
    """One array, which is rewritten before every so many calls."""
    for call in range(calls):
        if call % passes == 0:
            library.clock.now += costs.write_faults(store_of(library.table).protected_bytes(x))
            x += 1
        yield x


def held_up_at_first(library, arrays, delay):
    library.latency += delay
    yield next(arrays)
    library.latency -= delay
    yield from arrays


@pytest.mark.parametrize("delay", [0, COPY, 1.0], ids=["warm", "cold", "starting CUDA"])
@pytest.mark.parametrize("passes", [2, 4, 16, 1000])
def test_an_entry_is_not_kept_for_beating_only_the_first_copy(library, passes, delay):
    library.stock, library.latency = COPY / 2, 0.4 * COPY
    arrays = held_up_at_first(library, rewrites(library, random(MiB), 1000, passes), delay)
    speed(library, itertools.islice(arrays, 300))
    assert speed(library, arrays) > 0.95


def test_an_entry_that_pays_is_tried_five_times_and_kept(library):
    library.stock, library.latency = 2 * COPY, 0.4 * COPY
    x = random(MiB)
    speed(library, [x] * 500)
    assert (library.table.stats().hits, library.stock_calls) == (493, 5)


def test_hits_that_cost_next_to_nothing_earn_no_trial(library):
    speed(library, [random(32 * MiB)] * 50)
    assert library.table.stats().hits == 48


def test_a_first_copy_that_waits_for_kernels_makes_no_entry_seem_to_pay(library, monkeypatch):
    def waiting(stream):
        library.clock.now += 100 * COPY

    monkeypatch.setattr(library.table.backend.driver, "synchronize_stream", waiting)
    x = random(MiB)
    speed(library, rewrites(library, x, 30, 2))
    assert (len(library.table), library.table.stats().refreshes < 8) == (0, True)


@pytest.mark.parametrize("stock", [0.8, 1.15], ids=["library wins", "engine wins but for deciding"])
def test_epochs_over_many_small_arrays_lose_little(library, monkeypatch, stock):
    monkeypatch.setattr(costs, "MOST_AT_STAKE", 10 * COPY)
    library.stock, library.latency = stock * COPY, COPY / 10
    arrays = [np.full(MiB // 4, i, "i4") for i in range(150)]
    speed(library, arrays * 4)
    assert speed(library, arrays * 8) > 0.95


def test_quick_hits_on_a_whole_array_do_not_speak_for_its_slices(library):
    library.stock, library.latency = COPY / 2, COPY
    x = random(16 * MiB)
    for _ in range(3):
        library.upload(x)
    hits = library.table.stats().hits
    speed(library, np.split(x, 16) * 20)
    assert (hits, library.table.stats().hits < 160) == (1, True)


def test_a_refresh_that_is_always_slow_counts_in_full(library, monkeypatch):
    def slow(*args):
        filled = fill(*args)
        library.clock.now += 6 * COPY * (filled.changed > 0)
        return filled

    fill = copies.fill
    monkeypatch.setattr(copies, "fill", slow)
    library.latency = 0.3 * COPY
    arrays = rewrites(library, random(MiB), 1200, 12)
    speed(library, itertools.islice(arrays, 300))
    assert speed(library, arrays) > 0.95


def test_batches_of_many_lengths_rest_together_and_are_counted_in_full(library):
    library.stock, x = COPY / 2, random(2 * MiB)
    batches = [x[: x.size // 2 + extra] for extra in range(600)]
    assert speed(library, (np.add(batch, 1, out=batch) for batch in batches)) > 0.95
    [row] = traffic.rows()
    assert row["nbytes"] == sum(batch.nbytes for batch in batches)


def test_downloads_that_the_library_wins_come_to_rest(library, monkeypatch):
    monkeypatch.setattr(costs, "MOST_AT_STAKE", 10 * COPY)
    library.stock, x = COPY / 2, random(MiB)
    for _ in range(2000):
        library.download(x)
    assert 2000 * library.stock / library.clock.now > 0.94


def test_hits_that_save_little_do_not_keep_a_size_awake(library, monkeypatch):
    def finding(name, direction):
        find(name, direction)
        return line

    find, kept, refilled = traffic.line, Line(), Line()
    monkeypatch.setattr(traffic, "line", finding)
    library.stock, library.latency = 0.6 * COPY, 0.35 * COPY
    steady, x = random(MiB), random(MiB, seed=1)
    for _ in range(300):
        line = kept
        library.upload(steady)
        line = refilled
        speed(library, rewrites(library, x, 3, 1))
    assert 1200 * library.stock / library.clock.now > 0.95
