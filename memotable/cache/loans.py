"""Lending an extent's memory, and finding out later whether anyone has written to it.

Device arrays have no read-only flag that libraries respect, and a write through a read-only mapping
would end the context. So each cell of 64 KiB is fingerprinted on the device when it is first lent,
and again whenever a later call relies on it. An extent that was never lent has no `Loan`, and pays
nothing.

A copy is checked *after* it has been queued. That also catches a write on a stream that memotable
does not know of, such as JAX's, which could land between an earlier check and the copy.
The caller holds the entry's lock.
"""

from collections.abc import Iterable
from ctypes import string_at

from memotable.cache.entry import Extent, Loan
from memotable.cache.windows import window
from memotable.concurrency.interrupts import ignoring
from memotable.cuda.driver import Stream
from memotable.cuda.fingerprint import CELL_BYTES, FINGERPRINT_BYTES
from memotable.cuda.framework import DeviceArray
from memotable.errors import BackendError
from memotable.host import Span
from memotable.host.layout import Layout
from memotable.host.memory import subtract


class DeviceWriteError(Exception):
    """Lent memory of `extent` has been written, or cannot be shown not to have been."""

    def __init__(self, extent: Extent) -> None:
        self.extent = extent


def _cells(extent: Extent, span: Span) -> Span:
    """The numbers of the cells that `span` touches."""
    return (span[0] - extent.start) // CELL_BYTES, -((extent.start - span[1]) // CELL_BYTES)


def _queue_fingerprints(extent: Extent, runs: list[Span], results: int, stream: Stream) -> None:
    allocation = extent.allocation
    for first, last in runs:
        start, stop = first * CELL_BYTES, last * CELL_BYTES
        nbytes = (stop if stop < allocation.nbytes else allocation.nbytes) - start
        allocation.context.driver.fingerprint(
            results + first * FINGERPRINT_BYTES, allocation.ptr + start, nbytes, stream.handle
        )


def lend(extent: Extent, span: Span, layout: Layout, stream: Stream) -> DeviceArray:
    """A window over `span`, ready on `stream`. What has been lent before must be checked first."""
    note_lent(extent, span, stream)
    return window(extent, span, layout)


def note_lent(extent: Extent, span: Span, stream: Stream, is_permanent: bool = False) -> None:
    """Note that others can write to `span`, once the work now on `stream` has ended.

    A permanent loan lasts as long as the extent. This does not wait for the device.
    """
    extent.allocation.record_stream(stream)
    if span[0] == span[1]:
        return
    loan, cells = extent.loan or _start_loan(extent, is_permanent), _cells(extent, span)
    if not loan.cells.covers(cells):
        if extent.allocation.is_read:  # The borrower's write must not overtake a queued copy.
            extent.allocation.follow_uses(stream)
        if loan.baseline_ptr:
            _queue_fingerprints(extent, loan.cells.gaps(cells), loan.baseline_ptr, stream)
            # A check must follow these even if it can no longer follow the stream.
            extent.allocation.add_fence(stream)
        loan.cells.add(cells)


def _start_loan(extent: Extent, is_permanent: bool) -> Loan:
    extent.loan = loan = Loan(is_permanent)
    nbytes = _cells(extent, (extent.start, extent.stop))[1] * FINGERPRINT_BYTES
    if extent.allocation.context.driver.can_fingerprint():
        with ignoring(BackendError):  # The host has no more memory to pin.
            start = extent.allocation.block.take_scratch(2 * nbytes)
            loan.baseline_ptr, loan.latest_ptr = start, start + nbytes
    return loan


def is_intact(extent: Extent, spans: Iterable[Span], stream: Stream, reading: bool) -> bool:
    """Whether the lent parts of `spans` are as they were lent. If there are any, this waits.

    A caller that is only `reading`, and not about to lend them again, ends the loan of cells that
    no array is over any more, so that later calls pay nothing.
    """
    if (loan := extent.loan) is None:
        return True
    runs: list[Span] = []
    for span in spans:
        cells = _cells(extent, span)
        runs += [cells] if loan.cells.covers(cells) else loan.cells.spans(cells)
    if not runs or not loan.baseline_ptr:
        return not runs
    allocation, driver = extent.allocation, extent.allocation.context.driver
    is_returned = reading and not loan.is_permanent and allocation.lease() is None
    # The caller's stream is waited for only if it is one of those that use the memory.
    if not allocation.is_ready_on(stream):
        stream = allocation.context.stream
    is_followed = allocation.wait_for_uses(but=stream)
    _queue_fingerprints(extent, runs, loan.latest_ptr, stream)
    driver.call_relaxed(driver.synchronize_stream, stream.handle)
    for first, last in runs:
        offset, nbytes = first * FINGERPRINT_BYTES, (last - first) * FINGERPRINT_BYTES
        baseline = string_at(loan.baseline_ptr + offset, nbytes)
        if string_at(loan.latest_ptr + offset, nbytes) != baseline:
            return False
    if is_returned and is_followed:
        for run in runs:
            loan.cells.replace(run)
    return True


def check_source(extent: Extent, spans: list[Span], stream: Stream, mode: str) -> None:
    """Raise DeviceWriteError if lent bytes in `spans`, which the entry will reuse, have changed.

    "trust" skips the check and marks the entry, so that a call in another mode starts it afresh.
    """
    if extent.loan is not None and spans:
        if mode == "trust":
            extent.entry.has_unchecked_copies = True
        elif not is_intact(extent, spans, stream, reading=True):
            raise DeviceWriteError(extent)


def prepare_overwrite(extent: Extent, spans: list[Span], stream: Stream, mode: str) -> None:
    """End the loan of the cells that `spans` touch. No array may be over those any more."""
    if (loan := extent.loan) is None:
        return
    runs = [_cells(extent, span) for span in spans]
    touched = [
        (extent.start + first * CELL_BYTES, min(extent.start + last * CELL_BYTES, extent.stop))
        for first, last in runs
    ]
    check_source(extent, [rest for span in touched for rest in subtract(span, spans)], stream, mode)
    for run in runs:
        loan.cells.replace(run)
