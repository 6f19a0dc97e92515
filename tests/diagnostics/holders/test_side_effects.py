"""The search for holders leaves the program as it found it."""

import collections
import gc
import itertools
import sys
import threading
import types
import weakref

import numpy as np
import pytest
from holding import (
    Box,
    abandon,
    row_of,
    run_script,
)

from memotable.diagnostics import holders
from memotable.diagnostics.holders import Holder, HolderQuery, find_holders
from memotable.diagnostics.search.walk import Walk


@pytest.mark.whole_heap
def test_runs_no_user_code(app, arrays, no_gc):
    calls = []

    def spy(name, base):
        def method(self, *args):
            calls.append(name)
            return getattr(base, name)(self, *args)

        return method

    def spying(base, *extra):
        names = ("__repr__", "__str__", "__hash__", "__eq__", "__getattribute__", *extra)
        return {name: spy(name, base) for name in names if getattr(base, name) is not None}

    meta = type("Meta", (type,), spying(type))
    tricks = {name: property(lambda self: calls.append("property")) for name in ("base", "shape")}
    tricks["__class__"] = tricks["base"]
    key = meta("Key", (str,), spying(str, "__len__", "__getitem__", "__format__"))
    mapping = meta("Map", (dict,), spying(dict, "__iter__", "items", "values", "keys") | tricks)
    sequence = meta("Seq", (list,), spying(list, "__iter__", "__len__", "__getitem__") | tricks)
    thing = meta("Thing", (), spying(object) | tricks | {"__dict__": tricks["base"]})
    view = meta("View", (np.ndarray,), spying(np.ndarray) | tricks)
    lazy = meta("Lazy", (types.ModuleType,), spying(types.ModuleType))

    def build():
        holder = thing()
        holder.value = mapping({key("k"): sequence([arrays.new().view(view)])})
        return holder

    app.x = build()
    abandon(build())
    sys.modules["lazy_example"] = lazy("lazy_example")
    try:
        calls.clear()
        found = find_holders(HolderQuery(arrays.refs), seconds=60).hosts
        assert calls == []
    finally:
        del sys.modules["lazy_example"]
    assert [holder.kind for holder in found] == ["global", "cycle"]
    assert found[0].path.endswith("[<Key>][0]")


def test_opening_a_holder_runs_no_user_code_and_keeps_nothing_alive(app, new, report, no_gc):
    calls = []

    def spying(base, *extra):
        def spy(name):
            return lambda *arguments: calls.append(name) or getattr(base, name)(*arguments)

        return {name: spy(name) for name in ("__repr__", "__eq__", "__getattribute__", *extra)}

    meta = type("Meta", (type,), spying(type, "__hash__", "__subclasscheck__"))
    mapping = meta("Map", (dict,), spying(dict, "__iter__", "__len__", "items", "get"))
    thing = meta("Thing", (), spying(object))
    app.layers = [thing() for _ in range(10)]
    for layer in app.layers:
        layer.__dict__ = mapping(_modules=mapping(w=new()))
    del layer
    app.layers[0].log = mapping(k=new(64))
    app.other = thing()
    app.other.layers = mapping(all=app.layers)
    array = weakref.ref(app.layers[0].log["k"])
    calls.clear()
    row = row_of(report(), "app.layers")
    assert calls == []
    assert (row["parts"][0]["nbytes"], row["also_held_by"]) == (64 << 10, ["app.other"])
    del app.layers, app.other
    assert array() is None


@pytest.mark.whole_heap
@pytest.mark.parametrize("seconds", [0, 60])
def test_keeps_nothing_alive(app, arrays, no_gc, seconds):
    local = arrays.new()
    app.box = Box(arrays.new())
    findings = find_holders(HolderQuery(arrays.refs), seconds=seconds)
    del local, app.box
    assert [ref() is None for ref in arrays.refs] == [True, True]
    assert findings.complete == bool(seconds)


