"""Each kind of holder is named in the user's terms."""

import collections
import ctypes
import functools
import gc
import importlib.util
import mmap
import sys
import threading
import types
import weakref

import numpy as np
import pytest
from holding import (
    Box,
    Slotted,
    abandon,
    find_range,
    run_script,
)

from memotable.diagnostics.holders import Holder


def in_object_array(array):
    grid = np.empty((2, 3), object)
    grid[1, 2] = array
    return grid


def in_record(array):
    records = np.zeros(2, [("n", "i4"), ("payload", "O")])
    records["payload"][1] = array
    return records


def in_thread_local(array):
    local = threading.local()
    local.batch = array
    return local


def in_cache(array, maxsize):
    pending = [array]
    cached = functools.lru_cache(maxsize)(lambda key: pending.pop())
    cached(1)
    return cached


def with_materialized_dict(array):
    box = Box(array)
    vars(box)
    return box


GLOBALS = {
    "itself": (lambda a: a, "app.x"),
    "untracked dict": (lambda a: {"k": a}, "app.x['k']"),
    "untracked tuples": (lambda a: (1, (a,)), "app.x[1][0]"),
    "list": (lambda a: [None] * 70_000 + [a], "app.x[70000]"),
    "deque": (lambda a: collections.deque([0, a]), "app.x[1]"),
    "ordered dict": (lambda a: collections.OrderedDict(k=a), "app.x['k']"),
    "tuple key": (lambda a: {(1, "b"): a}, "app.x[(1, 'b')]"),
    "object key": (lambda a: {Box(): a}, "app.x[<Box>]"),
    "huge integer key": (lambda a: {10**5000: a}, "app.x[<int>]"),
    "long key": (lambda a: {"k" * 10**6: a}, f"app.x['{'k' * 40}...']"),
    "attribute": (Box, "app.x.value"),
    "instance dict": (with_materialized_dict, "app.x.value"),
    "namespace": (lambda a: types.SimpleNamespace(w=a), "app.x.w"),
    "slot": (Slotted, "app.x.value"),
    "class attribute": (lambda a: type("Config", (), {"table": a}), "app.x.table"),
    "bound method": (lambda a: Box(a).method, "app.x.__self__.value"),
    "built-in method": (lambda a: [a].append, "app.x.__self__[0]"),
    "partial": (lambda a: functools.partial(print, a), "app.x.args[0]"),
    "default": (lambda a: lambda b=a: b, "app.x.__defaults__[0]"),
    "set": (lambda a: {Box(a)}, "<Box>.value in the set app.x"),
    "dict key": (lambda a: {Box(a): 1}, "<Box>.value in a key of app.x"),
    "object array": (in_object_array, "app.x[1, 2]"),
    "record": (in_record, "app.x.<ndarray>"),
    "thread-local": (in_thread_local, "app.x.batch (thread-local)"),
    "lru_cache": (lambda a: in_cache(a, 4), "<entry> in the cache of app.x"),
    "cache": (lambda a: in_cache(a, None), "<entry> in the cache of app.x"),
    "view": (lambda a: a[2:].reshape(2, -1).T, "a view of it, app.x"),
    "view in a dict": (lambda a: {"v": a[::2]}, "a view of it, app.x['v']"),
    "memoryview": (memoryview, "a view of it, app.x"),
    "frombuffer": (lambda a: np.frombuffer(memoryview(a)), "a view of it, app.x"),
    "flat": (lambda a: a.flat, "app.x.base"),
    "record of a view": (lambda a: a.view("f8,f8")[0], "a view of it, app.x"),
    "strided": (lambda a: np.lib.stride_tricks.as_strided(a), "a view of it, app.x"),
}


@pytest.mark.parametrize(("wrap", "path"), GLOBALS.values(), ids=GLOBALS)
def test_global(app, arrays, wrap, path):
    app.x = wrap(arrays.new())
    gc.collect(0)  # Stops tracking the tuples that hold nothing tracked.
    assert arrays.holder() == Holder("global", path)


