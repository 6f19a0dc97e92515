"""What the main process of a run does at its exit: the report, the summary and the profile."""

import contextlib
import sys
from typing import TYPE_CHECKING

from memotable._native import loader
from memotable.concurrency.interrupts import ignoring, reraise_interrupt
from memotable.run.options import Run

if TYPE_CHECKING:
    from memotable.run.member import Member


def say(line: str, lead: str = "memotable: ") -> None:
    with contextlib.suppress(OSError, ValueError):  # The program may have closed it.
        if sys.stderr is not None:
            print(lead + line, file=sys.stderr, flush=True)


def finish(text: str, member: "Member | None", why_unhooked: str | None, seconds: float) -> None:
    """`text` describes the run. Whatever goes wrong here, the program's outcome stays its own."""
    from memotable.diagnostics.transfers import format_transfers
    from memotable.run.summary import Summary

    run = Run.from_text(text)
    if member is None and (engine := loader.extension()) and engine.last_failure():
        with ignoring(ImportError):  # The program's very first allocation has failed.
            from memotable.hook.uncaught import explain_last_error

            explain_last_error()
    last_word = None if run.report is None else _write_report(run.report)
    with ignoring(Exception):
        sys.stdout.flush()  # The summary must come last where both go to one file.
    summary = Summary(run, member, why_unhooked, seconds)
    for line in filter(None, [*summary.lines(), last_word]):
        say(line)
    if run.profile:
        say(format_transfers(summary.rows, seconds), lead="\n")
    _keep_exit_by_interrupt()


def _keep_exit_by_interrupt() -> None:
    """A program that Ctrl-C has ended must die by that signal, so that its shell stops too.

    Some versions of Python forget this whenever a string is evaluated, as importing `dataclasses`
    does. They note it again when a string raises the same error.
    """
    trace = getattr(sys, "last_traceback", None)
    ended_it = trace is not None and trace.tb_frame.f_back is None and not hasattr(sys, "ps1")
    if ended_it and getattr(sys, "last_type", None) is KeyboardInterrupt:
        with contextlib.suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")


def _write_report(path: str) -> str:
    """After an error, its traceback still holds the variables that filled the device."""
    try:
        from memotable.api import report_without_fail

        report_without_fail().save(path)
    except Exception as error:
        reraise_interrupt(error)
        return f"cannot write the report to {path}: {error}"
    return f"wrote the report to {path}"
