"""Helpers for the tests of change detection and array handling."""

import numpy as np
from support import KiB, MiB, same

from memotable.host.memory import aligned_bytes

# One size for each way of checking: one digest, a watch from the second call, a watch at once.
SIZES = {"small": 4 * KiB, "medium": 600 * KiB, "large": 6 * MiB}


def paged(nbytes, dtype=np.int32):
    """Whole pages of a private mapping that nothing else uses, filled with 0, 1, 2..."""
    x = aligned_bytes(nbytes).view(dtype)
    x[:] = np.arange(x.size)
    return x


def call(table, a, **options):
    """Ask for `a` and check its values. Returns what the call counted as, and the bytes sent."""
    before = table.stats()
    same(table.shared(a, **options), a, options.get("dtype"))
    after = table.stats()
    kinds = {"hit": "hits", "miss": "misses", "refresh": "refreshes"}
    (kind,) = (k for k, name in kinds.items() if getattr(after, name) > getattr(before, name))
    return kind, after.bytes_uploaded - before.bytes_uploaded


HIT = "hit", 0


def settle(table, a, **options):
    """Upload `a` and hit it once, after which it is watched if it ever will be."""
    assert call(table, a, **options)[0] == "miss"
    assert call(table, a, **options) == HIT


def methods(table):
    """How each entry is checked, oldest first."""
    return [entry.monitor.method for entry in table._store.live_entries()]


def reasons(table):
    return [entry.monitor.reason for entry in table._store.live_entries()]
