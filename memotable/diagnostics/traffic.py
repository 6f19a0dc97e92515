"""The process's record of the copies that the hook has seen, by the line that asked for them.

It is kept without a table, since a program that has no large copy never makes one.
"""

import ctypes
import enum
import os
import sys
import time
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, Literal, TypeAlias, TypedDict, TypeVar

from memotable._native import loader
from memotable.concurrency.fork import after_fork
from memotable.libraries.catalog import LIBRARIES

T = TypeVar("T")
Direction: TypeAlias = Literal["upload", "download"]
_Heading: TypeAlias = tuple[str | None, str | None, str, Direction]  # A row's first four fields.
_Origin: TypeAlias = Literal["hooked", "installed", "program"]

WHOLE_PROCESS = "the whole process"  # This is a key of `Traffic.left_alone`.
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep  # `sysconfig` is not safe on threads.
_MAX_LINES = 4096
_HOOKED = {"memotable", *LIBRARIES, *(x.distribution.replace("-", "_") for x in LIBRARIES.values())}
_INDEX_ON_DEVICE = (
    "If these are shuffled batches, such as x[indices], upload x once and index it on the device."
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

    def __init__(self, *_: object) -> None:
        self.position = len(type(self).__members__)


# These explain why an upload did not hit, but give no cause to think that it could be faster.
NOTHING_TO_GAIN = {
    each.value[0]
    for each in (Reason.FIRST, Reason.UNNAMED, Reason.OVERLAPPED, Reason.PINNED, Reason.CAPTURED)
}


# These are in the order of `Direction` and `Outcome` in _native/copies.h.
DIRECTIONS: tuple[Direction, Direction] = "upload", "download"
OUTCOMES = (
    *(None, None, Reason.SMALL, Reason.REFILLED),
    *(Reason.PINNED, Reason.CAPTURED, Reason.NOT_LINEAR, Reason.UNAVAILABLE),
)
_UNTIMED = len(OUTCOMES)  # One more outcome is for the small copies that were only counted.
# The interposer counts here the copies that are made under no wrapper, by direction and outcome.
# Each cell has the fields of `Count` in _native/copies.h.
DriverCounts: Any = ctypes.c_uint64 * 5 * (len(OUTCOMES) + 1) * len(DIRECTIONS)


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
    seconds: float  # The calling thread spent these in all. The next three are their parts.
    seconds_copying: float
    seconds_waited: float  # For the stream's earlier work.
    seconds_starting: float  # CUDA, or the table.
    bytes_taken: int  # The engine or the table served these, and not the driver or the library.
    seconds_taken: float  # This is their part of `seconds_copying`.
    bytes_new: int  # Stock would have put this part of them in new host memory.
    reason: str | None  # This explains most of the bytes that were not saved.
    remedy: str | None


SUMMED = [name for name, kind in Row.__annotations__.items() if kind in (int, float)]


class SiteTotals(ctypes.Structure):
    """The totals of one call site and direction, as in `Row`. A worker's lie in shared memory.

    No thread switch can split an update of them.
    """

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("process", "calls", "hits", "nbytes", "largest")),
        *((name, ctypes.c_int64) for name in ("bytes_spared", "bytes_taken", "bytes_new")),
        *((name, ctypes.c_double) for name in ("seconds_copying", "seconds_taken")),
        *((name, ctypes.c_double) for name in ("seconds_waited", "seconds_starting")),
        ("reasons", ctypes.c_int64 * len(Reason)),  # The bytes that each explains.
    )

    largest: int

    @property
    def seconds(self) -> float:
        return float(self.seconds_copying + self.seconds_waited + self.seconds_starting)

    def add(
        self,
        nbytes: int,
        seconds: float,
        saved: int,
        reason: Reason | None,
        is_taken: bool = False,
        waited: float = 0,
        new_bytes: int = 0,
    ) -> None:
        if traffic.seconds_starting:
            starting, traffic.seconds_starting = min(traffic.seconds_starting, seconds), 0
            self.seconds_starting += starting
            seconds -= starting
        self.calls += 1
        self.nbytes += nbytes
        self.seconds_copying += seconds
        if nbytes > self.largest:
            self.largest = nbytes
        if saved:
            self.hits += saved == nbytes
            self.bytes_spared += saved
        if waited:
            self.seconds_waited += waited
        if is_taken:
            self.bytes_taken += nbytes
            self.seconds_taken += seconds
            self.bytes_new += new_bytes
        if reason is not None:
            self.reasons[reason.position] += nbytes - saved


class Traffic:
    def __init__(self) -> None:
        self.profiling = False  # While this is set, small copies are recorded too.
        # The copy that is under way has spent these on starting CUDA or the table.
        self.seconds_starting = 0.0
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
            native.time_small_copies(on)

    def time_start(self, start: Callable[[], T]) -> T:
        """Return `start()`, whose time must not be taken for that of the copy that needs it."""
        began = time.perf_counter()
        result = start()
        self.seconds_starting += time.perf_counter() - began
        return result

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
    """The pageable copies that have been timed in some `DriverCounts`.

    Pinned ones are left out, since CuPy and JAX make them for calls that have rows of their own.
    """
    rows = []
    for direction, cells in zip(DIRECTIONS, counts, strict=True):
        totals = SiteTotals()
        for reason, (calls, nbytes, copied_ns, waited_ns, new) in zip(
            OUTCOMES, cells, strict=False
        ):
            if calls and reason is not Reason.PINNED:
                why = reason or (Reason.UNNAMED if direction == "upload" else None)
                totals.add(nbytes, copied_ns / 1e9, 0, why, not reason, waited_ns / 1e9, new)
                totals.calls += calls - 1
        rows += [make_row(None, None, "other", direction, [totals])] if totals.calls else []
    return rows


def pinned_bytes(counts: Any) -> int:
    """The size of the timed copies in some `DriverCounts` whose host memory was not pageable."""
    return sum(cells[OUTCOMES.index(Reason.PINNED)][1] for cells in counts)


def untimed_copies(counts: Any) -> tuple[int, int]:
    """The number and the size of the small copies that some `DriverCounts` have only counted."""
    (up, bytes_up, *_), (down, bytes_down, *_) = (cells[_UNTIMED] for cells in counts)
    return up + down, bytes_up + bytes_down


def _slowest_first(row: Row) -> float:
    return -row["seconds_copying"]


def make_row(
    place: str | None,
    caller: str | None,
    library: str,
    direction: Direction,
    parts: list[SiteTotals],
) -> Row:
    sums: Any = {name: sum(getattr(part, name) for part in parts) for name in SUMMED}
    # The gaps of a strided view count against this when they are sent.
    sums["bytes_spared"] = max(sums["bytes_spared"], 0)
    reasons = {each: sum(part.reasons[each.position] for part in parts) for each in Reason}
    # A loop's batches have one size. Other arrays that reuse an address, such as the weights of a
    # model that is being loaded, are just new.
    if 4 * sums["nbytes"] < 3 * sums["calls"] * max(part.largest for part in parts):
        reasons[Reason.FIRST] += reasons.pop(Reason.NEW)
    commonest = max(reasons, key=reasons.__getitem__)
    reason, remedy = commonest.value if reasons[commonest] else (None, None)
    heading = {"line": place, "caller": caller, "library": library, "direction": direction}
    row: Row = heading | sums | {"reason": reason, "remedy": remedy}
    return row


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
