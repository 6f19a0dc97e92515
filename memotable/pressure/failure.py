"""Recognizing the error of a full device, whichever library raised it."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from memotable._native import loader
from memotable.errors import OutOfMemoryError
from memotable.libraries.memory import of_all_libraries

_OUR_MESSAGE = r"\((?P<size>\d+) (?P<unit>b)ytes\) on device (?P<device>\d+)"
_DRIVERS_MESSAGE = re.compile(r"CUDA.error:?.out.of.memory|cudaErrorMemoryAllocation", re.I)
# Such words count only if the driver has refused an allocation, as they may be about the host.
_ANY_MESSAGE = re.compile(r"out.?of.?memory|alloc_failed|memoryallocation|failed to allocate", re.I)
_FROM_A_WORKER = re.compile(
    r"RemoteTraceback|ChildFailedError|Process \d+ terminated|in DataLoader worker process"
)
_MAX_CHAINED = 20


class Failure(NamedTuple):
    error: BaseException
    library: str | None  # None for code that allocates straight from the driver.
    device: int | None
    nbytes: int | None


def find_failure(error: BaseException) -> Failure | None:
    """The error or one that led to it. None also for an error that another process has sent."""
    chain = [(each, _text(each)) for each in _chain(error)]
    if isinstance(error, KeyboardInterrupt) or any(_FROM_A_WORKER.search(t) for _, t in chain):
        return None
    refused = None if loader.why_unavailable() else loader.engine().last_failure()
    patterns = {library.name: library.out_of_memory_message for library in of_all_libraries()}
    for each, text in chain:
        if isinstance(each, OutOfMemoryError):
            return _parse(each, "memotable", re.search(_OUR_MESSAGE, text), None)
        for name, pattern in patterns.items():
            if pattern and (found := re.search(pattern, text, re.DOTALL)):
                return _parse(each, name, found, refused)
        if _DRIVERS_MESSAGE.search(text) or (refused and _ANY_MESSAGE.search(text)):
            return _parse(each, None, None, refused)
    return None


def _chain(error: BaseException) -> Iterator[BaseException]:
    pending = [error]
    for _ in range(_MAX_CHAINED):
        if pending:
            yield (error := pending.pop(0))
            pending += error.exceptions if isinstance(error, BaseExceptionGroup) else ()
            earlier = error.__context__ if error.__cause__ is None else error.__cause__
            pending += [] if earlier is None else [earlier]


def _text(error: BaseException) -> str:
    """`str` would run the program's code."""
    return " ".join([type(error).__name__, *(each for each in error.args if type(each) is str)])


def _parse(
    error: BaseException,
    library: str | None,
    found: re.Match[str] | None,
    refused: tuple[int, int] | None,
) -> Failure:
    """Where the message gives no size, it is that of the allocation that was last `refused`."""
    parts = found.groupdict() if found else {}
    device, size, unit = map(parts.get, ("device", "size", "unit"))
    if size and unit:
        nbytes = int(float(size.replace(",", "")) * 1024 ** "BKMGT".index(unit.upper()))
        return Failure(error, library, int(device) if device else None, nbytes)
    ordinal, nbytes = refused or (-1, 0)
    return Failure(error, library, ordinal if ordinal >= 0 else None, nbytes or None)
