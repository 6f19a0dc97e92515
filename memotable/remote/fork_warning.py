"""Keeping Python from warning of a fork whose only other thread is the listener.

That thread is gone during a fork. But Python 3.13 and 3.14, before 3.13.10 and 3.14.1, count the
threads only after the handler that starts it again. A filter then covers that one fork.
"""

import os
import re
import sys
import warnings
from typing import Any

from memotable.concurrency.interrupts import ignoring

_COUNTS_LATE = (3, 13) <= sys.version_info < (3, 13, 10) or sys.version_info[:3] == (3, 14, 0)
_MESSAGE = re.compile(r"This process \(pid=\d+\) is multi-threaded, use of fork")
_FILTER = "ignore", _MESSAGE, DeprecationWarning, None, 0


def hide_if_alone() -> None:
    """Call this after a fork, before the listener starts again."""
    with ignoring(OSError):
        if _COUNTS_LATE and len(os.listdir("/proc/self/task")) == 1:
            _filters().insert(0, _FILTER)


def show_again() -> None:
    with ignoring(ValueError):
        _filters().remove(_FILTER)


def _filters() -> Any:
    """The list itself, since `filterwarnings` would make warnings that were shown once repeat."""
    return warnings.filters
