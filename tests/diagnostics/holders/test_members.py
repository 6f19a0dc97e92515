"""A holder opens to its largest members."""

import functools
import types

import pytest
from holding import Box, row_of, words
from support import KiB

import memotable


def parts(report, path):
    return [(p["path"], p["nbytes"] // KiB, p["arrays"]) for p in row_of(report, path)["parts"]]


def test_the_largest_items_are_listed_and_none_is_named_unless_it_is_most(app, new, report):
    app.x = {n: new(n, 2) for n in range(1, 21)}
    result = report()
    assert parts(result, "app.x") == [(f"app.x[{n}]", 2 * n, 2) for n in range(20, 12, -1)]
    assert "of it is in" not in words(result)
    assert "<code>app.x[13]</code>" in result.to_html()


def test_a_member_that_is_most_of_a_holder_is_named_in_every_form(app, new, emulator, report):
    app.layers = [Box(new(512)) for _ in range(10)]
    app.layers[3].log = new(1024, 20)
    result = report()
    assert parts(result, "app.layers")[0] == ("app.layers[3].log", 20 * KiB, 20)
    assert parts(result, "app.layers")[1][1:] == (512, 1)
    with memotable.MemoTable(backend=emulator) as table:
        for form in words(result), result.to_html(), str(table.reclaim()):
            assert "20.0 MiB of it is in app.layers[3].log (20 arrays)" in form


def test_what_has_no_members_has_no_parts(app, new, report):
    app.array = new()
    app.chain = functools.reduce(
        lambda rest, a: types.SimpleNamespace(a=a, rest=rest), new(count=20), None
    )
    result = report()
    assert parts(result, "app.array") == parts(result, "app.chain") == []


def test_a_member_with_a_row_of_its_own_is_not_a_part(app, new, report):
    app.state = {"log": new(count=20), "w": new(2), "b": new(1)}
    assert parts(report(), "app.state") == [("app.state['w']", 2, 1), ("app.state['b']", 1, 1)]


@pytest.mark.parametrize("steps", [10, 100])
def test_a_list_in_a_hooks_closure_is_named_apart_from_the_weights(app, torch, report, steps):
    def watch(layer):
        outputs = []
        return layer.register_forward_hook(lambda _, __, out: outputs.append(out.detach())).id

    app.model = torch.nn.Sequential(*(torch.nn.Linear(32, 32, bias=False) for _ in range(12)))
    number = watch(app.model[5])
    for _ in range(steps):
        app.model(torch.ones(8, 32))
    result = report()
    path = f"outputs in the closure of app.model[5]._forward_hooks[{number}]"
    first, *others = parts(result, "app.model")
    assert first == (path, steps, steps)
    assert others == [(f"app.model[{n}]", 4, 1) for n in range(7)]
    assert f"{steps}.0 KiB of it is in {path} ({steps} arrays)" in words(result)


def test_since_gives_the_members_that_grew(app, new, report):
    app.runs = {n: new(count=2) for n in range(12)}
    earlier = report()
    app.runs[1] += new(count=5)
    app.runs[11] += new(count=1)
    app.runs["new"] = new(count=30)
    grown = parts(report().since(earlier), "app.runs")
    assert grown[:2] == [("app.runs['new']", 30, 30), ("app.runs[1]", 5, 5)]
    assert "app.runs[0]" not in [path for path, _, _ in grown]


def test_a_users_text_stays_text_in_the_page(app, new, report):
    app.x = {"<script>": new(8), "<img>": new()}
    vars(app)["<iframe>"] = [app.x]
    page = report().to_html()
    for tag in "script", "img", "iframe":
        assert f"<{tag}" not in page
        assert f"&lt;{tag}&gt;" in page
