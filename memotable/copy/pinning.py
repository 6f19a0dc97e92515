"""`pinned` and `empty_pinned`."""

import math
import operator
import warnings
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import numpy as np

from memotable.concurrency.interrupts import Guard, reraise_interrupt
from memotable.concurrency.reaper import reaper
from memotable.copy.staging.pins import PinnedRef, pins_of
from memotable.cuda.backends import backend_for
from memotable.cuda.context import Backend, Context
from memotable.errors import BackendError, UnsupportedArrayError
from memotable.host import Array, Span
from memotable.host.memory import address_range, aligned_bytes
from memotable.libraries.inputs import as_host_array, unmasked

T = TypeVar("T")


def pinned(a: T, *, backend: Backend | str | None = None) -> AbstractContextManager[T]:
    """Page-lock a host array in place, inside a `with` block.

    Scopes may nest and overlap. Leaving one waits for memotable's copies in flight over `a`, and
    unlocking waits for all running kernels. If the driver refuses the lock, there is a
    RuntimeWarning, and copies are staged as usual.

    Args:
        a: The host array to lock.
        backend: "cuda", "emulated" or a backend object. None is the process's default.

    Returns:
        A context manager that gives `a`.
    """
    backend = backend_for(backend)
    span: Span = 0, 0
    pin: PinnedRef | None = None
    given = [a]  # The scope must not refer to the array, or NumPy would refuse to resize it.

    def enter() -> T:
        nonlocal span, pin
        a = given.pop()
        context = backend.current()
        if context.framework.on_device(a) is not None or isinstance(a, list | tuple | int | float):
            kind = type(a).__name__
            raise UnsupportedArrayError(f"only host arrays can be pinned, not this {kind}")
        array = as_host_array(unmasked(a))
        span = address_range(array)
        try:
            pin = pins_of(backend).acquire(context, array)
        except BackendError as error:
            message = f"cannot page-lock this array, so its copies will be staged: {error}"
            warnings.warn(f"memotable: {message}", RuntimeWarning, stacklevel=4)
        return a

    def leave() -> None:
        try:
            for pending in filter(lambda copy: copy.uses(span, pin), list(backend.pending_copies)):
                pending.settle(wait=True)
        finally:
            if pin is not None:
                pin.release()
                reaper.drop_now()

    return Guard(enter, leave)


def empty_pinned(
    shape: Any, dtype: Any = float, order: str = "C", *, backend: Backend | str | None = None
) -> Array:
    """Return an uninitialized NumPy array that is page-locked while it or a view of it lives.

    Unlocking it afterwards waits for all running kernels, and blocks launches meanwhile.

    Args:
        shape: An integer, or a sequence of them.
        dtype: Any NumPy dtype that holds no Python objects.
        order: "C" or "F".
        backend: "cuda", "emulated" or a backend object. None is the process's default.

    Raises:
        BackendError: The driver refuses to lock the memory.
    """
    backend = backend_for(backend)
    return pinned_array(backend.current(), shape, dtype, order)


def pinned_array(context: Context, shape: Any, dtype: Any, order: Any) -> Array:
    dtype = np.dtype(dtype)
    shape = tuple(map(operator.index, shape)) if np.iterable(shape) else (operator.index(shape),)
    if dtype.hasobject:
        raise UnsupportedArrayError(f"dtype {dtype} holds Python objects: use a numeric dtype")
    if any(length < 0 for length in shape):
        raise ValueError(f"negative dimensions are not allowed: {shape}")
    if order not in ("C", "F"):
        raise ValueError(f"order must be 'C' or 'F', not {order!r}")
    if not (nbytes := math.prod(shape) * dtype.itemsize):
        return np.empty(shape, dtype, order)
    try:
        memory = aligned_bytes(nbytes)
    except (OSError, OverflowError) as error:
        reraise_interrupt(error)
        raise MemoryError(f"cannot map {nbytes} bytes of host memory: {error}") from error
    # Views lead to `front` and stop there, so it dies with the last of them. `memory` lives on.
    front = np.frombuffer(memory.data, np.uint8)
    pin = pins_of(context.backend).acquire(context, memory)
    reaper.finalize(front, id, pin)  # The reaper then drops the reference, which unpins.
    return np.ndarray(shape, dtype, front, order=order)
