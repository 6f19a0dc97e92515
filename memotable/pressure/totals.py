"""What has been done under pressure, for a run's summary."""

import ctypes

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
