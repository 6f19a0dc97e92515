"""Plain data that says which host bytes a copy reads, and what it makes of them."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from memotable.host import Array, Span
from memotable.host.layout import Layout
from memotable.host.memory import address, reach

Axes: TypeAlias = tuple[tuple[int, int], ...]  # Lengths and byte strides, outermost first.

BYTE = np.dtype(np.uint8)


def coalesce(axes: Iterable[tuple[int, int]], itemsize: int) -> Axes:
    """The fewest axes, but at least one, that visit the same addresses in the same order."""
    joined: list[tuple[int, int]] = []
    for length, stride in axes:
        if joined and joined[-1][1] == length * stride:
            joined[-1] = joined[-1][0] * length, stride
        elif length != 1:
            joined.append((length, stride))
    return tuple(joined) or ((1, itemsize),)


def axes_of(a: Array, layout: Layout) -> Axes:
    """`a`'s axes in the order in which its elements lie on the device."""
    if layout.dense or not layout.size:
        return ((layout.size, a.itemsize),)
    axes = list(zip(a.shape, a.strides, strict=True))
    return coalesce(axes if layout.order == "C" else reversed(axes), a.itemsize)


class Image(NamedTuple):
    """The dense bytes that result from reading strided host memory and converting it to `dtype`.

    Ranges of an image are offsets into those bytes, and hold whole elements. An image keeps no
    memory alive, so it may be read only while the caller holds the array.
    """

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    source: np.dtype[Any]
    dtype: np.dtype[Any]
    nbytes: int
    plain: bool  # The image is the host's memory as it stands.

    @staticmethod
    def over(start: int, axes: Axes, source: np.dtype[Any], dtype: np.dtype[Any]) -> "Image":
        shape, strides = zip(*axes, strict=True)
        plain = strides == (source.itemsize,) and source == dtype
        return Image(start, shape, strides, source, dtype, math.prod(shape) * dtype.itemsize, plain)

    @staticmethod
    def of_bytes(start: int, stop: int) -> "Image":
        return Image(start, (stop - start,), (1,), BYTE, BYTE, stop - start, True)

    @staticmethod
    def of(a: Array, layout: Layout) -> "Image":
        """The bytes of the device array that `layout` describes."""
        if layout.plain:
            return Image.of_bytes(start := address(a), start + layout.nbytes)
        return Image.over(address(a), axes_of(a, layout), a.dtype, layout.dtype)

    @property
    def bounds(self) -> Span:
        """The addresses between which all its elements lie."""
        if self.plain or not self.nbytes:
            return self.address, self.address + self.nbytes
        low, high = reach(self.shape, self.strides, self.source.itemsize)
        return self.address + low, self.address + high

    @property
    def ascends(self) -> bool:
        """Whether each element lies wholly above the one before, so that ranges map to ranges."""
        inner = self.source.itemsize
        for length, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if stride < inner:
                return False
            inner += (length - 1) * stride
        return True

    def host_bytes(self, nbytes: int) -> int:
        """About how much host memory lies under this many bytes of the image, gaps included."""
        low, high = self.bounds
        return -(-nbytes * (high - low) // (self.nbytes or 1))

    def addresses(self, span: Span) -> Span:
        """The host addresses that a non-empty range is read from. The image must ascend."""
        if self.plain:
            return self.address + span[0], self.address + span[1]
        first, last = span[0] // self.dtype.itemsize, span[1] // self.dtype.itemsize - 1
        return self._address(first), self._address(last) + self.source.itemsize

    def _address(self, index: int) -> int:
        found = self.address
        for length, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            index, position = divmod(index, length)
            found += position * stride
        return found

    def offsets(self, addresses: Span) -> Span:
        """The range, perhaps empty, of the elements that have a byte at these addresses."""
        low, high = addresses
        if self.plain:
            return max(low - self.address, 0), min(high - self.address, self.nbytes)
        if not self.ascends:
            return 0, self.nbytes
        first, stop = self._count_below(low - self.source.itemsize + 1), self._count_below(high)
        return first * self.dtype.itemsize, stop * self.dtype.itemsize

    def _count_below(self, limit: int) -> int:
        """How many elements start below an address."""
        if (rest := limit - 1 - self.address) < 0:
            return 0
        index = 0
        for length, stride in zip(self.shape, self.strides, strict=True):
            position = min(rest // stride, length - 1)
            rest -= position * stride
            index = index * length + position
        return index + 1


class CopyPlan(NamedTuple):
    """The ranges of an image that one upload sends. No two of them overlap."""

    image: Image
    spans: Sequence[Span]
    # More ranges to send. The upload returns a digest of each, taken from the very bytes that it
    # sent. Each is at most 2 MiB, or one element.
    digested: Sequence[Span] = ()

    @staticmethod
    def whole(a: Array, layout: Layout) -> "CopyPlan":
        return CopyPlan(Image.of(a, layout), [(0, layout.nbytes)] if layout.nbytes else ())
