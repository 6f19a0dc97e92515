"""Bringing a range of an entry up to date: which extents to make, and what to send to them.

A new extent is only as large as the gap that it fills, so a slice of a huge array costs a slice.
Only the range that is asked for is read or protected on the host: the rest may lie beyond the end
of a file, or a device may be filling it.
"""

import functools

from memotable.cache import loans
from memotable.cache.admission import reserve
from memotable.cache.entry import Entry, Extent
from memotable.cache.results import copy_part
from memotable.cache.store import Store
from memotable.cache.windows import can_lend, lent_ranges
from memotable.copy.staging import stager
from memotable.cuda.context import Context
from memotable.cuda.driver import Stream
from memotable.detect.monitor import MIN_WATCH_BYTES
from memotable.errors import OutOfMemoryError
from memotable.host import Span, float_errors
from memotable.host.memory import merge, overlap, subtract
from memotable.host.ranges import clip, round_out, total
from memotable.memory import allocator
from memotable.sizes import KiB, MiB

# An entry with this many extents keeps no more small ranges, so the table's limit also bounds the
# host memory that its bookkeeping takes.
_MAX_EXTENTS, _SMALL_RANGE_BYTES = 4096, 64 * KiB
_MAX_PARTS = 8  # A range that lies in more extents than this is worth moving into one.
MIN_PARTIAL_BYTES = 1 * MiB  # Less than this of an array that can never fit is not worth keeping.
# From this size, a new extent is filled on our own stream. The copy then overlaps the caller's
# queued work, and neither the staging buffers nor a read-back wait behind it.
_MIN_OWN_STREAM_BYTES = MIN_WATCH_BYTES


def stream_for(context: Context, nbytes: int, stream: Stream) -> Stream:
    """The stream to fill a new extent on."""
    return context.stream if nbytes >= _MIN_OWN_STREAM_BYTES else stream


def allocate(
    store: Store, extent: Extent, growth: int, stream: Stream, needed: bool, lendable: bool
) -> bool:
    """Charge `growth` bytes for a new extent and allocate it. Return whether there was room.

    A `needed` extent raises OutOfMemoryError instead. A `lendable` one is about to have a window.
    """
    entry, context = extent.entry, extent.entry.context
    entry.owned[extent] = None
    try:
        if reserve(store.lru(context), extent, growth, needed):
            resource, nbytes = store.resource_in(context), extent.stop - extent.start
            if store.gives_way and (giving_way := store.giving_way(context)) is not None:
                extent.allocation = giving_way.allocate(resource, nbytes, stream, needed, lendable)
            else:
                extent.allocation = allocator.allocate(context, resource, nbytes, stream, needed)
            return True
    except OutOfMemoryError:
        if needed:
            entry.release(extent)
            raise
    entry.release(extent)
    return False


