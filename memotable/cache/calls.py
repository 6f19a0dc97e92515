"""The way into a table: from a caller's object to a request, or straight to a repeated hit."""

from typing import Any, NamedTuple

import numpy as np

from memotable.cache.mirror import Mirror
from memotable.cache.owners import Owner, Recent
from memotable.cache.requests import Request, Want
from memotable.cache.shortcuts import first_upload, hit
from memotable.cache.store import Store
from memotable.cache.view import Route
from memotable.device.context import Context
from memotable.driver.base import Stream
from memotable.frameworks.base import DeviceArray
from memotable.host import Array, Span
from memotable.host.image import BYTE, Image
from memotable.host.inputs import as_host_array, find_owner, owner_of
from memotable.host.layout import Layout, frozen, order_for, target_dtype, target_order
from memotable.host.memory import address, array_at
from memotable.host.tokens import token_of
from memotable.transfer.arguments import assign
from memotable.transfer.copies import new_like

_COPY, _HOOKED, _SHARED, _LOOKUP, _PRESENCE = Want  # Globals are quicker to reach.

Answer = tuple[DeviceArray | None, Mirror | None, Span]  # The result, and where it came from.
_NOWHERE = None, (0, 0)


def ask(
    store: Store,
    context: Context,
    want: Want,
    a: Any,
    dtype: Any,
    order: Any,
    stream: Stream,
    mode: str,
) -> Answer:
    """For `Want.PRESENCE` the result is True or None."""
    owner: object
    bounds: Span | None
    if type(a) is np.ndarray and (dtype is None or not a.dtype.hasobject):
        host = a
        owner, bounds = (token_of(a), None) if a.flags.owndata else owner_of(a)
    elif (array := context.framework.on_device(a)) is not None:
        return _already_there(store, context, want, array, dtype, order, stream), *_NOWHERE
    else:
        host, order = as_host_array(a, dtype), order_for(a, order)
        owner, bounds = find_owner(a, host)
    # All this is read afresh each time: a live array's shape, strides, dtype and data can change.
    start = address(host)
    signature = context, start, host.shape, host.strides, id(host.dtype), id(dtype), order, bounds
    record = store.owners.get(id(owner))
    recent = record.recent if record is not None and record() is owner else None
    if recent is not None and recent.signature == signature:
        _, _, mirror, route, layout = recent
        as_window = want is _SHARED and route.gather is None
        array = hit(store, mirror, route.span, layout, 0, stream, mode) if as_window else None
        if array is not None:
            return array, mirror, route.span
    else:
        store.check_open()
        # An emulated device array is an ndarray too, but never has a record.
        if recent is None and (array := context.framework.on_device(host)) is not None:
            return _already_there(store, context, want, array, dtype, order, stream), *_NOWHERE
        layout = Layout(host, frozen(target_dtype(host, dtype)), target_order(host, order))
        recent = None
    bounds = bounds or (start, start + host.nbytes)
    if record is not None and (record() is not owner or record.bounds != bounds):
        record = store.find(owner, bounds)
    result, ptr = None, 0
    try:
        if want is _COPY:
            # The copy is what the caller needs, so it gets its room before the mirror does.
            result, ptr = new_like(store.backend, context, layout, stream, store.resource)
        if ptr or (want is _SHARED and recent is None):
            quick = _shortcut(
                store, context, record, owner, bounds, start, layout, ptr, stream, mode, False
            )
            if quick is not None:
                array, mirror, span = quick
                # A loop over batches would note each one in vain.
                if record is not None and not (ptr and record.recent):
                    _note(record, signature, host, dtype, mirror, Route(mirror.image, span), layout)
                return result if ptr else array, mirror, span
        request = Request(store, context, want, host, owner, bounds, layout, stream, mode)
        request.fill_in(result, ptr)
    finally:
        result = None  # Otherwise a traceback would keep the allocation.
    request.run(record := store.find(owner, bounds), recent)
    if request.mirror is None:
        return request.result, *_NOWHERE
    if record is not None:
        _note(record, signature, host, dtype, request.mirror, request.route, layout)
    answer = request.found if want is _PRESENCE else request.result
    return answer, request.mirror, request.route.span


