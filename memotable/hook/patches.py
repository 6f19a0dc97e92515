"""Replacing attributes of a library's modules and classes, reversibly."""

import ctypes
import gc
from typing import Any

_INHERITED = object()


_IMMUTABLE_TYPE = 1 << 8


def _assign(target: Any, name: str, value: Any) -> None:
    """A class that is written in C refuses `setattr`, so its dictionary is changed directly."""
    if isinstance(target, type) and target.__flags__ & _IMMUTABLE_TYPE:
        [members] = gc.get_referents(vars(target))
        members[name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(target))
    else:
        setattr(target, name, value)


class Patches:
    def __init__(self) -> None:
        self._made: list[tuple[Any, str, Any, Any]] = []

    def set(self, target: Any, name: str, value: Any) -> None:
        self._made.append((target, name, vars(target).get(name, _INHERITED), value))
        _assign(target, name, value)

    def undo(self) -> None:
        while self._made:
            target, name, old, ours = self._made[-1]
            if vars(target).get(name) is ours:  # Whoever has patched over ours keeps theirs.
                if old is _INHERITED:
                    delattr(target, name)
                else:
                    _assign(target, name, old)
            del self._made[-1:]
