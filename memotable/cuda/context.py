"""A backend, the contexts that it has been used in, and whether they still live."""

import contextlib
import gc
import sys
from typing import Any

from memotable import tracing
from memotable.concurrency.interrupts import Reentrant
from memotable.concurrency.locks import short_lock
from memotable.concurrency.reaper import reaper
from memotable.concurrency.weak import OrderedWeakSet
from memotable.cuda.device import Device
from memotable.cuda.driver import LEGACY, PER_THREAD, ContextInfo, Driver, Event, Stream
from memotable.cuda.framework import Framework
from memotable.cuda.streams import handle_of
from memotable.errors import BackendError, MemoTableError, OutOfMemoryError


class Context(Reentrant):
    """`with context:` makes it current, and keeps our calls from breaking a graph capture."""

    def __init__(self, backend: "Backend", info: ContextInfo, device: Device) -> None:
        self.backend = backend
        self.driver = backend.driver
        self.framework = backend.framework
        self.info = info
        self.id = info.id
        self.primary = info.primary
        self.device = device
        self.dead = False
        # memotable's own stream, for copies and frees. It never waits for a user's work.
        self.stream = Stream(self.driver.create_stream())
        self.spare_events: list[Event] = []
        self.spare_scratch: dict[int, list[int]] = {}  # See `Block.take_scratch`.
        self.pointers: dict[int, Any] = {}  # the blocks that are ours to free
        # Blocks that wait for a borrowed stream, by its key. The reaper's lock guards it.
        self.deferred: dict[int, dict[Any, None]] = {}

    def enter(self) -> Any:
        self.driver.push(self.info.handle)
        try:
            return self.driver.exchange_capture_mode()
        except BaseException:
            self.driver.pop()
            raise

    def leave(self, saved: Any) -> None:
        self.driver.exchange_capture_mode(saved)
        self.driver.pop()

    def check_alive(self) -> bool:
        if not self.dead and not self.driver.is_alive(self.info):
            try:
                self.dead = True
                reaper.defer(self.backend.forget_context, self)
            except BaseException:
                reaper.defer(self.backend.forget_context, self)
                raise
        return not self.dead

    def event(self) -> Event:
        """A spare or new event. Putting it back in `spare_events` is quicker than dropping it."""
        try:
            return self.spare_events.pop()
        except IndexError:
            return self.driver.create_event()

    def mark(self, stream: int) -> Event:
        """An event that follows all the work now on `stream`."""
        event = self.event()
        self.driver.record(event, stream)
        return event

    def order(self, later: int, earlier: int) -> None:
        """Make work queued on `later` from now on wait for the work now on `earlier`."""
        event = self.mark(earlier)
        self.driver.wait_event(later, event)
        self.spare_events.append(event)

    def resolve(self, stream: Any) -> Stream:
        """What a `stream=` argument stands for. This context must be current."""
        driver = self.driver
        if stream is None:
            stream = self.framework.current_stream()
            handle = stream.ptr
        else:
            handle = handle_of(stream)
        # This comes first, since most other questions about a stream break its capture.
        if driver.is_capturing(0 if handle < PER_THREAD else handle):
            raise MemoTableError(
                "the stream is capturing a CUDA graph, which would keep a pointer that memotable "
                "frees later: get the array before the capture, and keep it as long as the graph"
            )
        if handle < PER_THREAD:
            return LEGACY
        if handle > PER_THREAD:
            if driver.stream_context(handle) != self.info.handle:
                raise ValueError("the stream belongs to a context or device that is not current")
            if self.framework.owns_handle(stream):
                return Stream(handle, stream)
        found = Stream(handle, stream, -1 - driver.stream_id(handle))
        if blocks := self.deferred.get(found.key):
            reaper.if_unlocked(self.resume, found.key, found, list(blocks))
        return found

    def defer(self, key: int, block: Any) -> None:
        """Keep `block` until that borrowed stream turns up again. This needs the reaper's lock."""
        alone = {block: None}
        # No call comes between a look at `deferred` and a change, as a finalizer can `resume`.
        if key in self.deferred:
            self.deferred[key][block] = None
        else:
            self.deferred[key] = alone

    def resume(self, key: int, stream: Stream | None, blocks: list[Any]) -> None:
        """With the reaper's lock: go on freeing those `blocks` that still wait under `key`."""
        deferred = self.deferred.get(key, {})
        for block in blocks:
            if block in deferred:
                block.resume(stream)
                deferred.pop(block, None)
        if key in self.deferred and not self.deferred[key]:
            del self.deferred[key]


