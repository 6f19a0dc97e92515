"""Where paths start: the names that a program's author would recognise."""

import re
import sys
import threading
from types import FrameType, FunctionType, MethodType
from typing import Any, NamedTuple

from memotable.diagnostics.search import frames
from memotable.libraries import peek

HISTORY_NAME = re.compile(r"_{1,3}|_\d+|_oh|Out")


class Root(NamedTuple):
    """A path that starts here reads `name`, then its steps, then `place`."""

    kind: str
    name: str
    place: str = ""
    is_namespace: bool = False  # The root is a dict whose keys are variables.


class Roots:
    """A snapshot of the roots. Of two names for one object, the one that is added first wins."""

    def __init__(self) -> None:
        self.namespaces: list[object] = []
        self.values: list[object] = []  # The values of variables, which count as one step deep.
        self.ours: list[object] = []  # memotable's own globals. No path may pass through them.
        self.our_variables: list[object] = []
        self.labels: dict[int, Root] = {}
        self.names: dict[int, list[Root]] = {}  # All the names of each of `values`, by its id.
        self._notebooks: dict[int, dict[str, Any]] = {}

        self._add_globals("__main__", peek.module_globals("__main__"))
        for name in list(sys.modules):
            if type(name) is str:
                self._add_globals(name, peek.module_globals(name))
        for top in _top_frames():
            frame: FrameType | None = top
            while frame is not None:
                self._add_frame(frame)
                frame = frame.f_back
        for namespace in self._notebooks.values():
            self._add_notebook(namespace)
        self._add_exceptions()

    @property
    def in_notebook(self) -> bool:
        return bool(self._notebooks)

    def _add(self, value: object, root: Root) -> None:
        if not root.is_namespace:
            self.names.setdefault(id(value), []).append(root)
        if self.labels.setdefault(id(value), root) is root:
            (self.namespaces if root.is_namespace else self.values).append(value)

    def _add_globals(self, name: object, namespace: dict[str, Any]) -> None:
        if id(namespace) in self.labels or not dict.__len__(namespace):
            return
        if peek.is_our_namespace(namespace):
            self.labels[id(namespace)] = Root("other", peek.PACKAGE)
            self.ours.append(namespace)
            self.ours += filter(_is_our_definition, list(dict.values(namespace)))
        elif _is_notebook(namespace):
            self._notebooks[id(namespace)] = namespace
            self._add(namespace, Root("global", "", is_namespace=True))
        else:
            prefix = peek.truncate(name) if type(name) is str else "<globals>"
            self._add(namespace, Root("global", prefix, is_namespace=True))

    def _add_frame(self, frame: FrameType) -> None:
        self._add_globals(dict.get(frame.f_globals, "__name__"), frame.f_globals)
        if peek.is_our_namespace(frame.f_globals):
            self.our_variables += [value for _, value in frames.variables(frame)]
            return
        place = f" in a local of {frames.function_name(frame)}"
        for name, value in frames.variables(frame):
            self._add(value, Root("local", name, place))
        namespace = frames.namespace(frame)
        if namespace is not None:
            if _is_notebook(namespace):
                self._add_globals("", namespace)
            self._add(namespace, Root("local", "", place, is_namespace=True))

    def _add_notebook(self, namespace: dict[str, Any]) -> None:
        """The user's own variables first; then `Out[3]`, which says more than `_` does."""
        history = []
        for name, value in peek.items(namespace):
            if type(name) is not str:
                continue
            if HISTORY_NAME.fullmatch(name):
                history.append((name, value))
            else:
                self._add(value, Root("global", peek.truncate(name)))
        for number, value in peek.items(dict.get(namespace, "_oh", {})):
            if type(number) is int and number.bit_length() < 64:
                self._add(value, Root("notebook", f"Out[{number}]"))
        for name, value in history:
            self._add(value, Root("notebook", "Out" if name == "_oh" else peek.truncate(name)))
        # The shell keeps outputs of its own, even after `%reset out`. Its frames call it `self`.
        if type(getter := dict.get(namespace, "get_ipython")) is MethodType:
            self._add(getter.__self__, root := Root("notebook", "get_ipython()"))
            self.labels[id(getter.__self__)] = root

    def _add_exceptions(self) -> None:
        for name in ("last_exc", "last_value", "last_traceback"):
            if vars(sys).get(name) is not None:
                self._add(vars(sys)[name], Root("traceback", f"sys.{name}"))
        for handled in sys._current_exceptions().values():
            error: Any = handled
            if type(error) is tuple:  # Python 3.11 gives `exc_info` triples.
                error = error[1]
            if error is not None:
                name = f"<{peek.class_name(type(error))} being handled>"
                self._add(error, root := Root("traceback", name))
                self.labels[id(error)] = root  # Deleting its name in `except` would free nothing.


def _top_frames() -> list[FrameType]:
    """Every thread's innermost frame; first this thread's, starting outside this module."""
    tops = sys._current_frames()
    # This function's own frame, held in its own variable, would be a cycle.
    del tops[threading.get_ident()]
    return [sys._getframe(2), *tops.values()]


def _is_notebook(namespace: dict[str, Any]) -> bool:
    return peek.is_a(dict.get(namespace, "_oh"), dict) and dict.__contains__(namespace, "_ih")


def _is_our_definition(value: Any) -> bool:
    if peek.is_a(value, type):
        return peek.class_package(value) == peek.PACKAGE
    return type(value) is FunctionType and peek.is_our_namespace(value.__globals__)
