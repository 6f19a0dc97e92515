"""Copies on the calling thread alone, from and to pageable memory that the driver stages itself.

This path serves small copies, casts that only NumPy can do, and any copy when there is no engine or
no free ring. The driver has finished with pageable memory when its call returns. It reads an
upload's first 2 MiB without waiting for the stream, however large the upload is.
"""

from collections.abc import Sequence

import numpy as np
from xxhash import xxh3_128_digest as digest

from memotable.cuda.driver import Driver
from memotable.host import Span
from memotable.host.image import CopyPlan, Image
from memotable.host.memory import address
from memotable.host.packing import pack, unpack
from memotable.host.ranges import cut
from memotable.sizes import MiB

_PIECE_BYTES = 4 * MiB


def _pieces(image: Image, spans: Sequence[Span]) -> list[Span]:
    itemsize = image.dtype.itemsize or 1
    return cut(spans, (_PIECE_BYTES // itemsize or 1) * itemsize)


def _needs_no_buffer(driver: Driver, image: Image, start: int, stop: int) -> bool:
    """Whether the driver can copy the range itself, which must be plain and pageable.

    The driver would read pinned memory later, and refuses a copy that is partly pinned.
    """
    first, last = image.address + start, image.address + stop - 1
    return image.plain and not driver.pinned_span(first) and not driver.pinned_span(last)


def send(driver: Driver, plan: CopyPlan, base: int, stream: int) -> list[bytes]:
    image, digests = plan.image, []
    for start, stop in _pieces(image, plan.spans) if plan.spans else ():
        if _needs_no_buffer(driver, image, start, stop):
            driver.copy_to_device(base + start, image.address + start, stop - start, stream)
        else:
            pack(image, start, buffer := np.empty(stop - start, np.uint8))
            driver.copy_to_device(base + start, address(buffer), stop - start, stream)
    for start, stop in plan.digested:
        pack(image, start, buffer := np.empty(stop - start, np.uint8))
        driver.copy_to_device(base + start, address(buffer), stop - start, stream)
        digests.append(digest(buffer.data))
    return digests


def read(driver: Driver, to: int, ptr: int, nbytes: int, stream: int) -> None:
    driver.copy_to_host(to, ptr, nbytes, stream)
    driver.synchronize_stream(stream)


def fetch(driver: Driver, image: Image, ptr: int, stream: int) -> None:
    for start, stop in _pieces(image, [(0, image.nbytes)]):
        if _needs_no_buffer(driver, image, start, stop):
            read(driver, image.address + start, ptr + start, stop - start, stream)
        else:
            buffer = np.empty(stop - start, np.uint8)
            read(driver, address(buffer), ptr + start, stop - start, stream)
            unpack(image, start, buffer)


def digest_device(driver: Driver, pieces: Sequence[Span], base: int, stream: int) -> list[bytes]:
    digests = []
    for start, stop in pieces:
        buffer = np.empty(stop - start, np.uint8)
        read(driver, address(buffer), base + start, stop - start, stream)
        digests.append(digest(buffer.data))
    return digests
