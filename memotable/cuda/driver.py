"""All that memotable asks of a driver. The code above it is the same with and without a GPU."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from memotable.concurrency.fork import after_fork
from memotable.concurrency.interrupts import Guard
from memotable.concurrency.weak import OrderedWeakSet
from memotable.cuda.gather import Gather
from memotable.errors import BackendError
from memotable.host import Array, Span

if TYPE_CHECKING:
    from memotable._native.engine import Ring

T = TypeVar("T")
Event: TypeAlias = Any
Pool: TypeAlias = Any

PER_THREAD = 2  # CU_STREAM_PER_THREAD


class Stream:
    """A stream handle, and what is known of its life."""

    __slots__ = ("borrowed", "handle", "key", "owner")

    def __init__(self, handle: int, owner: object = None, key: int | None = None) -> None:
        self.handle = handle
        self.owner = owner
        # A borrowed stream is valid only during the call that named it. Its real owner may destroy
        # it afterwards, and the per-thread stream is a different one on each thread.
        self.borrowed = key is not None
        self.key = handle if key is None else key


LEGACY = Stream(0)


class ContextInfo(NamedTuple):
    id: int  # Unlike the handle, this is never used again.
    handle: int
    device: int
    primary: bool
    anchor: Any  # Something that dies with the context, for `is_alive`.


class MemoryModel(NamedTuple):
    """How a device reaches the host's memory."""

    pageable_access: bool = False  # Kernels can use any host pointer.
    host_page_tables: bool = False  # They do so through the host's own page tables.
    integrated: bool = False  # The device's memory is the host's RAM.

    @property
    def hmm(self) -> bool:
        """Whether Linux's heterogeneous memory management serves kernels' faults on host pages."""
        return self.pageable_access and not self.host_page_tables


class Listing(Protocol):
    """A block's place in the list of those that may be freed when another allocator needs room.

    It starts withdrawn. No method waits for the device, and each is safe to repeat.
    """

    def take(self) -> bool:
        """Keep the block from being freed until `give_back`. False if its free has begun."""

    def give_back(self, fences: tuple[Event, ...], event: Event, stream: int, /) -> int:
        """End a `take`: record `event` unless it is None, and allow a free after `fences`.

        This returns the record's result code. After a failure the block is still taken. On a block
        that is not taken, this does nothing.
        """

    def withdraw(self) -> bool:
        """Take the block off the list, so that only its owner frees it. False as for `take`."""

    def is_freed(self) -> bool: ...


def cannot_start(cause: Exception) -> BackendError:
    if isinstance(cause, ImportError):
        remedy = (
            "Install the extra for your library: memotable[torch], memotable[jax], "
            "memotable[numba], or for CuPy memotable[cuda12] or memotable[cuda13]"
        )
    elif "after shutdown" in str(cause):
        remedy = "Some of what it imports needs the main thread: make a MemoTable before that ends"
    else:
        remedy = (
            "It needs an NVIDIA GPU and its driver, and a process that was started with 'spawn' "
            "if the parent had used CUDA"
        )
    return BackendError(
        f"the CUDA backend cannot start: {str(cause).strip().rstrip('.')}. {remedy}. "
        "Without a GPU, set MEMOTABLE_BACKEND=emulated"
    )


