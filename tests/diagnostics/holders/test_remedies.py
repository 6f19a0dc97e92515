"""Each remedy for a holder is followed, and the memory comes back.

Those for libraries' pools and caches are in `test_pools.py` and `test_leaks_cuda.py`.
"""

import gc
import re
import sys

import numpy as np
import pytest
from holding import Box, abandon, run_script, totals, words
from support import KiB, MiB

import memotable

SIZE = 32 * MiB


@pytest.fixture
def table(emulator):
    with memotable.MemoTable(backend=emulator) as table:
        yield table


def advice(table):
    """`reclaim`'s text, after checking that it could not free the memory itself."""
    result = table.reclaim()
    assert result.retained_bytes >= SIZE
    return str(result)


def is_all_back(table, **options):
    return table.reclaim(**options).retained_bytes == 0


def train(new):
    batch = new(8 * KiB)
    forward(new, batch)


def forward(new, inputs):
    hidden = new(2 * KiB, 12)
    try:
        raise MemoryError(len(inputs) + len(hidden))
    except MemoryError as error:
        raise RuntimeError from error


def test_letting_go_of_a_holder(app, new, table):
    app.history = new(KiB, 32)
    assert "app.history (32 arrays): let go of it, and reclaim() again" in advice(table)
    del app.history
    assert is_all_back(table)


def test_letting_go_of_a_member(app, new, table):
    app.layers = [Box() for _ in range(10)]
    app.layers[3].value = new(KiB, 32)
    assert "is in app.layers[3].value (32 arrays); let go of that member" in advice(table)
    del app.layers[3].value
    assert is_all_back(table)


def test_letting_go_of_several_holders(app, new, table):
    app.history = new(KiB, 32)
    app.box = Box(app.history)
    assert "by app.box; let go of all of them" in advice(table)
    del app.history
    assert not is_all_back(table)
    del app.box
    assert is_all_back(table)


@pytest.mark.parametrize("shared", [0, 3])
def test_letting_go_of_a_member_that_the_other_holders_lack(app, new, table, shared):
    app.layers = [Box(new(count=1)) for _ in range(10)]
    app.layers[3].value = new(KiB, 32)
    app.optimizer = [[[[list(app.layers[shared].value)]]]]
    text = advice(table)
    assert "by app.optimizer" in text
    assert ("(32 arrays), which can be freed alone" in text) == (shared != 3)
    assert ("let go of that member" in text) == (shared != 3)
    del app.layers[3].value
    assert table.reclaim().freed_bytes == SIZE * (shared != 3)


def test_collecting_garbage(new, table, no_gc):
    abandon(new(32 * KiB))
    assert "it is garbage: reclaim() would free it" in words(table.report())
    assert table.reclaim().freed_bytes == SIZE


def test_evicting_idle_entries(app, table):
    app.host = np.zeros(SIZE, np.uint8)
    table.shared(app.host)
    assert "reclaim(evict=True) frees that" in words(table.report())
    assert "evict=True would free 32.0 MiB" in advice(table)
    assert is_all_back(table, evict=True)


@pytest.mark.parametrize("method", ["detach", "item"])
def test_keeping_a_tensor_without_its_graph(app, torch, report, method):
    app.loss = torch.ones(KiB, requires_grad=True).exp().sum()
    assert f"tensor.{method}()" in words(report())
    app.loss = getattr(app.loss, method)()
    assert sum(nbytes for nbytes, _ in totals(report()).values()) <= 4


def test_a_failed_calls_variables_are_named_and_go_with_the_exception(app, new, table):
    try:
        train(new)
    except RuntimeError as error:
        app.error = error
    report = table.report()
    assert totals(report) == {
        "hidden in a local of forward(), in the traceback of app.error": (24 * MiB, 12),
        "batch in a local of train(), in the traceback of app.error": (8 * MiB, 1),
    }
    assert [row["also_held_by"] for row in report.to_dict()["holders"][:2]] == [[], []]
    for text in words(report), advice(table):
        assert text.count("let go of app.error, then reclaim()") == 1
    del app.error
    assert is_all_back(table)


def test_letting_go_of_a_list_of_exceptions(app, new, table):
    app.errors = []
    for _ in range(2):
        try:
            train(new)
        except RuntimeError as error:
            app.errors.append(error)
    assert "app.errors (26 arrays): saved exceptions keep" in advice(table)
    del app.errors
    assert is_all_back(table)


def test_leaving_the_except_block(new, table):
    try:
        train(new)
    except RuntimeError as error:
        text = advice(table)
        del error
        assert not is_all_back(table)
    assert "24.0 MiB is held by hidden in a local of forward()" in text
    assert "go when the except block ends" in text
    assert is_all_back(table)


def test_forgetting_the_last_error(new, table, monkeypatch):
    for name in "last_exc", "last_value", "last_traceback":
        monkeypatch.setattr(sys, name, None, raising=False)
    try:
        train(new)
    except RuntimeError as error:
        sys.last_exc = sys.last_value = error
        sys.last_traceback = error.__traceback__
    exec(re.search(r"run (.*), then reclaim\(\)", advice(table))[1])
    assert is_all_back(table)


def test_a_failed_calls_graph_is_not_taken_for_a_leak(app, torch, report):
    def step(model):
        hidden = model(torch.ones(256, 16))
        raise MemoryError(hidden.shape)

    app.model = torch.nn.Sequential(torch.nn.Linear(16, 16, bias=False), torch.nn.Tanh())
    try:
        step(app.model)
    except MemoryError as error:
        app.error = error
    result = report()
    path = "hidden in a local of step(), in the traceback of app.error"
    sizes = {holder: nbytes for holder, (nbytes, _) in totals(result).items()}
    assert sizes == {path: 32 * KiB, "app.model": KiB}
    assert "16.0 KiB of it is in an autograd graph" in words(result)
    assert "detach" not in words(result)
    del app.error
    gc.collect()
    assert totals(report()) == {"app.model": (KiB, 1)}


def test_the_remedies_in_a_notebook(tmp_path, monkeypatch):
    pytest.importorskip("IPython")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    run_script("""
        import re, signal, memotable, numpy
        from IPython.core.interactiveshell import InteractiveShell

        shell = InteractiveShell.instance()
        shell.push({"new": lambda: memotable.upload(numpy.zeros(32 << 20, "u1")), "signal": signal})

        def follow(cells, holder, dropping=""):
            for cell in cells:
                shell.run_cell(cell, store_history=True)
            text = str(memotable.reclaim())
            assert f"is held by {holder}" in text, text
            steps = re.search(r"run (.*?)(?: in a cell.*)?, then reclaim", text)[1].split(" and ")
            for cell in dropping, *steps:
                shell.run_cell(cell, store_history=True)
            result = memotable.reclaim()
            assert result.retained_bytes == 0, str(result)

        train = "def train(batch): signal.raise_signal(signal.SIGINT)"
        signal.signal(signal.SIGINT, signal.default_int_handler)
        follow([train, "train(new())"], "batch in a local of train()")
        follow(["new()", "new()"], "Out (2 arrays): the notebook")
        shared = "x (1 array): also held, in whole or in part, by "
        follow(["x = new()", "x"], shared + "Out; to free", "del x")
        follow(["x = new()", "train(x)"], shared + "batch in a local of train()", "del x")
    """)
