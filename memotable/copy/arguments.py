"""Checking the two sides of a copy."""

from typing import Any

import numpy as np

from memotable.cuda.context import Context
from memotable.cuda.driver import Stream
from memotable.cuda.framework import DeviceArray, DeviceView
from memotable.errors import UnsupportedArrayError
from memotable.host import Array
from memotable.host.layout import target_dtype


def device_array(context: Context, obj: object, name: str) -> tuple[DeviceArray, DeviceView]:
    array = context.framework.expect_on_device(obj)
    if array is None:
        raise TypeError(f"{name} must be a device array, not {type(obj).__name__}")
    return array, context.framework.inspect(array)


def check_alike(out: Any, shape: tuple[int, ...], dtype: np.dtype[Any], name: str = "out") -> None:
    if out.shape != shape:
        raise ValueError(f"{name} has shape {out.shape}, but must have shape {shape}")
    if out.dtype != dtype:
        raise ValueError(f"{name} has dtype {out.dtype}, but must have dtype {dtype}")


def check_device(context: Context, view: DeviceView, name: str) -> None:
    if view.device != context.info.device:
        raise ValueError(f"{name} is on device {view.device}, but {context.info.device} is current")


def as_native(array: DeviceArray) -> DeviceArray:
    """The same bytes. CuPy makes views in the other byte order, but allocates no such array."""
    return array if array.dtype.isnative else array.view(target_dtype(array, None))


def assign(context: Context, target: DeviceArray, source: DeviceArray, stream: Stream) -> None:
    """Queue `target[...] = source`, for device arrays of one shape."""
    driver, framework = context.driver, context.framework
    if not target.nbytes:
        return
    to, of = framework.inspect(target), framework.inspect(source)
    # CuPy's `copyto`, like `ndarray.set` and `with Device()`, switches to the primary context.
    alike = to.order and (to.order, to.device, target.dtype) == (of.order, of.device, source.dtype)
    if alike and abs(to.ptr - of.ptr) >= target.nbytes:
        driver.copy_on_device(to.ptr, of.ptr, target.nbytes, stream.handle)
    elif context.primary:
        framework.assign(target, source, stream)
    else:
        raise UnsupportedArrayError(
            "this copy on the device takes a CuPy kernel, and CuPy runs those only in a primary "
            "context: use contiguous device arrays of one dtype and order in your own"
        )


def host_destination(context: Context, out: object) -> Array:
    """`out` as a plain ndarray that may be written."""
    if not isinstance(out, np.ndarray) or context.framework.on_device(out) is not None:
        raise TypeError(f"out must be a NumPy array on the host, not this {type(out).__name__}")
    if not out.flags.writeable:
        raise ValueError("out is read-only")
    return np.asarray(out)
