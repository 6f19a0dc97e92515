"""NumPy's arrays as the search sees them: they hide their base and their elements from the GC."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from memotable.cuda.emulator.framework import EmulatedMemory
from memotable.host.memory import address
from memotable.libraries.memory import HOST, LibraryMemory, MemoryRange
from memotable.libraries.peek import is_a

base_of = vars(np.ndarray)["base"].__get__
dtype_of = vars(np.ndarray)["dtype"].__get__


class NumpyMemory(LibraryMemory):
    name = "numpy"

    def array_types(self) -> tuple[type, ...]:
        return np.ndarray, np.flatiter, np.void

    def memory_of(self, array: Any) -> Sequence[MemoryRange]:
        """An emulated device array is a view of host memory. One byte tells where it lies."""
        is_view = is_a(array, np.ndarray) and base_of(array) is not None
        return (MemoryRange(HOST, address(array), 1),) if is_view else ()

    def hidden_referents(self, array: Any) -> Sequence[object]:
        """The base of a view, or the elements of an object array that owns its memory."""
        if not is_a(array, np.ndarray):
            return [(np.void if is_a(array, np.void) else np.flatiter).base.__get__(array)]
        if (base := base_of(array)) is not None:
            is_emulated = type(base) is np.ndarray and type(base_of(base)) is EmulatedMemory
            return () if is_emulated else [base]  # The rest of that chain is our own.
        return _elements(np.ndarray.view(array, np.ndarray)) if dtype_of(array).hasobject else ()


NUMPY = NumpyMemory()


def _elements(array: Any) -> list[object]:
    if array.dtype.names:
        return [item for name in array.dtype.names for item in _elements(array[name])]
    return array.ravel().tolist() if array.dtype.kind == "O" else []