class Backend:
    """A driver and an array library, with the devices and contexts that they have been used in.

    `name`, `xp` and `create_stream` are public.
    """

    def __init__(self, driver: Driver, framework: Framework) -> None:
        _check_gil()
        self.name = driver.name
        self.driver = driver
        self.framework = framework
        self.contexts: dict[int, Context] = {}  # By id.
        self.devices: dict[int, Device] = {}  # By ordinal.
        # `copy/staging/` keeps its state here: the copies in flight, and the pins on host memory.
        self.pending_copies: dict[Any, None] = {}
        self.pins: Any = None
        _backends.add(self)

    @property
    def xp(self) -> Any:
        """The module of this backend's device arrays: `cupy`, or `numpy` on the emulator."""
        return self.framework.xp

    def create_stream(self) -> Any:
        """Return a new non-blocking stream in the current context.

        It has `ptr`, `done` and `synchronize()`, and is the current stream inside a `with` block.
        """
        return self.framework.create_stream()

    def mem_info(self) -> tuple[int, int]:
        """The free and total bytes of the current device."""
        return self.driver.mem_info()

    def current(self) -> Context:
        """The calling thread's context. Every public call starts here."""
        ident = self.driver.context_id()
        if reaper.due:
            reaper.catch_up()
        return self.contexts.get(ident) or self._register_or_reclaim()

    def _current_without_catch_up(self) -> Context:
        return self.contexts.get(self.driver.context_id()) or self._register_or_reclaim()

    def primary(self, device: int) -> Context:
        with self.driver.pushed(self.driver.primary_handle(device)):
            return self._current_without_catch_up()

    def on_device(self, device: int | None, catch_up: bool = True) -> Context:
        """The current context if it is on that device, or else the device's primary one."""
        context = self.current() if catch_up else self._current_without_catch_up()
        if device is None or device == context.device.ordinal:
            return context
        return self.primary(self.check_device(device))

    def check_device(self, device: Any) -> int:
        ordinal = getattr(device, "id", device)  # a cupy.cuda.Device
        if isinstance(ordinal, bool) or not hasattr(ordinal, "__index__"):
            raise TypeError(f"device must be a device's number, not {type(device).__name__}")
        self.driver.refuse_if_forked()
        if not 0 <= ordinal < (count := self.driver.device_count()):
            raise ValueError(f"there is no device {ordinal}: they are numbered 0 to {count - 1}")
        return int(ordinal)

    def _register_or_reclaim(self) -> Context:
        if not all(context.check_alive() for context in list(self.contexts.values())):
            self.sweep()  # The new context may be given a dead context's pointers.
        with contextlib.suppress(MemoryError):
            return self.register_current()
        # The other reclaim stages need a registered context.
        gc.collect()
        self.sweep()
        self.framework.trim_foreign_pools(self.driver.current_device())
        try:
            return self.register_current()
        except MemoryError as error:
            raise OutOfMemoryError(
                "the device is too full for memotable's first use in this context, which takes up "
                "to 2 MiB: drop some device arrays first"
            ) from error

    def register_current(self) -> Context:
        """As `current`, but it raises MemoryError rather than make room."""
        driver = self.driver
        with _registering:
            if (known := self.contexts.get(driver.context_id())) is not None:
                return known
            tracing.print_trace_if_asked()
            reaper.start()
            with driver.relaxed():
                info = driver.describe_context()
                if info.device not in self.devices:
                    self.devices[info.device] = Device(info.device, driver.mem_info()[1])
                self.contexts[info.id] = context = Context(self, info, self.devices[info.device])
            return context

    def sweep(self) -> None:
        """Notice dead contexts and lost entries, and do all deferred work that is ready."""
        for context in list(self.contexts.values()):
            context.check_alive()
        for device in list(self.devices.values()):
            for cache in device.caches:
                cache.forget_lost()
        reaper.drain()

    def forget_context(self, context: Context) -> None:
        context.deferred.clear()
        tracing.log("context", "context %d on device %d is dead", context.id, context.info.device)
        for cache in context.device.caches:
            cache.forget_dead_contexts()
        for block in list(context.device.blocks):
            if block.context is context:
                block.abandon(None)
        # This comes last, so that a new context waits for all of the above.
        self.contexts.pop(context.id, None)


_registering = short_lock()
_backends: OrderedWeakSet[Backend] = OrderedWeakSet()


def _check_gil() -> None:
    """Refuse to run with no GIL: ownership relies on threads switching only where handlers run."""
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        raise BackendError(
            "memotable needs the GIL, and this free-threaded Python runs without it: start it "
            "with PYTHON_GIL=1 or -X gil=1, or use a standard build"
        )


def all_backends() -> list[Backend]:
    """Every live backend, oldest first."""
    return list(_backends)
