"""One large copy that the hook has taken over. The library allocates, and this moves the bytes."""

from collections.abc import Callable
from time import perf_counter as clock
from typing import NamedTuple, TypeVar

from memotable.cache.calls import Filled, fill
from memotable.cache.counting import count_download, count_uncached
from memotable.cache.inserts import remember
from memotable.cache.store import Store
from memotable.detect.registry import registry
from memotable.device.context import Context, Runtime
from memotable.driver.base import Stream
from memotable.host import Array, Span
from memotable.host.image import Image
from memotable.host.inputs import owner_of
from memotable.host.layout import Layout
from memotable.host.memory import address, extent
from memotable.traffic import Reason
from memotable.transfer.copies import send_whole

T = TypeVar("T")

__all__ = ["Copy", "DeclinedError", "Download", "Source", "Upload", "clock", "in_context"]


class DeclinedError(Exception):
    """The library must make this copy itself."""

    def __init__(self, reason: Reason = Reason.UNMATCHED) -> None:
        self.reason = reason


class Source(NamedTuple):
    """Enough about a host array to decide how to upload it."""

    owner: object
    bounds: Span  # The owner's addresses.
    view: Span  # Those between which the array's elements lie.
    nbytes: int

    @classmethod
    def of(cls, a: Array) -> "Source":
        return cls(*owner_of(a), extent(a), a.nbytes)


def in_context(runtime: Runtime, device: int | None, work: Callable[[Context], T]) -> T:
    """Run `work` in a device's primary context, by default the current device's.

    A thread that has no context is not given one: that could start a device that is not in use.
    """
    driver = runtime.driver
    if device is None or driver.current_handle():
        context = runtime.current()
        if not context.primary:  # Each library has its own idea of what to do in such a context.
            raise DeclinedError
        if device is None or device == context.device.ordinal:
            return work(context)
    with driver.pushed(driver.primary_handle(device)):
        return work(runtime.current())


class Copy:
    """An adapter calls `visit`, and inside that `send` or `fetch`, and perhaps `wait`."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.context: Context | None = None  # The one that the bytes were moved in.
        self.waited = 0.0  # These seconds went to the program's own work on the device.

    def visit(self, device: int | None, work: Callable[[Context], T]) -> T:
        return in_context(self.store.runtime, device, work)

    def refuse_pinned(self, host: Array) -> None:
        """Libraries copy pinned memory at full speed, and later, in stream order."""
        if self.store.backend.driver.pinned_span(address(host)):
            raise DeclinedError(Reason.PINNED)

    def stream(self, context: Context, stream: object, host: Array) -> Stream:
        """Resolve the stream for a copy from or to `host`. A capture raises an error."""
        self.refuse_pinned(host)
        return context.resolve(stream)

    def wait(self, context: Context, stream: Stream) -> None:
        began, driver = clock(), context.driver
        driver.call_relaxed(driver.synchronize_stream, stream.handle)  # Others may be capturing.
        self.waited += clock() - began


class Upload(Copy):
    # `send` sets these two.
    nbytes: int  # Those of the device array.
    filled: Filled

    def __init__(self, store: Store, source: Source, cached: bool) -> None:
        super().__init__(store)
        self._source = source
        self.cached = cached

    def send(self, context: Context, host: Array, layout: Layout, ptr: int, stream: Stream) -> None:
        store, (owner, bounds, _, _) = self.store, self._source
        self.context, self.nbytes = context, layout.nbytes
        if self.cached:
            self.filled = fill(store, context, host, owner, bounds, layout, ptr, stream)
        else:
            send_whole(store.backend, context, host, layout, ptr, stream)
            count_uncached(store, context, layout.nbytes)
            self.filled = Filled(layout.nbytes, cached=False)


class Download(Copy):
    def __init__(self, store: Store, remembers: bool) -> None:
        super().__init__(store)
        self._remembers = remembers
        self.new: tuple[object, Span] | None = None  # The owner, if it could be remembered.
        self.remembering: float | None = None  # The seconds that it took, if it was tried.

    def fetch(
        self, context: Context, host: Array, layout: Layout, ptr: int, stream: Stream, new: bool
    ) -> None:
        """Return when `host` has the values of the dense array at `ptr`.

        Only a `new` array is remembered. In any other, a write by another thread between the copy
        and the start of the watch would go unseen.
        """
        store, (owner, bounds), image = self.store, owner_of(host), Image.of(host, layout)
        whole = layout.plain and bounds == (start := address(host), start + layout.nbytes)
        self.context, fetching = context, 0.0

        def fetch(source: int) -> None:
            nonlocal fetching
            began = clock()
            store.backend.stager.fetch(context, image, source, stream)
            fetching += clock() - began

        if not new:
            if whole:  # Its mirrors are about to be useless, and their watch would slow the writes.
                store.forget(owner)
            try:
                fetch(ptr)
            finally:
                registry.note_written(host)
        elif whole and self._remembers:
            self.wait(context, stream)  # Otherwise the mirror would be busy for all that time.
            began = clock()
            if not remember(store, context, owner, bounds, layout, ptr, stream, fetch):
                fetch(ptr)
            self.remembering = clock() - began - fetching
        else:
            fetch(ptr)
        self.new = (owner, bounds) if new and whole else None
        count_download(store, context, layout.nbytes)
