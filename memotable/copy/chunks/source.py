"""Where a pipeline's rows come from: an array in memory, or a lazy one such as an HDF5 dataset."""

from typing import Any

import numpy as np

from memotable.copy.chunks.results import refuse_overlap
from memotable.errors import UnsupportedArrayError
from memotable.host import Array
from memotable.host.layout import check_dtype, target_dtype
from memotable.libraries.inputs import as_host_array


class RowSource:
    """The rows of `a`. A lazy array is read one chunk at a time, on the caller's thread only."""

    def __init__(self, a: Any, out: Any) -> None:
        self._out = out
        self._lazy = a if _is_lazy(a) else None
        # For a lazy array this has only the shape and the dtype, and takes no memory.
        self.array = (
            as_host_array(a)
            if self._lazy is None
            else np.broadcast_to(np.empty((), a.dtype), a.shape)
        )
        if not self.array.ndim:
            raise ValueError("a is 0-d, so it has no rows: give it an axis with a.reshape(1)")
        check_dtype(target_dtype(self.array, None))

    @property
    def is_lazy(self) -> bool:
        """Whether the array is lazy. If so, a read may overwrite the rows of the one before."""
        return self._lazy is not None

    def align(self, rows: int) -> int:
        """Round down to whole stored chunks, so that none is read and decompressed twice."""
        stored = getattr(self._lazy, "chunks", None)
        if isinstance(stored, tuple) and isinstance(stored[0], int) and 0 < stored[0] <= rows:
            return rows - rows % stored[0]
        return rows

    def read(self, start: int, stop: int) -> Array:
        expected = self.array[start:stop]
        if self._lazy is None:
            return expected
        rows = as_host_array(self._lazy[start:stop])
        if rows.shape != expected.shape:
            raise UnsupportedArrayError(
                f"a[{start}:{stop}] has shape {rows.shape}, but a.shape implies {expected.shape}: "
                "convert it with numpy.asarray first"
            )
        # A wrapper such as xarray's gives views of an array in memory.
        if isinstance(self._out, np.ndarray):
            refuse_overlap(rows, np.asarray(self._out), slice(start, stop))
        return rows


def _is_lazy(a: Any) -> bool:
    """Whether `a` gives its rows when it is sliced, and does not show them in memory."""
    # A pandas object can take a slice as labels.
    if any(hasattr(type(a), name) for name in ("__array_interface__", "iloc")):
        return False
    shape = getattr(a, "shape", None)
    if not isinstance(getattr(a, "dtype", None), np.dtype) or not isinstance(shape, tuple):
        return False
    if not shape or not all(isinstance(length, int | np.integer) for length in shape):
        return False
    try:
        return tuple(getattr(a[0:0], "shape", ())) == (0, *shape[1:])
    except (TypeError, LookupError, NotImplementedError):  # It can be converted but not sliced.
        return False
