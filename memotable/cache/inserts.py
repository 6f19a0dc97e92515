"""Making an entry out of device memory that is known to hold a host array's values."""

from typing import Any

import numpy as np

from memotable.cache import loans
from memotable.cache.admission import ContendedError, reserve
from memotable.cache.entry import Entry, Extent
from memotable.cache.routes import direct_route
from memotable.cache.stats import call_site
from memotable.cache.store import JobStatus, Store
from memotable.copy.arguments import check_alike, check_device, device_array
from memotable.cuda.context import Context
from memotable.cuda.driver import Stream
from memotable.errors import ForeignPointerError, OutOfMemoryError, UnsupportedArrayError
from memotable.host import memory
from memotable.host.layout import Layout, Order
from memotable.host.memory import overlap
from memotable.libraries.inputs import as_host_array, find_owner
from memotable.memory.allocation import Allocation
from memotable.memory.resources.sources import DriverResource


def insert(store: Store, a: Any, device: Any, stream: Any) -> None:
    """Make `device` the entry of `a`. If this raises, a raw pointer is still the caller's."""
    context = store.backend.current()
    stream = context.resolve(stream)
    if context.framework.on_device(a) is not None:
        raise UnsupportedArrayError("the first argument must be the host array, not a device array")
    host = as_host_array(a)
    owner, bounds = find_owner(a, host)
    layout = Layout.of(host)
    if _is_pointer(device):
        source, ptr = None, _check_pointer(context, int(device), layout)
    else:
        source, ptr, order = _check_array(context, device, layout)
        if overlap((ptr, ptr + layout.nbytes), memory.address_range(host)):
            raise TypeError("device must be a device array, not the host array's own memory")
        layout = Layout(host, layout.dtype, order)
    route = direct_route(host, layout, bounds)

    no_room_messages: list[str] = []

    def job(entry: Entry) -> JobStatus:
        extent, replaced = Extent(entry, route.span), entry.replaced_by(route.span)
        try:
            _reserve(store, extent, replaced)
        except OutOfMemoryError as error:  # This leaves the entry whole.
            entry.release(extent)
            no_room_messages.append(str(error))
            return JobStatus.RETRY if isinstance(error, ContendedError) else JobStatus.DECLINED
        store.apply_writes(entry)  # Earlier writes must not invalidate the insert later.
        entry.monitor.invalidate(route.span)
        if extent.nbytes:
            entry.monitor.adopt(route.span, store.validate)
            entry.install(extent, replaced)
        _adopt(store, extent, ptr, source, stream)
        entry.site, entry.layout, entry.is_explicit = call_site(), layout, True
        with store.lock:
            store.mark_live(entry)
            context.device.note("insert")
        store.trace("insert", entry, ", by the caller")
        return JobStatus.DONE

    while True:
        entry = store.add(context, owner, bounds, route.image, layout)
        if (status := store.work_on(entry, job)) is JobStatus.DONE:
            return
        if status is JobStatus.DECLINED:
            raise OutOfMemoryError(no_room_messages[-1])
        if status is JobStatus.UNAVAILABLE:
            store.drop(entry, "replace")


def _reserve(store: Store, extent: Extent, replaced: set[Extent]) -> None:
    entry = extent.entry
    entry.owned[extent] = None
    growth = extent.growth_over(replaced)
    entry.set_busy((extent.start, extent.stop))
    try:
        reserve(store.lru(entry.context), extent, growth, needed=True)
    finally:
        entry.set_busy()


def _is_pointer(device: object) -> bool:
    """Whether `device` is an integer or a CUdeviceptr. CuPy would free a MemoryPointer itself."""
    if isinstance(device, bool | float) or hasattr(device, "ptr"):
        return False
    return isinstance(device, np.integer) or (
        hasattr(device, "__int__") and not hasattr(device, "shape")
    )


def _check_array(context: Context, device: Any, layout: Layout) -> tuple[Any, int, Order]:
    array, view = device_array(context, device, "device")
    check_alike(array, layout.shape, layout.dtype, "the device array")
    check_device(context, view, "the device array")
    if view.order is None:
        raise ValueError("the device array must be contiguous")
    return array, view.ptr, view.order


def _check_pointer(context: Context, ptr: int, layout: Layout) -> int:
    size = context.driver.allocation_size(ptr) if ptr > 0 else None
    if size is None:
        raise ForeignPointerError(f"{ptr:#x} does not start a cuMemAlloc block of this context")
    if ptr in context.pointers:
        raise ForeignPointerError(f"{ptr:#x} belongs to memotable already")
    if size < layout.nbytes:
        raise ValueError(
            f"the block at {ptr:#x} has {size} bytes, but the array has {layout.nbytes}"
        )
    return ptr


def _adopt(store: Store, extent: Extent, ptr: int, source: Any, stream: Stream) -> None:
    context = extent.entry.context
    extent.allocation = allocation = Allocation(context, None, ptr, extent.nbytes, stream, source)
    driver = context.driver
    was_idle = driver.call_relaxed(driver.is_idle, stream.handle)
    allocation.written = context.mark(stream.handle)
    loans.note_lent(extent, (extent.start, extent.stop), stream, is_permanent=True)
    if was_idle:  # The caller may take the array for complete, and write it on any stream at once.
        driver.call_relaxed(driver.synchronize_stream, stream.handle)
    if source is None:  # Until here a failure leaves the pointer the caller's.
        resource = DriverResource(store.backend)
        resource.adopt(context, ptr)
        allocation.adopt(resource, ptr, extent.nbytes)
