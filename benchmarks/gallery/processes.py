"""Running one process to its end or to a time limit."""

import contextlib
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]


class Finished(NamedTuple):
    seconds: float
    output: str  # This has both stdout and stderr.
    failure: str | None


def run_process(
    command: Sequence[str], folder: Path, environment: Mapping[str, str], timeout: float
) -> Finished:
    """Run `command` in `folder`, where it can import the benchmarks. No child outlives it."""
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    path = os.pathsep.join([str(ROOT), *map(os.path.abspath, inherited)])
    variables = {**environment, **os.environ, "PYTHONPATH": path}
    if "PYTHONPYCACHEPREFIX" in environment:
        variables.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        start = time.perf_counter()
        process = subprocess.Popen(
            command,
            cwd=folder,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            process_group=0,
        )

        def kill() -> None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        # A wait with a timeout would poll, and so add up to 50 ms to the time.
        timer = threading.Timer(timeout, kill)
        try:
            timer.start()
            status = process.wait()
            seconds = time.perf_counter() - start
        finally:
            timer.cancel()
            kill()
            process.wait()
        output.seek(0)
        if status == -signal.SIGKILL and seconds >= timeout:
            return Finished(seconds, output.read(), f"did not finish in {timeout:g} s")
        return Finished(seconds, output.read(), f"exited with status {status}" if status else None)
