"""Working sets that do not quite fit, and costs that must not grow with what is held."""

import numpy as np
import pytest
from lifetimes import small_device
from support import KiB, MiB, random, same

import memotable
from memotable import MemoTable
from memotable.cache.entry import Extent
from memotable.host.image import Image

SIZE = 64 * KiB
both = pytest.mark.parametrize("how", ["asarray", "shared"])


def visit(table, how, arrays, rounds):
    """The share of the visits that were hits."""
    before = table.stats().hits
    for x in [*arrays] * rounds:
        same(getattr(table, how)(x), x)
    return (table.stats().hits - before) / (len(arrays) * rounds)


@both
@pytest.mark.parametrize("slices", [False, True])
def test_a_cycle_that_does_not_quite_fit_keeps_most_of_its_hits(backend, how, slices):
    arrays = random(10 * SIZE).reshape(10, -1)
    arrays = list(arrays) if slices else [x.copy() for x in arrays]
    with MemoTable(backend=backend, limit=8 * SIZE) as table:
        assert visit(table, how, arrays, 20) > 0.6
        assert table.stats().peak_bytes == 8 * SIZE


@both
def test_so_does_one_with_no_limit(how):
    with small_device(16 * SIZE) as emulator, MemoTable(backend=emulator) as table:
        assert visit(table, how, [random(SIZE, seed=n) for n in range(10)], 20) > 0.6


@both
@pytest.mark.parametrize("slices", [False, True])
def test_a_new_working_set_replaces_the_old_one(backend, how, slices):
    arrays = random(16 * SIZE).reshape(16, -1)
    arrays = list(arrays) if slices else [x.copy() for x in arrays]
    with MemoTable(backend=backend, limit=8 * SIZE) as table:
        visit(table, how, arrays[:10], 4)
        visit(table, how, arrays[10:], 3)
        assert visit(table, how, arrays[10:], 1) == 1


@both
def test_an_owner_larger_than_the_budget_is_partly_resident(backend, how):
    x = random(64 * SIZE).reshape(64, -1)
    with MemoTable(backend=backend, limit=16 * SIZE) as table:
        visit(table, how, x, 1)
        assert visit(table, how, x, 3) >= 14 / 64
        assert table.stats().peak_bytes <= 16 * SIZE


def test_a_copy_of_an_array_larger_than_the_budget_sends_only_what_has_no_room(backend):
    x = random(8 * MiB)
    with MemoTable(backend=backend, limit=3 * MiB) as table:
        for turn in range(3):
            same(table.asarray(x), x)
            assert table.stats().bytes_uploaded == (8 + 5 * turn) * MiB
        x[[0, -1]] = 0
        same(table.asarray(x), x)
        same(table.asarray(x[::-1]), x[::-1])
        assert table.stats().peak_bytes == 3 * MiB


def test_windows_that_are_held_count_against_the_limit(backend):
    x = random(5 * SIZE).reshape(5, -1)
    with MemoTable(backend=backend, limit=4 * SIZE) as table:
        held = [table.shared(row) for row in x[:4]]
        with pytest.raises(memotable.OutOfMemoryError, match="limit"):
            table.shared(x[4])
        assert (table.stats().device_bytes, table.stats().idle_bytes) == (4 * SIZE, 0)
        held.pop()
        same(table.shared(x[4]), x[4])


def test_a_table_with_no_limit_evicts_nothing_from_one_that_has_room():
    with small_device(100 * SIZE) as emulator:
        large, tiny = MemoTable(backend=emulator, limit="80%"), MemoTable(backend=emulator)
        for x in (arrays := [random(SIZE) for _ in range(78)]):
            large.shared(x)
        tiny.shared(np.ones(4))
        assert len(large) == len(arrays)


def counting(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    read = original.fget if isinstance(original, property) else original
    wrapper = lambda self: calls.append(None) or read(self)  # noqa: E731
    monkeypatch.setattr(owner, name, property(wrapper) if read is not original else wrapper)
    return calls


def test_a_miss_at_the_limit_does_not_look_at_what_is_held(emulator, monkeypatch):
    arrays = [np.ones(100) for _ in range(540)]
    with MemoTable(backend=emulator, limit=510 * 800) as table:
        held = [table.shared(x) for x in arrays[:500]]
        for x in arrays[500:520]:
            table.shared(x)
        looks = counting(monkeypatch, Extent, "lease")
        for x in arrays[520:]:
            table.shared(x)
        assert (len(held), table.stats().evictions) == (500, 30)
        assert len(looks) < 20 * 15


def test_a_download_or_a_discard_does_not_look_at_other_entries(emulator, monkeypatch):
    memory = bytearray(500 * 64)
    arrays = [np.frombuffer(memory, np.uint8, 64, 64 * n) for n in range(500)]
    with MemoTable(backend=emulator, validate="trust") as table:
        for x in arrays:
            table.shared(x)
        ones = memotable.upload(np.ones(64, np.uint8), backend=emulator)
        table.discard(np.ones(3))  # The first search builds the index.
        looks = counting(monkeypatch, Image, "bounds")
        memotable.download(ones, np.frombuffer(memory, np.uint8, 64, 64 * 7))
        table.discard(np.frombuffer(memory, np.uint8, 64, 64 * 9))
        assert 0 < len(looks) < 30
        assert len(table) == 499
        same(table.shared(arrays[7]), np.ones(64, np.uint8))
