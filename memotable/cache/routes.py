"""Routes from a view of a host array to its bytes in an entry. Nothing here has any state."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from memotable.cuda.gather import Gather
from memotable.host import Array, Span
from memotable.host.image import Axes, Image, axes_of, coalesce
from memotable.host.layout import Layout, frozen
from memotable.host.memory import address, address_range


class Route(NamedTuple):
    """One way to make a result out of the entry of an image."""

    image: Image
    span: Span  # The range of the image that the view reaches.
    gather: Gather | None = None  # None if the result is that range as it stands.
    first: int = 0  # The offset in `span` at which the gather starts.
    # Beyond this many bytes to send, the next route is cheaper.
    max_send_bytes: float = math.inf

    @property
    def converts_floats(self) -> bool:
        """Whether the gather could meet a floating-point error, which a kernel does not report."""
        gather = self.gather
        return gather is not None and gather.load[0] == "f" and gather.load != gather.store


def routes(a: Array, layout: Layout, bounds: Span) -> Iterator[Route]:
    """The routes for `a`, best first. The last one needs no gather, and takes any number of bytes.

    `bounds` are the owner's addresses. The last route also serves where the driver cannot compile
    or load the gather kernel.
    """
    start = address(a)
    if layout.plain and layout.nbytes and bounds[0] <= start <= bounds[1] - layout.nbytes:
        offset = start - bounds[0]
        yield Route(Image.of_bytes(*bounds), (offset, offset + layout.nbytes))
        return
    source, dtype, axes = frozen(a.dtype), layout.dtype, axes_of(a, layout)
    if not layout.nbytes:
        yield Route(Image.over(start, axes, source, dtype), (0, 0))
        return
    low, high = address_range(a)
    ascending = sorted([(n, abs(s)) for n, s in axes if s], key=lambda axis: -axis[1])
    distinct = min(math.prod(n for n, _ in ascending) * source.itemsize, high - low)
    if bounds[0] <= low and high <= bounds[1]:
        # The owner's own bytes serve every view, if the device can convert them as NumPy would.
        span = low - bounds[0], high - bounds[0]
        if not layout.cast:
            # The gaps may add a third to the bytes sent. A sparser view is cheaper packed.
            gather, first = _byte_gather(axes, source.itemsize), start - low
            yield Route(Image.of_bytes(*bounds), span, gather, first, distinct * 4 // 3)
        elif (conversion := _conversion(axes, source, dtype)) is not None:
            first = start - low + conversion[1]
            # At most half may be sent this way, since the next route needs less room.
            max_send_bytes = min(distinct, layout.nbytes) // 2
            yield Route(Image.of_bytes(*bounds), span, conversion[0], first, max_send_bytes)
        # Converting a gap could fail or warn where the view itself does not.
        if layout.cast and _is_gapless(ascending, source.itemsize):
            yield _converted(start, axes, (low, high), bounds, source, dtype)
    yield _packed(low, axes, ascending, source, dtype)
    yield Route(Image.over(start, axes, source, dtype), (0, layout.nbytes))


def direct_route(a: Array, layout: Layout, bounds: Span) -> Route:
    """The best route that needs no gather, and may send any number of bytes."""
    return next(
        r for r in routes(a, layout, bounds) if not r.gather and r.max_send_bytes == math.inf
    )


def _is_gapless(ascending: list[tuple[int, int]], itemsize: int) -> bool:
    covered = itemsize
    for length, stride in reversed(ascending):
        if stride > covered or stride % itemsize:
            return False
        covered += (length - 1) * stride
    return True


def _converted(
    start: int, axes: Axes, span: Span, bounds: Span, source: np.dtype[Any], dtype: np.dtype[Any]
) -> Route:
    """All the owner's memory, read as elements of `source` and converted on the host."""
    size, width = source.itemsize, dtype.itemsize
    origin = bounds[0] + (start - bounds[0]) % size
    image = Image.over(origin, (((bounds[1] - origin) // size, size),), source, dtype)
    low, high, first = ((at - origin) // size * width for at in (*span, start))
    scaled = tuple((length, stride // size * width) for length, stride in axes)
    return Route(image, (low, high), _byte_gather(scaled, width), first - low)


def _packed(
    low: int,
    axes: Axes,
    ascending: list[tuple[int, int]],
    source: np.dtype[Any],
    dtype: np.dtype[Any],
) -> Route:
    """Only the view's own elements, in the order of their addresses and without repeats."""
    image = Image.over(low, coalesce(ascending, source.itemsize), source, dtype)
    strides, step, first = [0] * len(axes), dtype.itemsize, 0
    for index in sorted(range(len(axes)), key=lambda i: -abs(axes[i][1]))[::-1]:
        length, stride = axes[index]
        if stride:
            strides[index] = step if stride > 0 else -step
            first += 0 if stride > 0 else (length - 1) * step
            step *= length
    packed = tuple((length, stride) for (length, _), stride in zip(axes, strides, strict=True))
    return Route(image, (0, image.nbytes), _byte_gather(packed, dtype.itemsize), first)


def _byte_gather(axes: Axes, itemsize: int) -> Gather | None:
    """A gather of single bytes, for `widest` to improve. None if the bytes are contiguous."""
    joined = coalesce((*axes, (itemsize, 1)), 1)
    return None if len(joined) == 1 and joined[0][1] == 1 else Gather(joined, "u1", "u1")


@functools.lru_cache(maxsize=256)
def widest(gather: Gather, alignment: int) -> Gather:
    """The same gather in the widest words that its strides and its address's `alignment` allow."""
    *outer, (length, stride) = gather.axes
    if (gather.load, gather.store, stride) != ("u1", "u1", 1):
        return gather
    width = math.gcd(alignment, length, *(stride for _, stride in outer))
    word = "V16" if width == 16 else f"u{width}"
    return Gather(coalesce((*outer, (length // width, width)), width), word, word)


def _conversion(
    axes: Axes, source: np.dtype[Any], dtype: np.dtype[Any]
) -> tuple[Gather, int] | None:
    """A gather that converts exactly as NumPy does, and its offset into the first element.

    There is one for a byte swap, for a cast from an integer to an integer, float32 or float64,
    and for a cast between single and double precision.
    """
    if source.char not in "bhilqBHILQefdFD" or source.isbuiltin == 2:
        return None
    parts = 2 if source.kind == "c" else 1
    size = source.itemsize // parts
    axes = (*axes, (parts, size))
    if source.newbyteorder("=") == dtype:
        return Gather(coalesce((*axes, (size, -1)), 1), "u1", "u1"), size - 1
    # NumPy leaves the rest to the processor, or rounds and spells NaN in its own way.
    targets = {"f": "fd", "d": "fd", "F": "FD", "D": "FD", "e": ""}.get(source.char, "bhilqBHILQfd")
    if dtype.char not in targets or dtype.isbuiltin == 2 or not source.isnative:
        return None
    if any(stride % size for _, stride in axes):
        return None
    load, store = (f"{t.kind.replace('c', 'f')}{t.itemsize // parts}" for t in (source, dtype))
    return Gather(coalesce(axes, size), load, store), 0
