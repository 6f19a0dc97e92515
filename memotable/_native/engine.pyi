"""The copy engine. It trusts the addresses that it is given, and keeps no memory alive.

A call returns None, having done nothing, if it cannot run now or at all. The caller then takes
another ring, or the plain path. When a call returns or raises, no worker is still at work on it.
Only `Ring.start` leaves work running, and keeps an object alive for it.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar, final

from memotable._native.tuning import Tuning

_T = TypeVar("_T")

# An image is a host array, read in C order and converted into a dense sequence of bytes. It is
# given as (address, shape, strides, host dtype, device dtype), with dtypes like ">f8" or "|V12".
_Image: TypeAlias = tuple[int, tuple[int, ...], tuple[int, ...], str, str]
# Each range is (start, stop, whether to hash it), in bytes of the image.
_Ranges: TypeAlias = Sequence[tuple[int, int, bool]]
# These are the xxh3-128 digests of the hashed ranges, and the flags below that casts raised.
_Result: TypeAlias = tuple[list[bytes], int]

OVERFLOW: int
UNDERFLOW: int
INVALID: int

class DriverError(Exception):
    """A driver function that was given by address failed. The message is its result code."""

@final
class Ring:
    """Pinned memory that serves one copy at a time, and remembers the copies left in flight.

    The operations are cuMemcpyHtoDAsync, cuMemcpyDtoHAsync, cuEventRecord, cuEventQuery,
    cuEventSynchronize, cuStreamSynchronize, cuCtxSetCurrent and cuThreadExchangeStreamCaptureMode.
    Give either their addresses and the handles of the events, or callables with the same arguments
    and any objects as events. A callable reports a failure by raising, the query returns a bool,
    and the last takes no argument and sets the relaxed mode.

    A copy returns None if the ring is in use, if it has copies in flight on a stream with another
    key, or if a hashed range is larger than a quarter of it. A copy that raises has first waited
    for what it queued.
    """

    def __new__(
        cls,
        address: int,
        nbytes: int,
        operations: tuple[int, ...] | tuple[Callable[..., object], ...],
        events: tuple[object, ...],
        /,
    ) -> Ring: ...
    def upload(
        self, image: _Image, ranges: _Ranges, ptr: int, stream: int, key: int, tuning: Tuning, /
    ) -> _Result | None:
        """Queue byte i of the image for `ptr + i`, and return when the host array has been read."""

    def download(
        self,
        image: _Image | None,
        ranges: _Ranges,
        ptr: int,
        stream: int,
        key: int,
        tuning: Tuning,
        /,
    ) -> _Result | None:
        """Fill the image, which must not cast. Without an image, only take the digests."""

    def start(
        self,
        upload: bool,
        job: tuple[_Image, _Ranges, int, int, int, Tuning],
        context: int,
        keep: object,
        /,
    ) -> Task | None:
        """Run `upload(*job)` or `download(*job)` on a new thread, with that context current.

        The task holds `keep`, which must not refer back to it. The result is also None if no thread
        can start, or if the interpreter is exiting.
        """

@final
class Task:
    """A copy in the background. The ring is free again when it ends. Dropping it cancels it."""

    def done(self) -> bool: ...
    def wait(self) -> _Result:
        """Return or raise as the copy did. If a signal handler raises, the copy goes on."""

    def cancel(self) -> None:
        """Stop the copy unless it has ended, and wait for its threads and for what it queued."""

def pooled_ring(index: int, /) -> Ring | None:
    """One of the current CUDA context's rings, which the interposer uses too: see ring_pool.h."""

def pooled_ring_bytes() -> int: ...

RING_COUNT: int

def ring_size(index: int, /) -> int: ...
def ring_index(is_download: bool, nbytes: int, attempt: int, /) -> int:
    """The ring that a copy should try at that attempt."""

def is_refilled(start: int, nbytes: int, /) -> bool:
    """Note an upload, and say if it is of a small buffer that has been refilled: see copies.h."""

def tune(kind: int, nbytes: int, dense: bool, hashed: bool, cores: int, /) -> tuple[int, ...]:
    """The fields of a `Tuning`."""

def digest(image: _Image, ranges: _Ranges, tuning: Tuning, /) -> _Result | None:
    """Hash ranges of host memory."""

def converts(source: str, target: str, /) -> bool:
    """Whether an image may have these dtypes."""

def set_hasher(functions: tuple[int, ...], /) -> None:
    """Give the addresses of XXH3's streaming functions. Until then, calls that hash return None."""

# The interposer: see interposer.h.

def start_interposer(core_limit: int, is_first: bool = False, /) -> str | None:
    """Turn it on and return None, or say why the process is left alone."""

def stop_interposer() -> None: ...
def original(name: str, /) -> int:
    """The address of the driver's own function, or 0 if no wrapper has taken its place."""

def time_small_copies(on: bool, /) -> None: ...
def set_smallest_copy(nbytes: int, /) -> None:
    """Take copies from this size, or from 64 bytes. Other libraries' tests have few large ones."""

def counts_address() -> int:
    """Where the copies that are made under no wrapper are counted: see `Counts` in copies.h."""

