"""Making results out of an entry's extents, and checking them, under the entry's lock."""

import math

from memotable.cache import loans
from memotable.cache.entry import Entry, Extent
from memotable.cache.routes import Route, widest
from memotable.cache.store import Store
from memotable.copy.staging import stager
from memotable.cuda.driver import Stream
from memotable.detect.digest import pieces_of
from memotable.host import Span
from memotable.host.image import Image
from memotable.host.memory import subtract
from memotable.host.packing import digest_pieces
from memotable.memory import allocator
from memotable.memory.allocation import LostError


def copy_part(extent: Extent, span: Span, dst: int, stream: Stream) -> None:
    """Queue a copy to `dst` of a range that lies in one extent."""
    allocation, (start, stop) = extent.allocation, span
    source, nbytes = allocation.ptr + start - extent.start, stop - start
    copy = allocation.context.driver.copy_on_device
    allocation.read(stream, copy, dst, source, nbytes, stream.handle)


def copy_range(entry: Entry, span: Span, skip: list[Span], dst: int, stream: Stream) -> None:
    """Queue copies of `span` to `dst`, except for the ranges in `skip`."""
    for low, high, extent in entry.extents.within(span):
        for part in subtract((low, high), skip) if skip else [(low, high)]:
            copy_part(extent, part, dst + part[0] - span[0], stream)


def raise_if_lost(entry: Entry, span: Span) -> None:
    """Raise LostError if a part of `span` has given way."""
    if any(extent.lost for *_, extent in entry.extents.within(span)):
        raise LostError


def gather(store: Store, entry: Entry, route: Route, dst: int, stream: Stream) -> None:
    """Queue the route's gather to `dst`. All its range must be on the device."""
    assert route.gather is not None
    context, (start, stop) = entry.context, route.span
    [(_, _, extent), *others] = entry.extents.overlapping(route.span)

    def launch(source: int) -> None:
        assert route.gather is not None
        source += route.first
        job = widest(route.gather, math.gcd(source, dst, 16))
        context.driver.gather(dst, source, job, stream.handle)

    if not others and not (extent.base + start) % int(route.gather.load[1:]):
        source = extent.base + start
        extent.allocation.read(stream, launch, source)
        return
    joined = allocator.allocate(context, store.resource_in(context), stop - start, stream, False)
    try:
        copy_range(entry, route.span, [], joined.ptr, stream)
        joined.read(stream, launch, joined.ptr)
    finally:
        joined.retire()


def read_back(entry: Entry, stream: Stream, pieces: list[Span]) -> list[bytes]:
    """The digests of the device's copy of some pieces of the entry."""
    context = entry.context
    found: dict[Span, bytes] = {}
    groups: dict[Extent, list[Span]] = {}
    for piece in pieces:
        parts = entry.extents.overlapping(piece)
        if len(parts) == 1:
            groups.setdefault(parts[0][2], []).append(piece)
    for extent, some in groups.items():
        if not loans.is_intact(extent, some, stream, reading=False):
            continue  # The device's copy has been written, so it does not show what was sent.
        # Our own stream never waits for the user's work.
        on = context.stream if extent.allocation.is_ready_on(context.stream) else stream
        found.update(zip(some, _digests(extent, some, on), strict=True))
    # A piece that lies in two extents gets a digest that nothing has, and so is sent again.
    return [found.get(piece, b"") for piece in pieces]


def matches(extent: Extent, image: Image, span: Span, stream: Stream) -> bool:
    """Whether an extent holds a range of an image, once all work that could write to it is done."""
    pieces = pieces_of(image, [span])
    extent.allocation.follow_uses(stream)
    return _digests(extent, pieces, stream) == digest_pieces(image, pieces)


def _digests(extent: Extent, pieces: list[Span], stream: Stream) -> list[bytes]:
    base = extent.base
    job = stager.digest_device, extent.entry.context, pieces, base, stream
    return extent.allocation.read(stream, *job)
