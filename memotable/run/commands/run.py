"""`memotable run`: checking the settings, and then becoming the program.

This process is replaced by a new Python, or by the command, so the program starts exactly as it
would have. It finds memotable through the environment, as its workers do: see `run/startup/`.
"""

import os
import re
import shutil
import signal
import sys
from pathlib import Path

from memotable.concurrency.interrupts import reraise_interrupt
from memotable.errors import MemoTableError
from memotable.libraries.catalog import ARRAY_LIBRARIES
from memotable.libraries.modules import is_installed
from memotable.run.ending import say
from memotable.run.ledger import Address, create_ledger
from memotable.run.options import Run
from memotable.run.startup._memotable_pythonpath import with_folder
from memotable.settings import choose_libraries, default_backend_name, default_limit, default_mode

_DEVICE_FILES = "/dev/nvidiactl", "/dev/dxg"  # The second is WSL's.


def run(program: list[str], settings: Run, children: bool) -> int:
    """This returns only if the program cannot start."""
    if settings.report is not None and (problem := why_unwritable(Path(settings.report))):
        say(f"cannot write the report to {settings.report}: {problem}")
        return 2
    try:
        _check_environment(settings)
    except (MemoTableError, ValueError) as error:
        say(str(error))
        return 1
    if (command := _command_for(program)) is None:
        say(f"cannot run {program[0]!r}: No such file, and no such command on PATH")
        return 2
    if _python_flags() and (sys.flags.ignore_environment or sys.flags.no_site):
        say("left the program alone: under -E, -I or -S, Python cannot load the hook")
        return _become(command, dict(os.environ))
    return _become(command, _environment_for(settings, children))


def _command_for(program: list[str]) -> list[str] | None:
    """What Python could run comes before a command of the same name."""
    path = Path(program[0])
    if _is_foreign_executable(path):
        return [str(path.absolute()), *program[1:]]
    if program[0] != "-m" and not path.is_file() and not (path / "__main__.py").exists():
        if (found := shutil.which(program[0])) is not None:
            return [found, *program[1:]]
        if not path.exists():
            return None
    return [sys.executable, *_python_flags(), *["--"] * (program[0] != "-m"), *program]


def _is_foreign_executable(path: Path) -> bool:
    """Whether it is a binary, or a script for another interpreter, such as a shell."""
    if path.suffix == ".py" or not (path.is_file() and os.access(path, os.X_OK | os.R_OK)):
        return False
    with path.open("rb") as file:
        first = file.readline(256)
    return first.startswith(b"\x7fELF") or (first.startswith(b"#!") and b"python" not in first)


def _python_flags() -> list[str]:
    """Those in `python -u -m memotable`. A console script's own are not meant for the program."""
    spec = sys.modules["__main__"].__spec__
    if spec is None or spec.name != "memotable.__main__":
        return []
    *flags, last = sys.orig_argv[1 : -len(sys.argv)] or ["-m"]
    return [*flags, *filter("-".__ne__, [re.sub(r"^(-[a-zA-Z]*)m$", r"\1", last)])]


def _environment_for(settings: Run, children: bool) -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if name != "MEMOTABLE_RUN"}
    address = _new_ledger() if children else None
    text = settings._replace(address=address).to_text()
    if address is not None:
        variables["MEMOTABLE_RUN"] = text
    variables["MEMOTABLE_MAIN"] = text  # The first Python takes this for itself.
    variables["PYTHONPATH"] = with_folder(variables.get("PYTHONPATH"))
    return variables


def _become(command: list[str], variables: dict[str, str]) -> int:
    try:
        if os.name != "posix":  # There, `exec` would leave the program in the background.
            return os.spawnve(os.P_WAIT, command[0], command, variables)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and a shell would too.
        os.execve(command[0], command, variables)
    except OSError as error:
        reraise_interrupt(error)
        say(f"cannot run {command[0]!r}: {error.strerror}")
        return 126


def _check_environment(settings: Run) -> None:
    """Refuse now what the first large copy would find to be wrong."""
    default_limit(), default_mode(), choose_libraries(settings.libraries)
    looks_ready = (
        default_backend_name() == "cuda"
        and any(map(os.path.exists, _DEVICE_FILES))
        # The table needs the bindings. With none of the known libraries, there is no table.
        and (is_installed("cuda") or not any(map(is_installed, ARRAY_LIBRARIES)))
    )
    if not looks_ready and default_backend_name() != "emulated":
        from memotable.cuda.backends import get_backend

        get_backend()  # Its error names what is missing.


def _new_ledger() -> Address | None:
    try:
        return create_ledger()
    except OSError as error:
        reraise_interrupt(error)
        say(f"child processes will be left alone: {error}")
        return None


def why_unwritable(path: Path) -> str | None:
    if path.is_dir():
        return "it is a folder"
    if not path.parent.is_dir():
        return "its folder does not exist"
    return None if os.access(path if path.exists() else path.parent, os.W_OK) else "no permission"