def first_counts_as_bytes() -> bytes: ...
def waited_seconds() -> float:
    """How long this thread's copies have waited for their streams' earlier work, in all."""

def count_at(address: int, /) -> None:
    """Count them there from now on. That memory must never be freed."""

def find_pinned(runs: bytes, /) -> int:
    """An address of pinned memory in these pairs of 64-bit page addresses, or 0."""

# The list of idle blocks: see idle.h.

@final
class Listing:
    """A pool's block, with the methods of `memotable.cuda.driver.Listing`.

    The stream is the context's own. The anchor is a pointer that dies with the context, and its
    buffer id. An event is anything of which `int` gives the handle. Dropping this withdraws it.
    """

    def __new__(
        cls,
        ptr: int,
        nbytes: int,
        device: int,
        pool: int,
        context: int,
        stream: int,
        anchor: tuple[int, int],
        /,
    ) -> Listing: ...
    def take(self) -> bool: ...
    def give_back(self, fences: tuple[Any, ...], event: Any, stream: int, /) -> int: ...
    def withdraw(self) -> bool: ...
    def is_freed(self) -> bool: ...

def idle_freed_bytes(device: int, /) -> int:
    """The size of all the blocks that the interposer has ever freed on a device."""

def free_idle(device: int, nbytes: int, /) -> int:
    """Free that many bytes of idle blocks, and return how many more could be."""

def start_pin_search(start: int, stop: int, pool_size: int, /) -> Callable[[], int]:
    """As `find_pinned`, on a worker. The result waits for the answer, on one thread at a time."""

# Memory pressure: see pressure.h, allocations.h and siblings.h.

CALLER_COUNT: int

def set_lookers(
    on_main_thread: Callable[[], object] = ...,
    on_watcher: Callable[[int], object] = ...,
    main_thread: int = ...,
    /,
) -> None:
    """Name the functions that look at free memory. With no arguments, stop looking.

    The first runs between two of the main thread's bytecodes. The second runs on the *watcher*, a
    thread that starts with the first allocation. It runs ten times a second with 0, and at once
    with the id of another thread whose allocation calls for a look.
    """

def look_soon() -> None:
    """Ask for a look, as an allocation on this thread would."""

def look_on_main_thread() -> None: ...
def bytes_asked() -> tuple[int, int]:
    """All that has ever been allocated from the driver itself, and from stream-ordered pools."""

def look_again_at(driver_bytes: int, pool_bytes: int, stale_seconds: float, /) -> None:
    """Ask for a look when `bytes_asked` reaches one of these, or grows after that long."""

def is_capturing() -> bool:
    """Whether any stream of the process is being captured, as far as the interposer has seen."""

def last_failure() -> tuple[int, int] | None:
    """The device and the size of the last allocation that the driver has refused."""

def active_devices() -> bytes:
    """The numbers of the devices whose primary context exists. This starts nothing."""

def call_on_device(device: int, function: Callable[[], _T], /) -> _T | None:
    """Call it in that primary context, in relaxed capture mode. None if there is none."""

def device_memory(device: int, /) -> tuple[int, int, int]:
    """The current device's free bytes with idle entries, its size, and `allocated_bytes`."""

def list_allocations() -> bytes:
    """Each live `Allocation` of allocations.h."""

def native_stack() -> bytes:
    """This thread's return addresses, as 64-bit words."""

def share_offers(offers: int, count: int, /) -> None:
    """Give the addresses of the run's offers and of their number, or zeros."""

# Wrappers that name an array to the interposer: see wrappers.c.

class _Listener(Protocol):
    def ask(self, source: Any, copy: tuple[int, int, int, int, int], /) -> tuple[Any, ...]:
        """Called inside the library, for its first upload that the engine would make.

        The copy is (host address, size, device address, stream, the stream's id). If the answer
        starts with True, the copy has been queued. An exception waits until the library returns.
        """

    def note(self, copied: tuple[int, int, int, float, float, int], answer: Any, /) -> None:
        """Called after the library, with what was copied in one direction, and that answer.

        That is (direction, outcome, bytes, seconds of copying, seconds of waiting, new bytes).
        """

def call_naming(
    listener: _Listener,
    source: object,
    function: Callable[..., _T],
    arguments: tuple[Any, ...],
    keywords: dict[str, Any],
    makes_result: bool = False,
    /,
) -> _T:
    """Call `function`. With None for a source, the listener is not asked.

    With `makes_result`, its downloads go to memory that it has just allocated.
    """

def wrap_method(kind: type, name: str, listener: _Listener, fills_self: bool, /) -> None:
    """Make a method that is written in C name `self`, or with `fills_self` its first argument."""

def unwrap_methods(listener: _Listener, /) -> None: ...

# Each of these takes an ndarray that owns its memory, and does not check that: see handler.c.

def find_token(array: object, /) -> object | None:
    """The token that is attached to the array."""

def attach_token(array: object, token: object, nbytes: int, /) -> object | None:
    """Keep `token` alive until the array dies or is resized, unless it has one already.

    This returns the array's token, or None if its memory does not come from a NumPy allocator.
    """

def hold_memory(array: object, /) -> object | None:
    """If the array has a token: an object whose life puts off the freeing of its memory."""
