"""The `progress=` argument."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import TextIO

from memotable.concurrency.interrupts import ignoring

Progress = Callable[[int, int], object]  # takes the rows done and the rows in all

_BAR_COLUMNS = 30
_REDRAW_PERIOD_S = 0.1  # seconds


class _Bar:
    def __init__(self, terminal: TextIO) -> None:
        self._terminal = terminal
        self._start = time.monotonic()
        self._drawn: float | None = None

    def __call__(self, done: int, total: int) -> None:
        now = time.monotonic()
        if done == total or self._drawn is None or now > self._drawn + _REDRAW_PERIOD_S:
            self._drawn = now
            bar = ("#" * (_BAR_COLUMNS * done // total)).ljust(_BAR_COLUMNS, ".")
            counts = f"{100 * done // total:3}%  {done:,} of {total:,} rows"
            self._write(f"\r[{bar}] {counts}  {now - self._start:.1f} s")

    def close(self) -> None:
        if self._drawn is not None:
            self._write("\n")

    def _write(self, text: str) -> None:
        with ignoring(OSError):  # a terminal that has gone must not end the job
            print(text, end="", file=self._terminal, flush=True)


@contextlib.contextmanager
def reporting(progress: object) -> Iterator[Progress]:
    if callable(progress):
        yield progress
    elif progress is not None and not isinstance(progress, bool):
        raise TypeError(f"progress must be True, False or a callable, not {progress!r}")
    elif progress and sys.stderr is not None and sys.stderr.isatty():
        with contextlib.closing(_Bar(sys.stderr)) as bar:
            yield bar
    else:
        yield lambda done, total: None
