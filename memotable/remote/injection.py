"""Making a process without the hook listen, through `sys.remote_exec` of Python 3.14."""

import os
import stat
import sys
from pathlib import Path

from memotable.remote.process import Process
from memotable.remote.protocol import RemoteError

_SCRIPT = Path(__file__).with_name("injected.py")
HOW_TO_HOOK = (
    "Start it with `memotable run`, or call `memotable.install()` or `%load_ext memotable` in it. "
    "Under `run`, a process answers once it has imported a GPU library or memotable"
)


def inject(process: Process) -> None:
    """The script runs when the target's main thread next runs Python code."""
    if (remote_exec := getattr(sys, "remote_exec", None)) is None:
        raise _unhooked("only Python 3.14 and later can reach it without")
    script = _SCRIPT.resolve()
    if not _can_read(process, script):  # It would print an error.
        raise _unhooked("it cannot read this installation of memotable")
    try:
        remote_exec(process.pid, str(script))
    except PermissionError:
        raise _unhooked("sys.remote_exec lacks the right to trace it, which root has") from None
    except Exception as error:
        raise _unhooked(f"sys.remote_exec cannot reach it ({error})") from None


def _unhooked(cause: str) -> RemoteError:
    return RemoteError(f"does not have memotable's hook, and {cause}. {HOW_TO_HOOK}")


def _can_read(process: Process, script: Path) -> bool:
    try:
        is_there = script.samefile(f"/proc/{process.pid}/root{script}")
    except PermissionError:  # `remote_exec` will be refused too, and that gives the better error.
        return True
    except OSError:
        return False
    needs = [(script, stat.S_IROTH), *((folder, stat.S_IXOTH) for folder in script.parents)]
    return is_there and (
        process.uid in (0, os.geteuid())
        or all(p.stat().st_mode & bit or p.stat().st_uid == process.uid for p, bit in needs)
    )
