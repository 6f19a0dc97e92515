"""`memotable report PID` and `memotable reclaim PID`."""

import json
import sys
from pathlib import Path

from memotable.concurrency.interrupts import reraise_interrupt
from memotable.diagnostics.report import Report, form_for
from memotable.diagnostics.summary import printable
from memotable.remote.client import ask
from memotable.remote.protocol import RemoteError, Request
from memotable.run.commands.run import why_unwritable
from memotable.run.ending import say

_INTERRUPTED = 130  # This is a shell's status for Ctrl-C.


def ask_and_show(pid: int, request: Request, output: str | None = None) -> int:
    if output is not None and (problem := why_unwritable(Path(output))):
        say(f"cannot write the report to {output}: {problem}")
        return 2
    try:
        text = ask(pid, request)
        if request.command == "report":
            text = _render(text, "__str__" if output is None else form_for(output))
    except RemoteError as error:
        say(f"process {pid} {printable(error)}")
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    return _print(text) if output is None else _save(text, output)


def _render(data: str, form: str) -> str:
    """This happens here, so that the target neither pays for it nor chooses a page's markup."""
    try:
        text: str = getattr(Report(json.dumps(json.loads(data))), form)()
    except Exception as error:
        reraise_interrupt(error)
        raise RemoteError(
            "has sent a report that this version of memotable cannot show: use its own"
        ) from error
    return text


def _print(text: str) -> int:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    for line in text.split("\n"):
        print(printable(line).encode(encoding, "backslashreplace").decode(encoding))
    return 0


def _save(text: str, path: str) -> int:
    try:
        Path(path).write_text(text.removesuffix("\n") + "\n", encoding="utf-8")
    except OSError as error:
        say(f"cannot write the report to {path}: {error.strerror}")
        return 1
    say(f"wrote the report to {path}")
    return 0
