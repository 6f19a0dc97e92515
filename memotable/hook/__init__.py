"""`install` and `uninstall`: making unmodified programs copy through the engine and a table."""

import functools
import importlib
from collections.abc import Callable, Iterable
from types import ModuleType

from memotable._native import loader
from memotable._native.cores import core_limit
from memotable.api import (
    MemoTable,
    configure_default_table,
    default_table,
    store_of,
    table_from_environment,
)
from memotable.concurrency.interrupts import always
from memotable.concurrency.locks import new_lock, short_lock
from memotable.diagnostics.traffic import WHOLE_PROCESS, traffic
from memotable.hook import uncaught
from memotable.hook.adapter import Adapter, UnrecognizedError
from memotable.hook.fallback import contain
from memotable.hook.imports import ImportWatcher
from memotable.hook.state import HookState
from memotable.libraries.catalog import LIBRARIES
from memotable.libraries.modules import is_installed, load
from memotable.pressure.looks import looks
from memotable.remote.listener import set_listening
from memotable.settings import choose_libraries, default_backend_name


def _adapt(library: str, module: ModuleType, state: HookState) -> Adapter:
    adapter: Adapter = load(library, "hook").ADAPTER(module, state)
    return adapter


def _explain(error: Exception) -> str:
    return str(error) if isinstance(error, UnrecognizedError) else f"hooking it failed: {error!r}"


class Hook:
    """The patches to some libraries, for one table. Each is made when its library is imported."""

    def __init__(self, make_table: Callable[[], MemoTable], libraries: Iterable[str]) -> None:
        self.state = HookState(make_table)
        self._adapters: list[Adapter] = []
        self._watcher = ImportWatcher(
            {LIBRARIES[name].module: functools.partial(self._patch, name) for name in libraries}
        )
        try:
            self._watcher.start()
        except BaseException:
            self.remove()
            raise

    def _patch(self, library: str, module: ModuleType) -> None:
        """This runs inside the program's own import, which must not fail."""
        adapter = None
        try:
            self._adapters.append(adapter := _adapt(library, module, self.state))
            adapter.patch()
            self.state.libraries.append(adapter)
            traffic.left_alone.pop(library, None)
            if not self.state.active:  # Another thread has removed the hook meanwhile.
                adapter.remove()
        except Exception as error:
            if adapter is not None:
                adapter.remove()
            contain(error)
            traffic.left_alone[library] = _explain(error)

    def remove(self) -> None:
        self.state.stop()
        self._watcher.stop()
        for adapter in reversed(self._adapters):
            adapter.remove()


def start_interposer() -> str | None:
    """Turn the interposer on, or say why the whole process must be left alone.

    With no extension there is no interposer, and only the adapters that need none are used.
    """
    cause: str | None = (
        None if loader.why_unavailable() else loader.engine().start_interposer(core_limit())
    )
    return cause


def stop_interposer() -> None:
    if (native := loader.extension()) is not None:
        native.stop_interposer()


def why_process_left_alone() -> str | None:
    """Why the interposer would stand aside, if it would. This binds it, to find out."""
    with _lock:
        cause = start_interposer()
        if _hook is None:
            stop_interposer()
    return cause


def why_left_alone(library: str) -> str | None:
    """Why the hook would not patch a library, if it would not. This imports it, and tries."""
    if not is_installed(library):
        return "it is not installed"
    try:
        adapter = _adapt(
            library, importlib.import_module(LIBRARIES[library].module), HookState(MemoTable)
        )
        try:
            adapter.patch()
        finally:
            adapter.remove()
    except Exception as error:
        contain(error)
        return _explain(error)
    return None


class _Target:
    """A table, which may not have been made yet."""

    def __init__(self, make: Callable[[], MemoTable], own: bool = False) -> None:
        self.make = make
        self._making = new_lock()
        self.own = own  # It was made for the hook alone, and is cleared when that ends.
        self.made: MemoTable | None = None

    def get(self) -> MemoTable:
        with self._making:
            if self.made is None:
                self.made = self.make()
            return self.made

    def is_same(self, other: "_Target") -> bool:
        return self is other or (self.made is not None and self.made is other.made)

    def is_emulated(self) -> bool:
        name = default_backend_name() if self.made is None else self.made.backend.name
        return name == "emulated"


