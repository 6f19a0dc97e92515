"""PyTorch's CPU tensors as ndarrays. PyTorch is never imported here."""

import importlib
import sys
import weakref
from typing import Any

import numpy as np

from memotable.errors import UnsupportedArrayError
from memotable.host import Array, Span

_OWNER_ATTRIBUTE = "_memotable_owner"


class _Export:
    """The base of an ndarray over a tensor. `Tensor.numpy` would forbid resizing the storage."""

    def __init__(self, tensor: Any) -> None:
        self.storage = tensor.untyped_storage()
        size = tensor.element_size()
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr() or id(self), False),  # NumPy takes no null pointer.
            "shape": tuple(tensor.shape),
            "strides": tuple(size * stride for stride in tensor.stride()),
            "typestr": f"|V{size}",
        }


def is_plain_tensor(obj: Any) -> bool:
    """Whether `obj` is a tensor or a parameter whose values are simply its host memory."""
    torch: Any = sys.modules.get("torch")
    if not hasattr(torch, "nn") or type(obj) not in (torch.Tensor, torch.nn.Parameter):
        return False
    # PyTorch's own refusal to export the others names the remedy.
    in_a_graph = obj.requires_grad and type(obj) is torch.Tensor
    lazy = obj.is_conj() or obj.is_neg() or obj.is_nested or obj.is_quantized
    return obj.is_cpu and obj.layout is torch.strided and not (in_a_graph or lazy)


def _spanned_bytes(tensor: Any) -> int:
    """The bytes from its first element to the end of its last. No tensor has a negative stride."""
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    last = sum((length - 1) * stride for length, stride in axes)
    nbytes: int = (last + 1) * tensor.element_size()
    return nbytes


def fits_its_storage(tensor: Any) -> bool:
    """Whether the storage still covers the tensor. Sharded models free it and keep the shape."""
    needed = tensor.storage_offset() * tensor.element_size() + _spanned_bytes(tensor)
    return not tensor.numel() or bool(needed <= tensor.untyped_storage().nbytes())


def dtype_of(tensor: Any) -> np.dtype[Any]:
    name = str(tensor.dtype).removeprefix("torch.")
    try:
        return np.dtype(
            importlib.import_module("ml_dtypes").bfloat16 if name == "bfloat16" else name
        )
    except (ImportError, TypeError) as error:
        remedy = "install ml_dtypes" if name == "bfloat16" else "convert it with tensor.float()"
        raise UnsupportedArrayError(f"NumPy has no dtype for {tensor.dtype}: {remedy}") from error


def as_ndarray(tensor: Any) -> Array:
    if not fits_its_storage(tensor):
        raise UnsupportedArrayError(
            f"this tensor's storage has only {tensor.untyped_storage().nbytes()} bytes, too few "
            f"for shape {tuple(tensor.shape)}: it has been freed or shrunk, so restore it first"
        )
    return np.asarray(_Export(tensor)).view(dtype_of(tensor))


def is_storage(obj: object) -> bool:
    return type(obj) is getattr(sys.modules.get("torch"), "UntypedStorage", None)


def link(tensor: Any, owner: object, bounds: Span) -> None:
    """Note the owner of the array under `tensor`. PyTorch holds it, but does not expose it."""
    vars(tensor.untyped_storage())[_OWNER_ATTRIBUTE] = weakref.ref(owner), bounds, tensor.data_ptr()


def linked_owner(storage: Any) -> tuple[object, Span] | None:
    """What `link` has noted, unless the storage has moved or the array been resized since."""
    if (noted := vars(storage).get(_OWNER_ATTRIBUTE)) is None:
        return None
    ref, bounds, start = noted
    return (owner, bounds) if (owner := ref()) is not None and start == storage.data_ptr() else None


def storage_under(base: Any) -> Any:
    """The storage that an ndarray's base exports, or None. It is the same object for all views."""
    if isinstance(base, _Export):
        return base.storage
    return base.untyped_storage() if is_plain_tensor(base) else None


def bounds_of(storage: Any) -> Span:
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()
