"""CuPy: `array`, `asarray` and `asanyarray`, which would copy to pinned memory on one thread.

They look up `_core.array` on each call, so patching that reaches names that were imported earlier.
`ndarray.set` and `get` reach the driver, so they have only thin wrappers.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from memotable._native import loader
from memotable.copy.synchronous import new_like
from memotable.cuda.context import Context
from memotable.cuda.framework import DeviceArray
from memotable.diagnostics.traffic import Reason, traffic
from memotable.hook import copies, rules
from memotable.hook.adapter import (
    Adapter,
    UnrecognizedError,
    find_array_owner,
    is_noticed,
    require,
    require_version,
)
from memotable.hook.copies import DeclinedError, Upload, wait
from memotable.hook.fallback import examine, guarded
from memotable.hook.naming import UploadListener
from memotable.hook.state import HookState
from memotable.host import Array
from memotable.host.layout import Layout, order_for
from memotable.libraries.cupy.allocators import AllocatorGuard

_ENTRY_POINTS = "array", "asarray", "asanyarray"
_ARRAYS = np.ndarray, np.memmap
_LABELLED = {"DataFrame": "pandas", "Series": "pandas", "DataArray": "xarray", "Variable": "xarray"}


class CupyAdapter(Adapter):
    name = "cupy"

    def __init__(self, module: Any, state: HookState) -> None:
        super().__init__(module, state)
        require_version("cupy", module.__version__)
        require(module, "cuda.Stream.from_external", "cuda.memory._set_thread_local_allocator")
        if module.cuda.runtime.is_hip:
            raise UnrecognizedError("it is built for ROCm")
        if os.environ.get("CUPY_ENABLE_UMP", "0") != "0":
            raise UnrecognizedError("with CUPY_ENABLE_UMP it makes no copies")
        self._cupy = module
        self._guard = AllocatorGuard(module, state)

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
        for pool in cupy.cuda.MemoryPool, cupy.cuda.MemoryAsyncPool:
            self.wrap(pool, "free_all_blocks", self.emptying)
        if not loader.why_unavailable():
            listener = UploadListener(self, self.state, find_array_owner)
            self.wrap(cupy.ndarray, "set", functools.partial(_wrap_set, listener))
            self.wrap(cupy.ndarray, "get", listener.naming_nothing)

    def remove(self) -> None:
        super().remove()
        self._guard.remove()

    def cap(self, context: Context) -> int | None:
        cap = context.framework.cap_of()
        return None if cap is None else cap.limit - cap.used

    def _wrap_creation(self, ours: Callable[..., Any], stock: Callable[..., Any]) -> Any:
        state, device_array = self.state, self._cupy.ndarray

        def create(*args: Any, **options: Any) -> Any:
            obj = args[0] if args else None
            if (kind := type(obj)) is device_array:
                return stock(*args, **options)
            host = obj if kind in _ARRAYS else examine(functools.partial(_exposed, obj), None)
            if host is None or not is_noticed(host.nbytes):
                return stock(*args, **options)
            examine(self._guard.renew, None)

            def work(stock: Callable[[], DeviceArray]) -> DeviceArray:
                a = np.asarray(host)
                return copies.upload(
                    self, state, a, lambda copy: ours(copy, a, *args, **options), stock
                )

            return guarded(work, lambda: stock(*args, **options))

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
        backend = upload.store.backend
        context = backend.current() if backend.contexts else traffic.time_start(backend.current)
        if not context.primary:  # CuPy would switch to the primary one.
            raise DeclinedError
        upload.refuse_pinned()
        if upload.reason in (Reason.FIRST, Reason.NEW) and rules.is_refilled(host):
            upload.reason = Reason.REFILLED
            raise upload.leave_to_library(None)
        layout, stream = Layout.of(host, dtype, order_for(obj, order)), context.resolve(None)
        result, ptr = new_like(context, layout, stream)
        upload.send(context, layout, ptr, stream)
        if blocking:
            upload.waited += copies.seconds_of(functools.partial(wait, context, stream))
        return result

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


def _wrap_set(listener: UploadListener, stock: Callable[..., None]) -> Any:
    def set(array: DeviceArray, *args: Any, **options: Any) -> None:
        host = args[0] if args else options.get("arr")
        return listener.call(host, stock, array, *args, **options)

    return set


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


ADAPTER = CupyAdapter
