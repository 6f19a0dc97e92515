"""Host arrays of every layout, and ways to watch and to break a backend."""

import numpy as np

import memotable


def matrix(rows=103, columns=6):
    return np.arange(rows * columns, dtype=np.int32).reshape(rows, columns)


def pinned_copy(a):
    copy = memotable.empty_pinned(a.shape, a.dtype)
    copy[...] = a
    return copy


def spaced(a):
    view = np.zeros((2 * len(a), 2 * a.shape[1]), a.dtype)[::-2, ::2]
    view[...] = a
    return view


LAYOUTS = {"C": np.array, "F": np.asfortranarray, "spaced": spaced, "pinned": pinned_copy}
SOURCES = {**LAYOUTS, "big-endian": lambda a: a.astype(a.dtype.newbyteorder(">"))}


def is_pinned(backend, a):
    """According to the driver."""
    return backend.driver.pinned_span(a.ctypes.data) is not None


def break_call(monkeypatch, backend, name, after=0):
    """Make the backend's method fail, once it has worked `after` times."""
    method, calls = getattr(backend.driver, name), iter(range(after))

    def broken(*args):
        if next(calls, None) is None:
            raise memotable.BackendError(f"{name} is out of order")
        return method(*args)

    monkeypatch.setattr(backend.driver, name, broken)


def reclaim(backend):
    """`memotable.reclaim` passes over an emulator that has no open table."""
    with memotable.MemoTable(backend=backend) as table:
        table.reclaim()
