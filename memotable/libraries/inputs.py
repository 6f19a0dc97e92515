"""From whatever the caller passed to an ndarray, and to the object that owns its memory."""

import mmap
import sys
from typing import Any

import numpy as np

from memotable.concurrency.interrupts import reraise_interrupt
from memotable.errors import MemoTableError, UnsupportedArrayError
from memotable.host import Array, Span, tokens
from memotable.host.memory import PAGE, address, address_range
from memotable.libraries.torch import tensors

_base_of = np.ndarray.base.__get__  # a subclass may override .base
_MAX_BASE_CHAIN_LINKS = 10_000  # The `base` of as_strided's stub can be set, so a chain can loop.


def last_array(a: Array) -> Array:
    """The last ndarray on `a`'s base chain, which may pass through memoryviews and stubs."""
    link = _base_of(a)
    for _ in range(_MAX_BASE_CHAIN_LINKS):
        if link is None or a.flags.owndata:  # A temporary that is written back has a base.
            break
        if isinstance(link, np.ndarray):
            a, link = link, _base_of(link)
        elif isinstance(link, memoryview):
            link = link.obj
        else:  # as_strided's stub; a tensor or an mmap ends the chain
            link = getattr(link, "__dict__", {}).get("base")
    return a


def owner_of(a: Array) -> tuple[object, Span]:
    """The object whose death ends the use of `a`'s memory, and the addresses that it owns."""
    last = last_array(a)
    base = _base_of(last)
    if base is not None and (storage := tensors.storage_under(base)) is not None:
        return owner_of_storage(storage)
    plain = last if type(last) is np.ndarray else np.asarray(last)
    if (owns := last.flags.owndata) or plain.flags.forc:
        start = address(plain)
        return tokens.token_of(last) if owns else last, (start, start + plain.nbytes)
    start, stop = address_range(plain)
    # What lies between the elements of a strided array over foreign memory may not be readable.
    return last, (start, stop if stop - start == plain.nbytes else start)


def owner_of_storage(storage: Any) -> tuple[object, Span]:
    """As `owner_of`, for the storage of a PyTorch tensor."""
    return tensors.linked_owner(storage) or (storage, tensors.bounds_of(storage))


def keep_memory(a: Array) -> object:
    """An object that keeps `a`'s memory valid. Where it can, it lets the array be resized."""
    last = last_array(a)
    return tokens.hold(last) if last.flags.owndata else a


def is_borrowed(owner: Any) -> bool:
    """Whether the memory may be another object's, such as an mmap's, and so outlive `owner`."""
    if isinstance(owner, np.ndarray):
        return not owner.flags.owndata
    if tensors.is_storage(owner):
        return not owner.resizable()
    return not isinstance(owner, tokens.Token)


def may_be_remapped(owner: Any) -> bool:
    """Whether `owner` may lie in an mmap that it does not keep from being resized.

    Most arrays hold a buffer export, which blocks a resize. `np.ndarray(buffer=...)` holds none,
    and nor does `torch.frombuffer`, whose only sign of an mmap is a page-aligned storage.
    """
    if isinstance(owner, np.ndarray):
        return isinstance(_base_of(owner), mmap.mmap)
    if tensors.is_storage(owner):
        return not owner.resizable() and not owner.data_ptr() % PAGE
    return isinstance(owner, mmap.mmap)


def as_host_array(obj: Any, dtype: Any = None) -> Array:
    """`obj` as a plain ndarray.

    `dtype` is applied only where the elements are Python objects; other casts happen by chunk.
    """
    if dtype is not None:
        dtype = np.dtype(dtype)  # A bad dtype raises here, so that the array is not blamed.
    _refuse_masked(obj)
    a: Array = obj
    if not isinstance(obj, np.ndarray):
        if tensors.is_plain_tensor(obj):
            return tensors.as_ndarray(obj)
        a = _convert(obj, dtype if isinstance(obj, list | tuple | int | float | complex) else None)
        _refuse_masked(a)  # a netCDF variable, say, converts itself to a masked array
    a = np.asarray(a)
    if dtype is not None and a.dtype.hasobject:
        _refuse_masked(a.tolist())
        a = _convert(a, dtype)
    return a


def find_owner(obj: Any, a: Array) -> tuple[object, Span]:
    """As `owner_of`, for the array that `as_host_array` has made of `obj`."""
    owner, bounds = owner_of(a)
    if owner is a and a is not obj and a.base is not None and type(obj).__weakrefoffset__:
        return obj, bounds  # `a` is a temporary over the memory of an mmap or the like.
    return owner, bounds


def unmasked(obj: Any) -> Any:
    """An ndarray subclass as a plain ndarray, for callers that want its memory and no mask."""
    return np.asarray(obj) if isinstance(obj, np.ndarray) else obj


def _convert(obj: Any, dtype: Any) -> Array:
    try:
        a: Array = np.asanyarray(obj, dtype)
    except (MemoTableError, RecursionError):
        raise
    # How NumPy refuses ragged or unfit values, and how PyTorch and sparse arrays refuse NumPy.
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        reraise_interrupt(error)
        wanted = "an array" if dtype is None else f"an array of {dtype}"
        remedy = "convert it to a numeric ndarray first"
        raise UnsupportedArrayError(
            f"NumPy cannot make {wanted} out of this {type(obj).__name__} ({error}): {remedy}"
        ) from error
    return a


def _refuse_masked(obj: Any) -> None:
    """Raise if `obj` has masked values, even inside lists. NumPy would drop the mask silently."""
    # Nothing is masked until numpy.ma has been imported, which is slow.
    masked = getattr(sys.modules.get("numpy.ma"), "MaskedArray", None)
    if masked is None or not isinstance(obj, kinds := (masked, list, tuple)):
        return
    pending, seen = [obj], set()
    while pending:
        item = pending.pop()
        if isinstance(item, masked):
            if _hides_values(item):
                raise UnsupportedArrayError(
                    "a masked array has masked values, and device arrays have no mask: pass "
                    "a.filled(value), or upload a.data and numpy.ma.getmaskarray(a) separately"
                )
        elif id(item) not in seen and any(issubclass(t, kinds) for t in set(map(type, item))):
            seen.add(id(item))
            pending += (inner for inner in item if isinstance(inner, kinds))


def _hides_values(a: Any) -> bool:
    mask = np.asarray(a.mask)
    # A structured array has a structured mask, which has no any().
    return bool((np.frombuffer(mask.tobytes(), bool) if mask.dtype.names else mask).any())
