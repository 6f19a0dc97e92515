"""Joins a process to the run, once it imports a GPU library or memotable, or uses a device.

The main process and its workers all start here. Until then only the interposer is loaded, so other
programs pay little. It runs on Python 3.7 and later, and cannot count on memotable being installed.
"""

import _thread
import atexit
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    from memotable.run.startup._memotable_imports import OurImports

_CATALOG = __import__("_memotable_imports").load_alone("libraries.catalog")
WATCHED = frozenset(
    ["memotable", *(library.module for library in _CATALOG.ARRAY_LIBRARIES.values())]
)
# The hook imports these only when it needs them.
_IMPORTED_LATER = (
    "concurrent.futures.thread",
    *(f"memotable.libraries.{library}.hook" for library in _CATALOG.LIBRARIES),
    "memotable.libraries.cupy.framework",
    "memotable.cuda.libcuda",
)
_ROOT = os.path.abspath(os.path.join(__file__, *[os.pardir] * 4))

is_ending = False  # While this is set, importing memotable does not import NumPy.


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


class _Process:
    """`text` describes the run. A forked child of the main process is a worker."""

    def __init__(self, text: str, is_main: bool, our_imports: "type[OurImports]") -> None:
        self._text = text
        self._first_pid = os.getpid()
        self._main_pid = os.getpid() if is_main else None
        # The main process uses the very memotable that started it, installed or not.
        self._root = _ROOT if is_main else None
        self._our_imports = our_imports
        self._began = time.perf_counter()
        self._member: Any = None
        self._failure = "memotable's import hook did not see the library's import end"
        self.finder = _Finder(self.join)
        self.why_not_interposed: str | None = None

    def join(self) -> None:
        """This runs inside the program's own import, which must not fail."""
        engine = _engine()
        if engine:
            engine.set_lookers()
        if "memotable" in sys.modules and "numpy" not in sys.modules:
            return  # Only `memotable run` imports the one without the other. It starts its own run.
        is_worker = os.getpid() != self._main_pid
        with self._our_imports(self._root) as scope:
            try:
                from memotable.run.member import join

                self._member = join(self._text, is_worker)
            except Exception as error:  # Whatever this Python lacks, its program must go on.
                self._failure = str(error)
                if is_worker:
                    _note(self._text, "unhooked", f"{sys.executable}: {error}")
            for name in _IMPORTED_LATER if scope.hidden and self._member else ():
                _try_to_import(name)

    def join_at_first_allocation(self, engine: "Any") -> None:
        """This is for libraries that memotable does not know. The hook then takes the looks."""

        def on_main_thread() -> None:
            if self.finder.waiting and not self.finder.importing:
                self.finder.waiting = False
                self.join()

        def on_watcher(thread: int) -> None:
            engine.look_on_main_thread()

        engine.set_lookers(on_main_thread, on_watcher, _thread.get_ident())
        atexit.register(engine.set_lookers)

    def leave_counts(self) -> None:
        """As a worker exits, report the copies that it and its forks have made without joining."""
        engine = _engine()
        if engine and os.getpid() == self._first_pid != self._main_pid:
            counts = engine.first_counts_as_bytes()
            if any(counts):
                with self._our_imports(self._root):
                    _note(self._text, "counts", counts.hex())

    def finish(self) -> None:
        global is_ending
        is_unhooked = self._member is None and bool(sys.modules.keys() & WATCHED)
        never_started = sys.argv[:1] == ["-m"] and self._member is None  # It was not found.
        if os.getpid() != self._main_pid or never_started:
            return
        seconds = time.perf_counter() - self._began
        self.finder.waiting, is_ending = False, True
        with self._our_imports(self._root):
            try:
                from memotable.run.ending import finish
            except Exception as error:
                print(f"memotable: left {sys.executable} alone: {error}", file=sys.stderr)
            else:
                cause = None if self._member else self.why_not_interposed
                finish(self._text, self._member, self._failure if is_unhooked else cause, seconds)


def start(our_imports: "type[OurImports]", interpose: "Callable[[bool], str | None]") -> None:
    main = os.environ.pop("MEMOTABLE_MAIN", None)
    text = main or os.environ.get("MEMOTABLE_RUN")
    if not text:
        return
    process = _Process(text, bool(main), our_imports)
    process.why_not_interposed = interpose(bool(main))
    atexit.register(process.leave_counts)
    if main:
        atexit.register(process.finish)  # It runs after those that are registered later.
    if sys.modules.keys() & WATCHED:
        process.join()
    else:
        sys.meta_path.insert(0, process.finder)
        if _engine():
            process.join_at_first_allocation(_engine())


def _engine() -> "Any":
    return sys.modules["_memotable_interposer"].engine


def _try_to_import(name: str) -> None:
    try:
        __import__(name)
    except Exception:  # The hook will meet the same error, and say so.
        return


def _note(run: str, kind: str, value: str) -> None:
    """Append a note to the ledger, as `Ledger.note` does."""
    import contextlib
    import json

    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        path, target = json.loads(run)["address"]
        if os.readlink(path) == target:
            with open(path, "ab", buffering=0) as ledger:
                ledger.write(json.dumps([kind, value]).encode() + b"\n")