def test_shortest_path_wins(app, arrays):
    app.far = [[[arrays.new()]]]
    app.near = {"k": app.far[0][0][0]}
    assert arrays.holder().path == "app.near['k']"


def test_results_parallel_the_arguments(app, arrays):
    app.box = Box([arrays.new(), arrays.new()])
    arrays.new()
    arrays.refs.append(arrays.refs[0])
    paths = [holder and holder.path for holder in arrays.find().hosts]
    assert paths == ["app.box.value[0]", "app.box.value[1]", None, "app.box.value[0]"]


def test_data_frame(app, arrays):
    pandas = pytest.importorskip("pandas")
    app.frames = [pandas.DataFrame(arrays.new(np.zeros((4, 4))), copy=False)]
    assert arrays.holder() == Holder("global", "a DataFrame over it, app.frames[0]")


def test_mmap_owner(app, arrays):
    app.x = np.frombuffer(arrays.new(mmap.mmap(-1, 4096)))
    assert arrays.holder() == Holder("global", "a view of it, app.x")


def test_local(arrays):
    def train(self):
        return arrays.holder()

    holder = train(Box(arrays.new()))
    assert holder == Holder("local", "self.value in a local of train()")


def test_local_shared_with_an_inner_function(arrays):
    def train(first):
        weights = arrays.new()
        (lambda: (first, weights))()
        return arrays.holder()

    assert train(0) == Holder("local", "weights in a local of train()")


def test_local_of_another_thread(arrays):
    ready, finish = threading.Event(), threading.Event()

    def worker():
        batch = arrays.new()
        ready.set()
        finish.wait()
        del batch

    thread = threading.Thread(target=worker)
    thread.start()
    try:
        ready.wait()
        assert arrays.holder() == Holder("local", "batch in a local of worker()")
    finally:
        finish.set()
        thread.join()


def test_class_body(arrays):
    class Config:
        table = arrays.new()
        holder = arrays.holder()

    assert Config.holder == Holder("local", "table in a local of Config")
    assert Config.table is arrays.refs[0]()


def test_closure(app, arrays):
    def make(scale, weights):
        return lambda: scale * weights[0]

    app.step = make(2, [arrays.new()])
    assert arrays.holder() == Holder("closure", "weights[0] in the closure of app.step")


def test_suspended_generator(app, arrays):
    def batches():
        data = arrays.new()
        yield
        yield data

    app.loader = batches()
    next(app.loader)
    path = "data in a local of batches(), in the suspended generator app.loader"
    assert arrays.holder() == Holder("local", path)


def test_coroutine_that_has_not_started(app, arrays):
    async def serve(data):
        return lambda: data

    app.task = serve(arrays.new())
    holder = arrays.holder()
    app.task.close()
    path = "data in a local of serve(), in the suspended coroutine app.task"
    assert holder == Holder("local", path)


def fail(arrays, error=ValueError, depth=3):
    if depth:
        fail(arrays, error, depth - 1)
    batch = arrays.new()
    raise error(len(batch))


@pytest.mark.parametrize("depth", [0, 3, 100])
def test_saved_exception(app, arrays, depth):
    try:
        fail(arrays, depth=depth)
    except ValueError as error:
        app.error = error
    path = "batch in a local of fail(), in the traceback of app.error"
    assert arrays.holder() == Holder("traceback", path)


def test_saved_exception_of_ours(app, internal, arrays):
    exec("class Full(MemoryError): pass", vars(internal))
    try:
        fail(arrays, internal.Full)
    except MemoryError as error:
        app.error = error
    assert arrays.holder().kind == "traceback"


def test_exception_being_handled(arrays):
    try:
        fail(arrays)
    except ValueError:
        holder = arrays.holder()
    path = "batch in a local of fail(), in the traceback of <ValueError being handled>"
    assert holder == Holder("traceback", path)


def test_last_traceback(arrays, monkeypatch):
    try:
        fail(arrays)
    except ValueError:
        monkeypatch.setattr(sys, "last_traceback", sys.exc_info()[2], raising=False)
    path = "batch in a local of fail(), in the traceback of sys.last_traceback"
    assert arrays.holder() == Holder("traceback", path)


