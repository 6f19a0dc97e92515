"""Which detector finds changes on this machine, and the one step that would get a faster one."""

import os
import platform
import sys
from pathlib import Path

from memotable.concurrency.interrupts import ignoring
from memotable.cuda.driver import Driver
from memotable.detect.registry import registry
from memotable.detect.watch import why_only_digests
from memotable.libraries.modules import release_of

_STATUS = Path("/proc/self/status")


def describe_detector(validate: str = "auto", driver: Driver | None = None) -> str:
    if validate == "trust":
        return "none, because the table validates by 'trust'"
    if validate != "auto":
        return f"digests, because the table validates by {validate!r}; for faster hits, use 'auto'"
    if (cause := why_only_digests(driver)) is not None:
        return f"digests alone, because {cause}"
    if registry.start() is not None:
        return "the write watch, which is the fastest"
    return f"digests alone; for faster hits, {_next_step()}"


def _next_step() -> str:
    if os.environ.get("MEMOTABLE_WATCH") == "0":
        return "unset MEMOTABLE_WATCH"
    is_new_enough = release_of(platform.release()) >= (6, 7)
    if sys.platform == "linux" and is_new_enough and _is_under_seccomp():
        return "allow userfaultfd in the seccomp profile: see `memotable seccomp --help`"
    return "use Linux 6.7 or later, built with userfaultfd, and not gVisor"


def _is_under_seccomp() -> bool:
    with ignoring(OSError):
        return b"\nSeccomp:\t2\n" in _STATUS.read_bytes()
    return False
