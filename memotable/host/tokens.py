"""Following the memory of an ndarray that owns it, in a way that still lets it be resized.

NumPy refuses to resize an array that is weakly referenced, and by default one that is referenced
at all. So memotable refers to a token instead, which `_native/handler.c` ties to the array's
memory. Without the extension the array stands for itself, and NumPy's refusal applies.
"""

import weakref
from typing import Any

import numpy as np

from memotable._native import loader
from memotable.host import Array
from memotable.host.memory import address

_nbytes_of = np.ndarray.nbytes.__get__  # A subclass may override `nbytes`.
# The extension reads an array's fields where NumPy 2 has them.
_native: Any = loader.extension() if np.__version__.startswith("2.") else None


class Token:
    """Dies when its array dies or is resized. Only the holder search reads the fields."""

    __slots__ = ("__weakref__", "array_id", "nbytes", "start", "type_id")

    def __init__(self, a: Array) -> None:
        self.array_id, self.type_id = id(a), id(type(a))
        self.start, self.nbytes = address(a), _nbytes_of(a)


def token_of(a: Array) -> object:
    """What to refer to weakly in place of `a`, which owns its memory."""
    if _native is None:
        return a
    if (token := _native.find_token(a)) is None:
        token = _native.attach_token(a, new := Token(a), new.nbytes)
    return a if token is None else token


def hold(a: Array) -> object:
    """An object that keeps `a`'s memory from being freed or moved. `a` must own that memory."""
    return (a, weakref.ref(a)) if token_of(a) is a else _native.hold_memory(a)
