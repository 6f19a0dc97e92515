"""Tables keyed by object address, which handle thousands of objects in one NumPy operation."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Objects = NDArray[np.object_]
Integers = NDArray[np.intp]

# No two objects start within one header's length, so an address's low bits can be dropped.
_ALIGNMENT_BITS = (object.__basicsize__ - 1).bit_length()
_PAGE_BITS = 16
_SLOTS_PER_PAGE = 1 << _PAGE_BITS


def object_array(objects: Iterable[object], count: int = -1) -> Objects:
    """The objects in an array, unexamined. The GC does not see such an array."""
    return np.fromiter(objects, object, count)


def addresses(objects: Objects) -> Integers:
    """`id` of each object. An object array is a vector of just those numbers."""
    return np.frombuffer(objects.data.tobytes(), np.intp)


def addresses_of(objects: Sequence[Any]) -> Integers:
    return addresses(object_array(objects, len(objects)))


class IntegerMap:
    """A dict of natural numbers that can be read a vector at a time, and fills itself on use."""

    _BUCKETS = 1 << 13

    def __init__(self) -> None:
        self.known: dict[int, int] = {}
        # A direct-mapped cache in front of the dict.
        self._keys = np.full(self._BUCKETS, -1, np.intp)
        self._values = np.zeros(self._BUCKETS, np.intp)

    def find(self, keys: Integers, make: Callable[[int], int]) -> Integers:
        """Look up all keys. For a missing `keys[i]`, `make(i)` must store and return its value."""
        buckets = keys & self._BUCKETS - 1
        values: Integers = self._values[buckets]
        missed = np.flatnonzero(self._keys[buckets] != keys)
        if len(missed):
            distinct, first, which = np.unique(keys[missed], return_index=True, return_inverse=True)
            found = []
            for key, at in zip(distinct.tolist(), missed[first].tolist(), strict=True):
                found.append(self.known[key] if key in self.known else make(at))
                self._keys[buckets[at]], self._values[buckets[at]] = key, found[-1]
            values[missed] = np.array(found)[which]
        return values


class AddressSet:
    """A set of addresses: a mark for each place where an object can start, in pages made on use."""

    MAX_BATCH = 1 << 14
    """How many addresses `add_all` takes at once: few enough to stay in the CPU's cache."""

    def __init__(self) -> None:
        self._pages = IntegerMap()
        self._marks = np.zeros(64 * _SLOTS_PER_PAGE, np.uint16)
        self._view = self._marks.data

    def add(self, address: int) -> bool:
        """Add one address. Returns whether it is new."""
        place = address >> _ALIGNMENT_BITS
        start = self._pages.known.get(place >> _PAGE_BITS)
        if start is None:
            start = self._add_page(place >> _PAGE_BITS)
        slot = start + (place & _SLOTS_PER_PAGE - 1)
        if self._view[slot]:
            return False
        self._view[slot] = 1
        return True

    def add_all(self, batch: Integers) -> Integers:
        """Add addresses. Returns the position of one occurrence of each that is new."""
        slots = self._slots(batch)
        new = np.flatnonzero(self._marks[slots] == 0)
        slots = slots[new]
        # To drop duplicates without sorting, write a distinct stamp for each, and see which stay.
        stamps = np.arange(1, len(new) + 1, dtype=np.uint16)
        self._marks[slots[::-1]] = stamps[::-1]
        survivors: Integers = new[self._marks[slots] == stamps]
        return survivors

    def lacks(self, batch: Integers) -> NDArray[np.bool_]:
        slots = self._slots(batch)
        absent: NDArray[np.bool_] = self._marks[slots] == 0
        return absent

    def _slots(self, batch: Integers) -> Integers:
        places = batch >> _ALIGNMENT_BITS
        pages = places >> _PAGE_BITS
        starts = self._pages.find(pages, lambda at: self._add_page(int(pages[at])))
        return starts + (places & _SLOTS_PER_PAGE - 1)

    def _add_page(self, page: int) -> int:
        start = self._pages.known[page] = len(self._pages.known) * _SLOTS_PER_PAGE
        if start == len(self._marks):
            marks = np.zeros(4 * start, np.uint16)
            marks[:start] = self._marks
            self._marks, self._view = marks, marks.data
        return start
