"""Finding changes by content, with xxh3-128.

A range is cut into *pieces* of up to 2 MiB, each with one digest. When a program asks for much
smaller slices, as a loop over batches does, the pieces are split to match those slices.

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

MAX_PIECE_BYTES = 2 * MiB
_MIN_PIECE_BYTES = 16 * KiB  # A shorter piece would take longer to keep track of than to hash.

Piece: TypeAlias = tuple[int, int, bytes | None]  # None stands for a digest not yet known.


def pieces_of(image: Image, spans: list[Span]) -> list[Span]:
    """Cut ranges of an image into pieces that hold whole elements."""
    itemsize = image.dtype.itemsize
    if len(spans) == 1 and spans[0][1] - spans[0][0] <= MAX_PIECE_BYTES:
        return spans
    return cut(spans, (MAX_PIECE_BYTES // itemsize or 1) * itemsize)


def _piece_bytes_for(batch: Span) -> int:
    """The best piece length for a batch: its own, or the least multiple that is worth a digest."""
    length = batch[1] - batch[0]
    return length * -(-_MIN_PIECE_BYTES // length)


def should_split(length: int, batch: Span) -> bool:
    """Whether a piece is so much longer than a batch that splitting it would pay."""
    length = length if length < MAX_PIECE_BYTES else MAX_PIECE_BYTES
    return length > _MIN_PIECE_BYTES and _piece_bytes_for(batch) * 3 // 2 < length


def _cut_into_batches(span: Span, batch: Span) -> list[Span]:
    """Cut `span` at the boundaries that a loop over equal batches would have."""
    (start, stop), step = span, _piece_bytes_for(batch)
    first = start - (start - batch[0]) % step
    return [(max(at, start), min(at + step, stop)) for at in range(first, stop, step)]


class DigestDetector(Detector):
    """Keeps a digest for each piece. A piece is checked, and forgotten, only as a whole."""

    __slots__ = ("_image", "hashed", "pieces")

    def __init__(self, image: Image) -> None:
        self._image = image
        self.pieces: RangeMap[bytes | None] = RangeMap()
        self.hashed = 0  # The total bytes that checks have hashed.

    def track(self, spans: list[Span]) -> list[Span]:
        pieces = pieces_of(self._image, spans)
        for piece in pieces:
            self.pieces.put(piece, None)
        return pieces

    def record(self, pieces: Sequence[Span], digests: list[bytes]) -> None:
        for piece, digest in zip(pieces, digests, strict=True):
            self.pieces.put(piece, digest)

    def changed(self, span: Span) -> list[Span]:
        self._split_long_pieces(span)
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

    def _split_long_pieces(self, span: Span) -> None:
        """Split the pieces that are much longer than `span`, so that checking it hashes less."""
        if span[1] - span[0] < MAX_PIECE_BYTES:
            for item in self.pieces.overlapping(span):
                if should_split(item[1] - item[0], span):
                    self._split(item, _cut_into_batches(item[:2], span))

    def _split(self, item: Piece, parts: list[Span]) -> None:
        """Replace a piece by its parts. A changed piece is left for `compare` to find."""
        start, stop, expected = item
        # Hash one snapshot, or a racing writer could show each digest a different value.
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
