"""Reading and writing any range of an image with NumPy, with no temporary of the array's size."""

from collections.abc import Iterator, Sequence

import numpy as np
from xxhash import xxh3_128_digest as digest

from memotable._native import loader, tuning
from memotable.host import Array, Span, native
from memotable.host.image import Image
from memotable.host.memory import array_at, bytes_at
from memotable.host.ranges import total
from memotable.sizes import KiB, MiB

_MAX_SMALL_BYTES = 128 * KiB  # Up to this size, a call's overhead matters more than its throughput.


def _subarrays(view: Array, start: int, stop: int) -> Iterator[Array]:
    """Sub-arrays that hold, one after the other, the elements `start` to `stop` of `view`."""
    if view.ndim == 1:
        yield view[start:stop]
        return
    row = view.size // len(view)
    first, skip = divmod(start, row)
    last, rest = divmod(stop, row)
    if first == last:
        yield from _subarrays(view[first], skip, rest)
        return
    if skip:
        yield from _subarrays(view[first], skip, row)
        first += 1
    if first < last:
        yield view[first:last]
    if rest:
        yield from _subarrays(view[last], 0, rest)


def _host_and_buffer_parts(
    image: Image, start: int, buffer: Array
) -> Iterator[tuple[Array, Array]]:
    """Parts of the host array, each with its place in `buffer`, which begins at offset `start`."""
    source, target = image.source, image.dtype
    if source == target:  # NumPy would copy a record field by field, and skip its padding.
        source = target = np.dtype(f"V{source.itemsize}") if source.names is not None else source
    host, flat = array_at(image.address, image.shape, image.strides, source), buffer.view(target)
    first, done = start // target.itemsize, 0
    for part in _subarrays(host, first, first + flat.size):
        yield part, flat[done : done + part.size].reshape(part.shape)
        done += part.size


def pack(image: Image, start: int, buffer: Array, quiet: bool = False) -> None:
    """Fill a byte buffer with the image from offset `start` on. A `quiet` cast does not warn."""
    if image.plain:
        start += image.address
        source = bytes_at(start, start + buffer.size)
        if buffer.size <= _MAX_SMALL_BYTES:
            buffer.data[:] = source
        else:  # Unlike a memoryview, NumPy releases the GIL.
            buffer[:] = np.frombuffer(source, np.uint8)
        return
    if image.dtype.names is not None:
        buffer.fill(0)  # A cast skips the padding.
    for part, place in _host_and_buffer_parts(image, start, buffer):
        if not quiet:
            place[...] = part
            continue
        with np.errstate(all="ignore"):
            place[...] = part.real if part.dtype.kind == "c" and place.dtype.kind in "iuf" else part


def unpack(image: Image, start: int, buffer: Array) -> None:
    """Write a byte buffer to the host array, from offset `start` of its image on."""
    for part, values in _host_and_buffer_parts(image, start, buffer):
        part[...] = values


def digest_pieces(image: Image, pieces: Sequence[Span]) -> list[bytes]:
    """The xxh3-128 digest of each piece of an image, as the host's memory is now."""
    nbytes = total(pieces)
    # The engine hashes no faster than xxhash itself, so it needs work to share or to gather.
    is_large = nbytes > (2 * MiB if image.plain else _MAX_SMALL_BYTES)
    if is_large and (described := native.describe(image)):
        ranges = [(start, stop, True) for start, stop in pieces]
        if result := loader.engine().digest(described, ranges, tuning.for_digest(nbytes)):
            return list(result[0])
    return [_digest_piece(image, start, stop) for start, stop in pieces]


def _digest_piece(image: Image, start: int, stop: int) -> bytes:
    if image.plain:
        return digest(bytes_at(image.address + start, image.address + stop))
    pack(image, start, buffer := np.empty(stop - start, np.uint8), quiet=True)
    return digest(buffer.data)
