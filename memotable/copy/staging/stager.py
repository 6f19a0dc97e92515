"""Copies between any host layout and dense device memory. They return when the host is free.

Each takes the first of three paths that applies: pinned memory is copied directly, the engine
stages all but small copies through a ring, and the plain path does the rest. The context that
is passed to a copy must be current.
"""

from collections.abc import Sequence
from typing import TypeAlias

from memotable._native import loader, tuning
from memotable.copy.staging import plain
from memotable.copy.staging.direct import copy_pinned
from memotable.copy.staging.rings import candidates
from memotable.cuda.context import Context
from memotable.cuda.driver import Stream
from memotable.host import Span, native
from memotable.host.image import CopyPlan, Image
from memotable.host.ranges import total
from memotable.sizes import KiB

_Ranges: TypeAlias = list[tuple[int, int, bool]]  # The flag asks for a digest.

# A copy with no more bytes and no more ranges than these is over before a worker could wake.
_MAX_PLAIN_BYTES, _MAX_PLAIN_RANGES = 768 * KiB, 8


def is_small(nbytes: int) -> bool:
    return nbytes <= _MAX_PLAIN_BYTES


def _engine_can_hash(pieces: Sequence[Span]) -> bool:
    """Whether a ring could hash these pieces. Trying instead would allocate every ring in vain."""
    fit = all(stop - start <= loader.engine().ring_size(0) // 4 for start, stop in pieces)
    return not pieces or (fit and loader.hash_functions() is not None)


def send(context: Context, plan: CopyPlan, base: int, stream: Stream) -> list[bytes]:
    """Queue the plan's ranges, each for `base` plus its offset, and return its digests."""
    image, spans, digested = plan
    if image.plain and len(spans) == 1:
        [(start, stop)] = spans
        if _send_directly(context, image.address + start, stop - start, base + start, stream):
            if not digested:
                return []
            plan = CopyPlan(image, spans := (), digested)
    hashed = total(digested)
    nbytes = hashed + total(spans) if spans else hashed
    worthwhile = nbytes > _MAX_PLAIN_BYTES or len(spans) + len(digested) > _MAX_PLAIN_RANGES
    if worthwhile and (described := native.describe(image)) and _engine_can_hash(digested):
        ranges = [(*span, False) for span in spans] + [(*span, True) for span in digested]
        choices = tuning.for_upload(nbytes, image.plain, 2 * hashed > nbytes)
        digests = _stage("upload", context, described, ranges, nbytes, base, stream, choices)
        if digests is not None:
            return digests
    return plain.send(context.driver, plan, base, stream.handle)


def send_bytes(context: Context, start: int, nbytes: int, ptr: int, stream: Stream) -> None:
    """As `send`, with fewer steps for the commonest plan: one run of the host's memory."""
    if not nbytes or _send_directly(context, start, nbytes, ptr, stream):
        return
    if nbytes > _MAX_PLAIN_BYTES and not loader.why_unavailable():
        image, ranges = native.of_bytes(start, nbytes), [(0, nbytes, False)]
        choices = tuning.for_upload(nbytes, True, False)
        if _stage("upload", context, image, ranges, nbytes, ptr, stream, choices) is not None:
            return
    plan = CopyPlan(Image.of_bytes(start, start + nbytes), [(0, nbytes)])
    plain.send(context.driver, plan, ptr, stream.handle)


def _send_directly(context: Context, start: int, nbytes: int, ptr: int, stream: Stream) -> bool:
    """Let the driver read the memory itself if it is pinned, or small and wholly pageable."""
    driver, stop = context.driver, start + nbytes
    if driver.pinned_span(start):
        return copy_pinned(context, (start, stop), ptr, stream.handle, upload=True)
    if nbytes > _MAX_PLAIN_BYTES or driver.pinned_span(stop - 1):
        return False
    driver.copy_to_device(ptr, start, nbytes, stream.handle)
    return True


def fetch(context: Context, image: Image, ptr: int, stream: Stream) -> None:
    """Copy the dense array at `ptr` into the host memory that `image` describes."""
    driver, start, nbytes = context.driver, image.address, image.nbytes
    if image.plain and nbytes:
        stop = start + nbytes
        if driver.pinned_span(start):
            if copy_pinned(context, (start, stop), ptr, stream.handle, upload=False):
                return
        elif nbytes <= _MAX_PLAIN_BYTES and not driver.pinned_span(stop - 1):
            driver.call_relaxed(plain.read, driver, start, ptr, nbytes, stream.handle)
            return
    if nbytes > _MAX_PLAIN_BYTES and (described := native.describe(image)):
        # Wait for the stream first: a download takes a large ring, and those are too few to hold
        # behind other work.
        job = described, [(0, nbytes, False)], nbytes, ptr, stream
        choices = tuning.for_download(nbytes, image.plain, False)
        driver.call_relaxed(driver.synchronize_stream, stream.handle)
        if _stage("download", context, *job, choices) is not None:
            return
    driver.call_relaxed(plain.fetch, driver, image, ptr, stream.handle)


def digest_device(context: Context, pieces: list[Span], base: int, stream: Stream) -> list[bytes]:
    """The digest of the device memory at `base` plus each piece, after the stream's work."""
    nbytes = total(pieces)
    with context:
        context.driver.synchronize_stream(stream.handle)
        if nbytes > _MAX_PLAIN_BYTES and not loader.why_unavailable() and _engine_can_hash(pieces):
            job = None, [(*piece, True) for piece in pieces], nbytes, base, stream
            choices = tuning.for_download(nbytes, dense=True, hashed=True)
            if (digests := _stage("download", context, *job, choices)) is not None:
                return digests
        return plain.digest_device(context.driver, pieces, base, stream.handle)


def _stage(
    direction: str,
    context: Context,
    image: native.NativeImage | None,
    ranges: _Ranges,
    nbytes: int,
    base: int,
    stream: Stream,
    choices: tuning.Tuning,
) -> list[bytes] | None:
    """Run a job on the first ring that takes it. Return its digests, or None if none does."""
    driver = context.driver
    # Unlike a handle, an id cannot come back for another stream.
    job = image, ranges, base, stream.handle, driver.stream_id(stream.handle), choices
    is_download = direction == "download" and image is not None
    for ring in candidates(driver, nbytes, is_download):
        try:
            result = driver.call_relaxed(getattr(ring, direction), *job)
        except loader.engine().DriverError as error:
            raise driver.engine_failure(error) from None
        if result is not None:
            digests: list[bytes] = result[0]
            if float_errors := result[1]:
                native.report_float_errors(float_errors)
            return digests
    return None
