"""A table's statistics, and the call sites whose uploads are never hit."""

import dataclasses
import os
import sys
from types import CodeType
from typing import TypeAlias

from memotable.cache.counters import Counters

Site: TypeAlias = tuple[CodeType, int] | None

NEW_ARRAY, REWRITTEN, EVICTED = "a new array each time", "rewritten", "evicted"
NEW_OR_REWRITTEN = "new or rewritten"  # The hook keeps no reference by which to tell which.
_MAX_SITES = 1024
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_CUPY_CREATION = os.path.join("cupy", "_creation", "from_data.py")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stats:
    """A snapshot of a table's counters, from `MemoTable.stats`.

    A call is a hit, a miss or a refresh, and never two of them. A `lookup` counts only if it hits.

    Attributes:
        hits: Calls that uploaded nothing.
        misses: Calls that uploaded bytes that the device lacked.
        refreshes: Calls that found that the host array had changed.
        evictions: Idle entries, or parts of them, that were dropped for room.
        entries: The number of entries now.
        device_bytes: The entries' bytes, without private copies or arrays whose entry has gone.
        idle_bytes: The part of `device_bytes` that is not in use, and so can be evicted.
        peak_bytes: The highest that `device_bytes` has been. Over several devices, the peaks' sum.
        bytes_uploaded: Bytes sent to the device.
        bytes_downloaded: Bytes that the copy engine downloaded for a library that `install` hooked.
        bytes_saved: Bytes that were asked for but did not have to be sent.
        bytes_hashed: Bytes digested to check for changes.
    """

    hits: int = 0
    misses: int = 0
    refreshes: int = 0
    evictions: int = 0
    entries: int = 0
    device_bytes: int = 0
    idle_bytes: int = 0
    peak_bytes: int = 0
    bytes_uploaded: int = 0
    bytes_downloaded: int = 0
    bytes_saved: int = 0
    bytes_hashed: int = 0

    def to_dict(self) -> dict[str, int]:
        """Return all the counters in a new dict, by name."""
        return dataclasses.asdict(self)


def snapshot(counters: Counters, device_bytes: int, idle_bytes: int) -> Stats:
    return Stats(
        hits=counters.hits,
        misses=counters.misses,
        refreshes=counters.refreshes,
        evictions=counters.evictions,
        entries=counters.entries,
        device_bytes=device_bytes,
        idle_bytes=idle_bytes,
        peak_bytes=counters.peak,
        bytes_uploaded=counters.uploaded,
        bytes_downloaded=counters.downloaded,
        bytes_saved=max(counters.saved, 0),
        bytes_hashed=counters.hashed,
    )


def total(parts: list[Stats]) -> Stats:
    return Stats(**{name: sum(getattr(part, name) for part in parts) for name in vars(Stats())})


def call_site(ours: int = 1) -> Site:
    """The innermost line outside memotable and CuPy's asarray. It holds no frame.

    At least `ours` frames, from the caller's outward, are known to be memotable's.
    """
    frame = sys._getframe(ours + 1)
    while frame.f_back is not None and (
        (name := frame.f_code.co_filename).startswith(_PACKAGE) or name.endswith(_CUPY_CREATION)
    ):
        frame = frame.f_back
    return frame.f_code, frame.f_lineno


def format_site(site: Site) -> str | None:
    return None if site is None else f"{site[0].co_filename}:{site[1]}"


class Waste:
    """Uploads that were never followed by a hit: [count, bytes] by site and cause."""

    def __init__(self) -> None:
        self.rows: dict[tuple[Site, str], list[int]] = {}

    def add(self, site: Site, cause: str, nbytes: int) -> None:
        row = self.rows.get((site, cause))
        if row is None:
            if len(self.rows) >= _MAX_SITES:
                for key, _ in sorted(self.rows.items(), key=lambda r: r[1][1])[: _MAX_SITES // 2]:
                    self.rows.pop(key, None)
            row = self.rows[site, cause] = [0, 0]
        row[0] += 1
        row[1] += nbytes

    def retract(self, site: Site, cause: str, nbytes: int) -> None:
        """Undo an `add`, because that upload has been repeated after all."""
        if (row := self.rows.get((site, cause))) is not None:
            row[:] = row[0] - 1, max(row[1] - nbytes, 0)
            if not row[0]:
                del self.rows[site, cause]
