"""The process's record of the copies that the hook has seen, by the line that asked for them.

It is kept without a table, since a program that has no large copy never makes one.
"""

import ctypes
import enum
import os
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, Literal, TypeAlias, TypedDict

from memotable._native import loader
from memotable.concurrency.fork import after_fork
from memotable.libraries.catalog import LIBRARIES
from memotable.sizes import MiB

Direction: TypeAlias = Literal["upload", "download"]
_Heading: TypeAlias = tuple[str | None, str | None, str, Direction]  # A row's first four fields.
_Origin: TypeAlias = Literal["hooked", "installed", "program"]

WHOLE_PROCESS = "the whole process"  # This is a key of `Traffic.left_alone`.
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep  # `sysconfig` is not safe on threads.
_MAX_LINES = 4096
_HOOKED = {"memotable", *LIBRARIES, *(x.distribution.replace("-", "_") for x in LIBRARIES.values())}
_HELD_UP = 3e-3  # A copy, or each MiB of one, takes a tenth of these seconds unless it must wait.
_INDEX_ON_DEVICE = (
    "If these are shuffled batches, such as x[indices], upload x once and index it on the device."
)
_LOOK_ELSEWHERE = (
    "Look elsewhere: most of this time probably went to starting CUDA, or to earlier kernels."
)

_origins: dict[str, _Origin] = {}  # By file name.


class Reason(enum.Enum):
    """Why an upload was not cached, or a copy was left to its library, and the remedy."""

    SMALL = "too small to gain", "Join the copies, or keep the data on the device."
    FIRST = "the first uploads of an array", None
    NEW = "a new or rewritten array each time", _INDEX_ON_DEVICE
    REFILLED = "a small buffer that is refilled, which one thread copies fastest", _INDEX_ON_DEVICE
    TEMPORARY = (
        "converted or gathered on the host first",
        "Upload the array as it is, and convert it on the device.",
    )
    UNNAMED = "made where no plain array is named, so it cannot hit", None
    CHANGED = "changed between uploads", "Make the change on the device."
    NO_ROOM = "no room on the device", "Raise the limit, or free some device memory."
    HASHING = (
        "checking it would cost more than sending it",
        "Allow the write watch: `memotable doctor` says how.",
    )
    MAPPED = (
        "mapped from a file or shared, so checking it would cost more than sending it",
        "Copy it into the process's own memory first.",
    )
    NEVER_PAYS = (
        "its arrays die or change before caching pays",
        "Upload each array once, and keep it on the device.",
    )
    NEW_SHAPE = "JAX would compile a program for each new shape", "Pad the arrays to a few shapes."
    OVERLAPPED = "the device was busy, and the library's own copy overlaps its work", None
    PINNED = "pinned or managed memory, which the driver copies at full speed", None
    CAPTURED = "captured into a CUDA graph", None
    NOT_LINEAR = "a 2D, 3D or batched copy, which is left to the driver", None
    UNMATCHED = "a kind of call whose result memotable cannot match", None
    UNAVAILABLE = "memotable could not make the copy", "Run `memotable doctor`."


# These are in the order of `Direction` and `Outcome` in _native/copies.h.
DIRECTIONS: tuple[Direction, Direction] = "upload", "download"
OUTCOMES = (
    *(None, None, Reason.SMALL, Reason.REFILLED),
    *(Reason.PINNED, Reason.CAPTURED, Reason.NOT_LINEAR, Reason.UNAVAILABLE),
)
# The interposer counts here the copies that are made under no wrapper, by direction and outcome.
# Each cell has calls, bytes and nanoseconds.
DriverCounts: Any = ctypes.c_uint64 * 3 * len(OUTCOMES) * len(DIRECTIONS)


class Row(TypedDict):
    """A `SiteTotals` as plain data. The report's JSON has these keys."""

    line: str | None  # The innermost one outside the array libraries, as "file:number".
    caller: str | None  # The program's own line, if `line` is in an installed package.
    library: str
    direction: Direction
    calls: int
    hits: int
    nbytes: int  # These were asked for, whether or not they were sent.
    bytes_spared: int
    seconds: float  # The calling thread spent these, waits for its stream included.
    reason: str | None  # This explains most of the bytes that were not saved.
    remedy: str | None


class SiteTotals:
    """The totals of one line and direction. No thread switch can split an update of them."""

    __slots__ = ("calls", "hits", "nbytes", "reasons", "saved", "seconds")

    def __init__(self) -> None:
        self.calls = self.hits = self.nbytes = self.saved = 0
        self.seconds = 0.0
        self.reasons: dict[Reason, int] = {}

    def add(self, nbytes: int, seconds: float, saved: int, reason: Reason | None) -> None:
        self.calls += 1
        self.hits += saved == nbytes
        self.nbytes += nbytes
        self.saved += saved
        self.seconds += seconds
        if reason is not None:
            self.reasons[reason] = self.reasons.get(reason, 0) + nbytes - saved