def test_leaves_a_dict_of_locals_alone(arrays):
    def function():
        number = 1
        snapshot = locals()
        number = 2
        arrays.holder()
        return snapshot["number"], number

    arrays.refs.append(weakref.ref(arrays))
    assert function() == (1, 2)


def test_keeps_a_debuggers_assignment(arrays):
    def debugged():
        number, data = 1, arrays.new()
        return number, len(data)

    def debugger(frame, event, argument):
        if frame.f_code is not debugged.__code__:
            return None
        if event == "line" and "data" in frame.f_locals:
            frame.f_locals["number"] = 2
            arrays.holder()
        return debugger

    previous = sys.gettrace()
    sys.settrace(debugger)
    try:
        assert debugged() == (2, 16)
    finally:
        sys.settrace(previous)


@pytest.mark.parametrize("enabled", [True, False])
def test_restores_the_collector(app, arrays, no_gc, enabled):
    app.x = arrays.new()
    if enabled:
        gc.enable()
    arrays.holder()
    assert gc.isenabled() == enabled


def test_keeps_what_it_found_before_giving_up(app, arrays, monkeypatch):
    app.near, app.far = arrays.new(), arrays.new()
    for _ in range(200_000):
        app.far = [app.far]
    ticks = itertools.count()
    monkeypatch.setattr(holders.time, "monotonic", lambda: next(ticks) / 10_000)
    findings = arrays.find(seconds=15)
    assert findings.hosts == [Holder("global", "app.near"), None]
    assert not findings.complete


def test_a_huge_container_does_not_use_up_the_time(app, arrays, monkeypatch):
    app.huge, app.deep = [[] for _ in range(300_000)], [[[[[[arrays.new()]]]]]]
    admit = Walk._admit

    def give_up_on_huge(walk, families, parents):
        if sum(map(len, families)) >= len(app.huge):
            walk.deadline = 0
        admit(walk, families, parents)

    monkeypatch.setattr(Walk, "_admit", give_up_on_huge)
    findings = arrays.find(seconds=60)
    assert (findings.hosts[0].path, findings.complete) == ("app.deep[0][0][0][0][0][0]", False)


def test_survives_other_threads_and_does_not_disturb_them(app, arrays):
    app.busy = {"steady": collections.deque([arrays.new()])}
    stop, errors = threading.Event(), []

    def churn():
        try:
            for turn in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
                app.busy[turn] = tuple(Box(n) for n in range(200))
                app.busy.pop(turn - 50, None)
                app.busy["steady"].append(turn)
                app.busy["steady"].pop()
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=churn)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        for _ in range(5):
            findings = find_holders(HolderQuery(arrays.refs), seconds=60)
            assert findings.hosts == [Holder("global", "app.busy['steady'][0]")]
    finally:
        stop.set()
        thread.join()
        sys.setswitchinterval(interval)
    assert errors == []


def test_imports_no_gpu_library():
    run_script("""
        import sys
        from memotable.diagnostics.holders import HolderQuery, find_holders

        assert find_holders(HolderQuery()).complete
        assert not {"cupy", "torch", "jax", "numba", "IPython"} & set(sys.modules)
    """)


def test_takes_no_freed_object_from_asyncio():
    """Up to Python 3.12.4, taking them makes the last collection here run for ever."""
    printed = run_script("""
        import asyncio, gc, sys, numpy, memotable

        def referents(*objects, stock=gc.get_referents):
            asked.append(any(each is sys.modules["_asyncio"] for each in objects))
            return [] if asked[-1] else stock(*objects)

        asked, gc.get_referents = [], referents
        asyncio.run(asyncio.sleep(0.001))
        garbage = [memotable.upload(numpy.ones(1000))]
        garbage.append(garbage)
        del garbage
        memotable.report()
        gc.collect()
        print(sorted(set(asked)))
    """)
    assert printed == "[False]\n"
