"""The one rule for which idle block may serve a request.

`CachingResource` and a pipeline's `BlockPool` both use it. Only the resource needs an event to tell
when a block is idle: a pipeline orders all work on its blocks, and so can lend one that is in use.
"""

from collections.abc import Iterable
from typing import Protocol, TypeVar

# The caller may keep what it is given, and a small array must not tie up a large block.
_MAX_SIZE_RATIO = 2


class _Sized(Protocol):
    nbytes: int


B = TypeVar("B", bound=_Sized)


def best_fits(blocks: Iterable[B], nbytes: int, any_size: bool = False) -> list[B]:
    """The blocks that hold `nbytes` without much waste, smallest first and otherwise in order."""
    fitting = [
        b
        for b in blocks
        if nbytes <= b.nbytes and (any_size or b.nbytes <= nbytes * _MAX_SIZE_RATIO)
    ]
    return sorted(fitting, key=lambda block: block.nbytes)
