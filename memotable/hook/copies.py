"""A copy that an adapter makes itself, since its library would not show it to the driver.

`cupy.asarray` and JAX stage through pinned memory of their own. The library still allocates the
result. Whatever goes wrong here leaves the call to the library, so the only errors are its own.
"""

from collections.abc import Callable
from time import perf_counter
from typing import TypeVar

from memotable._native import loader
from memotable.cache.calls import fill
from memotable.cache.counting import count_download, count_uncached
from memotable.cache.store import Store
from memotable.concurrency.interrupts import always
from memotable.copy.staging import stager
from memotable.copy.synchronous import send_whole
from memotable.cuda.context import Backend, Context
from memotable.cuda.driver import Stream
from memotable.diagnostics.traffic import Direction, Reason, traffic
from memotable.hook import rules
from memotable.hook.fallback import contain
from memotable.hook.state import HookedLibrary, HookState
from memotable.host import Array
from memotable.host.image import Image
from memotable.host.layout import Layout
from memotable.host.memory import address, address_range
from memotable.host.ranges import clip
from memotable.libraries.inputs import owner_of

T = TypeVar("T")


class DeclinedError(Exception):
    """The library must make this copy itself."""

    def __init__(self, reason: Reason = Reason.UNMATCHED) -> None:
        self.reason = reason


def in_context(backend: Backend, device: int | None, work: Callable[[Context], T]) -> T:
    """Run `work` in a device's primary context, by default the current device's.

    A thread that has no context is not given one: that could start a device that is not in use.
    """
    driver = backend.driver
    if device is None or driver.current_handle():
        context = backend.current()
        if not context.primary:  # Each library has its own idea of what to do in such a context.
            raise DeclinedError
        if device is None or device == context.device.ordinal:
            return work(context)
    with driver.pushed(driver.primary_handle(device)):
        return work(backend.current())


def wait(context: Context, stream: Stream) -> None:
    driver = context.driver
    driver.call_relaxed(driver.synchronize_stream, stream.handle)  # Others may be capturing.


def on_own_stream(context: Context, queue: Callable[[Stream], object]) -> None:
    """Have `queue` fill a library's array on memotable's stream, and wait for that.

    The library knows nothing of that stream, and would reuse a dropped result at once. So this
    waits even if it is interrupted.
    """
    with always(lambda: wait(context, context.stream)):
        queue(context.stream)


class Upload:
    """An adapter allocates the result, and calls `send` in the device's primary context."""

    __slots__ = (
        "_bounds",
        "_host",
        "_library",
        "_owner",
        "_state",
        "reason",
        "saved",
        "store",
        "waited",
    )

    def __init__(self, library: HookedLibrary, state: HookState, store: Store, host: Array) -> None:
        self._library, self._state, self.store, self._host = library, state, store, host
        self._owner, self._bounds = owner, bounds = owner_of(host)
        self.saved = 0
        self.waited = 0.0  # The adapter adds the seconds that it has spent waiting for kernels.
        # Before `send`, this is set if it is not to be cached.
        self.reason = state.rules.why_uncached(
            owner, bounds, clip(address_range(host), bounds), host.nbytes
        )

    def leave_to_library(self, device: int | None) -> DeclinedError:
        """Count an upload that is not to be cached as a miss, and give the error to raise."""
        store, nbytes = self.store, self._host.nbytes
        in_context(store.backend, device, lambda context: count_uncached(store, context, nbytes))
        return DeclinedError(self.reason or Reason.UNMATCHED)

    def refuse_pinned(self) -> None:
        """Libraries copy pinned memory at full speed, and later, in stream order."""
        if self.store.backend.driver.pinned_span(address(self._host)):
            raise DeclinedError(Reason.PINNED)

    def send(self, context: Context, layout: Layout, ptr: int, stream: Stream) -> None:
        store, host, nbytes = self.store, self._host, layout.nbytes
        if self.reason is None:
            filled = fill(
                store, context, host, self._owner, self._bounds, layout, ptr, stream, by_hook=True
            )
            self.saved = (nbytes - filled.sent) * host.nbytes // nbytes
            self.reason = self._state.rules.note_cached(self._owner, nbytes, filled)
        else:
            send_whole(context, host, layout, ptr, stream)
            count_uncached(store, context, nbytes)
        if self._library.cap(context) is not None:
            store.enforce_caps()  # The library's own pool may just have grown.


def upload(
    library: HookedLibrary,
    state: HookState,
    host: Array,
    ours: Callable[[Upload], T],
    stock: Callable[[], T],
) -> T:
    """Return `ours(upload)`, or `stock()` if that declines or fails."""

    def attempt(store: Store) -> tuple[T, int, Reason | None, float]:
        result = ours(copy := Upload(library, state, store, host))
        return result, copy.saved, copy.reason, copy.waited

    return _either(library, state, "upload", host.nbytes, attempt, stock)


def download(
    library: HookedLibrary,
    state: HookState,
    nbytes: int,
    wait_for_source: Callable[[], object],
    ours: Callable[[Store], T],
    stock: Callable[[], T],
) -> T:
    """As `upload`, to a new array. The adapter calls `fetch`."""

    def attempt(store: Store) -> tuple[T, int, Reason | None, float]:
        waited = seconds_of(wait_for_source)
        return ours(store), 0, None, waited

    return _either(library, state, "download", nbytes, attempt, stock)


def seconds_of(wait: Callable[[], object]) -> float:
    began = perf_counter()
    wait()
    return perf_counter() - began


def fetch(store: Store, context: Context, host: Array, ptr: int, stream: Stream) -> None:
    """Return when the new array `host` has the values of the dense array at `ptr`."""
    stager.fetch(context, Image.of(host, Layout.of(host)), ptr, stream)
    count_download(store, context, host.nbytes)


def leave(
    library: HookedLibrary,
    direction: Direction,
    nbytes: int,
    stock: Callable[[], T],
    reason: Reason,
) -> T:
    """Return `stock()`, and only record that copy."""
    began, result = perf_counter(), stock()
    traffic.call_site(library.name, direction).add(nbytes, perf_counter() - began, 0, reason)
    return result


def _either(
    library: HookedLibrary,
    state: HookState,
    direction: Direction,
    nbytes: int,
    attempt: Callable[[Store], tuple[T, int, Reason | None, float]],
    stock: Callable[[], T],
) -> T:
    if not state.active:
        return stock()
    began, why_not = (
        perf_counter(),
        Reason.SMALL if nbytes < rules.MIN_BYTES else Reason.UNAVAILABLE,
    )
    try:
        if nbytes >= rules.MIN_BYTES and (store := state.open_store(library)) is not None:
            engine = None if loader.why_unavailable() else loader.engine()
            earlier = engine.waited_seconds() if engine else 0
            result, saved, reason, waited = attempt(store)
            waited += engine.waited_seconds() - earlier if engine else 0
            seconds, new_bytes = perf_counter() - began - waited, nbytes * (direction == "download")
            site = traffic.call_site(library.name, direction)
            site.add(nbytes, seconds, saved, reason, True, waited, new_bytes)
            return result
    except DeclinedError as error:
        why_not = error.reason
    except Exception as error:
        contain(error)
        why_not = Reason.UNMATCHED
    return leave(library, direction, nbytes, stock, why_not)