class Driver(ABC):
    """Calls act on the current context. They raise BackendError, or MemoryError when it is full.

    Calls that push, pop, exchange, allocate, free, pin, unpin, or make or release a pool are
    atomic, as `concurrency/interrupts.py` defines that.
    """

    name: str

    def __init__(self) -> None:
        self.forked = False
        _drivers.add(self)

    def note_fork(self) -> None:
        self.forked = True

    def refuse_if_forked(self) -> None:
        if self.forked:
            raise BackendError(
                "a forked child cannot use its parent's device: start child processes with "
                "multiprocessing.get_context('spawn')"
            )

    # Devices and contexts

    @abstractmethod
    def device_count(self) -> int: ...

    @abstractmethod
    def device_name(self, device: int) -> str: ...

    @abstractmethod
    def device_uuid(self, device: int) -> bytes:
        """The device's UUID. Unlike the ordinal, it is the same in every process."""

    @abstractmethod
    def version(self) -> int:
        """The newest CUDA that the driver supports, as 1000 * major + 10 * minor."""

    @abstractmethod
    def current_device(self) -> int: ...

    @abstractmethod
    def memory_model(self, device: int) -> MemoryModel: ...

    @abstractmethod
    def mem_info(self) -> tuple[int, int]:
        """The device's free and total bytes."""

    @abstractmethod
    def context_id(self) -> int:
        """The current context's id. A thread that has none gets the primary one, as in CuPy."""

    @abstractmethod
    def current_handle(self) -> int:
        """The current context's handle, or 0 on a thread that has none."""

    @abstractmethod
    def describe_context(self) -> ContextInfo:
        """Describe the current context, and retain it if it is primary. Call this once for each."""

    @abstractmethod
    def is_alive(self, context: ContextInfo) -> bool:
        """Whether the context lives. This is safe on any thread, and after its destruction."""

    @abstractmethod
    def primary_handle(self, device: int) -> int: ...

    @abstractmethod
    def push(self, handle: int) -> None: ...

    @abstractmethod
    def pop(self) -> None: ...

    @abstractmethod
    def synchronize_context(self) -> None: ...

    @abstractmethod
    def exchange_capture_mode(self, mode: Any = None) -> Any:
        """Set this thread's mode, by default to relaxed, and return the one it had."""

    def pushed(self, handle: int) -> Guard[None]:
        """A scope in which that context is current."""
        pushed = False

        def enter() -> None:
            nonlocal pushed
            self.push(handle)
            pushed = True

        def leave() -> None:
            if pushed:
                self.pop()

        return Guard(enter, leave)

    def call_relaxed(self, call: Callable[..., T], *arguments: object) -> T:
        """Make one call as under `relaxed`, at a fraction of the cost."""
        mode = self.exchange_capture_mode()
        try:
            return call(*arguments)
        finally:
            try:
                self.exchange_capture_mode(mode)
            except BaseException:
                self.exchange_capture_mode(mode)
                raise

    def relaxed(self) -> Guard[None]:
        """A scope in which this thread's calls cannot break another thread's graph capture."""
        saved = None

        def enter() -> None:
            nonlocal saved
            saved = self.exchange_capture_mode()

        return Guard(enter, lambda: saved is None or self.exchange_capture_mode(saved))

    # Device memory

    @abstractmethod
    def malloc(self, nbytes: int) -> int: ...

    @abstractmethod
    def free(self, ptr: int) -> None: ...

    @abstractmethod
    def allocation_size(self, ptr: int) -> int | None:
        """The size of the current context's `malloc` block that starts at `ptr`, if any."""

    @abstractmethod
    def has_pools(self) -> bool: ...

    @abstractmethod
    def create_pool(self, keep: int) -> Pool:
        """A stream-ordered pool that holds on to at most `keep` bytes once they are idle."""

    @abstractmethod
    def release_pool(self, pool: Pool) -> None:
        """Give up a pool. Its memory goes back once a wait has seen its blocks' frees end.

        This cannot break a graph capture, whatever the thread's mode.
        """

    @abstractmethod
    def pool_malloc(self, pool: Pool, nbytes: int, stream: int) -> int: ...

    @abstractmethod
    def pool_free(self, ptr: int, stream: int) -> None: ...

    @abstractmethod
    def pool_idle(self, pool: Pool) -> int: ...

    @abstractmethod
    def trim_pool(self, pool: Pool) -> None: ...

    # Idle blocks

    def can_list_idle(self) -> bool:
        """Whether `listing` may be called."""
        return True

    @abstractmethod
    def listing(
        self, context: ContextInfo, stream: int, pool: Pool, ptr: int, nbytes: int
    ) -> Listing:
        """A listing for a live block of `pool`, to be freed on memotable's own `stream`."""

    @abstractmethod
    def idle_freed_bytes(self, device: int) -> int:
        """The size of all the listed blocks that have ever been freed for other allocators."""

    # Copies and pinning

    @abstractmethod
    def copy_to_device(self, dst: int, src: int, nbytes: int, stream: int) -> None:
        """Queue an upload. Pageable memory is read at once, and pinned memory in stream order."""

    @abstractmethod
    def copy_to_host(self, dst: int, src: int, nbytes: int, stream: int) -> None: ...

    @abstractmethod
    def copy_on_device(self, dst: int, src: int, nbytes: int, stream: int) -> None: ...

    @abstractmethod
    def can_gather(self) -> bool:
        """Whether the kernel can be loaded. A first call may wait for running kernels."""

    @abstractmethod
    def gather(self, dst: int, src: int, job: Gather, stream: int) -> None:
        """Queue a strided copy to a dense array. `src` is the address of the first word.

        This raises OutOfMemoryError if the device has no room for the kernel.
        """

    @abstractmethod
    def can_fingerprint(self) -> bool:
        """As `can_gather`, but for the current context alone."""

    @abstractmethod
    def fingerprint(self, results: int, src: int, nbytes: int, stream: int) -> None:
        """Queue the fingerprint of each cell of a range. `results` comes from `host_alloc`."""

    @abstractmethod
    def host_alloc(self, nbytes: int) -> int:
        """Pinned host memory that kernels can write. It goes only with the current context."""

    @abstractmethod
    def pin(self, span: Span, read_only: bool) -> None:
        """Pin for all contexts, until `unpin` or the death of the current one.

        The driver refuses a range that overlaps a pin, and a read-only mapping without `read_only`.
        """

    @abstractmethod
    def unpin(self, start: int) -> None: ...

    @abstractmethod
    def pinned_span(self, address: int) -> Span | None:
        """The pinned range that holds `address`, whoever pinned it.

        Managed memory counts as one: the driver reads it in stream order, and devices write to it.
        """

    @abstractmethod
    def find_pinned(self, runs: Array) -> int | None:
        """The address of some pinned memory in these rows of page addresses, if there is any."""

    def start_pin_search(self, pages: Span) -> Callable[[], int | None]:
        """As `find_pinned`, in the background if it can be. The result waits for the answer."""
        return lambda: self.find_pinned(np.array([pages]))

    # Streams and events

    @abstractmethod
    def create_stream(self) -> int:
        """A non-blocking stream that goes only with its context."""

    @abstractmethod
    def stream_id(self, stream: int) -> int: ...

    @abstractmethod
    def stream_context(self, stream: int) -> int: ...

    @abstractmethod
    def is_capturing(self, stream: int) -> bool:
        """Whether work queued on `stream` would join a graph capture, or break one."""

    @abstractmethod
    def is_idle(self, stream: int) -> bool: ...

    @abstractmethod
    def synchronize_stream(self, stream: int) -> None: ...

    @abstractmethod
    def create_event(self) -> Event:
        """An event, which is destroyed some time after it is dropped."""

    @abstractmethod
    def record(self, event: Event, stream: int) -> None: ...

    @abstractmethod
    def record_unless_capturing(self, event: Event, stream: int) -> bool:
        """Record on a stream on which another thread may start a capture at any moment.

        Call it in relaxed mode. False means that there was a capture, which is unharmed, and that
        `event` is useless.
        """

    @abstractmethod
    def wait_event(self, stream: int, event: Event) -> None: ...

    @abstractmethod
    def event_done(self, event: Event) -> bool: ...

    @abstractmethod
    def synchronize_event(self, event: Event) -> None: ...

    # The copy engine

    @abstractmethod
    def ring(self, index: int) -> "Ring | None":
        """One of the current context's staging rings, which is made when it is first asked for."""

    @abstractmethod
    def ring_bytes(self) -> int:
        """The size of all living contexts' rings."""

    def failure(self, name: str, result: int) -> Exception:
        """The error for a result code that native code has had from the driver."""
        return BackendError(f"{name} failed with error {result}")

    def engine_failure(self, error: Exception) -> Exception:
        """The error for the engine's `DriverError`, whose message is a result code."""
        return self.failure("a staged copy", int(str(error)))

    def best_effort(self) -> AbstractContextManager[object]:
        """For waits during clean-up: a driver may give up one that it knows can never end."""
        return nullcontext()


_drivers: OrderedWeakSet[Driver] = OrderedWeakSet()


@after_fork
def _reset() -> None:
    for driver in _drivers:
        driver.note_fork()
