"""safetensors: tensors go to a CUDA device straight from the mapped file.

From 0.8 on, `get_tensor` copies each tensor to pinned memory on one thread, where the driver cannot
see its source. `get_slice(name)[...]` gives the same tensor by uploading the mapping itself, which
the engine does on many threads. So the one is answered with the other.
"""

import functools
from collections.abc import Callable
from functools import partial
from typing import Any

from memotable.concurrency.interrupts import Guard
from memotable.hook.adapter import Adapter, require, require_engine, require_version
from memotable.hook.fallback import examine
from memotable.hook.state import HookState
from memotable.libraries.modules import imported, release_of
from memotable.libraries.torch.stand_ins import is_in_a_mode

_FIRST_TO_STAGE = 0, 8  # Earlier releases upload the mapping by themselves.


class SafetensorsAdapter(Adapter):
    name = "safetensors"

    def __init__(self, module: Any, state: HookState) -> None:
        super().__init__(module, state)
        self._module = module
        # The ids of the open files whose tensors go to CUDA. A file tells neither its device nor
        # its death, but every new one is noted, so a reused id is never mistaken.
        self._for_cuda: set[int] = set()

    def patch(self) -> None:
        if release_of(self._module.__version__) < _FIRST_TO_STAGE:
            return
        require_version("safetensors", self._module.__version__)
        require(self._module, "safe_open.get_tensors", "safe_open.offset_keys")
        require_engine()
        # The class is patched in place, so that names which were imported earlier lead to it too.
        file_class = self._module.safe_open
        self.patches.set(file_class, "__init__", lambda *args, **kw: self._note(*args, **kw))
        self.wrap(file_class, "get_tensor", self._wrap_get_tensor)
        self.wrap(file_class, "get_tensors", self._wrap_get_tensors)

    def _note(
        self, file: Any, filename: Any, framework: str, device: Any = "cpu", backend: str = "mmap"
    ) -> None:
        """From `filename` on, these are the arguments of `safe_open`, which has accepted them."""
        is_cuda = isinstance(device, str) and device.startswith("cuda")
        if is_cuda and backend == "mmap" and framework in ("pt", "torch", "pytorch"):
            self._for_cuda.add(id(file))
        else:
            self._for_cuda.discard(id(file))

    def _wrap_get_tensor(self, stock: Callable[..., Any]) -> Any:
        def get_tensor(file: Any, name: str) -> Any:
            if id(file) in self._for_cuda:
                tensor = examine(partial(_from_mapping, file, name), None)
                if tensor is not None:
                    return tensor
            return stock(file, name)

        return get_tensor

    def _wrap_get_tensors(self, stock: Callable[..., Any]) -> Any:
        def get_tensors(file: Any) -> Any:
            if id(file) not in self._for_cuda:
                return stock(file)
            tensors = examine(partial(_all_from_mapping, file), None)
            return stock(file) if tensors is None else tensors

        return get_tensors


def _from_mapping(file: Any, name: str) -> Any:
    """None if the slice might differ from the tensor. A mode would see other calls."""
    part = file.get_slice(name)
    return None if _is_packed(part) or is_in_a_mode(imported("torch")) else part[...]


def _all_from_mapping(file: Any) -> dict[str, Any] | None:
    """As `_from_mapping`, but each tensor is read while the one before it is still on the link."""
    torch = imported("torch")
    parts = {name: file.get_slice(name) for name in file.offset_keys()}
    if any(map(_is_packed, parts.values())) or is_in_a_mode(torch):
        return None
    mode = _non_blocking_mode(torch)()
    with Guard(mode.__enter__, lambda: is_in_a_mode(torch) and mode.__exit__(None, None, None)):
        tensors = {name: part[...] for name, part in parts.items()}
    for device in {tensor.device for tensor in tensors.values()}:
        torch.cuda.current_stream(device).synchronize()
    return tensors


def _is_packed(part: Any) -> bool:
    return bool(part.get_dtype().startswith(("F4", "F6")))


@functools.cache
def _non_blocking_mode(torch: Any) -> Any:
    """Under it, `to` returns once it has read its pageable source, without waiting for the link."""

    def call(mode: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        extra = {"non_blocking": True} if function is torch.Tensor.to else {}
        return function(*args, **(kwargs or {}), **extra)

    return type("NonBlocking", (torch.overrides.TorchFunctionMode,), {"__torch_function__": call})


ADAPTER = SafetensorsAdapter
