"""Letting the program of a run import memotable as if the command had not.

The command imports the package without its public names, since those need NumPy.
"""

import copy
import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType


def defer_package() -> None:
    """Take the package out of `sys.modules`. The next import puts it back, with all its names."""
    if "memotable.exports" not in sys.modules:
        sys.meta_path.insert(0, _Importer(sys.modules.pop("memotable")))


class _Importer:
    """It gives out the same module again, since its submodules are in use and cannot be redone."""

    def __init__(self, package: ModuleType) -> None:
        assert package.__spec__ is not None
        self._package, self._spec = package, package.__spec__

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "memotable" or "memotable.exports" in sys.modules:
            return None
        spec = copy.copy(self._spec)
        spec.loader = self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return self._package

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._spec.loader
        names = vars(importlib.import_module("memotable.exports"))
        vars(module).update({name: names[name] for name in names if not name.startswith("_")})
