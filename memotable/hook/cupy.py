"""CuPy: `array`, `asarray`, `asanyarray`, and `ndarray.set` and `get`, which `asnumpy` calls."""

import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from memotable.device.context import Context
from memotable.frameworks.base import DeviceArray
from memotable.hook.adapter import (
    Adapter,
    UnrecognizedError,
    examine,
    is_noticed,
    require,
    require_version,
)
from memotable.hook.allocators import AllocatorGuard
from memotable.hook.copier import Copier
from memotable.hook.copies import DeclinedError, Download, Upload
from memotable.host import Array
from memotable.host.layout import Layout, order_for, target_order
from memotable.transfer.copies import dense_copy, new_like

_ENTRY_POINTS = "array", "asarray", "asanyarray"
_ARRAYS = np.ndarray, np.memmap
_LABELLED = {"DataFrame": "pandas", "Series": "pandas", "DataArray": "xarray", "Variable": "xarray"}


class CupyAdapter(Adapter):
    name = "cupy"

    def __init__(self, module: Any, copier: Copier) -> None:
        super().__init__(module, copier)
        require_version("cupy", module.__version__)
        require(module, "cuda.Stream.from_external", "cuda.memory._set_thread_local_allocator")
        if module.cuda.runtime.is_hip:
            raise UnrecognizedError("it is built for ROCm")
        if os.environ.get("CUPY_ENABLE_UMP", "0") != "0":
            raise UnrecognizedError("with CUPY_ENABLE_UMP it makes no copies")
        self._cupy = module
        self._guard = AllocatorGuard(module, copier)

    def patch(self) -> None:
        cupy = self._cupy
        self._guard.patch(self.patches)
        if _goes_through_core(cupy):  # This also reaches names that were imported earlier.
            targets = [(cupy._core, "array")]
        else:
            targets = [(cupy, name) for name in _ENTRY_POINTS]
        for module, name in targets:
            ours = self._array if name == "array" else self._asarray
            self.wrap(module, name, functools.partial(self._wrap_creation, ours))
        self.wrap(cupy.ndarray, "set", self._wrap_set)
        self.wrap(cupy.ndarray, "get", self._wrap_get)

    def remove(self) -> None:
        super().remove()
        self._guard.remove()

    def cap(self, context: Context) -> int | None:
        cap = context.framework.cap_of()
        return None if cap is None else cap.limit - cap.used

    # Uploads

    def _wrap_creation(self, ours: Callable[..., Any], stock: Callable[..., Any]) -> Any:
        copier, device_array = self.copier, self._cupy.ndarray

        def create(*args: Any, **options: Any) -> Any:
            obj = args[0] if args else None
            if (kind := type(obj)) is device_array:
                return stock(*args, **options)
            host = obj if kind in _ARRAYS else examine(functools.partial(_exposed, obj), None)
            if host is None or not is_noticed(host.nbytes):
                return stock(*args, **options)
            if (rest := copier.at_rest(host.nbytes)) is not None:
                rest.repeat(host.nbytes)
                return stock(*args, **options)
            examine(self._guard.renew, None)
            return self.upload(
                host,
                lambda upload: ours(upload, np.asarray(host), *args, **options),
                lambda: stock(*args, **options),
            )

        return create

    def _array(
        self,
        upload: Upload,
        host: Array,
        obj: object,
        dtype: Any = None,
        copy: Any = True,
        order: str | None = "K",
        subok: bool = False,
        ndmin: int = 0,
        blocking: bool = False,
    ) -> DeviceArray:
        """From `obj` on, this has the signature of cupy.array."""
        if subok or not 0 <= ndmin <= host.ndim or not (copy is True or copy is None):
            raise DeclinedError
        if dtype is not None and not _plain_cast(host.dtype, np.dtype(dtype)):
            raise DeclinedError
        if dtype is not None and not isinstance(obj, np.ndarray) and np.dtype(dtype) != host.dtype:
            raise DeclinedError  # The object would convert itself, in its own way.
        layout = Layout.of(host, dtype, order_for(obj, order))

        def work(context: Context) -> DeviceArray:
            stream = upload.stream(context, None, host)
            result, ptr = new_like(upload.store.backend, context, layout, stream)
            upload.send(context, host, layout, ptr, stream)
            if blocking:
                upload.wait(context, stream)
            return result

        return upload.visit(None, work)

    def _asarray(
        self,
        upload: Upload,
        host: Array,
        a: object,
        dtype: Any = None,
        order: str | None = None,
        *,
        copy: Any = None,
        blocking: bool = False,
    ) -> DeviceArray:
        """From `a` on, this has the signature of cupy.asarray and cupy.asanyarray."""
        return self._array(upload, host, a, dtype, copy, order, blocking=blocking)

    def _wrap_set(self, stock: Callable[..., None]) -> Any:
        def set(array: DeviceArray, *args: Any, **options: Any) -> None:
            host: Any = args[0] if args else options.get("arr")
            if type(host) not in _ARRAYS or not is_noticed(host.nbytes):
                return stock(array, *args, **options)
            return self.upload(
                host,
                lambda upload: self._set(upload, array, *args, **options),
                lambda: stock(array, *args, **options),
            )

        return set

    def _set(self, upload: Upload, array: DeviceArray, arr: Array, stream: Any = None) -> None:
        host, view = np.asarray(arr), upload.store.backend.framework.inspect(array)
        if view.order is None or (host.shape, host.dtype) != (array.shape, array.dtype):
            raise DeclinedError
        layout = Layout(host, host.dtype, view.order)

        def work(context: Context) -> None:
            on = upload.stream(context, self._own_stream(context, view.device, stream), host)
            upload.send(context, host, layout, view.ptr, on)

        upload.visit(None, work)

    def _own_stream(self, context: Context, device: int, stream: Any) -> Any:
        """CuPy takes only its own streams, and uses the current device's for any array."""
        is_foreign = stream is not None and not hasattr(stream, "ptr")
        if is_foreign or device != context.device.ordinal:
            raise DeclinedError
        return stream

    # Downloads

    def _wrap_get(self, stock: Callable[..., Array]) -> Any:
        def get(array: DeviceArray, *args: Any, **options: Any) -> Array:
            if not is_noticed(array.nbytes):
                return stock(array, *args, **options)
            return self.download(
                array.nbytes,
                lambda download: self._get(download, array, *args, **options),
                lambda: stock(array, *args, **options),
            )

        return get

    def _get(
        self,
        download: Download,
        array: DeviceArray,
        stream: Any = None,
        order: str = "C",
        out: Any = None,
        blocking: bool = True,
    ) -> Array:
        """A copy to pageable memory blocks in CuPy too, whatever `blocking` says."""
        backend = download.store.backend
        if new := out is None:
            if (order := order.upper()) not in ("C", "F", "A"):
                raise DeclinedError
            fortran = order == "F" or (order == "A" and array.flags.f_contiguous)
            out = np.empty(array.shape, array.dtype, "F" if fortran else "C")
        elif type(out) not in _ARRAYS or (out.shape, out.dtype) != (array.shape, array.dtype):
            raise DeclinedError
        if not (out.flags.forc and out.flags.writeable):
            raise DeclinedError
        host = np.asarray(out)
        # A device array can be a view in the other byte order. CuPy swaps none of its bytes.
        layout = Layout(host, host.dtype, target_order(host, None))
        view = backend.framework.inspect(array)
        self._cupy._core.syncdetect._declare_synchronize()

        def work(context: Context) -> None:
            on = download.stream(context, self._own_stream(context, view.device, stream), host)
            _dense, ptr = array, view.ptr  # The array must outlive the copy.
            if not (array.flags.c_contiguous if layout.order == "C" else array.flags.f_contiguous):
                _dense, ptr = dense_copy(backend, context, array, layout.order, on)
            download.fetch(context, host, layout, ptr, on, new)

        download.visit(None, work)
        result: Array = out
        return result


