"""PyTorch: thin wrappers that name the tensor or the array that a call may upload.

PyTorch makes every call itself, and its copies reach the interposer with or without these. A
tensor's methods are wrapped in their C definitions, so they stay the same objects.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from memotable._native import loader
from memotable.cuda.context import Context
from memotable.hook import rules
from memotable.hook.adapter import (
    Adapter,
    UnrecognizedError,
    find_array_owner,
    require,
    require_engine,
    require_version,
)
from memotable.hook.fallback import contain, examine
from memotable.hook.naming import FileListener, UploadListener
from memotable.hook.state import HookState
from memotable.host import Array, Span
from memotable.host.memory import address
from memotable.libraries.inputs import owner_of, owner_of_storage
from memotable.libraries.torch import tensors
from memotable.libraries.torch.checkpoints import MappedLoads
from memotable.libraries.torch.memory import MEMORY, memory_fraction
from memotable.libraries.torch.stand_ins import StandIn, hide_from_compiler
from memotable.pressure.looks import Looks, looks

Tensor = Any

_METHODS = "to", "cuda", "cpu", "numpy", "type_as", "copy_"
_EMPTY_CACHE = "_cuda_emptyCache", "_accelerator_emptyCache"
_SEAMS = (
    "_C.TensorBase",
    "_C._dynamo.eval_frame.set_code_exec_strategy",
    "_C._is_torch_function_mode_enabled",
    "jit._builtins._register_builtin",
    "overrides.handle_torch_function",
    "serialization._get_restore_location",
    "serialization._load",
    "serialization._open_file",
    "serialization._open_zipfile_reader",
)


def require_cuda(torch: Any) -> None:
    if torch.version.hip:
        raise UnrecognizedError("it is built for ROCm")
    if not torch.version.cuda:
        raise UnrecognizedError("it is built without CUDA")


class TorchAdapter(Adapter):
    name = "torch"

    def __init__(self, module: Any, state: HookState) -> None:
        super().__init__(module, state)
        require_cuda(module)
        require_version("torch", module.__version__)
        require_engine()
        require(module, *_SEAMS)
        self._torch = module
        self._plain = module.Tensor, module.nn.Parameter
        self._listener = UploadListener(self, state, self._find_owner)
        self._has_limit = True

    def patch(self) -> None:
        torch = self._torch
        hide_from_compiler(torch, UploadListener.ask, UploadListener.note, Looks.on_main_thread)
        for name in _METHODS:
            loader.engine().wrap_method(torch._C.TensorBase, name, self._listener, name == "copy_")
        for name in "as_tensor", "tensor", "asarray":
            self.wrap(torch, name, self._wrap_constructor)
        self.wrap(torch, "from_numpy", self._wrap_from_numpy)
        # `torch.save` downloads through this.
        self.wrap(
            torch.UntypedStorage, "cpu", partial(self._listener.naming_nothing, makes_result=True)
        )
        loads = MappedLoads(torch, FileListener(self, self.state, self._find_owner))
        self.wrap(torch.serialization._open_file, "__init__", loads.wrap_open_file)
        self.wrap(torch.serialization._open_zipfile_reader, "__init__", loads.wrap_open_reader)
        self.wrap(torch.serialization, "_load", loads.wrap_load)
        self.wrap(torch.serialization, "_get_restore_location", loads.wrap_get_restore)
        for name in filter(partial(hasattr, torch._C), _EMPTY_CACHE):
            self.wrap(torch._C, name, lambda stock: StandIn(torch, stock, self.emptying(stock)))
        if hasattr(torch._C, "_cuda_setMemoryFraction"):
            self.wrap(torch._C, "_cuda_setMemoryFraction", self._wrap_set_fraction)
        if hasattr(torch._C, "_cuda_customAllocator"):
            self.wrap(torch._C, "_cuda_customAllocator", self._wrap_custom_allocator)

    def remove(self) -> None:
        loader.engine().unwrap_methods(self._listener)
        super().remove()

    def cap(self, context: Context) -> int | None:
        cuda, device = self._torch.cuda, context.device
        if not (self._has_limit and cuda.is_initialized()):
            return None
        try:
            fraction = memory_fraction(self._torch, device.ordinal)
        except RuntimeError as error:
            contain(error)
            self._has_limit = False
            return None
        if fraction >= 1:
            return None
        return int(fraction * device.total - cuda.memory_reserved(device.ordinal))

    def _wrap_set_fraction(self, stock: Callable[..., None]) -> Any:
        def set_fraction(*args: Any, **options: Any) -> None:
            stock(*args, **options)
            looks.look_at_next_allocation()

        return StandIn(self._torch, stock, set_fraction)

    def _wrap_custom_allocator(self, stock: Callable[..., Any]) -> Any:
        def custom_allocator(*args: Any, **options: Any) -> Any:
            # It may wait for the GIL under the pool's lock, as a poll would for that lock.
            MEMORY.is_safe_to_poll = False
            return stock(*args, **options)

        return StandIn(self._torch, stock, custom_allocator)

    def _find_owner(self, source: Any) -> tuple[object, Span] | None:
        if type(source) in self._plain:
            is_strided = source.layout is self._torch.strided
            return owner_of_storage(source.untyped_storage()) if is_strided else None
        return find_array_owner(source)

    def _wrap_constructor(self, stock: Callable[..., Tensor]) -> Any:
        torch, listener, call_naming = self._torch, self._listener, loader.engine().call_naming
        in_a_mode = torch._C._is_torch_function_mode_enabled

        def construct(*args: Any, **options: Any) -> Tensor:
            if in_a_mode():  # The mode must get the very object that `torch` now has by this name.
                return torch.overrides.handle_torch_function(stand_in, (), *args, **options)
            data = args[0] if args else None
            tensor = call_naming(listener, data, stock, args, options)
            if isinstance(data, np.ndarray) and data.nbytes >= rules.MIN_BYTES:
                examine(partial(self._link, tensor, data), None)
            return tensor

        stand_in = StandIn(torch, stock, construct)
        return stand_in

    def _wrap_from_numpy(self, stock: Callable[..., Tensor]) -> Any:
        def from_numpy(*args: Any, **options: Any) -> Tensor:
            tensor = stock(*args, **options)
            if args[0].nbytes >= rules.MIN_BYTES:
                examine(partial(self._link, tensor, args[0]), None)
            return tensor

        return StandIn(self._torch, stock, from_numpy)

    def _link(self, tensor: Tensor, a: Array) -> None:
        """Tie a tensor to the ndarray under it, so that its uploads count for that one's owner."""
        torch = self._torch
        is_unseen = type(tensor) is torch.Tensor and not torch._C._is_torch_function_mode_enabled()
        if is_unseen and tensor.is_cpu and tensor.data_ptr() == address(a):
            tensors.link(tensor, *owner_of(a))


ADAPTER = TorchAdapter
