"""Copies of memory that is pinned already, which the device reads or writes by itself."""

import contextlib

from memotable.copy.staging.pins import pins_of
from memotable.cuda.context import Context
from memotable.errors import BackendError
from memotable.host import Span


def queue_pinned(context: Context, parts: list[Span], ptr: int, stream: int, upload: bool) -> None:
    """Queue one copy for each pinned range, since the driver refuses one that spans two."""
    for start, stop in parts:
        device = ptr + start - parts[0][0]
        if upload:
            context.driver.copy_to_device(device, start, stop - start, stream)
        else:
            context.driver.copy_to_host(start, device, stop - start, stream)


def copy_pinned(context: Context, span: Span, ptr: int, stream: int, upload: bool) -> bool:
    """Copy and wait if all of `span` is pinned, and return whether it was."""
    with context:
        pin = pins_of(context.backend).borrow(span)
        if pin is None:
            return False
        try:
            queue_pinned(context, pin.parts, ptr, stream, upload)
            context.driver.synchronize_stream(stream)
        except BaseException:
            drain_after_failure(context, stream)
            raise
        finally:
            pin.release()
    return True


def drain_after_failure(context: Context, stream: int) -> None:
    """After a failure, wait until no copy on the stream can be using the host's memory."""
    with contextlib.suppress(BackendError):
        context.driver.synchronize_stream(stream)
