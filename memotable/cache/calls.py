"""The way into a table: from a caller's object to a hit, a first upload or a request."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from memotable.cache.entry import DROPPED, Entry
from memotable.cache.hits import hit, new_plan, plan_for_bytes
from memotable.cache.kinds import COPY, FILL, HOOKED, LOOKUP, PRESENCE, SHARED, CallKind
from memotable.cache.owners import HitPlan, OwnerRef
from memotable.cache.requests import Request
from memotable.cache.store import Store
from memotable.cache.whole_upload import whole_upload
from memotable.copy.arguments import assign
from memotable.copy.synchronous import new_like
from memotable.cuda.context import Context
from memotable.cuda.driver import Stream
from memotable.cuda.framework import DeviceArray
from memotable.host import Array, Span
from memotable.host.image import BYTE, Image
from memotable.host.layout import Layout, frozen, order_for, target_dtype, target_order
from memotable.host.memory import address, array_at
from memotable.host.tokens import token_of
from memotable.libraries.inputs import as_host_array, find_owner, owner_of

Answer = tuple[DeviceArray | None, Entry | None, Span]  # The result, and where it came from.
_NO_ENTRY = None, (0, 0)


def ask(
    store: Store,
    context: Context,
    kind: CallKind,
    a: Any,
    dtype: Any,
    order: Any,
    stream: Stream,
    mode: str,
) -> Answer:
    """Answer an explicit call for the array `a`. For `PRESENCE` the result is True or None."""
    owner: object
    bounds: Span | None
    if type(a) is np.ndarray and (dtype is None or not a.dtype.hasobject):
        host = a
        owner, bounds = (token_of(a), None) if a.flags.owndata else owner_of(a)
    elif (array := context.framework.on_device(a)) is not None:
        return _from_device_array(store, context, kind, array, dtype, order, stream), *_NO_ENTRY
    else:
        host, order = as_host_array(a, dtype), order_for(a, order)
        owner, bounds = find_owner(a, host)
    # All this is read afresh each time: a live array's shape, strides, dtype and data can change.
    start = address(host)
    bounds = bounds or (start, start + host.nbytes)
    key = context.id, start, host.shape, host.strides, id(host.dtype), id(dtype), id(order)
    owner_ref = store.find(owner, bounds)
    plan = owner_ref.plans.get(key) if owner_ref is not None and owner_ref.plans else None
    if plan is not None:
        layout = plan.layout
    else:
        store.check_open()
        # An emulated device array is an ndarray too, but is never a known owner.
        if owner_ref is None and (array := context.framework.on_device(host)) is not None:
            return _from_device_array(store, context, kind, array, dtype, order, stream), *_NO_ENTRY
        layout = Layout(host, frozen(target_dtype(host, dtype)), target_order(host, order))
        if owner_ref is not None and layout.plain:
            plan = new_plan(owner_ref, context, start, layout.nbytes)
            _remember(owner_ref, key, plan, layout, host.dtype, dtype, order)
    result, ptr = None, 0
    try:
        if kind is COPY:
            # The copy is what the caller needs, so it gets its room before the entry does.
            result, ptr = new_like(context, layout, stream, store.resource)
        if plan is not None and (array := hit(store, plan, kind, ptr, stream, mode)) is not None:
            return result if ptr else array, plan.entry, plan.route.span
        if owner_ref is None and (ptr or kind is SHARED) and _is_whole(start, layout, bounds):
            entry = store.add(context, owner, bounds, Image.of_bytes(*bounds), layout)
            if (array := whole_upload(store, entry, kind, layout, ptr, stream, mode)) is not None:
                return result if ptr else array, entry, (0, layout.nbytes)
        request = Request(store, context, kind, host, owner, bounds, layout, stream, mode)
        request.set_destination(result, ptr)
    finally:
        result = None  # Otherwise a traceback would keep the allocation.
    request.run(plan)
    if request.entry is None:
        return request.result, *_NO_ENTRY
    if owner_ref is not None and (plan is None or plan.entry is not request.entry):
        plan = HitPlan(request.entry, request.route, layout.nbytes)
        _remember(owner_ref, key, plan, layout, host.dtype, dtype, order)
    answer = request.is_hit if kind is PRESENCE else request.result
    return answer, request.entry, request.route.span


def _remember(
    owner_ref: OwnerRef,
    key: Hashable,
    plan: HitPlan | None,
    layout: Layout,
    source: Any,
    *arguments: Any,
) -> None:
    """Keep `plan` under `key`, with the objects whose ids are in that key."""
    if plan is not None:
        plan.layout, plan.arguments = layout, (source, *arguments)
        # The fields of a structured dtype can be renamed in place, which the key would not show.
        if source.names is layout.dtype.names is None:
            owner_ref.remember(key, plan)


def _is_whole(start: int, layout: Layout, bounds: Span) -> bool:
    return layout.plain and layout.nbytes > 0 and bounds == (start, start + layout.nbytes)


class FillResult(NamedTuple):
    """What `fill` or `fill_bytes` has done."""

    sent: int  # Bytes uploaded. A strided view's gaps can make this more than was asked for.
    changed: int = 0  # This many bytes of the host had changed since they were last sent.
    cached: bool = True


HIT = FillResult(0)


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
) -> FillResult:
    """Queue a copy of `host` to the dense array at `ptr`, which any library may have allocated."""
    kind, owner_ref, plan = HOOKED if by_hook else FILL, store.find(owner, bounds), None
    if owner_ref is not None and layout.plain:
        plan = plan_for_bytes(owner_ref, context, address(host), layout.nbytes)
    if plan is not None and hit(store, plan, kind, ptr, stream, store.validate):
        return HIT
    return _fill_after_miss(store, context, kind, host, owner, bounds, layout, plan, ptr, stream)


def fill_bytes(
    store: Store,
    context: Context,
    owner: object,
    bounds: Span,
    start: int,
    nbytes: int,
    ptr: int,
    stream: Stream,
) -> FillResult:
    """As `fill` by the hook, for the bytes at an address within `bounds`."""
    owner_ref = store.find(owner, bounds)
    plan = None if owner_ref is None else plan_for_bytes(owner_ref, context, start, nbytes)
    if plan is not None and hit(store, plan, HOOKED, ptr, stream, store.validate):
        return HIT
    layout = Layout(host := array_at(start, (nbytes,), (1,), BYTE), BYTE, "C")
    return _fill_after_miss(store, context, HOOKED, host, owner, bounds, layout, plan, ptr, stream)


def _fill_after_miss(
    store: Store,
    context: Context,
    kind: CallKind,
    host: Array,
    owner: object,
    bounds: Span,
    layout: Layout,
    plan: HitPlan | None,
    ptr: int,
    stream: Stream,
) -> FillResult:
    """The rest of `fill` and `fill_bytes`, when `hit` has not served them."""
    mode = store.validate
    if store.find(owner, bounds) is None and _is_whole(address(host), layout, bounds):
        entry = store.add(context, owner, bounds, Image.of_bytes(*bounds), layout)
        if whole_upload(store, entry, kind, layout, ptr, stream, mode):
            return FillResult(layout.nbytes, 0, entry.state is not DROPPED)
    request = Request(store, context, kind, host, owner, bounds, layout, stream, mode)
    request.set_destination(None, ptr)
    request.run(plan)
    cached = request.entry is not None and request.entry.state is not DROPPED
    return FillResult(request.sent_bytes, request.changed_bytes, cached)


def _from_device_array(
    store: Store,
    context: Context,
    kind: CallKind,
    array: Any,
    dtype: Any,
    order: Any,
    stream: Stream,
) -> DeviceArray | None:
    """As in cupy.asarray: the array itself, unless it must be converted or change devices."""
    store.check_open()
    view = context.framework.inspect(array)
    layout = Layout.of(array, dtype, order)
    keeps_order = order in (None, "K", "k", "A", "a") or layout.dense
    keeps_dtype = dtype is None or not layout.cast  # A view can be in the other byte order.
    if keeps_dtype and keeps_order and view.device == context.device.ordinal:
        return array
    if kind is LOOKUP or kind is PRESENCE:
        return None
    result, _ = new_like(context, layout, stream, store.resource)
    try:
        assign(context, result, array, stream)
    except BaseException:
        del result  # Otherwise the traceback would keep the allocation.
        raise
    return result
