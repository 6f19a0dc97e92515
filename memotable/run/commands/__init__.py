"""The `memotable` command."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence

from memotable import __version__
from memotable.errors import MemoTableError
from memotable.libraries.catalog import LIBRARIES
from memotable.run.commands.run import run
from memotable.run.commands.seccomp import DESCRIPTION, seccomp
from memotable.run.options import Run
from memotable.settings import parse_libraries
from memotable.sizes import parse_size

__all__ = ["main"]

_RUN_USAGE = "memotable run [options] (script.py | -m module | command) [args ...]"
_TAKE_A_VALUE = "--limit", "--report", "--libraries"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="memotable", description="Remembers which NumPy arrays are already on the GPU."
    )
    parser.add_argument("--version", action="version", version=f"memotable {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="command", required=True)
    runner = commands.add_parser(
        "run",
        usage=_RUN_USAGE,
        help="run a program with its transfers cached and sped up",
        description="Run a program as Python would, with its copies sped up, and those of CuPy, "
        "PyTorch, JAX and Numba cached. All that follows the program's name is the program's own.",
        allow_abbrev=False,
    )
    runner.add_argument(
        "--limit",
        metavar="SIZE",
        type=_size,
        help="cap on the cached bytes of all its processes on each device, such as 4GiB or 50%%",
    )
    runner.add_argument(
        "--libraries",
        metavar="NAMES",
        type=_libraries,
        help=f"the libraries whose uploads are cached (default: {','.join(LIBRARIES)})",
    )
    runner.add_argument("--no-children", action="store_true", help="leave child processes unhooked")
    runner.add_argument(
        "--profile", action="store_true", help="end with the transfers by line, small ones included"
    )
    runner.add_argument(
        "--report",
        metavar="FILE",
        type=_report_name,
        help="write a report at the end, also after an error: .txt, .json or .html",
    )
    _add_remote_commands(commands.add_parser)
    commands.add_parser(
        "demo", help="show faster copies, an explained out-of-memory error, and the table"
    ).add_argument("--size", type=_size, default="256MiB", help="of the array (default: 256MiB)")
    commands.add_parser("doctor", help="versions, hooks, devices, the write watch and upload rates")
    commands.add_parser(
        "seccomp",
        help="allow the write watch in a container's seccomp profile",
        description=DESCRIPTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )

    ours, program = _split(list(sys.argv[1:] if argv is None else argv))
    options = parser.parse_args(ours)
    if options.command == "run":
        if program in ([], ["-m"]):
            runner.error("name a script, a command, or a module after -m")
        report = options.report and os.path.abspath(options.report)  # The program may move.
        settings = Run(options.limit, options.libraries, options.profile, report)
        return run(program, settings, not options.no_children)
    try:
        status = _command(options)
        print(end="", flush=True)
    except BrokenPipeError:  # A reader such as `head` has gone. The flush at exit must not fail.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return status


def _add_remote_commands(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    reporter = add_parser(
        "report",
        help="show who holds the device memory of a running process",
        description="Print the report of a running process that has the hook.",
    )
    reporter.add_argument(
        "--output", metavar="FILE", type=_report_name, help="save it instead: .txt, .json or .html"
    )
    reclaimer = add_parser(
        "reclaim",
        help="make a running process give its unused device memory back",
        description="Run memotable.reclaim() in a running process that has the hook, on each "
        "device that it uses.",
    )
    reclaimer.add_argument("--evict", action="store_true", help="also drop all idle entries")
    reclaimer.add_argument(
        "--caches",
        action="store_true",
        help="also drop libraries' caches, such as FFT plans, which a CUDA graph may point into",
    )
    for parser in reporter, reclaimer:
        parser.add_argument("pid", metavar="PID", type=_pid, help="a process of yours")


def _command(options: argparse.Namespace) -> int:
    if options.command == "seccomp":
        return seccomp()
    # These would slow the start of `run`, most of all by importing NumPy.
    from memotable.remote.protocol import Request
    from memotable.run.commands.ask import ask_and_show
    from memotable.run.commands.demo import demo
    from memotable.run.commands.doctor import doctor

    if options.command == "report":
        return ask_and_show(options.pid, Request("report"), options.output)
    if options.command == "reclaim":
        return ask_and_show(options.pid, Request("reclaim", options.evict, options.caches))
    try:
        return demo(options.size) if options.command == "demo" else doctor()
    except MemoTableError as error:
        print(f"memotable: {error}", file=sys.stderr)
        return 1


def _split(argv: list[str]) -> tuple[list[str], list[str]]:
    """Our arguments and the program's, which argparse would tamper with."""
    if argv[:1] != ["run"]:
        return argv, []
    at = 1
    while at < len(argv):
        word = argv[at]
        if word == "--":
            return argv[:at], argv[at + 1 :]
        if word.startswith("-m"):
            return argv[:at], ["-m", *filter(None, [word[2:]]), *argv[at + 1 :]]
        if not word.startswith("-"):
            break
        at += 2 if word in _TAKE_A_VALUE else 1
    return argv[:at], argv[at:]


def _pid(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"it must be a process's number, not {text!r}")
    return int(text)


def _size(text: str) -> str:
    try:
        parse_size(text, "it")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def _libraries(text: str) -> tuple[str, ...]:
    try:
        return parse_libraries(text, "they")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _report_name(text: str) -> str:
    from memotable.diagnostics.report import form_for

    try:
        form_for(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text
