"""Wrappers that PyTorch's compilers and modes take for the built-in functions that they replace.

PyTorch keeps sets of its functions, made before or after the patch, and looks both the wrappers and
the originals up in them. With plain wrappers, `with torch.device(...)` would stop applying to
`torch.tensor`.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

_registered: list[object] = []  # TorchScript knows these by their ids, which must stay theirs.


def hide_from_compiler(torch: Any, *functions: Callable[..., Any]) -> None:
    """Otherwise `torch.compile` would compile these and their callees, if eager code ran them."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for function in functions:
        frames.set_code_exec_strategy(function.__code__, skip)


def is_in_a_mode(torch: Any) -> bool:
    """Whether a function or dispatch mode, such as a default device, would see our calls."""
    return bool(torch._C._is_torch_function_mode_enabled() or torch._C._len_torch_dispatch_stack())


class StandIn:
    """It equals `stock`, claims its class, and runs `call` instead."""

    def __init__(self, torch: Any, stock: Callable[..., Any], call: Callable[..., Any]) -> None:
        self._stock = stock
        self._call = call
        hide_from_compiler(torch, call)
        if (operator := torch.jit._builtins._find_builtin(stock)) is not None:
            _registered.append(self)
            torch.jit._builtins._register_builtin(self, operator)

    __call__: Any = property(attrgetter("_call"))  # This adds no frame.

    def __eq__(self, other: object) -> bool:
        return self._stock == (other._stock if issubclass(type(other), StandIn) else other)  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash(self._stock)

    def __repr__(self) -> str:
        return repr(self._stock)

    def __reduce__(self) -> str:
        name: str = vars(self)["__qualname__"]
        return name

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stock"), name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._stock)


# AOTAutograd caches a graph on disk only if it finds this name for the class of each function.
StandIn.__name__ = type(len).__name__
