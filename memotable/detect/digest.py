"""Finding changes by content, with xxh3-128.

A digest must be of the very bytes that were sent. One taken from the host's memory before or
after the copy could belong to a value that a concurrent writer had there only for a moment.
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from xxhash import xxh3_128_digest

from memotable.detect.base import Detector
from memotable.host import Span
from memotable.host.image import Image
from memotable.host.packing import digest_pieces, pack
from memotable.host.ranges import RangeMap, cut, total
from memotable.sizes import KiB, MiB

PIECE = 2 * MiB
_FINEST = 16 * KiB  # A shorter piece would take longer to keep track of than to hash.

Piece: TypeAlias = tuple[int, int, bytes | None]  # None stands for a digest not yet known.


def pieces_of(image: Image, spans: list[Span]) -> list[Span]:
    itemsize = image.dtype.itemsize
    if len(spans) == 1 and spans[0][1] - spans[0][0] <= PIECE:
        return spans
    return cut(spans, (PIECE // itemsize or 1) * itemsize)


def _step(batch: Span) -> int:
    """The length of a batch, or of as many small ones as are worth a digest."""
    length = batch[1] - batch[0]
    return length * -(-_FINEST // length)


def is_too_long(length: int, batch: Span) -> bool:
    """Whether a piece is so much longer than a batch that splitting it would pay."""
    return length > _FINEST and _step(batch) * 3 // 2 < min(length, PIECE)


def _cut_into_batches(span: Span, batch: Span) -> list[Span]:
    """Cut `span` where a loop over batches like this one would pass from one to the next."""
    (start, stop), step = span, _step(batch)
    first = start - (start - batch[0]) % step
    return [(max(at, start), min(at + step, stop)) for at in range(first, stop, step)]


class DigestDetector(Detector):
    """Keeps a digest for each piece. A piece is checked, and forgotten, only as a whole."""

    __slots__ = ("_image", "hashed", "pieces")

    def __init__(self, image: Image) -> None:
        self._image = image
        self.pieces: RangeMap[bytes | None] = RangeMap()
        self.hashed = 0  # The bytes that checks have read, in all.

    def track(self, spans: list[Span]) -> list[Span]:
        pieces = pieces_of(self._image, spans)
        for piece in pieces:
            self.pieces.put(piece, None)
        return pieces

    def record(self, pieces: Sequence[Span], digests: list[bytes]) -> None:
        for piece, digest in zip(pieces, digests, strict=True):
            self.pieces.put(piece, digest)

    def changed(self, span: Span) -> list[Span]:
        self.narrow(span)
        return self.compare(self.pieces.overlapping(span))

    def compare(self, items: list[Piece]) -> list[Span]:
        """Hash these pieces, and forget and return those that have changed."""
        spans = [(start, stop) for start, stop, _ in items]
        now = digest_pieces(self._image, spans)
        self.hashed += total(spans)
        changed = [item[:2] for item, digest in zip(items, now, strict=True) if item[2] != digest]
        for piece in changed:
            self.pieces.replace(piece)
        return changed

    def narrow(self, span: Span) -> None:
        """Split the pieces over `span` that are much longer than it, so that it pays less."""
        if span[1] - span[0] < PIECE:
            for item in self.pieces.overlapping(span):
                if is_too_long(item[1] - item[0], span):
                    self.split(item, _cut_into_batches(item[:2], span))

    def split(self, item: Piece, parts: list[Span]) -> None:
        """Replace a piece by its parts. One that has changed is left for `compare` to find."""
        start, stop, expected = item
        # All the digests come from one copy, or a racing writer could show each another value.
        pack(self._image, start, copy := np.empty(stop - start, np.uint8), quiet=True)
        self.hashed += copy.size
        if xxh3_128_digest(copy.data) == expected:
            items = [(a, b, xxh3_128_digest(copy.data[a - start : b - start])) for a, b in parts]
            self.pieces.replace((start, stop), items)

    def forget(self, span: Span) -> Span:
        """Drop the pieces that overlap `span`, and return it widened to cover them."""
        if items := self.pieces.overlapping(span):
            span = min(span[0], items[0][0]), max(span[1], items[-1][1])
            self.pieces.replace(span)
        return span

    def close(self) -> None:
        self.pieces.clear()
