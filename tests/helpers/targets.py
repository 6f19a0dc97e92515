"""Running processes for `memotable report PID` to ask."""

import contextlib
import os
import socket
import subprocess
import sys
import textwrap

from support import python_path

from memotable.remote.process import Process

_PRELUDE = """
import os, signal, sys, threading, time, warnings
MiB = 1 << 20
def pause(value=""):
    "Print a line, and block until the test goes on."
    print(value, flush=True)
    sys.stdin.readline()
"""


class Target(subprocess.Popen):
    def line(self):
        return self.stdout.readline().strip()

    def go_on(self):
        """Let it run to its next `pause`, and return what that prints."""
        print(file=self.stdin, flush=True)
        return self.line()

    def connect(self):
        [name] = socket_names(self.pid)
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(60)
        connection.connect(name)
        return connection


def socket_names(pid):
    return Process(pid, os.geteuid(), pid).socket_names()


@contextlib.contextmanager
def target(code, *launcher, folder=None, status=0, **environment):
    """Run `code` to its first `pause`. Afterwards it must end with `status`, and quietly.

    A `launcher` such as "-m", "memotable", "run" needs a `folder` for the script.
    """
    source = _PRELUDE + textwrap.dedent(code)
    if launcher:
        (folder / "s.py").write_text(source)
    command = [sys.executable, *([*launcher, "s.py"] if launcher else ["-c", source])]
    variables = os.environ | {"PYTHONPATH": python_path(), "MEMOTABLE_BACKEND": "emulated"}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with Target(command, cwd=folder, env=variables | environment, text=True, **pipes) as process:
        try:
            process.first = process.stdout.readline()
            assert process.first, process.stderr.read()
            yield process
            errors = process.communicate(timeout=60)[1].splitlines()
            assert [line for line in errors if not line.startswith("memotable: ")] == []
            assert process.returncode == status
        finally:
            process.kill()
