"""Caps: bounds on a table that others set, and that can change at any time."""

import pytest
from support import KiB, MiB, random, same

from memotable import MemoTable
from memotable.api import store_of

SIZE = 64 * KiB


def arrays(count):
    return [random(SIZE, seed=seed) for seed in range(count)]


@pytest.mark.parametrize(("limit", "held"), [(None, 3), (8 * SIZE, 3), (2 * SIZE, 2)])
@pytest.mark.parametrize("how", ["asarray", "shared"])
def test_the_lowest_of_the_caps_and_the_limit_holds(backend, limit, held, how):
    with MemoTable(backend=backend, limit=limit) as table:
        store_of(table).caps += [lambda _: None, lambda _: 3 * SIZE, lambda _: 5 * SIZE]
        xs = arrays(8)
        for x in xs:
            same(getattr(table, how)(x), x)
        assert table.stats().peak_bytes == held * SIZE
        assert xs[-1] in table


@pytest.mark.parametrize("cap", [0, -SIZE])
def test_a_cap_never_makes_a_call_fail(table, cap):
    store_of(table).caps.append(lambda _: cap)
    x, y = arrays(2)
    same(table.asarray(x), x)
    assert table.stats().peak_bytes == 0
    same(table.shared(x), x)
    same(table.shared(y), y)
    assert table.stats().peak_bytes == SIZE


def test_an_array_larger_than_a_cap_is_partly_resident(table):
    store_of(table).caps.append(lambda _: 2 * MiB)
    x = random(3 * MiB)
    for _ in range(2):
        same(table.asarray(x), x)
    assert (table.stats().peak_bytes, table.stats().bytes_uploaded) == (2 * MiB, 4 * MiB)


def test_enforcing_a_lowered_cap_evicts_the_oldest_idle_entries(table):
    store, caps, xs = store_of(table), [None], arrays(6)
    store.caps.append(lambda _: caps[0])
    kept = table.shared(xs[0])
    for x in xs[1:]:
        table.asarray(x)
    store.enforce_caps()
    assert len(table) == 6
    caps[0] = 3 * SIZE
    store.enforce_caps()
    assert [x in table for x in xs] == [True, False, False, False, True, True]
    caps[0] = 0
    store.enforce_caps()
    assert len(table) == 1
    same(kept, xs[0])


def test_each_device_is_asked_about_in_its_own_context(emulator):
    def cap(context):
        assert emulator.driver.context_id() == context.id
        return caps[context.device.ordinal]

    with MemoTable(backend=emulator) as table:
        caps, xs = [None, None], arrays(4)
        store_of(table).caps.append(cap)
        for device in 0, 1:
            with emulator.primary(device):
                for x in xs:
                    table.asarray(x)
        caps[:] = SIZE, 3 * SIZE
        store_of(table).enforce_caps()
        assert [store_of(table).stats(device).entries for device in (0, 1)] == [1, 3]
