"""Every holder that must let go is listed together."""

import gc
import types
import weakref

import numpy as np
from holding import Box, abandon, row_of, totals, words
from support import KiB

import memotable
from memotable.diagnostics import holders
from memotable.diagnostics.search.sharing import Sharing


def others(report, path):
    return sorted(row_of(report, path)["also_held_by"])


def test_a_sole_holder_has_no_others(app, new, report, no_gc):
    app.trainer = Box(new(count=20))
    app.trainer.callback = Box(app.trainer)
    app.function = eval("lambda: trainer", vars(app))
    app.weak = weakref.ref(app.trainer)
    abandon(app.trainer.value)
    result = report()
    assert others(result, "app.trainer.value") == []
    assert "also held" not in words(result)


def test_aliases_containers_views_and_locals_are_listed(app, new, emulator, report):
    app.first = app.second = new(32 * KiB)
    app.cache, app.view = {"k": [app.first]}, app.first[1:]
    app.unrelated = [new()]
    result = report()
    assert others(result, "app.first") == ["app.cache", "app.second", "app.view"]
    with memotable.MemoTable(backend=emulator) as table:
        for form in words(result), result.to_html(), str(table.reclaim()):
            assert "also held, in whole or in part, by app." in form

    def inner(argument):
        return report()

    def outer(batch):
        return inner(batch)

    found = others(outer(new()), "argument in a local of inner()")
    assert found == ["batch in a local of outer()"]


def test_another_attribute_of_the_same_object_is_listed(app, new, report):
    app.trainer = types.SimpleNamespace(weights=new(count=20))
    app.trainer.average = Box(list(app.trainer.weights))
    assert others(report(), "app.trainer.weights") == ["app.trainer.average"]


def test_a_saved_traceback_is_listed_once_and_takes_nothing_from_a_variable(app, new, report):
    def step(weights, depth):
        return step(weights, depth - 1) if depth else 1 / 0

    app.model = [[[[[[[new(count=20)]]]]]]]
    try:
        step(app.model[0][0][0][0][0][0][0], 5)
    except ZeroDivisionError as error:
        app.error = error
    result = report()
    ((path, _),) = totals(result).items()
    assert others(result, path) == ["weights in a local of step(), in the traceback of app.error"]


def test_all_that_have_saved_an_exception_are_listed(app, new, report):
    def step(batch):
        raise ValueError

    try:
        step(new())
    except ValueError as error:
        app.error, app.log = error, [{"error": error}]
    assert others(report(), "batch in a local of step(), in the traceback of app.error") == [
        "app.log"
    ]


def test_all_that_outlive_a_model_are_named_at_once(app, torch, report):
    model = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(3)))
    app.optimizer = torch.optim.SGD(model.parameters(), 0.1)
    app.scheduler = torch.optim.lr_scheduler.StepLR(app.optimizer, 1)
    app.outputs = {"logits": model(torch.ones(32))}
    app.loss = app.outputs["logits"].sum()
    app.loss.backward()
    app.unrelated = torch.ones(8, requires_grad=True).exp()
    weight = torch.utils.weak.TensorWeakRef(model[0].weight)
    del model
    row = report().to_dict()["holders"][0]
    assert row["path"].startswith("app.optimizer.param_groups")
    assert sorted(row["also_held_by"]) == ["app.loss", "app.outputs", "app.scheduler"]
    for path in row["path"], *row["also_held_by"]:
        gc.collect()
        assert weight() is not None
        delattr(app, path.split(".")[1])
    gc.collect()
    assert weight() is None


def test_a_host_array_with_an_idle_entry_has_its_other_holders(app, emulator):
    with memotable.MemoTable(backend=emulator) as table:
        app.host = np.ones(64 * KiB)
        app.batches = {"k": app.host}
        table.shared(app.host)
        assert others(table.report(), "app.host") == ["app.batches"]


def test_a_search_that_runs_out_of_time_here_says_so(app, new, report, monkeypatch):
    monkeypatch.setattr(holders, "Sharing", lambda *arguments: Sharing(*arguments[:-1], 0))
    app.first = app.second = new()
    result = report()
    assert others(result, "app.first") == []
    assert "some holders and arrays may be missing" in words(result)
