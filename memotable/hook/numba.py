"""Numba: `to_device`, `copy_to_device`, `copy_to_host`, and host arrays as kernel arguments."""

import functools
import importlib
import os
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from memotable.device.context import Context
from memotable.frameworks.modules import is_installed
from memotable.hook.adapter import Adapter, UnrecognizedError, is_noticed, require, require_version
from memotable.hook.copier import Copier
from memotable.hook.copies import DeclinedError, Download, Upload
from memotable.host import Array
from memotable.host.layout import Layout

_ARRAYS = np.ndarray, np.memmap
_BYTE = np.dtype(np.uint8)
_PER_THREAD = "NUMBA_CUDA_PER_THREAD_DEFAULT_STREAM", "CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM"


class _Thread(threading.local):
    allocates = False  # It is in a `copy_to_host` that makes its own result.


class NumbaAdapter(Adapter):
    name = "numba"

    def __init__(self, module: Any, copier: Copier) -> None:
        super().__init__(module, copier)
        if not is_installed("numba_cuda"):
            raise UnrecognizedError("this is Numba's own CUDA target: install numba-cuda")
        require_version("numba-cuda", importlib.import_module("numba_cuda").__version__)
        require(module, "cudadrv.driver")
        if "simulator" in module.cudadrv.driver.__name__:
            raise UnrecognizedError("its CUDA simulator is on")
        if any(os.environ.get(name, "0") != "0" for name in _PER_THREAD):
            raise UnrecognizedError("its default stream is the per-thread one")
        names = "host_to_device", "device_to_host", "device_pointer", "Stream"
        require(module, *(f"cudadrv.driver.{name}" for name in names), "dispatcher.wrap_arg")
        require(module, "cudadrv.devicearray.DeviceNDArrayBase.copy_to_host")
        self._cuda = module
        self._driver = module.cudadrv.driver
        self._thread = _Thread()

    def patch(self) -> None:
        self.wrap(self._driver, "host_to_device", self._wrap_to_device)
        self.wrap(self._driver, "device_to_host", self._wrap_to_host)
        arrays = self._cuda.cudadrv.devicearray
        self.wrap(arrays.DeviceNDArrayBase, "copy_to_host", self._wrap_copy_to_host)
        # Versions without this function copy a kernel's arguments through the two above.
        if hasattr(arrays, "_to_strided_memory_view"):
            self.wrap(self._cuda.dispatcher, "wrap_arg", self._wrap_hint)

    def _wrap_to_device(self, stock: Callable[..., None]) -> Any:
        def host_to_device(dst: Any, src: Any, size: int, stream: Any = 0) -> None:
            if not _is_noticed(src) or src.nbytes != size:
                return stock(dst, src, size, stream)
            return self.upload(
                src,
                lambda upload: self._send(upload, src, self._driver.device_pointer(dst), stream),
                lambda: stock(dst, src, size, stream),
            )

        return host_to_device

    def _wrap_copy_to_host(self, stock: Callable[..., Array]) -> Any:
        def copy_to_host(array: Any, ary: Any = None, stream: Any = 0) -> Array:
            try:
                self._thread.allocates = ary is None
                return stock(array, ary, stream)
            finally:
                self._thread.allocates = False

        return copy_to_host

    def _wrap_to_host(self, stock: Callable[..., None]) -> Any:
        def device_to_host(dst: Any, src: Any, size: int, stream: Any = 0) -> None:
            if not _is_noticed(dst) or dst.nbytes != size:
                return stock(dst, src, size, stream)
            return self.download(
                size,
                lambda copy: self._fetch(copy, dst, self._driver.device_pointer(src), stream),
                lambda: stock(dst, src, size, stream),
            )

        return device_to_host

    def _wrap_hint(self, stock: Callable[..., Any]) -> Any:
        hints = self._cuda.In, self._cuda.Out, self._cuda.InOut

        def wrap_arg(value: Any) -> Any:  # This runs for every array of every launch.
            hint = stock(value)
            if type(hint) in hints and type(a := hint.value) in _ARRAYS and is_noticed(a.nbytes):
                return SimpleNamespace(to_device=functools.partial(self._pass_array, hint))
            return hint

        return wrap_arg

    def _pass_array(self, hint: Any, retr: list[Callable[[], Any]], stream: Any = 0) -> Any:
        """As `hint.to_device`, which leaves in `retr` what must be done after the launch."""
        cuda, a = self._cuda, hint.value

        def stock() -> tuple[Any, Any]:
            after: list[Any] = []
            return hint.to_device(after, stream), after[-1]

        def ours(upload: Upload) -> tuple[Any, Any]:
            after: list[Any] = []
            view = cuda.Out(a).to_device(after, stream)  # This only allocates.
            self._send(upload, a, int(view.ptr), stream, waits=False)
            cuda.In(np.empty(0)).to_device([], stream)  # This gives Numba's own warning.
            return view, (lambda: view) if type(hint) is cuda.In else after[-1]

        def write_back(download: Download) -> None:
            self._fetch(download, a, int(view.ptr), stream)

        is_output = type(hint) is cuda.Out
        view, then = stock() if is_output else self.upload(a, ours, stock)
        if type(hint) is not cuda.In:
            then = functools.partial(self.download, a.nbytes, write_back, then)
        retr.append(then)
        return view

    def _handle(self, stream: Any) -> int:
        if isinstance(stream, self._driver.Stream) or type(stream).__module__.startswith(
            "cuda.core"
        ):
            return int(stream.handle or 0)
        if type(stream) is int and not stream:
            return 0
        raise DeclinedError

    def _send(self, upload: Upload, a: Array, ptr: int, stream: Any, waits: bool = True) -> None:
        host, handle = _bytes_of(a), self._handle(stream)

        def work(context: Context) -> None:
            on = upload.stream(context, handle, host)
            upload.send(context, host, Layout(host, _BYTE, "C"), ptr, on)
            if waits and not stream:  # Numba's copy without a stream is synchronous.
                upload.wait(context, on)

        upload.visit(None, work)

    def _fetch(self, download: Download, a: Array, ptr: int, stream: Any) -> None:
        host, handle = _bytes_of(a), self._handle(stream)
        if not host.flags.writeable:
            raise DeclinedError

        def work(context: Context) -> None:
            on = download.stream(context, handle, host)
            download.fetch(context, host, Layout(host, _BYTE, "C"), ptr, on, self._thread.allocates)

        download.visit(None, work)


def _is_noticed(obj: Any) -> bool:
    return type(obj) in _ARRAYS and is_noticed(obj.nbytes)


def _bytes_of(a: Array) -> Array:
    """Numba copies an array's memory as it lies, whatever its dtype."""
    if not a.flags.forc or a.dtype.hasobject:
        raise DeclinedError
    return np.asarray(a).reshape(-1, order="A").view(_BYTE)
