"""Whether a sparse view, such as a column, is sent packed or served from the owner's own bytes.

One column is cheapest to send packed, as an entry of its own. Many columns of one array are
cheaper to serve from one entry of the whole array. So the whole range is cached once packed views
have sent about a quarter of it.
"""

import math

from memotable.cache.entry import Entry
from memotable.cache.owners import OwnerRef
from memotable.cache.routes import Route
from memotable.cache.store import Store
from memotable.host.layout import Layout
from memotable.host.ranges import total
from memotable.sizes import KiB, MiB

_RANGE_BYTES_PER_PACKED_BYTE = 4
_MIN_MISS_COST_BYTES = 16 * KiB  # Any miss costs at least as much as sending this many bytes.
# Gathering one element from memory takes about as long as hashing this many bytes on all threads.
_HASHED_BYTES_PER_ELEMENT = 1 * KiB
_FREE_HASH_BYTES = 8 * MiB  # A range up to this size is always worth hashing.


def extra_send_bytes(owner_ref: OwnerRef, layout: Layout) -> int:
    """How far a view may exceed `Route.max_send_bytes`, given what packed views have cost."""
    return 0 if layout.cast else _RANGE_BYTES_PER_PACKED_BYTE * owner_ref.packed_cost_bytes


def is_too_costly_to_check(entry: Entry, route: Route, layout: Layout, mode: str) -> bool:
    """Whether hashing all that a very sparse view reaches would cost more than sending the view."""
    nbytes = route.span[1] - route.span[0]
    if route.max_send_bytes == math.inf or nbytes <= _FREE_HASH_BYTES:
        return False
    return nbytes > _HASHED_BYTES_PER_ELEMENT * layout.size and entry.monitor.hashes(mode)


def note_upload(
    store: Store, owner_ref: OwnerRef, entry: Entry, layout: Layout, sent_bytes: int
) -> None:
    """Add a packed upload to the owner's cost, or take an upload of its own bytes off that."""
    if not entry.image.plain:
        if not (layout.dense or layout.cast):
            owner_ref.packed_cost_bytes += max(sent_bytes, _MIN_MISS_COST_BYTES)
    elif owner_ref.packed_cost_bytes:
        if not layout.dense:
            repaid = sent_bytes // _RANGE_BYTES_PER_PACKED_BYTE
            owner_ref.packed_cost_bytes = max(owner_ref.packed_cost_bytes - repaid, 0)
        _drop_packed_entries(store, owner_ref, entry)


def _drop_packed_entries(store: Store, owner_ref: OwnerRef, entry: Entry) -> None:
    """Drop the packed views that `entry` could serve by sending no more than their own size."""
    for other in list(owner_ref.entries.values()):
        image = other.image
        is_packed = not image.plain and image.nbytes and image.source == image.dtype
        absent = total(entry.monitor.valid.gaps(entry.image.offsets(image.bounds)))
        if is_packed and other.context is entry.context and absent <= image.nbytes:
            store.drop(other, "replace")