class Installation:
    """What `install` returns. As a context manager it gives the table, and undoes that one call."""

    def __init__(self, target: _Target, libraries: tuple[str, ...]) -> None:
        self._target = target
        self._libraries = libraries

    @property
    def table(self) -> MemoTable:
        """The table that this `install` call caches uploads in."""
        return self._target.get()

    @property
    def started(self) -> bool:
        """Whether the table has been made."""
        return self._target.made is not None

    def __enter__(self) -> MemoTable:
        return self.table

    def __exit__(self, *error: object) -> None:
        with _lock:
            _change([*filter(lambda other: other is not self, _installations)])


_lock = short_lock()
_installations: list[Installation] = []  # The last one's table and libraries are in use.
_hook: Hook | None = None


def _change(wanted: list[Installation]) -> None:
    global _hook
    old, new = (each[-1] if each else None for each in (_installations, wanted))
    same = old and new and old._target.is_same(new._target) and old._libraries == new._libraries
    if not same:
        if _hook is not None:
            _hook.remove()
            _hook = None
        if new is None or new._target.is_emulated():
            stop_interposer()
        elif (cause := start_interposer()) is not None:
            traffic.left_alone[WHOLE_PROCESS] = cause
        else:
            _hook = Hook(new._target.get, new._libraries)
            if new.started:
                _hook.state.start()
            if new._target.make is default_table:  # The program may use it before the hook does.
                configure_default_table("hook", _hook.state.let_give_way)
    ended = [each._target for each in _installations if each._target.own]
    with always(_follow_installations):
        _installations[:] = wanted
    for target in ended:
        if target.made is not None and not any(target.is_same(each._target) for each in wanted):
            target.made.clear()  # It is not closed, so that its counters can still be read.


def _follow_installations() -> None:
    set_listening(bool(_installations))
    looks.set_on(_hook is not None and not loader.why_unavailable())
    uncaught.set_explaining(bool(_installations))


def _add(target: _Target, libraries: tuple[str, ...]) -> Installation:
    installation = Installation(target, libraries)
    _change([*_installations, installation])
    return installation


def install(
    table: MemoTable | None = None, *, libraries: Iterable[str] | None = None
) -> Installation:
    """Speed up the large copies of unmodified code, and cache its repeated uploads.

    Large copies in the whole process go through memotable's copy engine. Each chosen library is
    patched now, or when it is imported. On the emulated backend there is nothing to hook.
    While the hook is installed, garbage is collected as a device fills, a program that dies for
    lack of device memory is told why, and the process answers `memotable report PID`.

    Args:
        table: The table to cache in. None is the one installed already, or else a new one, which is
            not `default_table()`.
        libraries: A list of those whose uploads can hit, from "cupy", "torch", "jax", "numba" and
            "safetensors". None is those in MEMOTABLE_LIBRARIES, or else all.

    Returns:
        An object with `.table`. As a context manager it gives the table, and undoes this one call.
    """
    if table is not None and not isinstance(table, MemoTable):
        raise TypeError(f"table must be a MemoTable or None, not {type(table).__name__}")
    chosen = choose_libraries(libraries)
    with _lock:
        if table is not None:
            store_of(table).check_open()
            target = _Target(lambda: table)
        elif _installations and not store_of(_installations[-1].table).closed:
            target = _installations[-1]._target
        else:
            target = _Target(lambda: table_from_environment("hook"), own=True)
        target.get()
        return _add(target, chosen)


def install_lazily(
    make_table: Callable[[], MemoTable], libraries: Iterable[str] | None = None
) -> Installation:
    """As `install`, but the table is made only by the first large copy."""
    chosen = choose_libraries(libraries)
    with _lock:
        return _add(_Target(make_table), chosen)


def uninstall() -> None:
    """Undo every `install`, and clear any table that `install` made.

    Arrays that were made meanwhile stay valid.
    """
    with _lock:
        _change([])
