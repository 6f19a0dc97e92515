"""The totals by holder, for arrays on the emulator."""

import collections
import functools
import types
import weakref

import numpy as np
import pytest
from holding import Box, abandon, run_script, totals, words
from support import KiB, MiB, random

import memotable
from memotable.diagnostics import holders


def test_a_list_of_small_arrays_comes_before_larger_weights(app, new, report):
    app.weights = {f"layer{n}": array for n, array in enumerate(new(64, 24))}
    app.history = new(16, 4000)
    result = report()
    assert list(totals(result).items()) == [
        ("app.history", (4000 * 16 * KiB, 4000)),
        ("app.weights", (24 * 64 * KiB, 24)),
    ]
    assert "holder 62.5 MiB 4,000 app.history 1.5 MiB 24 app.weights" in words(result)
    for form in str(result), result.to_html():
        assert form.index("app.history") < form.index("app.weights")


def linked(arrays):
    return functools.reduce(lambda rest, a: types.SimpleNamespace(a=a, rest=rest), arrays, None)


def cached(arrays):
    function = functools.cache(lambda n: arrays.pop())
    for n in range(len(arrays)):
        function(n)
    return function


def closure(arrays):
    return lambda: arrays


def in_object_array(arrays):
    return np.fromiter(arrays, object)


SHAPES = {
    "tuple": (tuple, {"app.x": 20}),
    "deque": (collections.deque, {"app.x": 20}),
    "dict": (lambda a: dict(enumerate(a)), {"app.x": 20}),
    "set": (lambda a: set(map(Box, a)), {"app.x": 20}),
    "object array": (in_object_array, {"app.x": 20}),
    "records": (lambda a: [{"out": each} for each in a], {"app.x": 20}),
    "objects": (lambda a: list(map(Box, a)), {"app.x": 20}),
    "list of lists": (lambda a: [a[:10], a[10:]], {"app.x": 20}),
    "one item": (lambda a: {"k": a[0]}, {"app.x": 1}),
    "few items": (lambda a: {"p": a[:2], "q": a[2:4]}, {"app.x": 4}),
    "labelled parts": (lambda a: {"log": a[2:], "w": a[:2]}, {"app.x['log']": 18, "app.x": 2}),
    "wrapped": (lambda a: [None, Box(a)], {"app.x[1].value": 20}),
    "attributes": (
        lambda a: types.SimpleNamespace(log=a[1:], w=a[0]),
        {"app.x.log": 19, "app.x.w": 1},
    ),
    "class attribute": (lambda a: type("Cache", (), {"all": a}), {"app.x.all": 20}),
    "linked list": (linked, {"app.x": 20}),
    "function's cache": (cached, {"app.x": 20}),
    "closure": (closure, {"arrays in the closure of app.x": 20}),
}


@pytest.mark.parametrize(("wrap", "expected"), SHAPES.values(), ids=SHAPES)
def test_rows_fold_into_what_a_user_would_let_go_of(app, new, report, wrap, expected):
    app.x = wrap(new(count=20))
    assert totals(report()) == {path: (n * KiB, n) for path, n in expected.items()}


def test_a_loops_variable_does_not_take_the_last_item(app, new, report):
    app.history = [{"out": array} for array in new(count=20)]
    app.outputs = new(count=4)
    app.record, app.out, app.other = app.history[-1], app.outputs[-1], new()
    expected = {"app.history": 20, "app.outputs": 4, "app.other": 1}
    assert totals(report()) == {path: (n * KiB, n) for path, n in expected.items()}


def test_shared_memory_counts_once_and_a_view_keeps_all_of_it(app, new, report):
    app.whole = new(64)
    app.rows = [app.whole[n:] for n in range(20)]
    app.heads = [array[:1] for array in new(128, 2)]
    assert totals(report()) == {"app.heads": (256 * KiB, 2), "app.whole": (64 * KiB, 1)}