def test_notebook(tmp_path, monkeypatch):
    if importlib.util.find_spec("IPython") is None:
        pytest.skip("needs IPython")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    output = run_script("""
        from IPython.core.interactiveshell import InteractiveShell

        shell = InteractiveShell.instance()
        for cell in [
            "import weakref, numpy; from memotable.diagnostics.holders import *",
            "x = numpy.zeros(3); ref = weakref.ref(x)",
            "x",
            "def show(): print(find_holders(HolderQuery([ref])).hosts[0])",
            "show()",
            "del x",
            "show()",
            "Out.clear()",
            "show()",
            "def load(): global ref; y = numpy.zeros(3); ref = weakref.ref(y); 1 / 0",
            "load()",
            "show()",
        ]:
            shell.run_cell(cell, store_history=True)
    """)
    named, in_output, underscore, failed = [s for s in output.splitlines() if "Holder(" in s]
    assert named.endswith("Holder(kind='global', path='x')")
    assert in_output.endswith("Holder(kind='notebook', path='Out[3]')")
    assert "Holder(kind='notebook', path='_" in underscore
    assert "kind='traceback', path='y in a local of load(), in the traceback of sys.last" in failed


def test_cycle_is_reported_and_left_alone(arrays, no_gc):
    abandon({"k": arrays.new()[1:]})
    path = "a view of it, <Box>.value['k'] in an unreachable cycle"
    assert arrays.holder() == Holder("cycle", path)
    assert arrays.refs[0]() is not None
    gc.collect()
    assert arrays.refs[0]() is None


def test_cycle_of_plain_containers(arrays, no_gc):
    ring = [arrays.new()]
    ring.append(ring)
    del ring
    assert arrays.holder() == Holder("cycle", "<list>[0] in an unreachable cycle")


def test_reachable_holder_wins_over_a_cycle(app, arrays, no_gc):
    app.deep = [[[[[[arrays.new()]]]]]]
    abandon(arrays.refs[0]())
    assert arrays.holder().kind == "global"


def test_cycle_that_an_extension_holds_is_not_garbage(arrays):
    box = Box(arrays.new())
    box.cycle = box
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(box))
    reference = weakref.ref(box)
    del box
    try:
        path = "<Box>.value held by the interpreter or an extension"
        assert arrays.holder() == Holder("other", path)
    finally:
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(reference()))


def test_no_path_through_our_modules_or_classes(app, internal, arrays):
    exec("class Table: pass", vars(internal))
    internal.registry = [arrays.new()]
    internal.Table.shared = [arrays.new()]
    app.module, app.table, app.cls = internal, internal.Table(), internal.Table
    app.table.entries = {"k": Box(arrays.new())}
    assert arrays.find().hosts == [None, None, None]


def test_no_path_through_our_frames(internal, arrays):
    source = "def report(arrays):\n held = [arrays.new()]\n return arrays.holder()"
    exec(source, vars(internal))
    assert internal.report(arrays) is None


def test_path_through_a_buffer_that_the_user_holds(app, internal, arrays):
    exec("class Buffer: pass", vars(internal))
    app.buffer = internal.Buffer()
    app.buffer.array = arrays.new()
    assert arrays.holder() == Holder("global", "app.buffer.array")


def test_emulated_device_range(app):
    memory = mmap.mmap(-1, 4096)
    start = np.frombuffer(memory).ctypes.data
    app.weights = {"w": np.frombuffer(memory, offset=1024)}
    assert find_range(start + 1024, 8) == Holder("global", "app.weights['w']")
    assert find_range(start, 1025) == Holder("global", "app.weights['w']")
    assert find_range(start, 1024) is None
    assert find_range(start + 1024, 0) is None


def test_long_path_is_shortened(app, arrays):
    app.head = arrays.new()
    for _ in range(2000):
        app.head = types.SimpleNamespace(the_next_link=app.head)
    path = arrays.holder().path
    assert path.startswith("app.head.the_next_link")
    assert "..." in path
    assert len(path) <= 200
