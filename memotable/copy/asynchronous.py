"""`upload_async` and `download_async`."""

import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from memotable._native import loader
from memotable.copy.pinning import pinned_array
from memotable.copy.staging import stager
from memotable.copy.staging.direct import drain_after_failure, queue_pinned
from memotable.copy.staging.pending import PendingCopy
from memotable.copy.staging.pins import PinnedRef, pins_of
from memotable.copy.synchronous import (
    CopyOperands,
    copy_on_device,
    finish_upload,
    plan_download,
    plan_upload,
    send_whole,
    source_context,
)
from memotable.copy.transfer import Transfer
from memotable.cuda.backends import backend_for
from memotable.cuda.context import Backend, Context
from memotable.cuda.driver import Stream
from memotable.detect.registry import registry
from memotable.errors import BackendError
from memotable.host import Array
from memotable.host.image import CopyPlan, Image
from memotable.host.memory import address, address_range, array_at
from memotable.libraries.inputs import last_array
from memotable.memory import allocator
from memotable.memory.resources.sources import default_resource
from memotable.sizes import MiB

# Unpinning stalls kernel launches, so smaller uploads to a busy stream go through a temporary.
_MIN_PINNED_BYTES = 1 * MiB
# The cost of pinning and unpinning. Waiting up to that long for the stream can avoid it.
_PINNING_SECONDS_PER_BYTE, _MAX_IDLE_WAIT_S = 4e-11, 1e-3


def _becomes_idle_soon(context: Context, stream: Stream, nbytes: int) -> bool:
    """Whether the stream is idle, or has only a little left, such as the end of the last upload."""
    deadline = time.perf_counter() + min(nbytes * _PINNING_SECONDS_PER_BYTE, _MAX_IDLE_WAIT_S)
    while not context.driver.is_idle(stream.handle):
        if time.perf_counter() > deadline:
            return False
    return True


def _pin(context: Context, host: Array, worthwhile: bool) -> PinnedRef | None:
    """A reference to the pin on `host`, or None. A new pin is made only if it is `worthwhile`."""
    pins = pins_of(context.backend)
    if not worthwhile:
        return pins.borrow(address_range(host))
    try:
        return pins.acquire(context, host)
    except BackendError:
        return None


def _most_of_owner(host: Array) -> bool:
    """Whether `host` is enough of its owner to justify a pin, which covers the whole owner."""
    owner = last_array(host)
    return 4 * host.nbytes >= owner.nbytes or isinstance(owner, np.memmap)


def _launch(
    context: Context,
    stream: Stream,
    keep: object,
    host: Array,
    pin: PinnedRef | None,
    queue: Callable[[], object],
    on_complete: Callable[[], object] | None = None,
) -> PendingCopy:
    """Call `queue`, and return the record that keeps both sides of its copy alive."""
    try:
        queue()
        return PendingCopy(context, stream, keep, host, pin, on_complete)
    except BaseException:
        if pin is not None:
            drain_after_failure(context, stream.handle)
            pin.release()
        raise


def upload_async(
    a: Any, out: Any = None, *, stream: Any = None, backend: Backend | str | None = None
) -> Transfer:
    """Start copying a host array to the device, without caching it.

    Do not write to `a` until the copy is done. Both arrays are kept alive until then, even if they
    or the `Transfer` are dropped. The call itself may block while it stages or page-locks `a`.

    Args:
        a: A host array, in any layout. A device array is copied to `out`, or else used as it is.
        out: A device array with `a`'s shape and dtype, which may be strided. None makes a new one.
        stream: The stream (or its handle) that the copy is queued on. None is CuPy's current one.
        backend: "cuda", "emulated" or a backend object. None is the process's default.

    Returns:
        A `Transfer`, whose `array` may be used at once by work queued on `stream`.
    """
    backend = backend_for(backend, out, stream, a)
    with backend.current() as context:
        stream = context.resolve(stream)
        if (source := context.framework.on_device(a)) is not None:
            result = copy_on_device(context, source, out, stream)
            return Transfer(PendingCopy(context, stream, (source, result)), result)
        copy = plan_upload(context, a, out, stream)
        layout, pin = copy.layout, None
        if not layout.nbytes or layout.plain:
            pin = _pin(context, copy.host, worthwhile=False)
        # On an idle stream the engine has sent an array sooner than the driver could pin it.
        # Behind a busy one the ring would fill, so the array is pinned or goes via a temporary.
        idle = pin is None and _becomes_idle_soon(context, stream, layout.nbytes)
        if pin is None and layout.plain and (not idle or loader.why_unavailable()):
            worthwhile = layout.nbytes >= _MIN_PINNED_BYTES and _most_of_owner(copy.host)
            pin = _pin(context, copy.host, worthwhile)

        def queue() -> None:
            if pin is not None:
                queue_pinned(context, pin.parts, copy.ptr, stream.handle, upload=True)
            elif idle:
                send_whole(context, copy.host, layout, copy.ptr, stream)
            else:
                _upload_via_temporary(context, copy, stream)
            finish_upload(context, copy, stream)

        keep = copy.device, copy.result
        return Transfer(_launch(context, stream, keep, copy.host, pin, queue), copy.result)