def _note(
    record: Owner,
    signature: tuple[Any, ...],
    host: Array,
    dtype: Any,
    mirror: Mirror,
    route: Route,
    layout: Layout,
) -> None:
    # The fields of a structured dtype can be renamed in place, which a signature would not show.
    if host.dtype.names is layout.dtype.names is None:
        record.recent = Recent(signature, (host.dtype, dtype), mirror, route, layout)


def _shortcut(
    store: Store,
    context: Context,
    record: Owner | None,
    owner: object,
    bounds: Span,
    start: int,
    layout: Layout,
    ptr: int,
    stream: Stream,
    mode: str,
    reused: bool,
) -> tuple[DeviceArray, Mirror, Span] | None:
    """Serve a run of the owner's own bytes, if that is a hit or all of a new owner."""
    low, high = bounds
    if not (layout.plain and low <= start < start + layout.nbytes <= high):
        return None
    image, span = Image.of_bytes(low, high), (start - low, start - low + layout.nbytes)
    if record is None:
        if layout.nbytes != high - low:
            return None
        mirror = store.add(context, owner, bounds, image, layout)
        array = first_upload(store, mirror, layout, ptr, stream, mode, reused)
    elif (known := record.mirrors.get((context.id, image))) is not None:
        array = hit(store, mirror := known, span, layout, ptr, stream, mode)
    else:
        return None
    return None if array is None else (array, mirror, span)


class Filled(NamedTuple):
    sent: int  # In bytes. The gaps of a strided view can make these more than were asked for.
    changed: int = 0  # This many bytes of the host had changed since they were last sent.
    cached: bool = True


HIT = Filled(0)


def fill(
    store: Store,
    context: Context,
    host: Array,
    owner: object,
    bounds: Span,
    layout: Layout,
    ptr: int,
    stream: Stream,
    by_hook: bool = False,
) -> Filled:
    """Queue a copy of `host` to the dense array at `ptr`, which any library may have allocated."""
    mode, record = store.validate, store.find(owner, bounds)
    start = address(host)
    quick = _shortcut(store, context, record, owner, bounds, start, layout, ptr, stream, mode, True)
    if quick is not None:
        return HIT if record is not None else Filled(layout.nbytes, 0, not quick[1].dropped)
    request = Request(store, context, _HOOKED, host, owner, bounds, layout, stream, mode)
    request.fill_in(None, ptr)
    request.run(store.find(owner, bounds), None)
    cached = request.mirror is not None and not request.mirror.dropped
    return Filled(request.sent, request.changed, cached)


def fill_bytes(
    store: Store,
    context: Context,
    owner: object,
    bounds: Span,
    start: int,
    nbytes: int,
    ptr: int,
    stream: Stream,
) -> Filled:
    """As `fill` by the hook, for the bytes at an address within `bounds`."""
    host = array_at(start, (nbytes,), (1,), BYTE)
    return fill(store, context, host, owner, bounds, Layout(host, BYTE, "C"), ptr, stream, True)


def _already_there(
    store: Store, context: Context, want: Want, array: Any, dtype: Any, order: Any, stream: Stream
) -> DeviceArray | None:
    """As in cupy.asarray: the array itself, unless it must be converted or change devices."""
    store.check_open()
    view = context.framework.inspect(array)
    layout = Layout.of(array, dtype, order)
    keeps_order = order in (None, "K", "k", "A", "a") or layout.dense
    keeps_dtype = dtype is None or not layout.cast  # A view can be in the other byte order.
    if keeps_dtype and keeps_order and view.device == context.device.ordinal:
        return array
    if want is _LOOKUP or want is _PRESENCE:
        return None
    result, _ = new_like(store.backend, context, layout, stream, store.resource)
    try:
        assign(context, result, array, stream)
    except BaseException:
        del result  # Otherwise the traceback would keep the allocation.
        raise
    return result
