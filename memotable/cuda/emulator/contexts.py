"""The emulated driver's contexts, streams and events."""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from memotable.cuda.driver import PER_THREAD, ContextInfo, Driver
from memotable.cuda.emulator.streams import (
    Context,
    DeadlockError,
    Event,
    Queue,
    Scheduler,
    passed,
)
from memotable.errors import BackendError


class _Thread(threading.local):
    def __init__(self) -> None:
        self.contexts: list[Context] = []
        self.own_queues: dict[Context, Queue] = {}
        self.relaxed = False


class EmulatedContexts(Driver):
    def __init__(self) -> None:
        super().__init__()
        self.errors: list[str] = []
        self._scheduler = Scheduler()
        self._lock = self._scheduler.lock
        self._thread = _Thread()
        self._ids = itertools.count(1)
        self._contexts: dict[int, Context] = {}  # the live ones, by handle
        self._queues: dict[int, Queue] = {}  # by handle
        self._captures: list[Queue] = []

    def _fail(self, message: str) -> NoReturn:
        self.errors.append(message)
        raise BackendError(message)

    def create_context(self, device: int, primary: bool) -> Context:
        self.refuse_if_forked()
        if device not in range(self.device_count()):
            raise ValueError(f"there is no device {device!r}: there are {self.device_count()}")
        with self._lock:
            free = (h for h in itertools.count(0x1000, 0x10) if h not in self._contexts)
            handle = 0x100 + device if primary else next(free)
            context = Context(next(self._ids), handle, device, primary)
            context.queues.append(Queue(next(self._ids), context))
            return self._contexts.setdefault(handle, context)

    def _current(self) -> Context:
        if self.forked:
            self._fail("a driver call in a forked child")
        stack = self._thread.contexts
        if not stack:
            self._fail("a driver call with no current context")
        if not stack[-1].alive:
            self._fail("a driver call under a destroyed context")
        return stack[-1]

    def _queue(self, stream: int) -> Queue:
        if stream > PER_THREAD:
            queue = self._find_queue(stream)
            if queue is None or not queue.context.alive:
                self._fail(f"use of stream {stream:#x}, which does not exist")
            return queue
        self.context_id()
        context = self._current()
        if stream != PER_THREAD:
            return context.queues[0]
        if context not in self._thread.own_queues:
            context.queues.append(queue := Queue(next(self._ids), context, blocking=True))
            self._thread.own_queues[context] = queue
        return self._thread.own_queues[context]

    def _own_queue(self, stream: int, call: str) -> Queue:
        """The queue for work that belongs to the current context and in no graph."""
        context, queue = self._current(), self._queue(stream)
        if queue.context is not context:
            self._fail(f"{call} on a stream of another context")
        self._break_captures(self._joined(queue), call)
        return queue

    def _joined(self, queue: Queue) -> list[Queue]:
        """The queues whose capture would be broken by work on this one."""
        if queue is not queue.context.queues[0]:
            return [queue]
        return [q for q in self._captures if q.blocking and q.context is queue.context]

    def _break_captures(self, queues: list[Queue], call: str) -> None:
        for queue in queues:
            if queue.capture is not None:
                queue.capture.append(call)
                self._fail(f"{call} during a graph capture")

    def _unsafe_call(self, call: str) -> None:
        """A call that any capture in global mode forbids to threads that are not relaxed."""
        if not self._thread.relaxed:
            self._break_captures(self._captures, call)

    def context_id(self) -> int:
        self.refuse_if_forked()
        stack = self._thread.contexts
        if not stack:
            self.push(self.primary_handle(0))
        elif stack[-1].primary and not stack[-1].alive:
            stack[-1] = self.primary_context(stack[-1].device)
        return self._current().id

    def current_handle(self) -> int:
        self.refuse_if_forked()
        return self._thread.contexts[-1].handle if self._thread.contexts else 0

    def describe_context(self) -> ContextInfo:
        context = self._current()
        return ContextInfo(context.id, context.handle, context.device, context.primary, context)

    def is_alive(self, context: ContextInfo) -> bool:
        return not self.forked and bool(context.anchor.alive)

    def primary_context(self, device: int) -> Context:
        return self._contexts.get(0x100 + device) or self.create_context(device, True)

    def primary_handle(self, device: int) -> int:
        return self.primary_context(device).handle

    def current_device(self) -> int:
        self.context_id()
        return self._current().device

    def push(self, handle: int) -> None:
        if handle not in self._contexts:
            self._fail(f"push of context {handle:#x}, which does not exist")
        self._thread.contexts += (self._contexts[handle],)  # Unlike `append`, this is atomic.

    def pop(self) -> None:
        del self._thread.contexts[-1]

    def synchronize_context(self) -> None:
        queues = list(self._current().queues)
        self._break_captures(queues, "a context synchronization")
        for queue in queues:
            self._scheduler.wait(queue.mark)

    def exchange_capture_mode(self, mode: Any = None) -> Any:
        old, self._thread.relaxed = self._thread.relaxed, mode is None or mode
        return old

    def create_stream(self) -> int:
        context = self._current()
        with self._lock:
            handle = next(h for h in itertools.count(0x10000, 0x10) if not self._find_queue(h))
            self._queues[handle] = queue = Queue(next(self._ids), context)
            context.queues.append(queue)
        return handle

    def destroy_stream_with(self, owner: object, stream: int) -> None:
        """When `owner` dies, the stream's work still runs, and the next stream gets its handle."""
        self._queues[stream].owner = weakref.ref(owner)

    def _find_queue(self, stream: int) -> Queue | None:
        queue = self._queues.get(stream)
        return None if queue is None or (queue.owner and queue.owner() is None) else queue

    def has_finished(self, stream: int) -> bool:
        with self._lock:
            return passed(self._queue(stream).mark)

    def stream_id(self, stream: int) -> int:
        queue = self._queue(stream)
        self._break_captures([queue], "a query of a stream's id")
        return queue.id

    def stream_context(self, stream: int) -> int:
        return self._queue(stream).context.handle

    def is_capturing(self, stream: int) -> bool:
        return any(queue.capture is not None for queue in self._joined(self._queue(stream)))

    def is_idle(self, stream: int) -> bool:
        self._unsafe_call("a stream query")
        queue = self._own_queue(stream, "a stream query")
        return passed(queue.mark) and not queue.holders  # A hold stands for a running kernel.

    def synchronize_stream(self, stream: int) -> None:
        queue = self._queue(stream)
        self._unsafe_call("a stream synchronization")
        self._break_captures(self._joined(queue), "a stream synchronization")
        self._scheduler.wait(queue.mark)

    def create_event(self) -> Event:
        return Event(self._current())

    def record(self, event: Event, stream: int) -> None:
        with self._lock:
            queue = self._own_queue(stream, "an event record")
            if event.context is not queue.context:
                self._fail("an event was recorded in a context other than its own")
            self._scheduler.submit(queue, lambda: None)
            event.mark = queue.mark

    def record_unless_capturing(self, event: Event, stream: int) -> bool:
        with self._lock:
            if self.is_capturing(stream):
                return False
            self._unsafe_call("an event query")  # The real one asks whether the event is usable.
            self.record(event, stream)
            return True

    def _check_event(self, event: Event) -> None:
        if not event.context.alive:
            self._fail("use of an event whose context was destroyed")

    def wait_event(self, stream: int, event: Event) -> None:
        self._check_event(event)
        queue = self._own_queue(stream, "a wait for an event")
        if event.mark is not None:
            self._scheduler.submit(queue, event.mark)

    def event_done(self, event: Event) -> bool:
        self._check_event(event)
        self._unsafe_call("an event query")
        with self._lock:
            return passed(event.mark)

    def synchronize_event(self, event: Event) -> None:
        self._check_event(event)
        self._unsafe_call("an event synchronization")
        self._scheduler.wait(event.mark)

    def best_effort(self) -> contextlib.suppress:
        return contextlib.suppress(DeadlockError)

    # Controls for tests

    @contextlib.contextmanager
    def hold(self, stream: int) -> Iterator[None]:
        queue, holder = self._queue(stream), threading.get_ident()
        with self._lock:
            queue.holders.append(holder)
        try:
            yield
        finally:
            if not self.forked:
                with self._lock:
                    queue.holders.remove(holder)
                    self._scheduler.run()

    def launch(self, stream: int, kernel: Callable[[], object]) -> None:
        self._scheduler.submit(self._queue(stream), kernel)

    @contextlib.contextmanager
    def capture(self, stream: int) -> Iterator[None]:
        queue = self._queue(stream)
        broken_by: list[str] = []
        with self._lock:
            queue.capture = broken_by
            self._captures = [*self._captures, queue]
        try:
            yield
        finally:
            with self._lock:
                queue.capture = None
                self._captures = [*filter(lambda other: other is not queue, self._captures)]
        if broken_by:
            raise BackendError(f"the capture was broken by {broken_by[0]}")
