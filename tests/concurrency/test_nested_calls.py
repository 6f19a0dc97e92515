"""A signal handler or a finalizer may call a table at any point of another call, and return."""

import contextlib
import itertools
import signal

import pytest
from lifetimes import allocated, no_daemon, small_device, squeeze
from signals import Striker, Timeout, expose_returns, nest, sweep
from support import KiB, MiB, random, same

from memotable import MemoTable
from memotable.api import store_of
from memotable.concurrency.reaper import reaper
from memotable.memory.resources.using import Scope
from memotable.sizes import parse_size

pytestmark = pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="needs SIGUSR1")


def frees_on_a_borrowed_stream(gpu, table):
    context, stream = gpu.current(), gpu.create_stream()
    results = [table.shared(random(KiB), stream=stream.ptr) for _ in range(4)]
    table.clear()

    def drop_one():
        del results[-1:]
        reaper.drain()

    def resume():
        context.resolve(stream.ptr)
        reaper.drain()

    return lambda: (drop_one(), drop_one(), resume()), lambda: (resume(), drop_one())


def eviction_of_one_extent(gpu, table):
    x = random(8 * KiB, "u1")
    for part in x[:KiB], x[-KiB:]:
        table.asarray(part)

    def check():
        same(table.asarray(x[:KiB]), x[:KiB])

    [lru] = store_of(table).lrus.values()
    return lru.evict_oldest, check


def eviction_for_a_new_extent(gpu, table):
    table.limit, x = 3 * KiB, random(8 * KiB, "u1")
    *old, new = x.reshape(8, KiB)[::-2]
    for part in old:
        table.asarray(part)
    [lru] = store_of(table).lrus.values()

    def add():
        same(table.shared(new), new)

    return add, lambda: lru.shrink(0)


def eviction_under_a_limit_of_zero(gpu, table):
    table.limit, x = None, random(8 * KiB, "u1")
    table.asarray(x[:KiB]), table.asarray(x[-KiB:]), table.asarray(y := random(KiB))
    [lru] = store_of(table).lrus.values()
    [extent, _] = next(iter(store_of(table).entries)).owned
    store_of(table).limit = parse_size(0, "limit")
    return lambda: lru.remember_ghost(extent, 0), lambda keep=(x, y): lru.shrink(0)


def allocation_by_a_library(gpu, table):
    scope = Scope(gpu, store_of(table).resource_in(gpu.current()))
    leases = [scope.lend(KiB) for _ in range(3)]
    leases.clear()
    return lambda: scope.lend(KiB), scope.close


def return_of_a_window(gpu, table):
    xs = [random(KiB, seed=seed) for seed in range(2)]
    windows = [table.shared(x) for x in xs]
    [lru] = store_of(table).lrus.values()
    lru.idle_bytes(), windows.clear()
    return lru.idle_bytes, lambda xs=xs: lru.shrink(0)


def removal_of_an_entry(gpu, table):
    table.shared(x := random(KiB))
    [lru] = store_of(table).lrus.values()
    [[extent]] = [entry.owned for entry in store_of(table).entries]

    def evict_all(x=x):
        assert None in [lru.evict_oldest(), lru.evict_oldest()]

    return lambda: lru.unclaim(extent), evict_all


def loss_of_an_entry(gpu, table):
    store_of(table).gives_way = True
    x, y = random(KiB, seed=1), random(KiB, seed=2)
    table.asarray(x), table.asarray(y)

    def lose_and_use():
        squeeze(gpu)
        same(table.asarray(y), y)

    def hit():
        same(table.asarray(x), x)

    return hit, lose_and_use


@pytest.mark.parametrize(
    "scene",
    [
        frees_on_a_borrowed_stream,
        eviction_of_one_extent,
        eviction_for_a_new_extent,
        eviction_under_a_limit_of_zero,
        allocation_by_a_library,
        return_of_a_window,
        removal_of_an_entry,
        loss_of_an_entry,
    ],
)
def test_a_call_may_start_anywhere_inside_another(scene):
    with small_device(32 * MiB) as gpu, MemoTable(backend=gpu) as table, no_daemon():
        expose_returns(gpu.driver)
        for point in sweep():
            outer, inner = scene(gpu, table)
            reached = nest(outer, inner, point)
            inner()
            del outer, inner
            table.clear(), table.reclaim()
            assert allocated(gpu) == 0
            if not reached:
                break
    assert point > 2


def test_a_task_that_is_submitted_while_it_runs_is_run_again(emulator):
    class Task:
        context, runs = emulator.current(), 0

        def advance(self):
            self.runs += 1
            if self.runs == 1:
                reaper.submit(self), reaper.drain()
            return True

    with no_daemon():
        reaper.submit(task := Task())
        reaper.drain(), reaper.drain()
    assert task.runs == 2


def test_an_interrupt_keeps_no_idle_entry_from_being_evicted():
    def hold_and_return():
        lru.idle_bytes()
        del windows[1:]
        lru.idle_bytes()

    xs, windows = [random(KiB, seed=seed) for seed in range(3)], []
    with small_device(32 * MiB) as gpu, MemoTable(backend=gpu) as table, no_daemon():
        for point in itertools.count():
            windows[:], passed = [table.shared(x) for x in xs[:2]], itertools.count()
            [lru] = store_of(table).lrus.values()
            striker = Striker(lambda _, n=point, passed=passed: next(passed) == n)
            with contextlib.suppress(Timeout):
                striker.run(hold_and_return)
            del windows[1:]
            table.asarray(xs[2])
            lru.shrink(0)
            assert lru.nbytes == KiB, striker.struck
            windows.clear()
            table.clear()
            if not striker.struck:
                break
    assert point > 20
