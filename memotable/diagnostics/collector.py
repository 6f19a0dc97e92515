"""Pausing the garbage collector during a report, so that garbage can be named as a holder."""

import gc
import threading
from functools import partial

from memotable.concurrency.fork import after_fork
from memotable.concurrency.interrupts import Guard
from memotable.concurrency.locks import short_lock

_lock = short_lock()
_pauses: dict[object, int] = {}  # The thread of each pause, by the pause's token.
_must_restart = False  # The collector was on, so the last pause to end turns it on again.


def paused() -> Guard[None]:
    token = object()
    return Guard(partial(_pause, token), partial(_resume, token))


def _pause(token: object) -> None:
    global _must_restart
    with _lock:
        _pauses[token] = threading.get_ident()
        _must_restart = gc.isenabled() or _must_restart
        gc.disable()


def _resume(token: object) -> None:
    global _must_restart
    with _lock:
        _pauses.pop(token, None)
        if _must_restart and not _pauses:
            gc.enable()
            _must_restart = False


@after_fork
def _end_other_threads_pauses() -> None:
    for token, thread in list(_pauses.items()):
        if thread != threading.get_ident():
            _resume(token)
