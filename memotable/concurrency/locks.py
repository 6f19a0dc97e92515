"""Locks that an interrupt cannot leak, and the one order in which they are taken.

A thread may wait only for a lock that comes later in `Rank` than all those that it holds. Ordinary
code follows that order by construction. A finalizer or a signal handler can start a call under
any lock, so such a call asks `may_wait_for`, and does without the lock if the answer is no.

Every lock is reentrant for the same reason, and is safe in a plain `with` statement.
"""

import _thread
import enum
import gc
import sys
import threading
import weakref

from memotable.concurrency.fork import after_fork

_GC_CHECK_PERIOD_S = 0.25  # How often `wait_for` checks whether the collector is stuck.


class Rank(enum.IntEnum):
    ENTRY = enum.auto()  # One entry's, held across a check or an upload. See `new_lock`.
    REAPER = enum.auto()  # Held while deferred work runs.
    COPY = enum.auto()  # An async copy's, held while the host's part of it is done.
    PINS = enum.auto()  # Held across the driver's calls that pin and unpin.
    SHORT = enum.auto()  # These guard a few fields each. Only the driver's own locks come later.


class _SignalSafeLock(_thread.RLock):  # type: ignore[misc]
    """An RLock for Python 3.14 and later, where a signal after a C `__enter__` skips `__exit__`."""

    def __enter__(self) -> bool:  # type: ignore[override]
        [taken] = map(self.acquire, (True,))
        return taken


def new_lock() -> "threading.RLock":
    """A lock with no recorded rank: for entries, which are many, or one that nests no other."""
    return _SignalSafeLock() if sys.version_info >= (3, 14) else threading.RLock()


# This is not a WeakKeyDictionary, which cannot be listed while another thread adds to it.
_ranks: "dict[weakref.ref[threading.RLock], Rank]" = {}


def ranked_lock(rank: Rank) -> "threading.RLock":
    """A lock that `may_wait_for` knows of, and that a forked child can still take."""
    lock = new_lock()
    _ranks[weakref.ref(lock, _ranks.pop)] = rank
    return lock


def short_lock() -> "threading.RLock":
    return ranked_lock(Rank.SHORT)


def _locks_after(rank: int) -> "list[threading.RLock]":
    later = [ref() for ref, other in _ranks.copy().items() if other > rank]
    return [lock for lock in later if lock is not None]


def is_held_here(lock: "threading.RLock") -> bool:
    return bool(lock._is_owned())  # type: ignore[attr-defined]


def may_wait_for(rank: Rank) -> bool:
    """Whether this thread may wait for a lock of `rank`, because it holds no later one.

    The answer is False only in a finalizer or a signal handler.
    """
    return not any(map(is_held_here, _locks_after(rank)))


def take(lock: "threading.RLock", wait: bool = False) -> bool:
    """An atomic `lock.acquire`, for a caller whose next statement is the `try` that releases it."""
    [taken] = map(lock.acquire, (wait,))
    return taken


def wait_for(lock: "threading.RLock") -> bool:
    """As `take(lock, wait=True)`, but give up if a collection is stuck.

    The collector may be running a user's finalizer on the holder's thread, and that finalizer may
    be waiting for a lock of the user's that this thread holds.
    """
    stuck_count = 0
    while stuck_count < 4:
        [taken] = map(lock.acquire, (True,), (_GC_CHECK_PERIOD_S,))
        if taken:
            return True
        stuck_count = 0 if try_to_collect(0) else stuck_count + 1
    return False


class _Cycle:
    def __init__(self) -> None:
        self.itself = self


def try_to_collect(generation: int) -> bool:
    """Run a garbage collection. Return False if one was under way already, so none ran."""
    before = gc.get_stats()[generation]["collections"]
    canary = weakref.ref(_Cycle())
    gc.collect(generation)
    return canary() is None and gc.get_stats()[generation]["collections"] > before


@after_fork
def _reset() -> None:
    for lock in _locks_after(0):
        if lock.acquire(blocking=False):
            lock.release()
        else:  # Its holder was not forked along.
            lock._at_fork_reinit()  # type: ignore[attr-defined]
