"""The text and HTML forms of a report."""

import json
import re
import tomllib
import unicodedata
from html.parser import HTMLParser

import jinja2
import pytest
from support import ROOT, GiB, MiB, run_python, start_python

from memotable.diagnostics.growth import growth
from memotable.diagnostics.html import render_html
from memotable.diagnostics.text import render_text

COUNTERS = ("hits", "misses", "refreshes", "evictions", "entries")
SIZES = ("device_bytes", "idle_bytes", "peak_bytes", "bytes_uploaded", "bytes_saved")
NO_STATS = dict.fromkeys((*COUNTERS, *SIZES, "bytes_hashed"), 0)
LISTS = "devices tables entries strays waste history usage holders holder_details caches transfers"
AWKWARD = {
    "markup": '</style></td><script>alert(1)</script>" onclick="x\' &amp;',
    "controls": "a\x1b[31mb\nc\r\t\x00\x9b\u202e\u2028",
    "surrogate": "caf\udce9.py",
    "wide": "配列" * 90,
    "long": "x" * 100_000,
    "empty": "",
}


def empty():
    return {
        "schema": 1,
        "created": "2026-12-25T06:00:00+00:00",
        "process": {"rss_bytes": 80 * MiB, "pinned_bytes": 0, "staging_bytes": 0},
        "watch": {"available": None, "cause": None},
        "totals": NO_STATS,
        "search": {"ran": False, "complete": False, "seconds": 0.0},
        "remainder": {"holders": 0, "nbytes": 0, "unheld_bytes": 0, "other_bytes": 0},
    } | {key: [] for key in LISTS.split()}


def held(*holders):
    return [dict(zip(("of", "kind", "path"), holder, strict=True)) for holder in holders]


def entry(shape, state, hits, site, *holders):
    nbytes = 4 * shape[0] * shape[1]
    watched = nbytes > 64 * MiB
    return {
        "table": "default",
        "device": 0,
        "context": 1,
        "nbytes": nbytes,
        "shape": list(shape),
        "dtype": "float32",
        "age_seconds": 12.0 + hits / 5,
        "hits": hits,
        "state": state,
        "validation": "watch" if watched else "digest",
        "reason": "the kernel reports writes to its pages" if watched else "its memory is shared",
        "site": site,
        "holders": held(*holders),
    }


def details(kind, graph=0):
    parts = {"graph": graph, "trapped": 0, "idle": 0}
    row = {"kind": kind, "example": "x in a local of step()", "parts": parts, "remedy": None}
    return row | {"unshared_parts": []}


def cache(name, device, nbytes, estimated):
    row = {"library": "cupy", "name": name, "device": device, "nbytes": nbytes}
    return row | {"estimated": estimated, "remedy": "clear the plans"}


