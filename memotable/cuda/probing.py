"""Looking for pinned memory without the C extension, where asking about each page is too slow."""

import numpy as np

from memotable.host import Array
from memotable.host.memory import PAGE
from memotable.host.ranges import total
from memotable.sizes import KiB

_MAX_RUNS, _MAX_POINTS, _MIN_STEP_BYTES = 64, 1024, 64 * KiB


def probe_points(runs: Array) -> set[int]:
    """A bounded sample of addresses in the longest runs.

    A pin may begin and end in the middle of a page, so both ends of the outer pages are tried.
    """
    if len(runs) > _MAX_RUNS:
        runs = runs[np.argpartition(runs[:, 0] - runs[:, 1], _MAX_RUNS)[:_MAX_RUNS]]
    longest, points = runs.tolist(), set[int]()
    step = max(_MIN_STEP_BYTES, total(longest) // _MAX_POINTS)
    for low, high in longest:
        points.update((low, high - PAGE, high - 1), range(low + PAGE - 1, high, step))
    return points
