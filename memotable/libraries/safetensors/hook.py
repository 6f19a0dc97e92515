"""safetensors: tensors go to a CUDA device straight from the mapped file.

From 0.8 on, `get_tensor` copies each tensor to pinned memory on one thread, where the driver cannot
see its source. Here the library still opens and checks the file. Then each call maps the tensors
that it asks for, and uploads the mapping, which the engine does on many threads.
"""

import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from memotable.hook.adapter import Adapter, require, require_engine, require_version
from memotable.hook.fallback import examine
from memotable.hook.naming import UploadListener
from memotable.hook.state import HookState
from memotable.libraries.modules import imported, release_of
from memotable.libraries.safetensors.files import File
from memotable.libraries.torch.stand_ins import is_in_a_mode

_FIRST_TO_STAGE = 0, 8  # Earlier releases upload their own mapping.


class SafetensorsAdapter(Adapter):
    name = "safetensors"

    def __init__(self, module: Any, state: HookState) -> None:
        super().__init__(module, state)
        self._module = module
        self._listener = UploadListener(self, state, lambda source: None)
        # The file and the device behind each `safe_open` for CUDA, by its id. It tells neither
        # those nor its death, but every new one is noted, so a reused id is never mistaken.
        self._opened: dict[int, tuple[File, str]] = {}

    def patch(self) -> None:
        if release_of(self._module.__version__) < _FIRST_TO_STAGE:
            return
        require_version("safetensors", self._module.__version__)
        require(self._module, "safe_open.get_tensors", "safe_open.offset_keys")
        require_engine()
        # The class is patched in place, so that names which were imported earlier lead to it too.
        safe_open = self._module.safe_open

        def note(handle: Any, /, *args: Any, **options: Any) -> None:
            self._opened.pop(id(handle), None)
            examine(partial(self._note, handle, *args, **options), None)

        self.patches.set(safe_open, "__init__", note)
        self.wrap(safe_open, "get_tensor", self._wrap_get_tensor)
        self.wrap(safe_open, "get_tensors", self._wrap_get_tensors)

    def _note(
        self, handle: Any, filename: Any, framework: str, device: Any = "cpu", backend: str = "mmap"
    ) -> None:
        """From `filename` on, these are the arguments of `safe_open`, which has accepted them."""
        is_cuda = isinstance(device, str) and device.startswith("cuda")
        if is_cuda and backend == "mmap" and framework in ("pt", "torch", "pytorch"):
            # For safetensors, plain "cuda" is the first device and not the current one.
            place = "cuda:0" if device == "cuda" else device
            self._opened[id(handle)] = File.at(os.path.abspath(filename)), place

    def _wrap_get_tensor(self, stock: Callable[..., Any]) -> Any:
        def get_tensor(handle: Any, name: str) -> Any:
            tensors = examine(partial(self._load, handle, [name]), None)
            return stock(handle, name) if tensors is None else tensors[name]

        return get_tensor

    def _wrap_get_tensors(self, stock: Callable[..., Any]) -> Any:
        def get_tensors(handle: Any) -> Any:
            tensors = examine(lambda: self._load(handle, handle.offset_keys()), None)
            return stock(handle) if tensors is None else tensors

        return get_tensors

    def _load(self, handle: Any, names: Sequence[str]) -> dict[str, Any] | None:
        """None, or an error, leaves the call to the library."""
        if id(handle) not in self._opened or not names or sys.byteorder != "little":
            return None
        (file, device), torch = self._opened[id(handle)], imported("torch")
        if is_in_a_mode(torch) or torch.cuda.is_current_stream_capturing():
            return None
        handle.get_slice(names[0])  # This raises if the handle is closed.
        tensors = {}
        for name, source in file.map_tensors(torch, names):
            tensors[name] = tensor = torch.empty(source.shape, dtype=source.dtype, device=device)
            # This returns once it has read the source, so the next is read while the link works.
            copy = tensor.untyped_storage().copy_
            self._listener.call(None, copy, source.untyped_storage(), True)
        torch.cuda.current_stream(device).synchronize()
        return tensors


ADAPTER = SafetensorsAdapter
