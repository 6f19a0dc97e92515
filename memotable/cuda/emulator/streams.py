"""Emulated contexts, streams and events. Work runs at once, unless something holds it up."""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

from memotable.concurrency.locks import short_lock
from memotable.errors import MemoTableError

_HOLD_TIMEOUT_S = 1.0  # Another thread may still end a hold within this many seconds.


class DeadlockError(MemoTableError):
    """A thread waited for an emulated stream that it holds itself."""


@dataclass(eq=False)
class Context:
    id: int
    handle: int
    device: int
    primary: bool
    alive: bool = True
    queues: list["Queue"] = field(default_factory=list)  # the first is the legacy stream's


@dataclass(eq=False)
class Queue:
    id: int
    context: Context
    blocking: bool = False  # keeps in step with the legacy stream
    work: deque["Mark | Callable[[], object]"] = field(default_factory=deque)
    queued: int = 0
    finished: int = 0
    holders: list[int] = field(default_factory=list)  # thread ids
    capture: list[str] | None = None  # during a capture, what has broken it
    owner: Callable[[], object] | None = None  # The stream is destroyed once this returns None.

    @property
    def mark(self) -> "Mark":
        return self, self.queued


Mark: TypeAlias = tuple[Queue, int]  # passed once the queue has finished that many items


@dataclass(eq=False)
class Event:
    context: Context
    mark: Mark | None = None


def passed(mark: Mark | None) -> bool:
    return mark is None or mark[0].finished >= mark[1]


def is_held_here(mark: Mark | None) -> bool:
    """Whether a hold of this thread's keeps `mark` from being passed."""
    return mark is not None and not passed(mark) and threading.get_ident() in _holders(mark)


class Scheduler:
    def __init__(self) -> None:
        self.lock = short_lock()  # It stands for the driver's own, and so comes last in the order.
        # Use `with self.lock`: Ctrl-C could leak this one's own `with`.
        self._progress = threading.Condition(self.lock)
        self._backlog: dict[Queue, None] = {}

    def submit(self, queue: Queue, item: Mark | Callable[[], object]) -> None:
        """Queue a function, or a wait for a mark."""
        with self.lock:
            entries = [*(peer.mark for peer in self._peers(queue)), item]
            count = len(entries)
            try:
                queue.queued += count
                queue.work += entries
                self._backlog[queue] = None
                self.run()
            except BaseException:
                self.run()  # An interrupt must not leave work behind, to run in some later call.
                raise

    def _peers(self, queue: Queue) -> list[Queue]:
        """The queues that new work on this one must follow."""
        legacy = queue.context.queues[0]
        if queue is legacy:
            return [q for q in self._backlog if q.blocking and q.context is queue.context]
        return [legacy] if queue.blocking else []

    def run(self) -> None:
        """Run all the work that can run."""
        with self.lock:
            self._advance_all()
            self._progress.notify_all()

    def _advance_all(self) -> None:
        while any([self._advance(queue) for queue in list(self._backlog)]):  # noqa: C419
            pass

    def _advance(self, queue: Queue) -> bool:
        before = queue.finished
        while queue.work and not queue.holders:
            if isinstance(queue.work[0], tuple) and not passed(queue.work[0]):
                break
            queue.finished += 1  # A finalizer inside `item` may wait for this very mark.
            item = queue.work.popleft()
            if callable(item):
                item()
        if not queue.work:
            self._backlog.pop(queue, None)
        return queue.finished > before

    def cancel(self, queue: Queue) -> None:
        queue.work.clear()
        queue.finished = queue.queued

    def wait(self, mark: Mark | None) -> None:
        if mark is not None:
            with self.lock:
                if mark[0].work:  # This may be a finalizer inside `submit`.
                    self._backlog[mark[0]] = None
                    self.run()
                self._await(mark)

    def _await(self, mark: Mark) -> None:
        deadline = time.monotonic() + _HOLD_TIMEOUT_S
        while not passed(mark):
            if time.monotonic() > deadline and is_held_here(mark):
                raise DeadlockError("this thread is waiting for a stream that it holds itself")
            self._progress.wait(0.05)


def _holders(mark: Mark) -> list[int]:
    """The threads whose holds keep `mark` from being passed."""
    queue = mark[0]
    head = queue.work[0] if queue.work else None
    if isinstance(head, tuple) and not passed(head):
        return queue.holders + _holders(head)
    return queue.holders
