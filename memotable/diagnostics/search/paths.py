"""Turning a chain of objects into a phrase in the user's terms.

A phrase is an expression and the place where it is valid: "self.weights" and " in a local of
train()". A reference that Python has no notation for starts a new expression, and what came before
becomes part of its place.
"""

import _thread
import functools
import re
from types import (
    AsyncGeneratorType,
    CellType,
    CoroutineType,
    FrameType,
    FunctionType,
    GeneratorType,
    TracebackType,
)
from typing import Any

import numpy as np

from memotable.diagnostics.search import frames
from memotable.diagnostics.search.roots import Root
from memotable.diagnostics.search.steps import Steps
from memotable.diagnostics.search.views import base_of
from memotable.diagnostics.search.walk import Walk
from memotable.libraries import peek

_MAX_PATH_CHARS = 200
_OBJECTS_AT_EACH_END = 12  # Of a longer chain, only this many objects at each end are named.
_SUSPENDED = (
    (GeneratorType, "gi_frame", "generator"),
    (CoroutineType, "cr_frame", "coroutine"),
    (AsyncGeneratorType, "ag_frame", "generator"),
)
WRAPPER_PACKAGES = ("pandas", "xarray")
# A PyTorch module keeps its members in these dicts, and its user knows them as attributes.
_TORCH_MODULE_DICT = re.compile(r"\._(?:modules|parameters|buffers)(?:\['(\w+)'\]|(?= |$))")
# A path of several kinds gets the last in this list, which best says how to free the array.
_KINDS_BY_PRIORITY = ("global", "local", "closure", "notebook", "traceback", "other", "cycle")


def describe(root: Root, nodes: list[int], walk: Walk, steps: Steps) -> tuple[str, str]:
    """The kind of holder and the path, for a chain of nodes that starts at `root`'s object."""
    prefix, chain = _without_array_internals(_without_call_depth([walk.nodes[n] for n in nodes]))
    phrase = _Phrase(root, steps, walk, {id(walk.nodes[n]) for n in nodes if n in walk.saved})
    if len(chain) > 2 * _OBJECTS_AT_EACH_END + 1:
        phrase.follow(chain[:_OBJECTS_AT_EACH_END], root.is_namespace)
        phrase.expression += "..."
        phrase.follow(chain[-_OBJECTS_AT_EACH_END:], False)
    else:
        phrase.follow(chain, root.is_namespace)
    path = prefix + _TORCH_MODULE_DICT.sub(_as_attribute, phrase.text()).replace("....", "...")
    if len(path) > _MAX_PATH_CHARS:
        half = (_MAX_PATH_CHARS - 3) // 2
        path = f"{path[:half]}...{path[-half:]}"
    return phrase.kind, path


def _as_attribute(match: re.Match[str]) -> str:
    name = match[1]
    return "" if name is None else f"[{name}]" if name.isdigit() else f".{name}"


def _without_call_depth(chain: list[Any]) -> list[Any]:
    """Keep only the ends of each run of tracebacks and frames."""
    links = [False, *(peek.is_a(each, (TracebackType, FrameType)) for each in chain), False]
    return [each for at, each in enumerate(chain) if not all(links[at : at + 3])]


def _without_array_internals(chain: list[Any]) -> tuple[str, list[Any]]:
    """End the chain at the view or data frame that the user knows."""
    end = len(chain) - 1
    while end and _is_view_of(chain[end - 1], chain[end]):
        end -= 1
    inside = end
    # A wrapper's internals are its library's own objects, linked by plain containers.
    for at in range(end - 1, max(end - 8, -1), -1):
        cls = type(chain[at])
        if peek.class_package(cls) in WRAPPER_PACKAGES:
            inside = at
        elif not issubclass(cls, (dict, list, tuple)):
            break
    if inside < end:
        return f"a {peek.class_name(type(chain[inside]))} over it, ", chain[: inside + 1]
    return "a view of it, " * (end < len(chain) - 1), chain[: end + 1]


def _is_view_of(parent: Any, child: object) -> bool:
    cls = type(parent)
    if issubclass(cls, np.ndarray):
        return base_of(parent) is child
    if issubclass(cls, (memoryview, np.void)):
        return True
    inner = (peek.class_package(cls), peek.class_name(cls))
    return inner in (("builtins", "managedbuffer"), ("numpy", "DummyArray"))


