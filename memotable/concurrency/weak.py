"""A weak set that suits threads and signal handlers, which `weakref.WeakSet` does not."""

import weakref
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class OrderedWeakSet(Generic[T]):
    """A weak set that can be listed, oldest first, while another thread adds to it.

    Its callback is in C, since CPython would discard an interrupt that landed in a Python one.
    """

    def __init__(self) -> None:
        self._refs: dict[weakref.ref[T], None] = {}

    def add(self, item: T) -> None:
        self._refs[weakref.ref(item, self._refs.pop)] = None

    def __iter__(self) -> Iterator[T]:
        return iter([item for ref in list(self._refs) if (item := ref()) is not None])
