"""`upload` and `download`, and the set-up that their async forms share."""

from typing import Any, NamedTuple

import numpy as np

from memotable.copy.arguments import (
    as_native,
    assign,
    check_alike,
    check_device,
    device_array,
    host_destination,
)
from memotable.copy.staging import stager
from memotable.copy.staging.pending import PendingCopy
from memotable.cuda.backends import backend_for
from memotable.cuda.context import Backend, Context
from memotable.cuda.driver import Stream
from memotable.cuda.framework import DeviceArray
from memotable.cuda.resource import Resource
from memotable.detect.registry import registry
from memotable.host import Array
from memotable.host.image import CopyPlan, Image
from memotable.host.layout import Layout, Order, check_dtype, order_for
from memotable.host.memory import address
from memotable.libraries.inputs import as_host_array
from memotable.memory import allocator, reclaim_stages
from memotable.memory.resources.sources import default_resource


class CopyOperands(NamedTuple):
    """The two sides of a copy. The device side is dense."""

    layout: Layout
    host: Array
    device: DeviceArray
    ptr: int
    result: Any  # the destination, as the caller gets it


def send_whole(context: Context, a: Array, layout: Layout, ptr: int, stream: Stream) -> None:
    if layout.plain:
        stager.send_bytes(context, address(a), layout.nbytes, ptr, stream)
    else:
        stager.send(context, CopyPlan.whole(a, layout), ptr, stream)


def send_new(
    context: Context,
    a: Array,
    layout: Layout,
    stream: Stream,
    resource: Resource | None = None,
) -> DeviceArray:
    """Upload to a new private array."""
    array, ptr = new_like(context, layout, stream, resource)
    try:
        send_whole(context, a, layout, ptr, stream)
    except BaseException:
        del array  # or the traceback would keep the allocation
        raise
    return array


def new_like(
    context: Context,
    layout: Layout,
    stream: Stream,
    resource: Resource | None = None,
) -> tuple[DeviceArray, int]:
    """An uninitialized array that is the caller's own, and its pointer."""
    framework, form = context.framework, (layout.shape, layout.dtype, layout.order)
    # CuPy's pool knows devices but not contexts, so in a user's own it would mix their memory up.
    if resource is None and context.primary and framework.allocator_serves(stream):
        try:
            return framework.library_empty(*form, stream)
        except MemoryError:
            pass
        return reclaim_stages.retry_with_reclaim(
            context, layout.nbytes, lambda: framework.library_empty(*form, stream)
        )
    resource = default_resource(context) if resource is None else resource
    block = allocator.allocate(context, resource, layout.nbytes, stream)
    try:
        return framework.wrap(block.ptr, *form, block.lend(), context.info.device, True), block.ptr
    finally:
        block.retire()


def dense_copy(
    context: Context, source: DeviceArray, order: Order, stream: Stream
) -> tuple[DeviceArray, int]:
    """A dense array with the very bytes of a device array's elements, and its pointer."""
    source = as_native(source)
    dense, ptr = new_like(context, Layout(source, source.dtype, order), stream)
    assign(context, dense, source, stream)
    return dense, ptr


def _device_destination(
    context: Context, out: Any, shape: Any, dtype: Any
) -> tuple[DeviceArray, Any]:
    target, view = device_array(context, out, "out")
    check_alike(target, shape, dtype)
    check_device(context, view, "out")
    exported = {} if out is target else getattr(out, "__cuda_array_interface__", {})
    # CuPy has no read-only flag, so it drops that of an array from elsewhere.
    if not getattr(target.flags, "writeable", True) or exported.get("data", (0, False))[1]:
        raise ValueError("out is read-only")
    return target, view


def plan_upload(context: Context, a: Any, out: Any, stream: Stream) -> CopyOperands:
    host = as_host_array(a)
    layout = Layout.of(host, None, order_for(a, None))
    if out is None:
        array, ptr = new_like(context, layout, stream)
        return CopyOperands(layout, host, array, ptr, array)
    target, view = _device_destination(context, out, host.shape, layout.dtype)
    if view.order is None:
        return CopyOperands(layout, host, *new_like(context, layout, stream), out)
    return CopyOperands(Layout(host, layout.dtype, view.order), host, target, view.ptr, out)


