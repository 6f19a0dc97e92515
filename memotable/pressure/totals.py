"""What has been done under pressure, for a run's summary."""

import ctypes
from collections.abc import Iterator, Sequence

from memotable.diagnostics.summary import count, duration
from memotable.sizes import format_size

_CYCLE_BYTES = 240


class Totals(ctypes.Structure):
    """What a process has done under pressure. Only collections that helped are counted."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("process", "collections", "collected_bytes")),
        ("trimmed_bytes", ctypes.c_int64),
        ("seconds", ctypes.c_double),
        ("cycle", ctypes.c_char * _CYCLE_BYTES),
    )

    def add_collection(self, nbytes: int, seconds: float, cycle: str | None) -> None:
        self.collections += 1
        self.collected_bytes += nbytes
        self.seconds += seconds
        self.cycle: bytes = self.cycle or (cycle or "").encode()[: _CYCLE_BYTES - 1]


def describe(totals: Sequence[Totals]) -> Iterator[str]:
    """The summary's lines, for all the processes together."""
    if collected := sum(each.collected_bytes for each in totals):
        collections = count(sum(each.collections for each in totals), "collection")
        seconds = duration(sum(each.seconds for each in totals))
        yield (
            f"as the device filled, {collections} freed {format_size(collected)} of garbage "
            f"in {seconds}"
        )
        largest_first = sorted(totals, key=lambda each: -each.collected_bytes)
        if cycle := next(filter(None, (each.cycle for each in largest_first)), b""):
            yield f"break this reference cycle to free it at once: {cycle.decode(errors='ignore')}"
    if trimmed := sum(each.trimmed_bytes for each in totals):
        yield f"{format_size(trimmed)} of idle pools went back to the driver for another library"