def _goes_through_core(cupy: Any) -> bool:
    """Whether all the entry points still look up the private `cupy._core.array` when called."""
    core = getattr(cupy, "_core", None)
    functions = [getattr(cupy, name) for name in _ENTRY_POINTS]
    return hasattr(core, "array") and all(
        getattr(function, "__globals__", {}).get("_core") is core
        and {"_core", "array"} <= set(function.__code__.co_names)
        for function in functions
    )


def _exposed(obj: Any) -> Array | None:
    """The ndarray that a pandas or xarray object keeps all its values in, if there is one."""
    kind = type(obj)
    package = _LABELLED.get(kind.__name__)
    if package is None or kind.__module__.partition(".")[0] != package:
        return None
    if package == "xarray":  # Its public attributes would read a lazy array.
        data = getattr(getattr(obj, "variable", obj), "_data", None)
    else:  # Several blocks would be joined in a new array each time.
        blocks: Any = getattr(getattr(obj, "_mgr", None), "blocks", ())
        one = len(blocks) == 1 and type(blocks[0].values) is np.ndarray
        data = np.asarray(obj) if one else None
    return data if type(data) in _ARRAYS else None


def _plain_cast(source: np.dtype[Any], target: np.dtype[Any]) -> bool:
    """Between numbers, and with no ComplexWarning, which a hit would leave out."""
    return source.kind in "biufc" and target.kind in ("c" if source.kind == "c" else "biufc")
