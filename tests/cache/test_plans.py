"""A plan makes a hit short, and never outlasts what it relies on."""

import logging
import sys
import weakref

import numpy as np
import pytest
from changing import paged
from lifetimes import no_gc
from support import KiB, MiB, random, run_python, same

from memotable import MemoTable
from memotable.api import store_of
from memotable.cache import calls
from memotable.cache.calls import HIT
from memotable.copy.synchronous import new_like
from memotable.detect.registry import registry
from memotable.host.layout import Layout
from memotable.host.memory import address
from memotable.libraries.inputs import owner_of
from memotable.memory.allocation import Allocation, LostError


def prepared(table, a, how):
    """A call that copies `a` to a new device array, as the hook's do, and that array."""
    store, layout = store_of(table), Layout.of(a)
    context = store.backend.current()
    stream = context.resolve(None)
    out, ptr = new_like(context, layout, stream)
    if how == "fill_bytes":
        arguments = store, context, *owner_of(a), address(a), a.nbytes, ptr, stream
        return lambda: calls.fill_bytes(*arguments), out
    arguments = store, context, a, *owner_of(a), layout, ptr, stream, how == "fill by the hook"
    return lambda: calls.fill(*arguments), out


def is_hit(table, a, how):
    """Ask for `a`, and check its values."""
    before = table.stats().hits
    if how.startswith("fill"):
        call, out = prepared(table, a, how)
        assert (call() == HIT) == (table.stats().hits > before)
    else:
        out = getattr(table, how)(a)
    same(out, a)
    return table.stats().hits > before


def plan(table, a, how):
    assert [is_hit(table, a, how) for _ in range(4)][1:] == [True] * 3


BELOW = tuple(
    f"memotable.{name}"
    for name in ("cuda.driver", "cuda.libcuda", "cuda.emulator", "libraries.cupy.framework")
)


def python_calls(call):
    """Those in the package, apart from the driver and the array library."""
    seen = []

    def note(frame, event, _):
        module = frame.f_globals.get("__name__", "")
        is_below = module.startswith(BELOW)
        if event == "call" and module.startswith("memotable.") and not is_below:
            caller = frame.f_back.f_globals["__name__"]
            if not caller.startswith(BELOW[2:]):
                seen.append(frame.f_code.co_qualname)

    with no_gc():
        sys.setprofile(note)
        try:
            call()
        finally:
            sys.setprofile(None)
    return seen


every_way = pytest.mark.parametrize("how", ["fill_bytes", "fill", "asarray", "shared"])


@pytest.mark.watch
@pytest.mark.parametrize("owners", ["one", "many"])
def test_the_hooks_hit_takes_few_calls(table, owners):
    many = owners == "many"
    batches = [random(MiB) for _ in range(16)] if many else np.split(random(16 * MiB), 16)
    for batch in batches * 3:
        is_hit(table, batch, "fill_bytes")
    for batch in batches:
        call, out = prepared(table, batch, "fill_bytes")
        assert len(seen := python_calls(call)) <= 15, seen
        same(out, batch)


@pytest.mark.watch
def test_a_range_without_a_plan_takes_not_many_more(table):
    plan(table, x := random(8 * MiB), "fill_bytes")
    call, out = prepared(table, part := x[12345:][: 1 << 18], "fill_bytes")
    assert len(seen := python_calls(call)) <= 32, seen
    same(out, part)


@pytest.mark.watch
@pytest.mark.parametrize("how", ["shared", "lookup", "__contains__"])
def test_a_hit_on_lent_memory_takes_few_calls(table, how):
    plan(table, x := random(MiB), "shared")
    held = table.shared(x)
    assert len(seen := python_calls(lambda: getattr(table, how)(x))) <= 38, seen
    same(held, x)


