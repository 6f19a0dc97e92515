"""Shared pins on users' memory, because the driver refuses to pin ranges that overlap."""

from collections.abc import Callable, Sequence

from memotable.concurrency.cleanup import leaked, warn_from_cleanup
from memotable.concurrency.locks import (
    Rank,
    is_held_here,
    may_wait_for,
    ranked_lock,
    take,
    wait_for,
)
from memotable.concurrency.reaper import reaper
from memotable.cuda.context import Backend, Context
from memotable.cuda.driver import Driver
from memotable.detect.registry import registry
from memotable.errors import BackendError
from memotable.host import Array, Span
from memotable.host.mappings import backing
from memotable.host.memory import address_range, overlap, subtract
from memotable.libraries.inputs import keep_memory, last_array
from memotable.memory.block import nobody


class _Token:
    """Each reference to a region holds the region's token. Its death queues the unpinning."""


class _Region:
    """One range that we have pinned, or are about to. It is the reaper's task once unused."""

    def __init__(self, pins: "PinRegistry", span: Span, context: Context, owner: object) -> None:
        self.pins = pins
        self.span = span
        self.context = context
        self.owner = owner  # This keeps the memory mapped until it is unpinned.
        self.token: Callable[[], _Token | None] = nobody
        self.pinned = False

    def hold(self) -> _Token:
        token = self.token()
        if token is None:
            token = _Token()
            self.token = reaper.on_death(token, reaper.adopt, self)
        return token

    def advance(self) -> bool:
        return self.pins.unpin_unused([self])

    def abandon(self, error: Exception | None) -> None:
        if error is not None:
            warn_from_cleanup(f"host memory stays pinned: {error!r}")
        else:
            self.advance()


class PinnedRef:
    """Keeps some memory pinned and alive, until it is released or dropped."""

    def __init__(self, pins: "PinRegistry") -> None:
        self._pins = pins
        self._regions: list[_Region] = []
        self._tokens: list[_Token] = []
        self.parts: list[Span] = []  # There is one for each pinned range that the memory is in.

    def add(self, region: _Region) -> None:
        self._regions.append(region)
        self._tokens.append(region.hold())

    def shares_a_pin(self, other: "PinnedRef") -> bool:
        return any(token in other._tokens for token in list(self._tokens))

    def release(self) -> None:
        """Drop the reference. The last one unpins, which waits for all kernels. Safe to repeat."""
        self._tokens = []
        if self._regions:
            self._pins.unpin_unused(self._regions)
            self._regions = []


class PinRegistry:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        # This is held across the driver's calls, so only copies of pinned memory ever take it.
        self._lock = ranked_lock(Rank.PINS)
        self._regions: dict[_Region, None] = {}
        self._unpinning: Sequence[_Region] = ()  # A finalizer must not rely on these.

    @property
    def nbytes(self) -> int:
        live = [r.span for r in list(self._regions) if r.pinned and not r.context.dead]
        return sum(stop - start for start, stop in live)

    def _take_lock(self) -> bool:
        return take(self._lock) or (may_wait_for(Rank.PINS) and wait_for(self._lock))

    def _touching(self, span: Span) -> list[_Region]:
        found = [region for region in list(self._regions) if overlap(span, region.span)]
        return [region for region in found if region.pinned and region.context.check_alive()]

    def _parts(self, span: Span) -> list[Span] | None:
        parts, (start, stop) = [], span
        while start < stop:
            if (pinned := self._driver.pinned_span(start)) is None:
                return None
            parts.append((start, start := min(pinned[1], stop)))
        return parts

    def _share(self, pin: PinnedRef, span: Span) -> bool:
        """Make `pin` cover `span`, if all of that is pinned."""
        if (parts := self._parts(span)) is None:
            return False
        for region in self._touching(span):
            if region in self._unpinning:
                return False
            pin.add(region)
        pin.parts = parts
        return True

    def borrow(self, span: Span) -> PinnedRef | None:
        """A reference to memory that is pinned already, by us or by other code."""
        # Ask before taking the lock, so as not to queue behind another thread that is unpinning.
        is_pageable = span[0] < span[1] and self._driver.pinned_span(span[0]) is None
        if is_pageable or not self._take_lock():
            return None
        try:
            pin = PinnedRef(self)
            return pin if self._share(pin, span) else None
        finally:
            self._lock.release()

    def acquire(self, context: Context, a: Array) -> PinnedRef:
        """Pin `a`, or raise BackendError. Its memory is kept for as long as that lasts."""
        pin = PinnedRef(self)
        try:
            if not self._take_lock():
                raise BackendError("a finalizer cannot wait for another thread that is pinning")
            try:
                with context:
                    if not self._share(pin, address_range(a)):
                        self._pin_array(pin, context, a)
            finally:
                self._lock.release()
        except BaseException:
            pin.release()
            raise
        return pin

    def _pin_array(self, pin: PinnedRef, context: Context, a: Array) -> None:
        # Anyone's copy fails if it spans the edge of a pinned range, so take in the whole owner.
        # A file is the exception, since all of it would have to be read.
        span, base = address_range(a), address_range(last_array(a))
        kind, owner = backing(span), keep_memory(a)
        whole = span if kind and kind.file else (min(span[0], base[0]), max(span[1], base[1]))
        read_only = kind is not None and not kind.writable

        def pin_gaps(wanted: Span) -> None:
            for gap in subtract(wanted, [region.span for region in self._touching(wanted)]):
                self._pin(pin, _Region(self, gap, context, owner), read_only)

        try:
            pin_gaps(whole)
        except BackendError:  # Other code may have pinned one end.
            ends = filter(None, map(self._driver.pinned_span, (span[0], span[1] - 1)))
            for rest in subtract(span, ends):
                pin_gaps(rest)
        if not self._share(pin, span):
            raise BackendError("a part of it is being unpinned")

    def _pin(self, pin: PinnedRef, region: _Region, read_only: bool) -> None:
        """Record a region and then pin it, so that no interrupt can leave a pin with no owner."""
        pin.add(region)
        self._regions[region] = None
        registry.note_pinned(region.span)
        self._driver.pin(region.span, read_only)
        region.pinned = True

    def unpin_unused(self, regions: list[_Region]) -> bool:
        """Unpin the regions that have no references.

        Return False to a finalizer that cannot do so safely. The reaper then tries again.
        """
        if is_held_here(self._lock) or not self._take_lock():
            return False
        try:
            owners = [region.owner for region in regions]  # They must not die under the lock.
            reaper.drop_later(owners)
            self._unpinning = regions
            for region in regions:
                self._unpin_if_unused(region)
        finally:
            self._unpinning = ()
            self._lock.release()
        return True

    def _unpin_if_unused(self, region: _Region) -> None:
        if region not in self._regions or region.token() is not None:
            return
        try:
            if region.pinned and region.context.check_alive():
                with region.context:
                    self._driver.unpin(region.span[0])
                    region.pinned = False
        except BackendError as error:
            leaked.append(region.owner)
            warn_from_cleanup(f"host memory stays allocated, because unlocking it failed: {error}")
        else:
            registry.note_unpinned(region.span)
        region.pinned, region.owner, region.token = False, None, nobody
        del self._regions[region]


def pins_of(backend: Backend) -> PinRegistry:
    if backend.pins is None:
        made = PinRegistry(backend.driver)
        backend.pins = backend.pins or made  # Another thread may have been quicker.
    pins: PinRegistry = backend.pins
    return pins
