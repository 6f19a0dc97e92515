"""A scope for memotable's own imports, in a program whose files may share their names.

A program with a `queue.py` beside its script must get that file, and memotable must get the
standard library's, whichever of the two imports it first.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# `importlib.machinery` has this too, but importing that would load modules of its own.
_PathFinder: "Any" = sys.modules["_frozen_importlib_external"].PathFinder
_ours: "dict[str, ModuleType]" = {}  # These are the standard modules that the program hides.
PACKAGE = os.path.abspath(os.path.join(__file__, *[os.pardir] * 3))


def load_alone(name: str) -> "Any":
    """Load a module such as "_native.cores", without its package or a trace in `sys.modules`."""
    folder = os.path.join(PACKAGE, name.partition(".")[0])
    spec = _PathFinder.find_spec(f"memotable.{name}", [folder])
    if spec is None:
        raise ImportError(name)
    is_imported = spec.name in sys.modules
    module = spec.loader.create_module(spec) or type(sys)(spec.name)
    spec.loader.exec_module(module)
    if not is_imported:
        sys.modules.pop(spec.name, None)
    return module


class OurImports:
    """With a `root`, memotable itself comes from that folder."""

    def __init__(self, root: "str | None") -> None:
        self._root = root
        standard = os.path.dirname(os.__file__)
        first = sys.path.index(standard) if standard in sys.path else 0
        self._standard_path = sys.path[first:]
        self.hidden = _hidden_by([entry for entry in sys.path[:first] if isinstance(entry, str)])

    def __enter__(self) -> "OurImports":
        self._theirs = self._take_hidden()
        sys.modules.update(_ours)
        sys.meta_path = [self, *sys.meta_path]  # Other threads may be going through the old list.
        return self

    def __exit__(self, *error: object) -> None:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        _ours.update(self._take_hidden())
        sys.modules.update(self._theirs)

    def _take_hidden(self) -> "dict[str, ModuleType]":
        names = [name for name in list(sys.modules) if name.partition(".")[0] in self.hidden]
        return {name: sys.modules.pop(name) for name in names}

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        spec: ModuleSpec | None = None
        if name in self.hidden:
            spec = _PathFinder.find_spec(name, self._standard_path)
        elif name == "memotable" and self._root is not None:
            spec = _PathFinder.find_spec(name, [self._root])
        return spec


def _hidden_by(folders: "list[str]") -> "set[str]":
    """The standard modules in whose place `import` gives, or would give, a file of the program."""
    names = {entry.partition(".")[0] for folder in folders for entry in _entries(folder)}
    names &= {*getattr(sys, "stdlib_module_names", ())} - {*sys.builtin_module_names}
    hidden = set()
    for name in names:
        origin = getattr(_PathFinder.find_spec(name, folders), "origin", None)
        if origin and getattr(sys.modules.get(name), "__file__", origin) == origin:
            hidden.add(name)
    return hidden


def _entries(folder: str) -> "list[str]":
    try:
        return os.listdir(folder or ".")
    except OSError:  # It may be a zip file, so any name could be in it.
        return [*getattr(sys, "stdlib_module_names", ())] if os.path.isfile(folder) else []
