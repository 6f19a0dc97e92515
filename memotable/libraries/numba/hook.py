"""Numba: thin wrappers that name the array of a copy, or of a kernel's argument.

Its arrays call `driver.host_to_device` and `device_to_host`. In newer releases a kernel's arguments
have a path of their own, which starts at the dispatcher's `wrap_arg`.
"""

import importlib
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from memotable.hook.adapter import (
    Adapter,
    UnrecognizedError,
    find_array_owner,
    is_noticed,
    require,
    require_engine,
    require_version,
)
from memotable.hook.naming import UploadListener
from memotable.hook.state import HookState
from memotable.libraries.modules import is_installed
from memotable.pressure.looks import looks


class NumbaAdapter(Adapter):
    name = "numba"

    def __init__(self, module: Any, state: HookState) -> None:
        super().__init__(module, state)
        if not is_installed("numba_cuda"):
            raise UnrecognizedError("this is Numba's own CUDA target: install numba-cuda")
        require_version("numba", importlib.import_module("numba_cuda").__version__)
        require_engine()
        require(module, "cudadrv.driver")
        if "simulator" in module.cudadrv.driver.__name__:
            raise UnrecognizedError("its CUDA simulator is on")
        require(module, "cudadrv.driver.host_to_device", "cudadrv.driver.device_to_host")
        require(module, "cudadrv.driver.Context.memalloc", "dispatcher.wrap_arg")
        self._cuda = module
        self._listener = UploadListener(self, state, find_array_owner)

    def patch(self) -> None:
        driver = self._cuda.cudadrv.driver
        self.wrap(driver, "host_to_device", self._wrap_to_device)
        self.wrap(driver, "device_to_host", self._listener.naming_nothing)
        self.wrap(driver.Context, "memalloc", looks.wrap_allocator)
        # Versions without this function copy a kernel's arguments through the two above.
        if hasattr(self._cuda.cudadrv.devicearray, "_to_strided_memory_view"):
            self.wrap(self._cuda.dispatcher, "wrap_arg", self._wrap_hint)

    def _wrap_to_device(self, stock: Callable[..., None]) -> Any:
        def host_to_device(dst: Any, src: Any, *args: Any, **options: Any) -> None:
            return self._listener.call(src, stock, dst, src, *args, **options)

        return host_to_device

    def _wrap_hint(self, stock: Callable[..., Any]) -> Any:
        hints = self._cuda.In, self._cuda.Out, self._cuda.InOut

        def wrap_arg(value: Any) -> Any:  # This runs for every array of every launch.
            hint = stock(value)
            if (
                type(hint) in hints
                and isinstance(a := hint.value, np.ndarray)
                and is_noticed(a.nbytes)
            ):
                return SimpleNamespace(to_device=partial(self._pass_array, hint))
            return hint

        return wrap_arg

    def _pass_array(self, hint: Any, retr: list[Callable[[], Any]], stream: Any = 0) -> Any:
        """As `hint.to_device`, which leaves in `retr` what must be done after the launch."""
        after: list[Callable[[], Any]] = []
        view = self._listener.call(hint.value, hint.to_device, after, stream)
        retr += map(self._listener.naming_nothing, after)
        return view


ADAPTER = NumbaAdapter
