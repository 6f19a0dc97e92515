"""Bare device arrays in place of CuPy's, so that explicit calls work on the fake driver."""

import math
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
from fake_driver import cu

from memotable.cuda import backends
from memotable.cuda.framework import DeviceView, Framework
from memotable.cuda.libcuda import CudaDriver


class BareArray:
    def __init__(self, ptr, shape, dtype, order, owner, device, writable):
        self.ptr, self.shape, self.dtype, self.order = ptr, shape, dtype, order
        self.owner, self.device = owner, device
        self.ndim, self.size = len(shape), math.prod(shape)
        self.nbytes = self.size * dtype.itemsize

    def get(self):
        values = np.empty(self.shape, self.dtype, self.order)
        cu.cuCtxSynchronize()
        cu.cuMemcpyDtoH_v2(values, self.ptr, self.nbytes)
        return values


class BareStream(SimpleNamespace):
    def __cuda_stream__(self):
        return 0, self.ptr


class BareFramework(Framework):
    xp = None
    wrap = BareArray
    null_stream = BareStream(ptr=0)

    def create_stream(self):
        return BareStream(ptr=cu.new("cuStreamCreate", 1))

    def current_stream(self):
        return self.null_stream

    def owns_handle(self, stream):
        return isinstance(stream, BareStream)

    def use_stream(self, stream):
        return nullcontext()

    def on_device(self, obj):
        return obj if isinstance(obj, BareArray) else None

    def inspect(self, array):
        return DeviceView(array.ptr, array.device, array.order)

    def assign(self, dst, src, stream):
        raise NotImplementedError("the fake driver runs no kernels")


def use_bare_arrays():
    """Call this before anything has asked for the default backend, which it returns."""
    backend = backends._named["cuda"] = backends.Backend(CudaDriver(), BareFramework())
    return backend
