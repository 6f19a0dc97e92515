"""Moving the bytes between a CPU tensor and a CUDA tensor."""

from collections.abc import Callable
from typing import Any

import numpy as np

from memotable.device.context import Context
from memotable.hook.adapter import UnrecognizedError, require
from memotable.hook.copies import DeclinedError, Download, Upload
from memotable.host import Array, tensors
from memotable.host.layout import Layout
from memotable.interrupts import reraise_interrupt

Tensor = Any

# A copy without a cast moves words, so it also serves the dtypes that NumPy lacks.
_WORDS = {dtype.itemsize: dtype for dtype in map(np.dtype, ["u1", "u2", "u4", "u8", "c16"])}
_INTEGERS, _FLOATS = ("uint8", "int8", "int16", "int32", "int64"), ("float32", "float64")
# These are the casts in which PyTorch and NumPy give the same bits, on any processor and any GPU.
_CASTS = {
    (f"torch.{source}", f"torch.{target}"): (np.dtype(source), np.dtype(target))
    for source in _INTEGERS + _FLOATS
    for target in (_FLOATS if source in _FLOATS else _INTEGERS + _FLOATS)
}


class Cuda:
    """All that is particular to PyTorch's CUDA devices. Without a GPU, tests stand in for it."""

    def __init__(self, torch: Any) -> None:
        if torch.version.hip:
            raise UnrecognizedError("it is built for ROCm")
        if not torch.version.cuda:
            raise UnrecognizedError("it is built without CUDA")
        require(torch, "_C._cuda_getCurrentRawStream", "_C._cuda_get_sync_debug_mode")
        self._torch = torch
        self._has_limit = True

    def is_device(self, device: Any) -> bool:
        return bool(device.type == "cuda")

    def ordinal(self, tensor: Tensor) -> int | None:
        """That of the tensor's GPU, if it is on one."""
        return tensor.get_device() if tensor.is_cuda else None

    def named(self, device: Any) -> Any:
        """The device that the argument of `Tensor.cuda` stands for."""
        named = self._torch.device
        return named("cuda", device) if device is None or type(device) is int else named(device)

    def empty_like(self, tensor: Tensor, **options: Any) -> Tensor:
        return self._torch.empty_like(tensor, **options)

    def stream(self, ordinal: int) -> Any:
        torch = self._torch
        return torch._C._cuda_getCurrentRawStream(ordinal) and torch.cuda.current_stream(ordinal)

    def reports_waits(self) -> bool:
        """Whether `set_sync_debug_mode` has asked for a warning or an error at a blocking copy."""
        return bool(self._torch._C._cuda_get_sync_debug_mode())

    def room(self, context: Context) -> int | None:
        cuda, device = self._torch.cuda, context.device
        if not (self._has_limit and cuda.is_initialized()) or device.ordinal >= cuda.device_count():
            return None
        try:
            with cuda.device(device.ordinal):  # Some versions would leave that device current.
                fraction = cuda.get_per_process_memory_fraction(device.ordinal)
        except RuntimeError as error:  # A pluggable allocator, such as RMM, has no such limit.
            reraise_interrupt(error)
            self._has_limit = False
            return None
        if fraction >= 1:
            return None
        return int(fraction * device.total - cuda.memory_reserved(device.ordinal))


def send(
    cuda: Cuda, upload: Upload, source: Tensor, allocate: Callable[[], Tensor], non_blocking: bool
) -> Tensor:
    """Upload to the dense tensor that `allocate` gives, and return that."""
    if cuda.reports_waits():
        raise DeclinedError
    target = allocate()
    if target.dtype == source.dtype:
        of = to = _WORDS[source.element_size()]
    elif (cast := _CASTS.get((str(source.dtype), str(target.dtype)))) is not None:
        of, to = cast
    else:
        raise DeclinedError
    host, ordinal = _in_order_of(target, tensors.view_as(source, of)), cuda.ordinal(target)
    assert ordinal is not None
    # PyTorch's casts never warn.
    quietly = upload.send if to is of else np.errstate(all="ignore")(upload.send)

    def work(context: Context) -> None:
        stream = upload.stream(context, cuda.stream(ordinal), host)
        quietly(context, host, Layout(host, to, "C"), target.data_ptr(), stream)
        if not non_blocking:
            upload.wait(context, stream)

    upload.visit(ordinal, work)
    return target


def fetch(cuda: Cuda, download: Download, source: Tensor, target: Tensor, new: bool) -> Tensor:
    """Download to a dense tensor of the same shape and dtype, and return that."""
    if cuda.reports_waits():
        raise DeclinedError
    ordinal, word = cuda.ordinal(source), _WORDS[source.element_size()]
    assert ordinal is not None
    if dense_axes(source) != dense_axes(target):  # The device is quicker at rearranging it.
        source = cuda.empty_like(target, device=cuda.named(ordinal)).copy_(source)
    host = _in_order_of(source, tensors.view_as(target, word))

    def work(context: Context) -> None:
        stream = download.stream(context, cuda.stream(ordinal), host)
        download.fetch(context, host, Layout(host, word, "C"), source.data_ptr(), stream, new)

    download.visit(ordinal, work)
    return target


def dense_axes(tensor: Tensor) -> list[int] | None:
    """Its axes from the slowest to the fastest, if its elements are adjacent and distinct."""
    shape, strides = tensor.shape, tensor.stride()
    axes = sorted(range(len(shape)), key=lambda axis: (shape[axis] > 1, -strides[axis]))
    step = 1
    for axis in reversed(axes):
        if shape[axis] > 1 and strides[axis] != step:
            return None
        step *= shape[axis]
    return axes


def _in_order_of(dense: Tensor, host: Array) -> Array:
    """`host` with its axes arranged so that C order is that of the tensor's memory."""
    if dense.is_contiguous():
        return host
    if (axes := dense_axes(dense)) is None:
        raise DeclinedError
    return host.transpose(axes)