def test_host_arrays_are_blamed_for_their_idle_entries(app, emulator):
    with memotable.MemoTable(backend=emulator) as table:
        app.batches = [random(64 * KiB) for _ in range(30)]
        app.first = [table.shared(batch) for batch in app.batches][:1]
        result = table.report()
    assert totals(result) == {"app.batches": (29 * 64 * KiB, 29), "app.first": (64 * KiB, 1)}
    assert "in idle entries for these host arrays: reclaim(evict=True)" in words(result)


def test_garbage_is_one_row(app, new, report, no_gc):
    for _ in range(12):
        abandon(new(4))
    text = words(report())
    assert "48.0 KiB 12 <Box> in an unreachable cycle it is garbage: reclaim()" in text


def test_a_notebooks_outputs_are_one_row(tmp_path, monkeypatch):
    pytest.importorskip("IPython")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    output = run_script("""
        from IPython.core.interactiveshell import InteractiveShell

        shell = InteractiveShell.instance()
        cells = ["memotable.upload(numpy.ones(128))"] * 5
        for cell in ["import memotable, numpy", *cells, "print(memotable.report())"]:
            shell.run_cell(cell, store_history=True).raise_error()
    """)
    assert "5.0 KiB 5 Out the notebook keeps each cell's output: run %reset -f out" in words(output)


def test_the_last_line_accounts_for_the_rest(app, new, emulator, report, monkeypatch):
    monkeypatch.setattr(holders, "_MAX_NAMED", 22)
    vars(app).update({f"x{n}": new(2048 + n) for n in range(25)})
    hidden = [new(3072)]
    app.table = memotable.MemoTable(backend=emulator)
    app.table.hidden = hidden  # The search does not look inside a table.
    del hidden
    emulator.driver.malloc(8 * MiB)
    result = report()
    data = result.to_dict()
    rest = data["remainder"]
    assert (rest["unheld_bytes"], len(data["holders"])) == (3 * MiB, 22)
    explained = sum(row["nbytes"] for row in data["holders"]) + rest["nbytes"]
    (device,) = data["devices"]
    unexplained = rest["unheld_bytes"] + rest["other_bytes"]
    assert explained + unexplained + device["split"]["pools"] == device["used_bytes"]
    assert "Not shown: 10.0 MiB in 5 more holders. Not explained: 3.0 MiB that is" in words(result)


def test_since_shows_what_grew_and_keeps_nothing_alive(app, new, report):
    app.weights, app.history, app.scratch = new(64, 10), new(4, 2), new(8, 3)
    earlier = report()
    app.history += new(4, 30)
    app.scratch.pop()
    app.fresh = new(16)
    change = report().since(earlier)
    assert totals(change) == {"app.history": (120 * KiB, 30), "app.fresh": (16 * KiB, 1)}
    assert "+120.0 KiB +30 app.history" in words(change)
    assert "app.history" in change.to_html()
    last = weakref.ref(app.history[-1])
    del app.history
    assert last() is None


def test_since_follows_a_container_whose_items_had_rows(app, new, report):
    app.runs = {"first": new(count=20)}
    earlier = report()
    app.runs |= dict(enumerate(new(count=10)))
    assert totals(earlier).keys() == {"app.runs['first']"}
    assert totals(report().since(earlier)) == {"app.runs": (10 * KiB, 10)}


def test_since_blames_nobody_unless_both_reports_searched(app, new, report):
    app.weights = new()
    change = report().since(report(holders=False))
    assert totals(change) == {}
    assert "The holder search was not run." in str(change)


def test_reclaim_names_what_holds_the_rest(app, new, emulator):
    app.history = new(1024, 20)
    with memotable.MemoTable(backend=emulator) as table:
        line = "20.0 MiB is held by app.history (20 arrays): let go of it, and reclaim() again"
        assert line in str(table.reclaim())
        assert "app.history" not in str(table.reclaim(need="1MiB"))
        assert "app.history" in str(table.reclaim(need="100%"))
