"""Choosing among a context's pinned rings.

A ring serves one copy at a time, and one stream until its copies have ended. An upload returns
before they end, and the next one must never wait for another stream's work.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from memotable._native import loader
from memotable.cuda.driver import Driver

if TYPE_CHECKING:
    from memotable._native.engine import Ring


def candidates(driver: Driver, nbytes: int, is_download: bool = False) -> Iterator["Ring"]:
    """The current context's rings, in the order in which a copy should try them."""
    engine = loader.engine()
    for attempt in range(engine.RING_COUNT):
        if (ring := driver.ring(engine.ring_index(is_download, nbytes, attempt))) is not None:
            yield ring