class _Phrase:
    def __init__(self, root: Root, steps: Steps, walk: Walk, saved: set[int]) -> None:
        self.kind, self.expression, self._place = root.kind, root.name, root.place
        self._steps, self._walk = steps, walk
        self._saved = saved  # The ids of the objects that an autograd graph keeps.

    def text(self) -> str:
        return (self.expression or "a variable") + self._place

    def follow(self, chain: list[Any], from_namespace: bool) -> None:
        at = self._variable(chain, 0) if from_namespace else 0
        while at < len(chain) - 1:
            at = self._step(chain, at)

    def _step(self, chain: list[Any], at: int) -> int:
        """Name one or more references from `chain[at]`. Returns the position that they reach."""
        parent, child = chain[at : at + 2]
        if id(child) in self._saved:
            self._nest(f"<{peek.class_name(type(child))}>", " in the autograd graph of")
            return at + 1
        if peek.is_a(parent, (TracebackType, FrameType)) or (
            peek.is_a(parent, BaseException) and type(child) is TracebackType
        ):
            return self._traceback(chain, at)
        if type(parent) is FunctionType and child is parent.__closure__ and at + 3 < len(chain):
            return self._closure(chain, at)
        for cls, attribute, noun in _SUSPENDED:
            if type(parent) is cls and (frame := getattr(parent, attribute)) is not None:
                self._add_kind("local")
                return self._local(frame, chain, at, f"the suspended {noun}")
        if type(child) is dict and (peek.is_a(parent, type) or child is peek.instance_dict(parent)):
            return self._variable(chain, at + 1)
        if peek.is_a(parent, _thread._local):
            return self._thread_local(chain, at)
        if type(parent) is functools._lru_cache_wrapper and not self._name(parent, child):
            self._nest("<entry>", " in the cache of")
            return at + 1 + (type(child) is dict and at + 2 < len(chain))
        if (step := self._name(parent, child)) is not None:
            self.expression += step
        elif peek.is_a(parent, (set, frozenset)):
            self._nest(f"<{peek.class_name(type(child))}>", " in the set")
        elif self._steps.is_key(parent, child):
            self._nest(f"<{peek.class_name(type(child))}>", " in a key of")
        else:
            self.expression += f".<{peek.class_name(type(child))}>"
        return at + 1

    def _name(self, parent: Any, child: object) -> str | None:
        library = self._walk.library_of(parent)
        step = None if library is None else library.path_to_hidden(parent)
        if library and step is not None and id(child) in map(id, library.hidden_referents(parent)):
            return step
        if type(parent) is CellType:
            return ".cell_contents"
        return self._steps.item(parent, child) or self._steps.attribute(parent, child)

    def _add_kind(self, kind: str) -> None:
        self.kind = max(self.kind, kind, key=_KINDS_BY_PRIORITY.index)

    def _nest(self, expression: str, link: str) -> None:
        """Start a new expression. The phrase so far becomes its place, after `link`."""
        self.expression, self._place = expression, f"{link} {self.text()}"

    def _variable(self, chain: list[Any], at: int) -> int:
        """Name the step out of `chain[at]`, which is a dict of attributes or variables."""
        if at == len(chain) - 1:
            return at
        name = self._steps.variable(chain[at], chain[at + 1])
        if name is None:
            name = f"<{peek.class_name(type(chain[at + 1]))}>"
        self.expression += f".{name}" if self.expression else name
        return at + 1

    def _closure(self, chain: list[Any], at: int) -> int:
        function, cells, cell = chain[at : at + 3]
        names = zip(function.__code__.co_freevars, cells, strict=False)
        name = next((peek.truncate(name) for name, each in names if each is cell), "a variable")
        self._add_kind("closure")
        self._nest(name, " in the closure of")
        return at + 3

    def _traceback(self, chain: list[Any], at: int) -> int:
        start = at
        while at + 1 < len(chain) and peek.is_a(chain[at + 1], (TracebackType, FrameType)):
            at += 1
        saved_frame = type(chain[start]) is FrameType
        self._add_kind("local" if saved_frame else "traceback")
        if type(chain[at]) is not FrameType or at == len(chain) - 1:
            self.expression += "..."
            return max(at, start + 1)
        return self._local(chain[at], chain, at, "the frame" if saved_frame else "the traceback of")

    def _local(self, frame: FrameType, chain: list[Any], at: int, owner: str) -> int:
        """Name the variable of `frame` that holds the next object. `chain[at]` owns the frame."""
        link = f" in a local of {frames.function_name(frame)}, in {owner}"
        child = chain[at + 1]
        if child is frames.namespace(frame):
            self._nest("", link)
            return self._variable(chain, at + 1)
        if type(child) is CellType and at + 2 < len(chain):
            at, child = at + 1, chain[at + 2]
        names = (name for name, value in frames.variables(frame) if value is child)
        self._nest(next(names, f"<{peek.class_name(type(child))}>"), link)
        return at + 1

    def _thread_local(self, chain: list[Any], at: int) -> int:
        """Name an attribute of a `threading.local`, which has a dict for each thread in a dict."""
        if at + 3 >= len(chain) or not all(type(each) is dict for each in chain[at + 1 : at + 3]):
            self.expression += self._name(chain[at], chain[at + 1]) or "..."
            return at + 1
        self._place = f" (thread-local){self._place}"
        return self._variable(chain, at + 2)
