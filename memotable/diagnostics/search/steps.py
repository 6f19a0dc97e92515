"""How one object refers to another, in Python's own notation."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np

from memotable.diagnostics.search.addresses import Integers, addresses_of
from memotable.diagnostics.search.views import NUMPY, base_of, dtype_of
from memotable.libraries import peek

_MAX_KEY_CHARS = 40
_SEQUENCES: tuple[Any, ...] = (list, tuple, deque)
_COMPUTED_FIELDS = (
    (FunctionType, ("__defaults__", "__kwdefaults__")),
    (BuiltinFunctionType, ("__self__",)),
    (BaseException, ("args", "__context__", "__cause__")),
    (np.flatiter, ("base",)),
)


def _show_key(key: Any, depth: int = 2) -> str:
    """`repr` for the built-in types whose `repr` is safe and short; else the name of the type."""
    cls = type(key)
    if cls is str or cls is bytes:
        shown = repr(key[:_MAX_KEY_CHARS])
        return shown if len(key) <= _MAX_KEY_CHARS else f"{shown[:-1]}...{shown[-1]}"
    if key is None or cls is bool or cls is float or (cls is int and key.bit_length() <= 128):
        return repr(key)
    if cls is tuple and depth:
        parts = [_show_key(part, depth - 1) for part in key[:4]] + ["..."] * (len(key) > 4)
        return peek.truncate(f"({', '.join(parts)}{',' * (len(key) == 1)})")
    return f"<{peek.class_name(cls)}>"


class Steps:
    """Names references. Reads each container once, since many paths can cross one huge list."""

    def __init__(self) -> None:
        self._contents: dict[int, tuple[object, list[Any], Integers]] = {}

    def variable(self, namespace: Any, child: object) -> str | None:
        """The name under which a dict of variables or attributes holds `child`."""
        return next(self.variables(namespace, child), None)

    def variables(self, namespace: Any, child: object) -> Iterator[str]:
        contents, positions = self._find(namespace, child)
        for at in positions:
            if at % 2 and type(contents[at - 1]) is str:
                yield peek.truncate(contents[at - 1])

    def attribute(self, parent: object, child: object) -> str | None:
        """For example ".weights"."""
        for member, value in peek.members(parent):
            if value is child:
                return f".{member}"
        for owner, names in _COMPUTED_FIELDS:
            for computed in names if peek.is_a(parent, owner) else ():
                with suppress(AttributeError):
                    if peek.field(parent, owner, computed) is child:
                        return f".{computed}"
        namespace = peek.instance_dict(parent)
        name = None if namespace is None else self.variable(namespace, child)
        if name is not None:
            return f".{name}"
        return ".__class__" if child is type(parent) else None

    def item(self, parent: Any, child: object) -> str | None:
        """For example "['k']" or "[3]". None for a dict's key."""
        if peek.is_a(parent, np.ndarray):
            if base_of(parent) is child:
                return ".base"
            if dtype_of(parent).kind != "O":
                return None
        elif not peek.is_a(parent, (dict, *_SEQUENCES)):
            return None
        contents, positions = self._find(parent, child)
        for at in positions:
            if peek.is_a(parent, np.ndarray):
                index = np.unravel_index(at, peek.field(parent, np.ndarray, "shape"))
                return f"[{', '.join(map(str, index)) or '()'}]"
            if not peek.is_a(parent, dict):
                return f"[{at}]"
            if at % 2:
                return f"[{_show_key(contents[at - 1])}]"
        return None

    def is_key(self, parent: object, child: object) -> bool:
        return peek.is_a(parent, dict) and any(at % 2 == 0 for at in self._find(parent, child)[1])

    def _find(self, container: Any, child: object) -> tuple[list[Any], list[int]]:
        if id(container) not in self._contents:
            contents = _contents(container)
            self._contents[id(container)] = container, contents, addresses_of(contents)
        _, contents, ids = self._contents[id(container)]
        return contents, np.flatnonzero(ids == id(child))[:8].tolist()


def _contents(container: Any) -> list[Any]:
    if peek.is_a(container, dict):
        return peek.keys_and_values(container)
    for cls in _SEQUENCES:
        if peek.is_a(container, cls):
            # `chain` makes the iterator inside `list`, where no other thread can invalidate it.
            return list(chain.from_iterable(map(cls.__iter__, [container])))
    return list(NUMPY.hidden_referents(container))
