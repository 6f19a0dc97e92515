"""Windows: arrays over an extent's own memory. The caller holds the entry's lock."""

import weakref
from typing import Any

import numpy as np

from memotable.cache.entry import Extent
from memotable.cuda.fingerprint import CELL_BYTES
from memotable.cuda.framework import DeviceArray
from memotable.host import Span
from memotable.host.layout import Layout

_ALIGNMENT_BYTES = 256  # Every shared result starts at a multiple of this.
_MAX_EXTENT_TO_WINDOW_RATIO = 16  # An extent lends no window that is over this many times smaller.
# A window's lease covers whole steps of its extent, which bounds the number of leases. A step is a
# whole number of fingerprinted cells.
_LEASE_STEPS_PER_EXTENT = 64


def can_lend(extent: Extent, span: Span) -> bool:
    """Whether `span` can be a window: it is aligned, and keeps little other memory alive."""
    (start, stop), allocation = span, extent.allocation
    aligned = not (allocation.ptr + start - extent.start) % _ALIGNMENT_BYTES
    return aligned and extent.stop - extent.start <= _MAX_EXTENT_TO_WINDOW_RATIO * (stop - start)


def window(extent: Extent, span: Span, layout: Layout) -> DeviceArray:
    """An array over `span`, meant for reading. Only the emulator can enforce that."""
    allocation = extent.allocation
    context, ptr = allocation.context, allocation.ptr + span[0] - extent.start
    is_whole = extent.windows is None and layout.nbytes == allocation.nbytes
    lease = allocation.lend() if is_whole else _lease(extent, span)
    return context.framework.wrap(
        ptr, layout.shape, layout.dtype, layout.order, lease, context.info.device, False
    )


def _lease(extent: Extent, span: Span) -> object:
    """The object that an array over `span` must keep alive, once a part has been lent."""
    if extent.windows is None:
        whole, earlier = (extent.start, extent.stop), extent.lease()
        extent.windows = {} if earlier is None else {whole: weakref.ref(earlier)}
    step = -(-extent.nbytes // (_LEASE_STEPS_PER_EXTENT * CELL_BYTES)) * CELL_BYTES
    start = span[0] - (span[0] - extent.start) % step
    stop = span[1] + (extent.start - span[1]) % step
    lease: Any = ref() if (ref := extent.windows.get((start, stop))) is not None else None
    if lease is None:
        # The collector does not track ndarrays, so this lease outlives the finalizers of a garbage
        # cycle, which may still use the memory.
        lease = np.empty(1, object)
        lease[0] = extent.allocation.lend()
        extent.windows[start, stop] = weakref.ref(lease)
    return lease


def lent_ranges(extent: Extent) -> list[Span]:
    """Ranges that cover every window that is still alive."""
    if extent.lease() is None:
        extent.windows = None
        return []
    if extent.windows is None:
        return [(extent.start, extent.stop)]
    extent.windows = {span: ref for span, ref in extent.windows.items() if ref() is not None}
    return list(extent.windows)
