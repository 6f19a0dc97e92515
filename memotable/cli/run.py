"""`memotable run`: a program under the hook, with a summary and perhaps a report at its end."""

import atexit
import contextlib
import os
import sys
import time
from pathlib import Path

from memotable.cli.launch import NoProgramError, hide_our_frames, launch
from memotable.cli.summary import Summary
from memotable.diagnostics.transfers import format_transfers
from memotable.errors import MemoTableError
from memotable.frameworks.modules import LIBRARIES, is_installed
from memotable.interrupts import ignoring, reraise_interrupt
from memotable.settings import choose_libraries, default_backend_name, default_limit, default_mode
from memotable.workers.leader import Leader, Settings
from memotable.workers.ledger import Ledger

_DEVICE_FILES = "/dev/nvidiactl", "/dev/dxg"  # The second is WSL's.


def run(program: list[str], settings: Settings, children: bool, report: str | None) -> int:
    """Nothing here starts CUDA or imports NumPy: the program may yet configure them, or fork."""
    path = None if report is None else Path(report).absolute()  # the program may change directory
    if path is not None and (problem := _why_unwritable(path)):
        _say(f"cannot write the report to {report}: {problem}")
        return 2
    try:
        _check_environment(settings)
        main = Leader(settings, _new_ledger() if children else None)
    except (MemoTableError, ValueError) as error:
        _say(str(error))
        return 1
    ending = _Ending(main, path)
    atexit.register(ending.finish)  # so after the program's threads and its own exit handlers
    try:
        launch(program)
    except NoProgramError as error:
        atexit.unregister(ending.finish)
        _say(str(error))
        return error.status
    except SystemExit:
        raise
    except BaseException as error:
        ending.fail(error)
        hide_our_frames(error)
        raise
    return 0


def _check_environment(settings: Settings) -> None:
    """Refuse now what the first large copy would find to be wrong."""
    default_limit(), default_mode(), choose_libraries(settings.libraries)
    looks_ready = (
        default_backend_name() == "cuda"
        and any(map(os.path.exists, _DEVICE_FILES))
        and is_installed("cuda")
        and any(map(is_installed, LIBRARIES))
    )
    if not looks_ready and default_backend_name() != "emulated":
        from memotable.backends import get_backend

        get_backend()  # Its error names what is missing.


def _new_ledger() -> Ledger | None:
    try:
        return Ledger.create()
    except OSError as error:
        reraise_interrupt(error)
        _say(f"child processes will be left alone: {error}")
        return None


def _why_unwritable(path: Path) -> str | None:
    if path.is_dir():
        return "it is a folder"
    if not path.parent.is_dir():
        return "its folder does not exist"
    return None if os.access(path if path.exists() else path.parent, os.W_OK) else "no permission"


def _say(line: str, lead: str = "memotable: ") -> None:
    with contextlib.suppress(OSError, ValueError):  # the program may have closed it
        if sys.stderr is not None:
            print(lead + line, file=sys.stderr, flush=True)


class _Ending:
    """Whatever goes wrong here, the program's outcome stays its own."""

    def __init__(self, main: Leader, path: Path | None) -> None:
        self._main = main
        self._start = time.perf_counter()
        self._path = path
        self._pid = os.getpid()  # a forked child ends the same way, and must say nothing
        self._last_word: str | None = None

    def fail(self, error: BaseException) -> None:
        """Report now, while the traceback holds the variables that filled the device."""
        if os.getpid() != self._pid:
            return
        if self._main.member is not None:  # Importing NumPy now could end a process that is full.
            self._write_report()
        is_full = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
        if is_full and self._path is None:
            self._last_word = "run with --report FILE to see what held the memory"

    def finish(self) -> None:
        if os.getpid() != self._pid:
            return
        seconds = time.perf_counter() - self._start
        self._write_report()
        with ignoring(Exception):
            sys.stdout.flush()  # so that the summary comes last where both go to one file
        summary = Summary(self._main, seconds)
        for line in summary.lines():
            _say(line)
        if self._last_word is not None:
            _say(self._last_word)
        if self._main.settings.profile:
            _say(format_transfers(summary.rows), lead="\n")

    def _write_report(self) -> None:
        if self._path is None or self._last_word is not None:
            return
        try:
            from memotable.api import report_without_fail

            report_without_fail().save(self._path)
        except Exception as error:
            reraise_interrupt(error)
            self._last_word = f"cannot write the report to {self._path}: {error}"
        else:
            self._last_word = f"wrote the report to {self._path}"
