"""The one queue for deferred work, and the daemon thread that empties it.

Objects die on any thread, inside any allocation, perhaps under one of our locks. So a death only
adds to the queue. It does that in C code, because CPython discards an exception that a signal
handler raises inside a callback. Work stays queued until it is done, and is safe to repeat.
"""

import atexit
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeAlias, TypeVar

from memotable.concurrency.cleanup import warn_from_cleanup
from memotable.concurrency.fork import after_fork
from memotable.concurrency.interrupts import is_interrupt, reraise_interrupt, start_thread
from memotable.concurrency.locks import (
    Rank,
    is_held_here,
    may_wait_for,
    ranked_lock,
    take,
    wait_for,
)

# The daemon waits this long after a wake-up. A program that is busy with memotable does the work in
# its own next call meanwhile, so the daemon does not compete with it for the GIL.
_WAKEUP_DELAY_S = 0.02
_MIN_POLL_S, _MAX_POLL_S = 0.001, 0.02

# Bookkeeping that needs no CUDA context, unlike a `Task`.
Callback: TypeAlias = Callable[[Any], object]
_NO_OP: tuple[Callback, Any] = id, None


class TaskContext(AbstractContextManager[Any], Protocol):
    """What the reaper needs of a context."""

    primary: bool

    def check_alive(self) -> bool: ...


class Task(Protocol):
    """Work that needs a context, and perhaps has to wait for a stream."""

    @property
    def context(self) -> TaskContext: ...

    def advance(self) -> bool:
        """Do what can be done now, with the context current. Return False to be polled again."""

    def abandon(self, error: Exception | None) -> None:
        """Give up, because `advance` has raised `error`, or (None) the context has died."""


class DeathWatch(weakref.ref[Any]):
    """A weak reference that queues a callback when its object dies, unless it is dropped first."""

    __slots__ = ("argument", "callback", "wakeup")

    argument: Any
    wakeup: "weakref.ref[Any]"
    callback: Callback  # Set last, so a watch that has it is complete.


W = TypeVar("W", bound=DeathWatch)