class RangeUpdate:
    """One call's update of one range of an entry. The caller holds the entry's lock."""

    __slots__ = ("_entry", "_mode", "_span", "_store", "_stream", "missing", "reused", "sent_bytes")

    def __init__(
        self,
        store: Store,
        entry: Entry,
        span: Span,
        missing: list[Span],
        stream: Stream,
        mode: str,
    ) -> None:
        self._store = store
        self._entry = entry
        self._span = span
        self._stream = stream
        self._mode = mode
        self.missing = missing  # The ranges of `span` that the device does not hold yet.
        self.reused = False  # The bytes are likely to be asked for again, so are worth a watch.
        self.sent_bytes = 0

    def as_window(self, needed: bool) -> Extent | None:
        """Make one extent hold the range at an aligned address, if that wastes little memory."""
        span = self._span
        parts = self._entry.extents.within(span)
        if not parts:
            return (
                self._new_extent_for(span, needed, lendable=True)
                if self._should_cache(span)
                else None
            )
        start, stop, extent = parts[0]
        if (start, stop) == span and can_lend(extent, span):
            if self._patch(extent, span):
                return extent
        elif not self._can_absorb(parts):
            return None
        return self._new_extent_for(span, needed, lendable=True)

    def upload_missing(self, join: bool) -> None:
        """Update as much of the range as there is room for. With `join`, aim for one extent."""
        span, extents = self._span, self._entry.extents
        parts = extents.within(span)
        pieces = len(parts) + len(extents.gaps(span))
        if pieces > (1 if join else _MAX_PARTS):
            joined = span if self._can_absorb(parts) else self._hull(parts) if join else None
            if joined is not None and self._new_extent_for(joined) is not None:
                return
        for start, stop, _ in parts if self.missing else ():
            self._update((start, stop))
        lru, context = self._store.lru(self._entry.context), self._entry.context
        itemsize = self._entry.image.dtype.itemsize
        for gap in extents.gaps(span) if self.missing else ():
            if not lru.could_fit(context, gap[1] - gap[0]):
                if (room := lru.room(context)) < MIN_PARTIAL_BYTES or join:
                    continue
                gap = gap[0], gap[0] + room // itemsize * itemsize
            if self._should_cache(gap):
                self._new_extent_for(gap)

    def _should_cache(self, gap: Span) -> bool:
        return gap[1] - gap[0] >= _SMALL_RANGE_BYTES or len(self._entry.extents) < _MAX_EXTENTS

    def _update(self, span: Span) -> None:
        """Update a range of one extent. That extent is looked up afresh, as a move replaces it."""
        extents = self._entry.extents
        [(_, _, extent)] = extents.overlapping(span)
        if not self._patch(extent, span):
            self._new_extent_for(self._range_to_move(extent, span))
            for rest in [(a, b) for a, b, server in extents.within(span) if server is extent]:
                self._patch(extent, rest)

    def _can_absorb(self, parts: list[tuple[int, int, Extent]]) -> bool:
        """Whether an extent for the range would replace nearly all that serves it now.

        A window needs one extent, and later calls need fewer copies from one. That is worth
        storing up to an eighth of the range twice.
        """
        low, high = self._span
        doubled = total([(a, b) for a, b, e in parts if e.start < low or e.stop > high])
        return 8 * doubled <= high - low

    def _hull(self, parts: list[tuple[int, int, Extent]]) -> Span | None:
        """The range widened to its extents' ends, or None if that more than doubles it."""
        low, high = self._span
        start = min(low, *(extent.start for *_, extent in parts))
        stop = max(high, *(extent.stop for *_, extent in parts))
        # A gap outside the range would have to be read from the host, though nobody asks for it.
        extents = self._entry.extents
        has_gaps = extents.gaps((start, low)) or extents.gaps((high, stop))
        return (start, stop) if stop - start <= 2 * (high - low) and not has_gaps else None

    def _stale(self, span: Span) -> list[Span]:
        return [clip(stale, span) for stale in self.missing if overlap(stale, span)]

    def _range_to_move(self, extent: Extent, span: Span) -> Span:
        """The range that has to move, when `span` of an extent cannot be patched in place.

        Live windows keep their values in the old extent. No more than `span` moves, since one
        small window must not cause a copy of the whole entry.
        """
        stale = self._stale(span)
        lent = [w for w in lent_ranges(extent) if any(overlap(w, part) for part in stale)]
        if not lent:
            return span
        itemsize = self._entry.image.dtype.itemsize
        return clip(round_out((min(lent)[0], max(stop for _, stop in lent)), itemsize), span)

    def _patch(self, extent: Extent, span: Span) -> bool:
        """Send the stale parts of `span` in place. Return False if a user could see the change."""
        if not (stale := self._stale(span)):
            return True
        lent = merge(lent_ranges(extent))
        is_inserted = extent.loan is not None and extent.loan.is_permanent
        if is_inserted or any(overlap(w, part) for w in lent for part in stale):
            return False
        if not extent.allocation.follow_uses(self._stream):
            return False
        loans.prepare_overwrite(extent, stale, self._stream, self._mode)
        self._send(extent, stale, self._stream, fresh=False)
        return True

    def _new_extent_for(
        self, span: Span, needed: bool = False, lendable: bool = False, compact: bool = True
    ) -> Extent | None:
        """Give `span` a new extent. What is valid is copied on the device, and the rest is sent."""
        entry, context = self._entry, self._entry.context
        parts = entry.extents.within(span)
        spans = merge([*self._stale(span), *entry.extents.gaps(span)]) if parts else [span]
        kept = [(*ok, old) for a, b, old in parts for ok in subtract((a, b), spans)]
        replaced = entry.replaced_by(span) if parts else set()
        stream = stream_for(context, 0 if kept else span[1] - span[0], self._stream)
        extent = Extent(entry, span)
        if not self._allocate(extent, replaced, stream, needed, lendable):
            return None
        for start, stop, old in kept:
            copy = old, (start, stop), extent.base + start, stream
            extent.allocation.write(stream, copy_part, *copy)
        try:
            self._check_sources(kept, stream)
        except loans.DeviceWriteError:
            entry.release(extent)
            raise
        entry.install(extent, replaced)
        if spans:
            self._send(extent, spans, stream, fresh=not (parts or self.reused))
        for old in {old for *_, old in parts} - replaced if compact else ():
            self._compact(old)
        return extent

    def _check_sources(self, copied: list[tuple[int, int, Extent]], stream: Stream) -> None:
        for old in {old for *_, old in copied}:
            spans = [(start, stop) for start, stop, source in copied if source is old]
            loans.check_source(old, spans, stream, self._mode)

    def _compact(self, extent: Extent) -> None:
        """Move the rest out of an extent of which newer ones have taken over more than half.

        Otherwise the bytes that serve no range would pile up.
        """
        served = self._entry.served_by(extent)
        for span in served if 2 * total(served) < extent.nbytes else ():
            if self._entry.extents.within(span) == [(*span, extent)]:  # It may have been evicted.
                self._new_extent_for(span, compact=False)

    def _allocate(
        self, extent: Extent, replaced: set[Extent], stream: Stream, needed: bool, lendable: bool
    ) -> bool:
        growth = extent.growth_over(replaced)
        # The entry's other extents may give way to this one.
        self._entry.set_busy((min(self._span[0], extent.start), max(self._span[1], extent.stop)))
        try:
            return allocate(self._store, extent, growth, stream, needed, lendable)
        finally:
            self._entry.set_busy()

    def _send(self, extent: Extent, spans: list[Span], stream: Stream, fresh: bool) -> None:
        entry, context = self._entry, self._entry.context
        plan = entry.monitor.begin_upload(spans, self._mode, fresh, stream is context.stream)
        send, errors = stager.send, set[str]()
        if not entry.image.plain:
            send = functools.partial(float_errors.collect, errors, send)
        digests = extent.allocation.write(stream, send, context, plan, extent.base, stream)
        if errors:
            entry.float_errors |= errors
            float_errors.report(errors)
        entry.monitor.commit(plan, digests)
        self.sent_bytes += total(spans)
        done = spans[0][0], spans[-1][1]
        self.missing = [rest for span in self.missing for rest in subtract(span, [done])]