def _upload_via_temporary(context: Context, copy: CopyOperands, stream: Stream) -> None:
    """Stage to a temporary on our own stream, since the ring must not wait behind the caller's."""
    layout = copy.layout
    plan = CopyPlan.whole(copy.host, layout)
    try:
        block = allocator.allocate(
            context, default_resource(context), layout.nbytes, context.stream, False
        )
    except MemoryError:  # blocking is better than failing
        stager.send(context, plan, copy.ptr, stream)
        return
    try:
        stager.send(context, plan, block.ptr, context.stream)
        block.note_write(context.stream)
        block.record_stream(stream)
        context.driver.copy_on_device(copy.ptr, block.ptr, layout.nbytes, stream.handle)
        block.fence_now(stream)
    finally:
        block.retire()


def download_async(
    d: Any, out: Any = None, *, stream: Any = None, backend: Backend | str | None = None
) -> Transfer:
    """Start copying a device array to the host.

    Do not write to `d` or use the destination until the copy is done. Both are kept alive until
    then, even if they or the `Transfer` are dropped. If no host memory can be page-locked, the call
    waits for the copy.

    Args:
        d: The device array, in any layout.
        out: A NumPy array with `d`'s shape and dtype, which may be strided. None makes a new one.
        stream: The stream (or its handle) that the copy is queued on. None is CuPy's current one.
        backend: "cuda", "emulated" or a backend object. None is the process's default.

    Returns:
        A `Transfer`, whose `wait()` returns `out` or a new NumPy array.
    """
    backend = backend_for(backend, d, stream)
    with source_context(backend, d) as context:
        stream = context.resolve(stream)
        copy = plan_download(context, d, out, stream)
        layout, host = copy.layout, copy.host
        pinned_target, pin = host, None
        if layout.dense or not layout.nbytes:
            pin = _pin(context, host, bool(layout.nbytes) and _most_of_owner(host))
        if pin is None:
            try:
                pinned_target = pinned_array(context, layout.shape, layout.dtype, layout.order)
                pin = _pin(context, pinned_target, False)
            except BackendError:
                pass

        def queue() -> None:
            if pin is None:  # Nothing can be pinned, so this download blocks.
                stager.fetch(context, Image.of(host, layout), copy.ptr, stream)
            else:
                queue_pinned(context, pin.parts, copy.ptr, stream.handle, upload=False)
            if out is not None:
                registry.note_written(host)

        # The callback may outlast the copy, so it holds the array's address and not the array.
        place = address(host), host.shape, host.strides, host.dtype
        staged = None if pin is None or pinned_target is host else pinned_target
        finish = functools.partial(_finish_download, place, staged, out is not None)
        on_complete = finish if host.size else None
        keep = d, copy.device
        pending = _launch(context, stream, keep, host, pin, queue, on_complete)
        return Transfer(pending, copy.result)


def _finish_download(place: tuple[Any, ...], staged: Array | None, may_be_cached: bool) -> None:
    """The host's part of a download that has ended. `place` has the arguments of `array_at`."""
    host = array_at(*place)
    if staged is not None:
        np.copyto(host, staged)
    if may_be_cached:
        registry.note_written(host)