def finish_upload(context: Context, copy: CopyOperands, stream: Stream) -> None:
    """If `out` is strided, queue the copy to it from the dense array that was uploaded."""
    target = context.framework.expect_on_device(copy.result)
    if context.framework.inspect(target).order is None:
        assign(context, target, copy.device, stream)


def copy_on_device(context: Context, source: DeviceArray, out: Any, stream: Stream) -> DeviceArray:
    """An upload of what is on the device already."""
    if out is None:
        return source
    target, _ = _device_destination(context, out, source.shape, source.dtype)
    assign(context, target, source, stream)
    return out


def upload(
    a: Any, out: Any = None, *, stream: Any = None, backend: Backend | str | None = None
) -> DeviceArray:
    """Copy a host array to the device without caching it, for data that is used once.

    `a` may be changed or dropped as soon as this returns.

    Args:
        a: A host array, in any layout. A device array is copied to `out`, or else used as it is.
        out: A device array with `a`'s shape and dtype, which may be strided. None makes a new one.
        stream: The stream (or its handle) that the copy is queued on. None is CuPy's current one.
        backend: "cuda", "emulated" or a backend object. None is the process's default.

    Returns:
        `out`, or a new device array that is the caller's own.
    """
    backend = backend_for(backend, out, stream, a)
    context = backend.current()
    stream = context.resolve(stream)
    source = context.framework.on_device(a)
    if out is None:
        if source is not None:
            return source
        host = a if type(a) is np.ndarray else as_host_array(a)
        return send_new(context, host, Layout.of(host, None, order_for(a, None)), stream)
    if source is not None:
        copy_on_device(context, source, out, stream)
    else:
        copy = plan_upload(context, a, out, stream)
        send_whole(context, copy.host, copy.layout, copy.ptr, stream)
        finish_upload(context, copy, stream)
    # This keeps both arrays alive, since their allocators know nothing of the stream.
    PendingCopy(context, stream, (source, out))
    return out


def source_context(backend: Backend, d: Any) -> Context:
    """A context on `d`'s device, which need not be the current one."""
    context = backend.current()
    return context.backend.on_device(device_array(context, d, "d")[1].device)


def plan_download(context: Context, d: Any, out: Any, stream: Stream) -> CopyOperands:
    source, view = device_array(context, d, "d")
    order = view.order or "C"
    if out is None:
        out = np.empty(source.shape, source.dtype, order)
    host = host_destination(context, out)
    check_alike(host, source.shape, source.dtype)
    layout = Layout(host, source.dtype, order)
    if view.order is not None:
        return CopyOperands(layout, host, source, view.ptr, out)
    return CopyOperands(layout, host, *dense_copy(context, source, order, stream), out)


def download(
    d: Any, out: Any = None, *, stream: Any = None, backend: Backend | str | None = None
) -> Array:
    """Copy a device array to the host, and wait until the values are there.

    Args:
        d: The device array, in any layout.
        out: A NumPy array with `d`'s shape and dtype, which may be strided. None makes a new one.
        stream: The stream (or its handle) that the copy is queued on. None is CuPy's current one.
        backend: "cuda", "emulated" or a backend object. None is the process's default.

    Returns:
        `out`, or a new NumPy array in `d`'s order.
    """
    backend = backend_for(backend, d, stream)
    context = backend.current()
    source, view = device_array(context, d, "d")
    if out is None and view.order is not None and view.device == context.info.device:
        check_dtype(source.dtype)
        new: Array = np.empty(source.shape, source.dtype, view.order)
        image = Image.of_bytes(start := address(new), start + new.nbytes)
        stager.fetch(context, image, view.ptr, context.resolve(stream))
        return new
    with context.backend.on_device(view.device) as context:
        stream = context.resolve(stream)
        copy = plan_download(context, d, out, stream)
        try:
            image = Image.of(copy.host, copy.layout)
            stager.fetch(context, image, copy.ptr, stream)
        finally:
            if out is not None:
                registry.note_written(copy.host)
    result: Array = copy.result
    return result