class Traffic:
    def __init__(self) -> None:
        self.profiling = False  # While this is set, small copies are recorded too.
        self._kept: list[object] = []  # Another thread may still be counting in any of these.
        # What the hook has left alone altogether, and why, by the library's name.
        self.left_alone: dict[str, str] = {}
        # Each key has the ids of code objects, which its value keeps alive.
        self._lines: dict[tuple[object, ...], tuple[_Heading, SiteTotals, list[CodeType]]] = {}
        # This takes a heading. A worker's lines also write to shared memory.
        self.new_site: Callable[[str | None, str | None, str, Direction], SiteTotals] = lambda *_: (
            SiteTotals()
        )

    def set_profiling(self, on: bool) -> None:
        self.profiling = on
        if (native := loader.extension()) is not None:
            native.count_small_copies(on)

    def driver_counts(self) -> Any:
        native = loader.extension()
        return DriverCounts.from_address(native.counts_address()) if native else DriverCounts()

    def count_in(self, counts: Any) -> None:
        """Have the interposer use these `DriverCounts` from now on."""
        if (native := loader.extension()) is not None:
            self._kept.append(counts)
            native.count_at(ctypes.addressof(counts))

    def call_site(self, library: str, direction: Direction) -> SiteTotals:
        """The totals for the line that this thread is running."""
        inner, caller = _frames()
        # These are far quicker to make and to hash than line numbers or code objects.
        first = inner and (id(inner.f_code), inner.f_lasti)
        key = first, caller and (id(caller.f_code), caller.f_lasti), library, direction
        if (found := self._lines.get(key)) is None:
            if len(self._lines) >= _MAX_LINES:  # Generated code can have any number of lines.
                inner, caller, key = None, None, (None, None, library, direction)
            heading = _format(inner), _format(caller), library, direction
            codes = [frame.f_code for frame in (inner, caller) if frame]
            found = self._lines.get(key) or self._lines.setdefault(
                key, (heading, self.new_site(*heading), codes)
            )
        return found[1]

    def rows(self) -> list[Row]:
        """One for each line and direction, the slowest first."""
        lines: dict[_Heading, list[SiteTotals]] = {}
        for heading, line, _ in self._lines.copy().values():
            if line.calls:
                lines.setdefault(heading, []).append(line)
        rows = [make_row(*key, each) for key, each in lines.items()]
        return sorted([*rows, *driver_rows(self.driver_counts())], key=_slowest_first)

    def clear(self) -> None:
        self._lines.clear()
        self.count_in(DriverCounts())


def driver_rows(counts: Any) -> list[Row]:
    """The large pageable copies in some `DriverCounts`.

    Pinned ones are left out, since CuPy and JAX make them for calls that have rows of their own.
    """
    rows = []
    for direction, cells in zip(DIRECTIONS, counts, strict=True):
        line = SiteTotals()
        for reason, (calls, nbytes, nanoseconds) in zip(OUTCOMES, cells, strict=True):
            if calls and reason not in (Reason.SMALL, Reason.PINNED):
                why = reason or (Reason.UNNAMED if direction == "upload" else None)
                line.add(nbytes, nanoseconds / 1e9, 0, why)
                line.calls += calls - 1
        rows += [make_row(None, None, "other", direction, [line])] if line.calls else []
    return rows


def pinned_bytes(counts: Any) -> int:
    """The size of the large copies in some `DriverCounts` whose host memory was not pageable."""
    return sum(cells[OUTCOMES.index(Reason.PINNED)][1] for cells in counts)


def _slowest_first(row: Row) -> float:
    return -row["seconds"]


def make_row(
    place: str | None,
    caller: str | None,
    library: str,
    direction: Direction,
    lines: list[SiteTotals],
) -> Row:
    reasons = {each: sum(line.reasons.get(each, 0) for line in lines) for each in Reason}
    commonest = max(reasons, key=reasons.__getitem__)
    calls = sum(line.calls for line in lines)
    nbytes, seconds = sum(line.nbytes for line in lines), sum(line.seconds for line in lines)
    # An array's first upload looks new. If as much was cached afterwards, it was not.
    is_first = calls == 1 or 2 * reasons[Reason.FIRST] >= reasons[Reason.NEW]
    shown = Reason.FIRST if commonest is Reason.NEW and is_first else commonest
    reason, remedy = shown.value if reasons[commonest] else (None, None)
    if reason and seconds > max(calls, nbytes / MiB) * _HELD_UP:
        remedy = _LOOK_ELSEWHERE
    return Row(
        line=place,
        caller=caller,
        library=library,
        direction=direction,
        calls=calls,
        hits=sum(line.hits for line in lines),
        nbytes=nbytes,
        bytes_spared=max(
            sum(line.saved for line in lines), 0
        ),  # Gaps that were sent count against it.
        seconds=seconds,
        reason=reason,
        remedy=remedy,
    )


def _frames() -> tuple[FrameType | None, FrameType | None]:
    """The innermost frame outside the array libraries, and the program's own, if that is another.

    Inside a model the stack has dozens of frames, so each costs only one look-up.
    """
    frame: FrameType | None = sys._getframe(2)
    inner = None
    while frame is not None:
        origin = _origins.get(frame.f_code.co_filename) or _origin_of(frame)
        if origin == "program":
            return (frame, None) if inner is None else (inner, frame)
        if inner is None and origin == "installed":
            inner = frame
        frame = frame.f_back
    return inner, None


def _origin_of(frame: FrameType) -> _Origin:
    filename, package = frame.f_code.co_filename, frame.f_globals.get("__package__")
    origin: _Origin = "program"
    if type(package) is str and package.partition(".")[0] in _HOOKED:
        origin = "hooked"
    elif filename.startswith(("<frozen", _STANDARD_LIBRARY)) or any(
        part in filename for part in ("site-packages", "dist-packages")
    ):
        origin = "installed"
    # Code from any package can have a name such as "<string>".
    if len(_origins) < _MAX_LINES and not filename.startswith("<"):
        _origins[filename] = origin
    return origin


def _format(frame: FrameType | None) -> str | None:
    return frame and f"{frame.f_code.co_filename}:{frame.f_lineno}"


traffic = Traffic()
after_fork(traffic.clear)
