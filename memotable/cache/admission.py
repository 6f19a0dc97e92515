"""Whether a new extent gets room under the table's limit, and what is evicted to make that."""

import time

from memotable.cache.entry import Entry, Extent
from memotable.cache.lru import UNBOUNDED, DeviceLRU
from memotable.concurrency.locks import Rank, is_held_here, may_wait_for
from memotable.concurrency.reaper import reaper
from memotable.cuda.context import Context
from memotable.errors import OutOfMemoryError
from memotable.libraries import native_code
from memotable.memory import reclaim_stages
from memotable.sizes import MiB, format_size

# cuMemGetInfo takes as long as a small copy, so it is asked only after this many bytes.
_BYTES_PER_MEM_INFO = 16 * MiB
_ENTRY_TIMEOUT_S = 5.0  # The longest wait for another thread to finish with an entry.
_MAX_TRIES = 64  # Other threads can take the room that one try has made.


class ContendedError(OutOfMemoryError):
    """Two threads would wait for each other's room. The caller must unlock its entry and retry."""


def reserve(lru: DeviceLRU, extent: Extent, nbytes: int, needed: bool) -> bool:
    """Charge `nbytes` for a new extent, evicting if need be, and return whether there was room.

    The call cannot be answered without a `needed` extent, so that raises OutOfMemoryError instead.
    """
    context = extent.entry.context
    cap = lru.cap(context) if lru.table.caps else UNBOUNDED
    warm = nbytes <= lru.room_under(cap) or lru.may_displace(extent)
    if not (warm or needed):
        lru.remember_ghost(extent, time.monotonic())
        return False
    if needed and lru.nbytes + nbytes > cap and lru.shrink(cap - nbytes):
        reaper.drain()
    limit = UNBOUNDED if needed else cap  # A cap evicts, but never makes a call fail.
    if lru.limit is not None:
        limit = min(limit, lru.capacity())
    elif nbytes > limit or not _leave_room(lru, context, nbytes, needed):
        return False
    if lru.claim(extent, nbytes, limit, warm):
        return True
    collected = False
    for _ in range(_MAX_TRIES if nbytes <= limit else 0):
        if lru.in_use_bytes() + nbytes <= limit:  # Otherwise evicting would be in vain.
            lru.shrink(limit - nbytes)
        elif not needed:
            return False
        elif not collected:
            collected = True
            reclaim_stages.collect()
            context.backend.sweep()
        elif _await_others(lru, extent.entry):
            collected = False
        # No other thread's work explains the lack of room.
        elif lru.in_use_bytes() + nbytes > limit:
            break
        if lru.claim(extent, nbytes, limit, warm):
            reaper.drain()  # What was evicted should be free before more is taken.
            return True
    if not needed:
        return False
    cause = f"the table's limit is {format_size(limit)}, and it holds {format_size(lru.nbytes)}"
    raise reclaim_stages.out_of_memory(context, nbytes, cause)


def _await_others(lru: DeviceLRU, own: Entry) -> bool:
    """Wait for the entries that other threads are working on. They may be idle afterwards."""
    entries = lru.recent_entries() - {own}
    try:
        lru.waiting.add(own)
        return _await_each(lru, entries, own)
    finally:
        lru.waiting.discard(own)


def _await_each(lru: DeviceLRU, entries: set[Entry], own: Entry) -> bool:
    """Wait for a busy entry. This loop must stay out of the caller's `try`."""
    return may_wait_for(Rank.ENTRY) and any(_await(lru, entry, own) for entry in entries)


def _await(lru: DeviceLRU, entry: Entry, own: Entry) -> bool:
    if entry.busy_range is None or is_held_here(entry.lock):
        return False
    if entry in lru.waiting and own.nbytes:
        raise ContendedError("another thread is waiting for room too")
    return entry.wait_until_unlocked(_ENTRY_TIMEOUT_S)


def _leave_room(lru: DeviceLRU, context: Context, nbytes: int, needed: bool) -> bool:
    """Make room in a table with no limit, and return whether the new extent may be kept.

    Idle extents get half the device at most, and leave a tenth of it free.
    """
    device, half = lru.device, lru.device.total // 2
    if nbytes > half and not needed:
        return False
    if nbytes > device.total:  # Evicting would be in vain.
        return True
    if device.entry_bytes + nbytes > half:
        lrus = _unlimited_lrus(lru)
        excess = sum(cache.idle_bytes() for cache in lrus) + nbytes - half
        if reclaim_stages.evict(lrus, excess):
            reaper.drain()
    device.unchecked_bytes += nbytes
    if device.unchecked_bytes < min(_BYTES_PER_MEM_INFO, device.total // 1024):
        return True
    if (missing := shortfall(lru, context, nbytes)) > 0:
        reclaim_stages.trim(context)  # As in the reclaim stages, pools go before extents.
        if needed or not native_code.has_peers(device.ordinal):
            reclaim_stages.trim_foreign(context)
        if reclaim_stages.evict(_unlimited_lrus(lru), shortfall(lru, context, nbytes)):
            reaper.drain()
            reclaim_stages.trim(context)
            missing = shortfall(lru, context, nbytes)
    if missing <= 0:
        device.unchecked_bytes = 0
    return missing <= 0 or needed


def _unlimited_lrus(lru: DeviceLRU) -> list[DeviceLRU]:
    """The device's tables that have no limit. The others yield only to a failed allocation."""
    return [c for c in lru.device.caches if isinstance(c, DeviceLRU) and c.limit is None]


def shortfall(lru: DeviceLRU, context: Context, nbytes: int) -> int:
    """How much of the device's last tenth a new extent would take."""
    device = lru.device
    missing = device.total // 10 + nbytes - device.note_free(context.driver.mem_info()[0])
    # Idle pool memory and pending frees count as free, since other libraries can soon take them.
    if missing > 0:
        missing -= device.pool.idle_bytes if device.pool is not None else 0
        missing -= sum(block.nbytes for block in list(device.pending))
    return missing
