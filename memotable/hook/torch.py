"""PyTorch: `to`, `cuda`, `cpu`, `copy_`, `as_tensor`, `tensor`, `asarray` and `from_numpy`.

Only plain tensors are taken over, and only where nothing watches the call: a subclass, a mode, a
transform, a tracer or autograd must see PyTorch's own operations.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from memotable.device.context import Context
from memotable.hook import costs
from memotable.hook.adapter import Adapter, examine, guarded, is_noticed, require, require_version
from memotable.hook.copier import Copier
from memotable.hook.copies import DeclinedError, Download, Source, Upload
from memotable.hook.torch_copies import Cuda, Tensor, dense_axes, fetch, send
from memotable.hook.torch_functions import MethodStandIn, StandIn
from memotable.host import Array, tensors
from memotable.host.inputs import owner_of, owner_of_storage
from memotable.host.memory import address, array_at, ask_for_huge_pages
from memotable.traffic import Direction, Reason, traffic

Stock = Callable[[], Tensor]

_SEAMS = (
    "_C._are_functorch_transforms_active",
    "_C._dispatch_keys",
    "_C._dynamo.eval_frame.set_code_exec_strategy",
    "_C._get_tracing_state",
    "_C._has_torch_function",
    "_C._has_torch_function_unary",
    "_C._is_torch_function_mode_enabled",
    "_C._len_torch_dispatch_stack",
    "_C._nn._parse_to",
    "autograd.forward_ad._current_level",
    "autograd.graph.increment_version",
    "cuda.get_per_process_memory_fraction",
    "jit._builtins._register_builtin",
    "overrides.handle_torch_function",
)


class TorchAdapter(Adapter):
    name = "torch"

    def __init__(self, module: Any, copier: Copier) -> None:
        super().__init__(module, copier)
        self._cuda = Cuda(module)
        require_version("torch", module.__version__)
        require(module, *_SEAMS)
        self._torch = module
        self._plain = module.Tensor, module.nn.Parameter
        self._from_numpy = module.from_numpy
        self._keys: dict[bool, int] = {}  # A plain tensor's dispatch keys, by its `is_cpu`.

    def patch(self) -> None:
        torch = self._torch
        methods: dict[str, Any] = {
            "to": self._to,
            "cuda": self._to_cuda,
            "cpu": self._to_cpu,
            "copy_": self._copy,
        }
        for name, ours in methods.items():
            self.wrap(torch.Tensor, name, partial(self._wrap_method, ours))
        for name in "as_tensor", "tensor", "asarray":
            self.wrap(torch, name, self._wrap_constructor)
        self.wrap(torch, "from_numpy", self._wrap_from_numpy)

    def cap(self, context: Context) -> int | None:
        return self._cuda.room(context)

    # The wrappers

    def _wrap_method(self, ours: Callable[..., Any], stock: Callable[..., Tensor]) -> Any:
        torch, plain = self._torch, self._plain
        overridden, strided, dtype = torch._C._has_torch_function_unary, torch.strided, torch.dtype
        at_rest, moves = self.copier.at_rest, ours in (self._to, self._to_cuda)

        def method(tensor: Tensor, /, *args: Any, **options: Any) -> Tensor:
            # This spells out `_is_noticed`, since a model makes such calls by the thousand.
            if (
                (args and type(args[0]) is dtype)
                or type(tensor) not in plain
                or overridden(tensor)
                or tensor.layout is not strided
                or (tensor.nbytes < costs.SMALLEST and not traffic.profiling)
            ):
                return stock(tensor, *args, **options)
            if moves and (rest := at_rest(tensor.nbytes)) is not None and tensor.is_cpu:
                if (result := stock(tensor, *args, **options)) is not tensor:
                    rest.repeat(tensor.nbytes)
                return result
            return _choose(ours, partial(stock, tensor, *args, **options), tensor, args, options)

        return MethodStandIn(self._torch, stock, method)

    def _wrap_constructor(self, stock: Callable[..., Tensor]) -> Any:
        ours = partial(self._construct, stock.__name__)
        # `torch.tensor` warns when it is given a tensor.
        tensors_taken = () if stock.__name__ == "tensor" else self._plain
        in_a_mode = self._torch._C._is_torch_function_mode_enabled

        def construct(*args: Any, **options: Any) -> Tensor:
            if in_a_mode():  # The mode must get the very object that `torch` now has by this name.
                return self._torch.overrides.handle_torch_function(stand_in, (), *args, **options)
            data = args[0] if len(args) == 1 else None
            if "device" not in options:  # Nothing goes to a device, but a large array is linked.
                noticed = isinstance(data, np.ndarray) and data.nbytes >= costs.SMALLEST
            elif isinstance(data, np.ndarray):
                noticed = is_noticed(data.nbytes)
            else:
                noticed = type(data) in tensors_taken and self._is_noticed(data)
            if not noticed:
                return stock(*args, **options)
            return _choose(ours, partial(stock, data, **options), data, (), options)

        stand_in = StandIn(self._torch, stock, construct)
        return stand_in

    def _wrap_from_numpy(self, stock: Callable[..., Tensor]) -> Any:
        def from_numpy(*args: Any, **options: Any) -> Tensor:
            tensor = stock(*args, **options)
            if (nbytes := args[0].nbytes) < costs.SMALLEST or self.copier.at_rest(nbytes):
                return tensor
            return examine(partial(self._linked, tensor, args[0]), tensor)

        return StandIn(self._torch, stock, from_numpy)

    def _linked(self, tensor: Tensor, a: Array) -> Tensor:
        """Tie a tensor to the ndarray under it, so that its uploads count for that one's owner."""
        plain = self._is_noticed(tensor) and self._is_unwatched()
        if plain and tensor.is_cpu and tensor.data_ptr() == address(a):
            tensors.link(tensor, *owner_of(a))
        return tensor

    def _is_noticed(self, tensor: Any) -> bool:
        if type(tensor) not in self._plain or self._torch._C._has_torch_function_unary(tensor):
            return False
        return tensor.layout is self._torch.strided and is_noticed(tensor.nbytes)

    # Each of these takes the arguments of one stock call, and returns what to do about it.

    def _to(
        self, stock: Stock, tensor: Tensor, *args: Any, copy: Any = False, **options: Any
    ) -> Stock:
        if self._torch._C._has_torch_function((*args, *options.values())):  # As in `to(subclass)`.
            return stock
        device, dtype, non_blocking, form = self._torch._C._nn._parse_to(*args, **options)
        if device is None or type(copy) is not bool:
            return stock
        return self._move(stock, tensor, device, dtype, non_blocking, form)

    def _to_cuda(
        self,
        stock: Stock,
        tensor: Tensor,
        device: Any = None,
        non_blocking: Any = False,
        *,
        memory_format: Any = None,
    ) -> Stock:
        if type(non_blocking) is not bool or not self._cuda.is_device(
            to := self._cuda.named(device)
        ):
            return stock
        return self._move(stock, tensor, to, None, non_blocking, memory_format)

    def _to_cpu(self, stock: Stock, tensor: Tensor, *, memory_format: Any = None) -> Stock:
        return self._move(stock, tensor, self._torch.device("cpu"), None, False, memory_format)

    def _move(
        self, stock: Stock, tensor: Tensor, device: Any, dtype: Any, non_blocking: bool, form: Any
    ) -> Stock:
        cuda = self._cuda
        is_upload = cuda.is_device(device)
        if (cuda.ordinal(tensor) is None) != is_upload:
            return stock
        options = {"device": device, "dtype": dtype, "memory_format": form}

        def upload(copy: Upload) -> Tensor:
            return send(
                self._cuda, copy, tensor, lambda: cuda.empty_like(tensor, **options), non_blocking
            )

        def download(copy: Download) -> Tensor:
            # PyTorch gives a non-blocking download a result in pinned memory.
            if non_blocking or dtype not in (None, tensor.dtype):
                raise DeclinedError
            result = cuda.empty_like(tensor, **options)
            ask_for_huge_pages(start := result.data_ptr(), start + result.nbytes)
            return fetch(self._cuda, copy, tensor, result, new=True)

        if is_upload:
            return self._plan("upload", tensor, upload, stock) if tensor.is_cpu else stock
        return self._plan("download", tensor, download, stock) if device.type == "cpu" else stock

    def _copy(
        self, stock: Stock, target: Tensor, other: Tensor, non_blocking: Any = False
    ) -> Stock:
        if type(non_blocking) is not bool or not self._is_noticed(other):
            return stock
        to, of = self._cuda.ordinal(target), self._cuda.ordinal(other)

        def check() -> None:
            if not self._is_plain(target):
                raise DeclinedError
            forbidden = target.is_inference() and not self._torch.is_inference_mode_enabled()
            if forbidden or target.shape != other.shape or dense_axes(target) is None:
                raise DeclinedError

        def upload(copy: Upload) -> Tensor:
            check()
            return self._written(send(self._cuda, copy, other, lambda: target, non_blocking))

        def download(copy: Download) -> Tensor:
            check()
            if target.dtype != other.dtype:
                raise DeclinedError
            return self._written(fetch(self._cuda, copy, other, target, new=False))

        if to is not None and of is None and other.is_cpu:
            return self._plan("upload", other, upload, stock)
        if of is not None and to is None and target.is_cpu:
            return self._plan("download", other, download, stock)
        return stock

    def _written(self, tensor: Tensor) -> Tensor:
        """Autograd must learn of the write, in case it has saved the old values."""
        if not tensor.is_inference():
            self._torch.autograd.graph.increment_version(tensor)
        return tensor

    def _construct(
        self, name: str, stock: Stock, data: Any, *, dtype: Any = None, device: Any = None
    ) -> Stock:
        torch, is_array = self._torch, isinstance(data, np.ndarray)
        if device is None or not self._cuda.is_device(device := torch.device(device)):
            return (lambda: self._linked(stock(), data)) if is_array else stock
        if not is_array:
            moves = data.is_cpu and not data.requires_grad
            return self._move(stock, data, device, dtype, False, None) if moves else stock
        a = np.asarray(data)
        if name == "as_tensor" and not a.flags.writeable and self._is_unwatched():
            self._from_numpy(a)  # This gives PyTorch's warning, which comes only once in a process.

        def upload(copy: Upload) -> Tensor:
            if not self._is_unwatched():
                raise DeclinedError
            # This refuses what stock would. The alias is writable, so it draws no warning.
            tensor = self._from_numpy(array_at(address(a), a.shape, a.strides, a.dtype))
            allocate = partial(self._cuda.empty_like, tensor, device=device, dtype=dtype)
            return send(self._cuda, copy, tensor, allocate, non_blocking=False)

        return partial(self.upload, a, upload, stock)

    def _plan(
        self, direction: Direction, source: Tensor, ours: Callable[[Any], Tensor], stock: Stock
    ) -> Stock:
        if source.nbytes < costs.SMALLEST:
            return partial(self.copier.leave, self, direction, source.nbytes, stock, Reason.SMALL)
        if not self._is_plain(source):  # It may have no memory to look at.
            return partial(self.copier.leave, self, direction, source.nbytes, stock)
        if direction == "download":
            return partial(self.copier.download, self, source.nbytes, ours, stock)
        owner, bounds = owner_of_storage(source.untyped_storage())
        found = Source(owner, bounds, tensors.extent_of(source), source.nbytes)
        return partial(self.copier.upload, self, found, ours, stock)

    # What cannot be matched

    def _is_unwatched(self) -> bool:
        torch = self._torch
        return not (
            torch._C._len_torch_dispatch_stack()
            or torch._C._get_tracing_state()
            or torch._C._are_functorch_transforms_active()
            or torch.autograd.forward_ad._current_level >= 0
        )

    def _is_plain(self, tensor: Tensor) -> bool:
        """Whether a copy from or to it would only move bytes, and those bytes exist."""
        torch = self._torch
        if (tensor.requires_grad and torch.is_grad_enabled()) or not self._is_unwatched():
            return False
        # Each special kind of tensor, such as a conjugated or a nested one, has its own key.
        if (plain := self._keys.get(tensor.is_cpu)) is None:
            with torch.inference_mode(False):
                sample = torch.empty(0, device=tensor.device)
            plain = self._keys[tensor.is_cpu] = torch._C._dispatch_keys(sample).raw_repr()
        is_special = torch._C._dispatch_keys(tensor).raw_repr() & ~plain
        return not is_special and tensors.fits_its_storage(tensor)


def _choose(
    plan: Callable[..., Stock], stock: Stock, first: Any, args: Any, options: dict[str, Any]
) -> Tensor:
    """A bad argument makes `plan` fail, and the stock call then judges it."""
    return guarded(lambda stock: plan(stock, first, *args, **options)(), stock)
