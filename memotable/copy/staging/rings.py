"""Choosing among a context's pinned rings.

A ring serves one copy at a time, and one stream until its copies have ended.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from memotable.cuda.driver import RING_SIZES, Driver

if TYPE_CHECKING:
    from memotable._native.engine import Ring

SMALL, LARGE = RING_SIZES[0], RING_SIZES[-1]


def candidates(driver: Driver, nbytes: int) -> Iterator["Ring"]:
    """The current context's rings, in the order in which a copy of that size should try them."""
    first = 0 if nbytes <= SMALL else RING_SIZES.index(LARGE)
    for attempt in range(len(RING_SIZES)):
        if (ring := driver.ring((first + attempt) % len(RING_SIZES))) is not None:
            yield ring
