"""Explaining an out-of-memory error that ends a program, a thread, a worker or a notebook's cell.

Only the code that reports uncaught errors is wrapped, so an error that is caught costs nothing.
"""

import atexit
import sys
import threading
from collections.abc import Callable
from functools import partial, wraps
from types import ModuleType
from typing import Any

from memotable.concurrency.interrupts import ignoring
from memotable.diagnostics import collector
from memotable.hook.fallback import examine
from memotable.hook.imports import ImportWatcher
from memotable.hook.patches import Patches
from memotable.pressure.failure import find_failure

_patches = Patches()
_watcher: ImportWatcher | None = None
_last_explained = 0  # This is an id, since an error keeps its call's variables alive.
_has_explained_a_thread = False


def set_explaining(is_on: bool) -> None:
    """This is safe to repeat."""
    global _watcher
    if not is_on:
        if _watcher is not None:
            _watcher.stop()
        _patches.undo()
        _watcher = None
    elif _watcher is None:
        _watcher = ImportWatcher(
            {
                "IPython.core.interactiveshell": _patch_shell,
                "multiprocessing.process": _patch_worker,
            }
        )
        hook = _explaining(sys.excepthook, _programs_error)
        if sys.excepthook is sys.__excepthook__:  # Consoles act differently if the two differ.
            _patches.set(sys, "__excepthook__", hook)
        _patches.set(sys, "excepthook", hook)
        _patches.set(threading, "excepthook", _explaining(threading.excepthook, _threads_error))
        _watcher.start()


def explanation_of(error: BaseException | None) -> str | None:
    """None unless it is the error of a full device in this process."""
    global _last_explained
    with collector.paused():  # A collection would destroy the evidence of garbage.
        if error is None or (failure := find_failure(error)) is None:
            return None
        from memotable.pressure.explanation import explain

        _last_explained = id(error)
        return explain(failure)


def _say(text: str | None) -> None:
    with ignoring(OSError, ValueError):  # The program may have closed it.
        if text and sys.stderr is not None:
            print(text, file=sys.stderr, flush=True)


def _explaining(stock: Callable[..., Any], error_of: Callable[..., Any]) -> Callable[..., Any]:
    """The search comes before the traceback is printed, which could start a collection."""

    @wraps(stock)
    def report_error(*args: Any, **options: Any) -> Any:
        text = None
        try:
            if _watcher is not None:
                text = examine(lambda: explanation_of(error_of(*args, **options)), None)
        finally:
            result = stock(*args, **options)
        _say(text)
        return result

    return report_error


def _programs_error(kind: object, error: BaseException, traceback: object) -> BaseException:
    return error


def _threads_error(arguments: Any) -> BaseException | None:
    """Only the first is explained, since a server may lose one thread after another."""
    global _has_explained_a_thread
    error: BaseException = arguments.exc_value
    if _has_explained_a_thread or find_failure(error) is None:
        return None
    _has_explained_a_thread = True
    return error


def _cells_error(shell: object, exc_tuple: Any = None, *rest: object, **options: object) -> Any:
    return exc_tuple[1] if exc_tuple else sys.exception()


def _patch_shell(module: ModuleType) -> None:
    with ignoring(AttributeError):
        shell = module.InteractiveShell
        _patches.set(shell, "showtraceback", _explaining(shell.showtraceback, _cells_error))


def _patch_worker(module: ModuleType) -> None:
    """multiprocessing prints a worker's error by itself, and leaves through `os._exit`."""
    if (stock := vars(module.BaseProcess).get("_bootstrap")) is None:
        return

    @wraps(stock)
    def bootstrap(process: Any, *args: Any, **options: Any) -> Any:
        texts: list[str | None] = [None]
        process.run = partial(_run_worker, process.run, texts)
        status = stock(process, *args, **options)
        _say(texts[-1])
        return status

    _patches.set(module.BaseProcess, "_bootstrap", bootstrap)


def _run_worker(run: Callable[[], object], texts: list[str | None]) -> None:
    try:
        run()
    except (Exception, SystemExit) as error:  # PyTorch's workers send their error and exit.
        if _watcher is not None and not (isinstance(error, SystemExit) and not error.code):
            texts.append(examine(partial(explanation_of, error), None))
        raise


def explain_last_error() -> None:
    """At exit: for a program that has put an `excepthook` of its own in place of ours."""
    error, trace = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None)
    if trace is not None and trace.tb_frame.f_back is None and id(error) != _last_explained:
        _say(examine(partial(explanation_of, error), None))


@atexit.register
def _at_exit() -> None:
    if _watcher is not None:
        explain_last_error()
