"""An extent: one allocation of an entry, and the windows that have been lent out of it."""

import time
import weakref
from typing import TYPE_CHECKING, Any

import numpy as np

from memotable.cuda.fingerprint import CELL_BYTES
from memotable.cuda.framework import DeviceArray
from memotable.host import Span
from memotable.host.layout import Layout
from memotable.host.ranges import RangeSet
from memotable.memory.allocation import Allocation
from memotable.memory.block import Block

if TYPE_CHECKING:
    from memotable.cache.entry import Entry

ALIGNMENT = 256  # That of every shared result.
SMALLEST_WINDOW = 16  # A window covers at least one part in this many of its extent.
# Windows are leased in cells of this share of an extent, which bounds the number of leases.
# Each is a whole number of the cells that are fingerprinted.
_CELLS = 64


class Loan:
    """The cells of an extent that others may have written to: see loans.py."""

    __slots__ = ("cells", "for_good", "now", "then")

    def __init__(self, for_good: bool) -> None:
        self.cells = RangeSet()  # These are their numbers.
        self.for_good = for_good  # The memory was inserted, so its first owner can still reach it.
        # These are the addresses of the cells' fingerprints when they were lent, and at the last
        # check. They are 0 if the driver can take none.
        self.then = self.now = 0


class Extent:
    """The unit of eviction. Its entry's lock guards it, except for the fields of the budget."""

    __slots__ = (
        "_windows",
        "allocation",
        "charged",
        "entry",
        "generation",
        "last_use",
        "loan",
        "start",
        "stop",
    )

    allocation: Allocation

    def __init__(self, entry: "Entry", span: Span) -> None:
        self.entry = entry
        self.start, self.stop = span  # The allocation holds this range of the image.
        self.charged: int | None = None  # The bytes that the budget counts for it, while it does.
        # Only a derived result has this: the monitor's generation that it was made from.
        self.generation: int | None = None
        self.last_use = time.monotonic()
        self.loan: Loan | None = None
        # The leases by the range that they cover. None while only the whole has been lent.
        self._windows: dict[Span, weakref.ref[Any]] | None = None

    @property
    def nbytes(self) -> int:
        return self.stop - self.start

    @property
    def base(self) -> int:
        """Adding an offset in the image to this gives its device address."""
        return self.allocation.ptr - self.start

    @property
    def block(self) -> Block | None:
        """None while it waits for its memory."""
        return self.allocation.block if hasattr(self, "allocation") else None

    @property
    def in_use(self) -> bool:
        return self.lease() is not None or self.entry.is_busy_with(self)

    @property
    def lost(self) -> bool:
        return hasattr(self, "allocation") and self.allocation.lost

    def lease(self) -> object:
        """What the arrays over it keep alive, or None if there are none."""
        return self.allocation.lease() if hasattr(self, "allocation") else None

    def can_lend(self, span: Span) -> bool:
        """A window must be aligned, and must not keep far more memory alive than it uses."""
        (start, stop), allocation = span, self.allocation
        aligned = not (allocation.ptr + start - self.start) % ALIGNMENT
        return aligned and self.stop - self.start <= SMALLEST_WINDOW * (stop - start)

    def array(self, span: Span, layout: Layout) -> DeviceArray:
        """A read-only window over `span`."""
        allocation = self.allocation
        context, ptr = allocation.context, allocation.ptr + span[0] - self.start
        is_whole = self._windows is None and layout.nbytes == allocation.nbytes
        lease = allocation.lend() if is_whole else self._lend(span)
        return context.framework.wrap(
            ptr, layout.shape, layout.dtype, layout.order, lease, context.info.device, False
        )

    def _lend(self, span: Span) -> object:
        """The object that an array over `span` must keep alive, once a part has been lent."""
        if self._windows is None:
            whole, earlier = (self.start, self.stop), self.lease()
            self._windows = {} if earlier is None else {whole: weakref.ref(earlier)}
        cell = -(-self.nbytes // (_CELLS * CELL_BYTES)) * CELL_BYTES
        start, stop = (
            span[0] - (span[0] - self.start) % cell,
            span[1] + (self.start - span[1]) % cell,
        )
        lease: Any = ref() if (ref := self._windows.get((start, stop))) is not None else None
        if lease is None:
            # An ndarray, as the collector must not see it die in a cycle whose finalizers use it.
            lease = np.empty(1, object)
            lease[0] = self.allocation.lend()
            self._windows[start, stop] = weakref.ref(lease)
        return lease

    def lent(self) -> list[Span]:
        """Ranges that cover every window that is still alive."""
        if self.lease() is None:
            self._windows = None
            return []
        if self._windows is None:
            return [(self.start, self.stop)]
        self._windows = {span: ref for span, ref in self._windows.items() if ref() is not None}
        return list(self._windows)

    def retire(self) -> None:
        if hasattr(self, "allocation"):
            self.allocation.retire()
