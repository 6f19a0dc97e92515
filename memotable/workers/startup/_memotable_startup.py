"""Joins a child process to the run, once it has imported a GPU library or memotable.

Until then it imports nothing, so other children pay next to nothing. It runs on Python 3.7 and
later, and cannot count on memotable being installed. The main process uses its finder too.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

WATCHED = frozenset(["cupy", "torch", "jax", "numba.cuda", "memotable"])


class _Finder:
    """Lets the other finders do the work, and learns when a watched import has ended."""

    def __init__(self, join: "Callable[[], None]") -> None:
        self.join = join
        self.waiting = True  # To leave sys.meta_path would upset other threads' loops over it.
        self.importing: list[str] = []
        self.imported = False  # One of the imports has succeeded.

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        watched = self.waiting and (name in WATCHED or name.startswith("memotable."))
        finders: list[Any] = sys.meta_path[:] if watched else []
        for finder in finders[finders.index(self) + 1 :] if self in finders else ():
            spec: ModuleSpec | None = getattr(finder, "find_spec", _nothing)(name, path, target)
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec, self)  # type: ignore[assignment]
                return spec
        return None


def _nothing(*arguments: object) -> None:
    pass


class _Loader:
    def __init__(self, spec: "Any", finder: _Finder) -> None:
        self._spec, self._loader, self._finder = spec, spec.loader, finder

    def __getattr__(self, name: str) -> "Any":
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: "ModuleType") -> None:
        finder, name = self._finder, self._spec.name
        module.__loader__ = self._spec.loader = self._loader
        finder.importing.append(name)
        try:
            self._loader.exec_module(module)
            finder.imported = True
        finally:
            finder.importing.remove(name)
            # One library may import another, and none can be patched while it is half imported.
            if finder.imported and finder.waiting and not finder.importing:
                finder.waiting = False
                finder.join()


def after_import(join: "Callable[[], None]") -> None:
    """Call `join` once a GPU library or memotable has been imported."""
    if sys.modules.keys() & WATCHED:
        join()
    else:
        sys.meta_path.insert(0, _Finder(join))


def watch_imports() -> None:
    run = os.environ["MEMOTABLE_RUN"]
    after_import(lambda: _join(run))


def _join(run: str) -> None:
    if "memotable" in sys.modules and "numpy" not in sys.modules:
        return  # Only `memotable run` imports the one without the other. It starts its own run.
    try:
        from memotable.workers.member import join

        join(run)
    except Exception as error:  # Whatever this Python lacks, its program must go on.
        _say_why_not(run, f"{sys.executable}: {error}")


def _say_why_not(run: str, cause: str) -> None:
    """Append a note to the ledger, as `Ledger.note` does."""
    import contextlib
    import json

    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        path, target = json.loads(run)["address"]
        if os.readlink(path) == target:
            with open(path, "ab", buffering=0) as ledger:
                ledger.write(json.dumps(["unhooked", cause]).encode() + b"\n")
