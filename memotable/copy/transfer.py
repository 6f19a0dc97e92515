"""`Transfer`: the user's handle on an async copy."""

import atexit
import concurrent.futures
import contextlib
import functools
import logging
import os
import queue
import threading
from collections.abc import Callable, Generator
from typing import Any, TypeAlias

from memotable.concurrency.interrupts import reraise_interrupt, start_thread
from memotable.copy.staging.pending import PendingCopy
from memotable.errors import BackendError

# An interrupt can have a callback scheduled twice, so the first call takes it out of this list.
_Once: TypeAlias = list[Callable[[], object]]


def _call(once: _Once) -> None:
    try:
        if once:
            once.pop()()
    except Exception as error:
        reraise_interrupt(error)
        logging.getLogger("memotable").exception("a transfer's callback raised")


class _CallbackThread:
    """The thread that runs users' callbacks, so that they may block, or call memotable.

    An executor will not do. All executors share a lock that is not reentrant, and a finalizer that
    runs under that lock can end a copy.
    """

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._queue: queue.SimpleQueue[_Once] = queue.SimpleQueue()
        self._started = False
        self._exiting = not threading.main_thread().is_alive()  # A new exit handler would not run.
        atexit.register(self._finish)

    def submit(self, once: _Once) -> None:
        if not (self._started or self._exiting):
            self._started = start_thread(self._serve)
        if self._started and not self._exiting:
            self._queue.put(once)
        else:
            _call(once)

    def _serve(self) -> None:
        threading.current_thread().name = "memotable-callbacks"
        while True:
            with contextlib.suppress(BaseException):  # A callback's SystemExit must not end this.
                _call(self._queue.get())

    def _finish(self) -> None:
        """At exit, wait for the callbacks that have been submitted."""
        self._exiting = True
        if self._started and self._pid == os.getpid():
            reached: queue.SimpleQueue[None] = queue.SimpleQueue()
            self._queue.put([functools.partial(reached.put, None)])
            reached.get()


_callback_thread = functools.cache(_CallbackThread)  # A forked child gets its own.


def _call_soon(once: _Once) -> None:
    _callback_thread(os.getpid()).submit(once)


class Transfer:
    """A copy that `upload_async` or `download_async` has started.

    `await transfer` is the asyncio form of `wait()`. There is nothing to dispose of: dropping it
    does not disturb the copy.
    """

    def __init__(self, pending: PendingCopy, array: Any) -> None:
        self._pending = pending
        self._array = array

    @property
    def array(self) -> Any:
        """The destination, without waiting for the copy.

        Work queued on the copy's stream may use a device array at once. Do not use a host array
        until the copy is done.
        """
        return self._array

    def done(self) -> bool:
        """Return whether the copy has ended or failed, without waiting for it."""
        return self._pending.settle(wait=False)

    def wait(self) -> Any:
        """Block until the copy has ended, and return the destination.

        Raises:
            BackendError: The copy failed.
        """
        self._pending.settle(wait=True)
        return self._result()

    def _result(self) -> Any:
        if (error := self._pending.error) is not None:
            raise BackendError(f"the copy failed: {error}") from error
        return self._array

    def add_done_callback(self, fn: Callable[["Transfer"], object]) -> None:
        """Have `fn` called when the copy has ended, even if it failed.

        It runs on a thread of memotable's, or at once on this one if the copy has ended already.

        Args:
            fn: Takes this `Transfer`. An exception from it is logged, not raised.
        """
        if not callable(fn):
            raise TypeError(f"fn must be callable, not {type(fn).__name__}")
        callback: _Once = [functools.partial(fn, self)]
        if self.done() or not self._pending.notify(functools.partial(_call_soon, callback)):
            _call(callback)

    def __await__(self) -> Generator[Any, None, Any]:
        import asyncio

        # The reaper's daemon normally ends the wait at once. Poll too, since the daemon keeps out
        # of users' contexts, and a user's finalizer can hold it up.
        ended: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._pending.notify(lambda: None if ended.done() else ended.set_result(None))
        waiter, poll = asyncio.wrap_future(ended), 0.05 if self._pending.context.primary else 0.001
        while not self.done():
            yield from asyncio.wait([waiter], timeout=poll).__await__()
        return self._result()

    def __reduce__(self) -> Any:
        raise TypeError("a Transfer cannot be pickled: it belongs to this process's device")

    def __repr__(self) -> str:
        pending = self._pending
        state = "failed" if pending.error else "done" if pending.is_finished else "in flight"
        return f"<Transfer {state}>"