@every_way
@pytest.mark.parametrize("nbytes", [4 * KiB, MiB])
@pytest.mark.parametrize("at", [0, 500, -1, "middle"])
def test_a_write_anywhere(table, how, nbytes, at):
    plan(table, x := random(nbytes), how)
    x[x.size // 2 if at == "middle" else at] += 1
    assert [is_hit(table, x, how) for _ in range(2)] == [False, True]


@pytest.mark.parametrize("at", [0, 1 << 16, -1])
@pytest.mark.parametrize("view", [np.s_[:], np.s_[::-1]], ids=["dense", "reversed"])
@pytest.mark.parametrize("dtype", ["f8", "f4", "f2"])
def test_a_write_under_a_cast_or_a_gather(table, at, view, dtype):
    x = random(MiB, "f8")
    for _ in range(4):
        same(table.asarray(x[view], dtype), x[view], dtype)
    x[at] += 1
    same(table.asarray(x[view], dtype), x[view], dtype)


@every_way
def test_a_write_that_an_overlapping_range_has_found(table, how):
    x = random(4 * MiB)
    for view in x, x[: 1 << 19]:
        plan(table, view, how)
    for at in 0, 1 << 17:
        x[at] += 1
        assert not is_hit(table, x[: 1 << 18], how)
        is_hit(table, x[: 1 << 19], how), is_hit(table, x, how)


@every_way
def test_a_value_that_returns_after_another_was_sent(table, how):
    plan(table, x := random(4 * KiB), how)
    x[0] += 1
    assert not is_hit(table, x.reshape(2, -1), "asarray")
    x[0] -= 1  # The host matches the plan's digest again, but the device does not.
    assert not is_hit(table, x, how)


@every_way
def test_a_write_whose_page_another_table_has_armed_again(table, backend, how):
    x = random(MiB)
    with MemoTable(backend=backend) as other:
        plan(table, x, how), plan(other, x, how)
        x[1 << 17] += 1
        assert [is_hit(other, x, how), is_hit(table, x, how)] == [False, False]


@every_way
def test_eviction(backend, how):
    first, second = np.split(random(2 * MiB), 2)
    with MemoTable(backend=backend, limit=2 * MiB) as table:
        is_hit(table, second, how)
        plan(table, first, how), plan(table, second, how)
        table.limit = MiB
        assert table.stats().device_bytes == MiB
        table.limit = 2 * MiB
        assert [is_hit(table, second, how), is_hit(table, first, how)] == [True, False]


@every_way
def test_an_extent_that_has_moved(table, how):
    x = random(2 * MiB)
    first, second = np.split(x, 2)
    is_hit(table, second, how)
    plan(table, first, how)
    [entry] = store_of(table).live_entries()
    old = weakref.ref(entry.extents[0][2].allocation)
    table.shared(x)
    table.reclaim()
    assert (len(entry.extents), old()) == (1, None)
    assert is_hit(table, first, how)


@pytest.mark.parametrize("how", ["fill_bytes", "fill", "asarray"])
def test_loss(table, monkeypatch, how):
    plan(table, x := random(MiB), how)
    lost, read = store_of(table).live_entries()[0].extents[0][2].allocation, Allocation.read

    def read_unless_lost(allocation, *arguments):
        if allocation is lost:
            raise LostError
        return read(allocation, *arguments)

    monkeypatch.setattr(type(lost), "read", read_unless_lost)
    assert [is_hit(table, x, how) for _ in range(2)] == [False, True]


@every_way
def test_another_context(emulator, how):
    with MemoTable(backend=emulator) as table:
        plan(table, x := random(MiB), how)
        with emulator.use_context(emulator.create_context()):
            assert [is_hit(table, x, how) for _ in range(2)] == [False, True]
        assert (is_hit(table, x, how), len(table)) == (True, 2)


@pytest.mark.parametrize("mode", ["auto", "digest", "paranoid"])
@pytest.mark.parametrize("nbytes", [4 * KiB, MiB])
def test_another_mode(table, mode, nbytes):
    plan(table, x := random(nbytes), "asarray")
    table.asarray(x, validate="trust")
    x[x.size // 2] += 1
    same(table.asarray(x, validate=mode), x)


@every_way
def test_a_dead_owner(table, how):
    for seed in range(4):  # The ids and the addresses come back.
        x = random(4 * KiB, seed=seed)
        assert not is_hit(table, x, how)
        plan(table, x, how)
        del x
    assert (len(table), store_of(table).owners) == (0, {})


@every_way
@pytest.mark.native
def test_a_resized_owner(table, how):
    plan(table, x := random(MiB), how)
    x.resize(x.size // 2, refcheck=False)
    x.resize(x.size * 2, refcheck=False)
    assert not is_hit(table, x, how)


@every_way
def test_a_write_of_our_own_under_trust(backend, how):
    with MemoTable(backend=backend, validate="trust") as table:
        plan(table, x := random(MiB), how)
        x[:4] = -1
        registry.note_written(x[:4])
        assert not is_hit(table, x, how)


@every_way
def test_tracing(table, caplog, how):
    plan(table, x := random(MiB), how)
    with caplog.at_level(logging.DEBUG, "memotable.gc"):
        assert is_hit(table, x, how)
    assert sum(message.startswith("hit:") for message in caplog.messages) == 1


@pytest.mark.watch
def test_a_forked_child():
    code = """
        import os, warnings
        import memotable
        from changing import paged
        from memotable.api import store_of
        warnings.simplefilter("ignore", DeprecationWarning)

        table, x = memotable.MemoTable(), paged(1 << 20)
        for _ in range(4):
            table.asarray(x)
        [owner] = store_of(table).owners.values()
        [plan] = owner.plans.values()
        if not os.fork():
            os._exit(plan.entry.monitor.quick_check(plan.hit_check, "auto"))
        print(os.wait()[1], plan.entry.monitor.quick_check(plan.hit_check, "auto"))
    """
    done = run_python(code, MEMOTABLE_BACKEND="emulated")
    assert done.stdout == "0 True\n", done.stderr


@pytest.mark.parametrize("how", ["fill_bytes", "asarray"])
def test_plans_are_few_and_go_with_their_entry(table, how):
    plan(table, x := paged(MiB), how)
    [owner] = store_of(table).owners.values()
    for at in range(100):
        assert is_hit(table, x[at:], how)
        assert len(owner.plans) <= 16
    table.clear()
    assert not owner.plans


def test_a_bad_order_is_refused_though_there_are_plans(table):
    plan(table, x := random(4 * KiB), "asarray")
    with pytest.raises(ValueError, match="order must be"):
        table.asarray(x, order=[])


@pytest.mark.parametrize("how", ["fill", "asarray", "shared", "buffer"])
@pytest.mark.parametrize("view", [np.s_[:], np.s_[:512], np.s_[::-1]])
def test_an_explicit_miss_marks_its_entry(table, how, view):
    x = random(4 * KiB)
    is_hit(table, x[view], how) if how == "fill" else getattr(table, how)(x[view])
    assert [entry.is_explicit for entry in store_of(table).live_entries()] == [True]


@pytest.mark.parametrize("how", ["fill", "asarray", "shared", "buffer", "lookup", "__contains__"])
@pytest.mark.parametrize("validate", ["auto", "paranoid"])
def test_an_explicit_hit_marks_its_entry_and_the_hook_never_does(backend, how, validate):
    with MemoTable(backend=backend, validate=validate) as table:
        x = random(4 * KiB)
        plan(table, x[:512], "fill_bytes"), plan(table, x[:512], "fill by the hook")
        [entry] = store_of(table).live_entries()
        assert (table.lookup(x), entry.is_explicit) == (None, False)
        is_hit(table, x[:512], how) if how == "fill" else getattr(table, how)(x[:512])
        is_use = how != "__contains__"
        assert entry.is_explicit == is_use
        assert (is_hit(table, x[:512], "fill_bytes"), entry.is_explicit) == (True, is_use)
