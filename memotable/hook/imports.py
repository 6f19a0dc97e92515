"""Running a function as soon as the program has imported a module."""

import importlib
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from memotable.concurrency.interrupts import Guard

Callback = Callable[[ModuleType], None]


class ImportWatcher:
    """A finder on `sys.meta_path` that finds nothing itself. It imports nothing that is new."""

    def __init__(self, callbacks: dict[str, Callback]) -> None:
        self._callbacks = callbacks  # By module name. Each is called at most once.
        self._asking: set[tuple[int, str]] = set()  # Some finders ask all the others in turn.

    def start(self) -> None:
        sys.meta_path.insert(0, self)
        for name in list(self._callbacks):
            if sys.modules.get(name) is not None:
                self._notify(name, importlib.import_module(name))  # This waits for other threads.

    def stop(self) -> None:
        self._callbacks.clear()
        # Another thread may be going through the list, and must not skip a finder.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def _notify(self, name: str, module: ModuleType) -> None:
        if (callback := self._callbacks.pop(name, None)) is not None:
            callback(module)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._callbacks or (key := (threading.get_ident(), name)) in self._asking:
            return None
        with Guard(lambda: self._asking.add(key), lambda: self._asking.discard(key)):
            spec = _ask_finders(name, path, target)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            notifying: Any = _Loader(spec, lambda module: self._notify(name, module))
            spec.loader = notifying
        return spec


def _ask_finders(
    name: str, path: Sequence[str] | None, target: ModuleType | None
) -> ModuleSpec | None:
    finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
    return next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)


class _Loader:
    """It stands in for a spec's loader until the module runs, so the module never sees it."""

    def __init__(self, spec: ModuleSpec, callback: Callback) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._callback = callback

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        if self._spec.loader is self:  # type: ignore[comparison-overlap]
            self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._callback(sys.modules.get(self._spec.name, module))