def sample():
    model, train = "/srv/recon/model.py:41", "/srv/recon/train.py:118"
    local = ("device", "local", "self.weights in a local of train()")
    saved = ("host", "traceback", "batch in a local of step(), in the traceback of sys.last_exc")
    cycle = ("host", "cycle", "<Solver>.rhs in an unreachable cycle")
    entries = [
        entry((65536, 32768), "in use", 1204, model, ("host", "global", "data.cache['k']"), local),
        entry((49152, 32768), "idle", 3, "<cell 3>:2", ("host", "notebook", "Out[3]")),
        entry((32768, 32768), "idle", 0, train, saved),
        entry((16384, 32768), "idle", 17, train, cycle),
        entry((4096, 4096), "in use", 880, None, ("host", "global", "a view of it, data.mask")),
    ]
    total = sum(each["nbytes"] for each in entries)
    ours = {"in_use": total - 12 * GiB, "idle": 12 * GiB, "detached": GiB, "pending": 0}
    split = ours | {"pools": 2 * GiB, "cupy_pool": 9 * GiB, "torch_pool": 18 * GiB, "other": GiB}
    split |= {"jax_pool": 0, "numba_pool": 0}
    used = sum(split.values())
    sizes = (total, 12 * GiB, 28 * GiB, 212 * GiB, 9700 * GiB)
    stats = NO_STATS | dict(zip(COUNTERS + SIZES, (2104, 96, 12, 5, 5, *sizes), strict=True))
    levels = [2, 8, 12, 14, 20, 24, 28, -24, -22, 26, 28, -26, -20, 24, 28, -24, 0, 14, 16, 20]
    history = [
        {
            "seconds": -280 + 13.5 * turn + turn % 3 * 4,
            "device": 0,
            "nbytes": (abs(level) or 8) * GiB,
            "event": "insert" if level > 0 else "evict" if level else "reclaim",
        }
        for turn, level in enumerate(levels)
    ]
    device = {
        "backend": "cuda",
        "device": 0,
        "name": "NVIDIA H100",
        "total_bytes": 80 * GiB,
        "free_bytes": 80 * GiB - used,
        "used_bytes": used,
        "memotable_bytes": total + 3 * GiB,
        "split": split,
        "outside": [
            {"kind": "context", "name": "this process's context", "nbytes": 3 * GiB // 4},
            {"kind": "library", "name": "libnccl.so.2", "nbytes": GiB // 4},
        ],
        "pools": [
            {"library": "cupy", "live_bytes": GiB, "cached_bytes": 8 * GiB, "remedy": "trim it"},
            {"library": "torch", "live_bytes": 18 * GiB, "cached_bytes": 0, "remedy": "unsaid"},
        ],
        "contexts": [{"id": 1, "primary": True} | ours],
    }
    stray = {"library": "torch", "device": 0, "nbytes": 12 * GiB, "shape": [96, 8192, 8192]}
    stray |= {"dtype": "bfloat16", "holders": held(("device", "global", "train.history[0]"))}
    return empty() | {
        "process": {"rss_bytes": 23 * GiB, "pinned_bytes": GiB, "staging_bytes": 64 * MiB},
        "watch": {"available": True, "cause": None},
        "totals": stats,
        "devices": [device],
        "tables": [{"name": "default", "validate": "auto", "limit": 28 * GiB, "stats": stats}],
        "entries": entries,
        "strays": [stray],
        "waste": [
            {"site": train, "uploads": 64, "nbytes": 128 * GiB, "cause": "a new array each time"},
            {"site": model, "uploads": 5, "nbytes": 20 * GiB, "cause": "evicted"},
        ],
        "search": {"ran": True, "complete": True, "seconds": 0.31},
        "history": history,
        "usage": [
            {"seconds": event["seconds"], "device": 0, "used_bytes": event["nbytes"] + n * GiB}
            for n, event in enumerate(history, 14)
        ],
        "holders": [
            {
                "path": "train.total",
                "nbytes": 17 * GiB,
                "arrays": 3001,
                "also_held_by": ["train.optimizer"],
                "parts": [
                    {"path": "train.total.first", "nbytes": 16 * GiB, "arrays": 3000},
                    {"path": "train.total.last", "nbytes": GiB, "arrays": 1},
                ],
            },
            {"path": "the plan cache", "nbytes": GiB, "arrays": 0, "parts": [], "also_held_by": []},
        ],
        "holder_details": [
            details("traceback", graph=16 * GiB),
            details("cache") | {"remedy": "clear the plans"},
        ],
        "remainder": {"holders": 2, "nbytes": MiB, "unheld_bytes": GiB, "other_bytes": 2 * GiB},
        "caches": [
            cache("the plan cache", 0, GiB, False),
            cache("the workspaces", 0, 256 * MiB, True),
            cache("the pinned blocks", None, None, False),
        ],
        "transfers": [
            {
                "line": "/venv/site-packages/accelerate/hooks.py:355",
                "caller": train,
                "library": "torch",
                "direction": "upload",
                "calls": 1280,
                "hits": 640,
                "nbytes": 40 * GiB,
                "bytes_spared": 20 * GiB,
                "seconds": 5.5,
                "seconds_copying": 4.5,
                **dict.fromkeys(["seconds_waited", "seconds_starting", "seconds_taken"], 0.5),
                **dict.fromkeys(["bytes_taken", "bytes_new"], GiB),
                "reason": "changed between uploads",
                "remedy": "Make the change on the device.",
            }
        ],
    }


def with_every_string(text):
    """The sample, with two of everything so that all columns show, and `text` for each string."""

    def replace(value):
        if isinstance(value, dict):
            return {key: replace(item) for key, item in value.items()}
        if isinstance(value, list):
            return [replace(item) for item in value]
        return text if isinstance(value, str) else value

    data = sample()
    data["watch"] = {"available": False, "cause": ""}
    data["tables"] = [data["tables"][0] | {"limit": "50%"}] * 2
    data["devices"][0]["contexts"] *= 2
    data["devices"] *= 2
    data = replace(data)
    data["transfers"][0] |= {"library": "torch", "direction": "upload"}
    data["entries"][0] |= {"table": "other", "device": 1, "shape": [2] * 32, "hits": 10**15}
    return data


class Page(HTMLParser):
    def __init__(self, data):
        super().__init__()
        self.tags, self.attributes, self.text, self.style, self.open = [], [], "", "", []
        self.feed(render_html(data))
        assert self.open == []

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes
        if tag != "meta":
            self.open.append(tag)

    def handle_endtag(self, tag):
        assert self.open.pop() == tag

    def handle_data(self, data):
        if self.open[-1:] == ["style"]:
            self.style += data
        else:
            self.text += data


def visible_html(data):
    return Page(data).text


both_forms = pytest.mark.parametrize("render", [render_text, visible_html])


@both_forms
def test_says_what_the_report_holds(render):
    data = sample()
    output = render(data)
    for expected in (
        *("NVIDIA H100", "PyTorch pool", "18.0 GiB", "2,104 hits", "1.0 GiB pinned"),
        *("float32[65536, 32768]", "1,204", "recon/model.py:41", "its memory is shared"),
        *("data.cache['k']", "Out[3]", "reclaim() would free it", "<Solver>.rhs"),
        *("bfloat16[96, 8192, 8192]", "train.history[0]", "a new array each time"),
        *("train.total", "3,001", "16.0 GiB of it is in an autograd graph", "clear the plans"),
        *("1.0 MiB in 2 more holders", "1.0 GiB live, 8.0 GiB cached; trim it", "about 256.0 MiB"),
        *("the pinned blocks, pinned host memory", "4.50 s", "accelerate/hooks.py:355"),
        *("changed between uploads", "Make the change on the device."),
    ):
        assert expected in output
    assert "unsaid" not in output
    assert data == json.loads(json.dumps(sample()))


@both_forms
def test_empty_report(render):
    output = render(empty())
    assert "No entries" in output
    assert "not tried yet" in output


@both_forms
def test_says_when_the_search_gave_up(render):
    search = {"ran": True, "complete": False, "seconds": 5.0}
    assert "gave up after 5 s" in render(sample() | {"search": search})
    assert "gave up" not in render(sample())


@both_forms
def test_several_contexts_are_listed(render):
    data = sample()
    contexts = data["devices"][0]["contexts"]
    contexts.append(contexts[0] | {"id": 7, "primary": False})
    assert "context 1 (primary)" in render(data)
    assert "context 7" in render(data)


@both_forms
@pytest.mark.parametrize("other", [0, -GiB])
def test_device_whose_figures_are_zero_or_negative(render, other):
    data = sample()
    device = data["devices"][0]
    device |= {"total_bytes": 0, "free_bytes": 0, "used_bytes": 0}
    device["split"] = dict.fromkeys(device["split"], 0) | {"other": other, "pools": -other}
    assert "0 B used of 0 B" in render(data)


@pytest.mark.parametrize(("render", "rest"), [(render_text, 99_980), (visible_html, 99_900)])
def test_rows_are_capped_and_the_rest_summed_up(render, rest):
    output = render(sample() | {"entries": [entry((512, 512), "idle", 0, None)] * 100_000})
    assert f"and {rest:,} more entries, 97.6 GiB in all" in output
    assert len(output) < 20_000


@both_forms
def test_unprintable_characters_are_spelled_out(render):
    data = sample()
    data["entries"][0]["holders"][0]["path"] = "a\x1b[31m\n\u202e\udce9é"
    assert r"a\x1b[31m\n\u202e\udce9é" in render(data)


@pytest.mark.parametrize("text", AWKWARD.values(), ids=AWKWARD)
def test_text_is_printable_and_fits(text):
    for line in render_text(with_every_string(text)).split("\n"):
        assert line.isprintable()
        assert sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in line) <= 100


def test_text_columns_line_up():
    lines = render_text(sample()).splitlines()
    heading = next(line for line in lines if "uploaded at" in line)
    assert {line.index("float32") for line in lines if "float32" in line} == {
        heading.index("array")
    }


def test_text_wraps_a_long_path_and_loses_none_of_it():
    data = sample()
    path = data["entries"][0]["holders"][0]["path"] = "model" + ".layer" * 30
    assert path in "".join(render_text(data).split())


@pytest.mark.parametrize("text", AWKWARD.values(), ids=AWKWARD)
def test_user_text_adds_no_markup(text):
    page, plain = Page(with_every_string(text)), Page(with_every_string(text and "plain"))
    assert page.tags == plain.tags
    assert [name for name, _ in page.attributes] == [name for name, _ in plain.attributes]
    assert render_html(with_every_string(text)).isascii()


@pytest.mark.parametrize("text", AWKWARD.values(), ids=AWKWARD)
def test_user_text_adds_no_markup_to_a_difference(text):
    def page(text):
        later = with_every_string(text)
        return Page(growth(later, empty() | {key: later[key] for key in ("created", "search")}))

    assert page(text).tags == page(text and "plain").tags
    assert "+17.0 GiB" in page(text).text


def test_user_text_is_not_read_as_a_template():
    assert "{{ 6 * 7 }}{% if" in visible_html(with_every_string("{{ 6 * 7 }}{% if"))


def test_a_missing_key_is_an_error_and_not_a_blank():
    data = sample()
    del data["strays"][0]["library"]
    with pytest.raises(jinja2.UndefinedError, match="library"):
        render_html(data)


def test_jinja_is_imported_by_the_first_page():
    code = """
        import sys, memotable
        report = memotable.report()
        for form in report.to_json, report.__str__, report.to_html:
            form()
            print("jinja2" in sys.modules)
    """
    assert run_python(code).stdout == "False\nFalse\nTrue\n"


@pytest.mark.parametrize("name", [None, "r.txt", "r.html"])
def test_a_run_imports_jinja_only_for_a_page(tmp_path, name):
    (tmp_path / "s.py").write_text("import memotable; memotable.asarray([1])")
    command = ["-m", "memotable", "run", *(["--report", name] if name else []), "s.py"]
    result = start_python(*command, cwd=tmp_path, PYTHONPROFILEIMPORTTIME="1")
    assert result.returncode == 0
    assert ("jinja2" in result.stderr) == (name == "r.html")


def test_a_run_writes_its_page_though_the_program_hides_modules_that_jinja_needs(tmp_path):
    for name in "random", "string", "tempfile", "pprint", "html":
        (tmp_path / f"{name}.py").write_text("")
    (tmp_path / "s.py").write_text("import html, pprint, random, string, tempfile")
    page = tmp_path / "r.html"
    result = start_python("-m", "memotable", "run", "--report", page, tmp_path / "s.py")
    assert "wrote the report" in result.stderr
    assert page.read_text().startswith("<!DOCTYPE html>")


def test_the_files_of_the_page_are_package_data():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    folder = ROOT / "memotable/diagnostics"
    shipped = {path.name for each in settings["package-data"]["*"] for path in folder.glob(each)}
    assert {"report.css", "report.html.jinja"} <= shipped


def test_page_is_self_contained():
    page = Page(sample())
    assert not {"script", "link", "img", "iframe", "object"} & set(page.tags)
    assert not {"src", "href"} & {name for name, _ in page.attributes}
    assert not re.search(r"url\(|@import", page.style)


def test_every_style_is_scoped():
    style = re.sub(r"/\*.*?\*/|:is\(.*?\)", "", Page(sample()).style)
    selectors = [s for group in re.findall(r"([^{}]+)\{", style) for s in group.split(",")]
    assert selectors
    assert all(".memotable-report" in selector for selector in selectors)


def test_bar_fills_its_width():
    bar = re.search(r'class="mt-bar".*?</div>', render_html(sample()), re.DOTALL)[0]
    assert sum(map(float, re.findall(r"width:([\d.]+)%", bar))) == pytest.approx(100, abs=0.01)


def test_timeline_marks_evictions_and_reclaims():
    page = render_html(sample())
    assert len(re.findall(r'class="mt-evict" x=', page)) == 5
    assert len(re.findall(r'class="mt-reclaim" x=', page)) == 1


def test_timeline_shows_the_whole_device_also_without_entries():
    page = render_html(sample() | {"history": []})
    assert '<g class="mt-device">' in page
    assert '<g class="mt-entries">' not in page
    assert "peaking at 56.0 GiB" in page


@pytest.mark.parametrize("span", [0, 1e-6, 3, 1e8])
@pytest.mark.parametrize("nbytes", [0, 1, 3 * GiB])
@pytest.mark.parametrize("events", [1, 2048])
def test_timeline_of_any_scale(span, nbytes, events):
    event = {"device": 0, "nbytes": nbytes, "event": "evict"}
    history = [event | {"seconds": -span * n / events} for n in range(events, 0, -1)]
    page = Page(sample() | {"history": history})
    assert page.tags.count("text") <= 12
    assert page.attributes.count(("class", "mt-evict")) <= 102