class Reaper:
    """Runs queued callbacks and tasks, on its daemon thread or at the start of a user's call."""

    def __init__(self) -> None:
        # While this is not empty, the next memotable call has something to do.
        self.due: deque[tuple[Callback, Any] | DeathWatch] = deque()
        self.lock = ranked_lock(Rank.REAPER)
        self._enqueue = self.due.append
        self._finalizers: dict[int, DeathWatch] = {}
        self._dropped: list[object] = []
        self._dropping: list[object] = []  # What is being dropped, just after the lock's release.
        self._reset_state()

    def _reset_state(self) -> None:
        # A task's flag is True if it has been adopted again since it last began to run.
        self._polled_by_daemon: dict[Task, bool] = {}  # Tasks in primary contexts.
        self._polled_by_calls: dict[Task, bool] = {}  # Tasks in users' own contexts.
        self._postponed: dict[Task, float] = {}  # When each is to run again.
        self._running: set[Task] = set()  # A finalizer inside a task may drain again.
        self._depth = 0  # How deeply work is nested under the lock.
        self._wakeups: queue.SimpleQueue[object] = queue.SimpleQueue()  # Wakes the daemon.
        # Cuts the daemon's `_WAKEUP_DELAY_S` short.
        self._urgent_wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._wake = self._wakeups.put
        self._started = self._stopping = False

    # Queueing takes no lock and makes no driver call.

    def defer(self, callback: Callback, argument: Any) -> None:
        # Unlike `append`, `+=` lets no interrupt come before the wake-up.
        self.due += ((callback, argument),)
        self._wake(None)

    def submit(self, task: Task, urgent: bool = False) -> None:
        """Queue a task. The daemon takes an `urgent` one without its usual delay."""
        self.defer(self.adopt, task)
        if urgent:
            self._urgent_wakeups.put(None)

    def on_death(
        self,
        obj: object,
        callback: Callback,
        argument: Any,
        watch_class: type[W] = DeathWatch,  # type: ignore[assignment]
    ) -> W:
        """Defer `callback(argument)` when `obj` dies. The caller must keep the watch alive."""
        watch = watch_class(obj, self._enqueue)
        watch.wakeup = weakref.ref(obj, self._wake)
        watch.argument, watch.callback = argument, callback
        return watch

    def finalize(self, obj: object, callback: Callback, argument: Any) -> None:
        """As `on_death`, but it cannot be cancelled."""
        watch: DeathWatch = self.on_death(obj, callback, argument)
        self._finalizers[id(watch)] = watch

    # For callbacks and tasks, which run under the lock

    def adopt(self, task: Task) -> None:
        """The callback that starts polling a task."""
        (self._polled_by_daemon if task.context.primary else self._polled_by_calls)[task] = True
        # `del x; cuCtxDestroy(c)` would race with a daemon that touched c.
        if task.context.primary or not _this_thread.is_daemon:
            self._advance(task)

    def postpone(self, task: Task, until: float) -> None:
        """Run the task again at the time `until`. The daemon does not poll it meanwhile."""
        self._postponed[task] = until

    def is_postponed(self, task: Task) -> bool:
        return task in self._postponed

    def drop_later(self, obj: object) -> None:
        """Keep `obj` until this thread releases the lock, if held: `obj` may have a finalizer."""
        if self._depth and is_held_here(self.lock):
            self._dropped.append(obj)

    def drop_now(self) -> None:
        """Let go of what `drop_later` has kept on other threads, such as an export of an mmap."""
        if (self._dropped or self._dropping) and may_wait_for(Rank.ENTRY):
            self._dropped.clear()
            self._dropping.clear()

    # Doing the work

    def catch_up(self) -> None:
        """Do the new work at the start of a user's call, unless another thread has the lock."""
        self._run(False, self._work, self._polled_by_calls)

    def drain(self) -> None:
        """Do all that can be done now."""
        self.exclusively(lambda: self._work([*self._polled_by_daemon, *self._polled_by_calls]))

    def exclusively(self, work: Callable[..., object], *arguments: Any) -> bool:
        """Run `work` under the lock. If waiting could deadlock, skip it and return False."""
        return self._run(True, work, *arguments)

    def if_unlocked(self, work: Callable[..., None], *arguments: Any) -> bool:
        """Run `work` under the lock, unless another thread has that."""
        return self._run(False, work, *arguments)

    def _wait_for_lock(self) -> bool:
        if not may_wait_for(Rank.REAPER):
            return False
        # The daemon holds no lock of a user's, so no finalizer can be waiting for it.
        return take(self.lock, wait=True) if _this_thread.is_daemon else wait_for(self.lock)

    def _run(self, wait: bool, work: Callable[..., object], *arguments: Any) -> bool:
        lock = self.lock
        if not (take(lock) or (wait and self._wait_for_lock())):
            return False
        dropped = None
        try:
            self._depth += 1
            work(*arguments)
        finally:
            self._depth -= 1
            if not self._depth and self._dropped:
                dropped, self._dropped = self._dropped, []
                self._dropping = dropped
            try:
                lock.release()
            finally:
                if dropped:
                    dropped.clear()
        if dropped is not None and self.due:  # Those deaths may have left more to do.
            self._run(wait, self._work, ())
        return True

    def _work(self, tasks: Iterable[Task]) -> None:
        try:
            for task in list(tasks):
                self._advance(task)
            self._do_all_due()
        finally:
            if self._polled_by_calls:
                self.due += (_NO_OP,)
        if not self._started:  # With no daemon, the wake-ups would pile up.
            _wait_for_wakeup(self._wakeups, 0)

    def _do_all_due(self) -> None:
        while self.due:
            self._do_next()

    def _do_next(self) -> None:
        if not self.due:  # A finalizer or a signal handler has just emptied the queue.
            return
        item = self.due[0]
        try:
            del self.due[0]
            if isinstance(item, tuple):
                callback, argument = item
            elif hasattr(item, "callback"):
                callback, argument = item.callback, item.argument
            else:  # An interrupt cut `on_death` short.
                callback, argument = _NO_OP
            if callback != self.adopt and argument is not None:
                self.drop_later(item)
            callback(argument)
            self._finalizers.pop(id(item), None)
        except BaseException as error:
            if is_interrupt(error):
                self.due.appendleft(item)
                raise
            self._finalizers.pop(id(item), None)
            warn_from_cleanup(f"clean-up failed: {error!r}")

    def _advance(self, task: Task) -> None:
        context = task.context
        polled = self._polled_by_daemon if context.primary else self._polled_by_calls
        if task in self._running or task not in polled:
            return
        try:
            polled[task] = False
            self._running.add(task)
            try:
                if not context.check_alive():
                    task.abandon(None)
                else:
                    with context:
                        if not task.advance():
                            return
            except Exception as error:  # A user's resource may raise anything.
                reraise_interrupt(error)
                _abandon(task, error)
            if not polled[task]:
                del polled[task]
        finally:
            self._running.discard(task)

    # The daemon

    def start(self) -> None:
        """Start the daemon. A context's first use does this, since a finalizer cannot."""
        if not self._started:
            atexit.register(self._stop)
            self._started = start_thread(self._run_daemon)  # Without it, calls do all the work.

    def _run_daemon(self) -> None:
        _this_thread.is_daemon, threading.current_thread().name = True, "memotable-reaper"
        poll = _MIN_POLL_S
        while not self._stopping:
            timeout = poll if self._polled_by_daemon else self._seconds_until_next_task()
            if _wait_for_wakeup(self._wakeups, timeout):
                _wait_for_wakeup(self._urgent_wakeups, _WAKEUP_DELAY_S)
                _wait_for_wakeup(self._wakeups, 0)
                poll = _MIN_POLL_S
            else:
                poll = min(poll * 1.25, _MAX_POLL_S)
            self.exclusively(self._do_round)

    def _seconds_until_next_task(self) -> float | None:
        times = self._postponed.copy().values()
        return max(min(times) - time.monotonic(), 0) if times else None

    def _do_round(self) -> None:
        if not self._stopping:
            for task, until in list(self._postponed.items()):
                if until <= time.monotonic():
                    del self._postponed[task]
                    self._polled_by_daemon[task] = True
            self._work(self._polled_by_daemon)

    def _stop(self) -> None:
        """At exit, wait until the daemon is outside the driver, which then frees everything."""
        self._stopping = True
        if self.lock.acquire(timeout=5):
            self.lock.release()

    def reset_after_fork(self) -> None:
        orphans = [*self._polled_by_daemon, *self._polled_by_calls, *self._postponed]
        self._reset_state()
        for task in orphans:  # Their contexts are dead to the child.
            self.submit(task)


def _abandon(task: Task, error: Exception) -> None:
    try:
        task.abandon(error)
    except Exception as failure:
        reraise_interrupt(failure)
        warn_from_cleanup(f"clean-up failed: {failure!r}")


def _wait_for_wakeup(wakeup: "queue.SimpleQueue[Any]", timeout: float | None) -> bool:
    """Wait for a wake-up, and consume all that are queued. Return False on a timeout."""
    try:
        wakeup.get(timeout=timeout)
        for _ in range(wakeup.qsize()):
            wakeup.get_nowait()
    except queue.Empty:
        return False
    return True


class _Thread(threading.local):
    is_daemon = False


_this_thread = _Thread()
reaper = Reaper()
after_fork(reaper.reset_after_fork)
