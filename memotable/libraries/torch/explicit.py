"""`memotable.torch.as_tensor`."""

from typing import Any

from memotable.api import MemoTable
from memotable.errors import UnsupportedArrayError
from memotable.hook.explicit import OWN_STREAM, HostArray, open_store
from memotable.host.layout import Layout


def as_tensor(a: Any, device: Any = None, *, table: MemoTable | None = None) -> Any:
    """Return a private CUDA tensor with `a`'s values, uploading only what is not cached.

    It comes from PyTorch's allocator, and is ready on the device's current PyTorch stream. With a
    table on the emulated backend it is a CPU tensor.

    Args:
        a: A host array or CPU tensor, which keeps its dtype and its C or Fortran order. A CUDA
            tensor comes back itself, unless it must move to `device`.
        device: A CUDA device, as a number, a string or a `torch.device`. None is the current one.
        table: The table to cache in. None is `memotable.default_table()`.

    Raises:
        UnsupportedArrayError: PyTorch has no dtype for `a`.
    """
    import torch

    store = open_store(table)
    named = torch.device("cuda", device) if device is None or type(device) is int else device
    if (named := torch.device(named)).type != "cuda":
        raise ValueError(f"device must be a CUDA device, not {device!r}")
    if isinstance(a, torch.Tensor) and a.is_cuda:
        return a if device is None else a.to(named)
    host = HostArray.of(a)
    layout = Layout.of(host.array)
    if not isinstance(dtype := getattr(torch, layout.dtype.name, None), torch.dtype):
        raise UnsupportedArrayError(
            f"PyTorch has no dtype for {layout.dtype}: convert it to a numeric dtype first"
        )
    emulated, fortran = store.backend.name == "emulated", layout.order == "F"
    shape = layout.shape[::-1] if fortran else layout.shape
    result = torch.empty(shape, dtype=dtype, device="cpu" if emulated else named)
    if emulated:
        ordinal, stream = store.backend.check_device(named.index or 0), OWN_STREAM
    else:
        ordinal, stream = result.get_device(), torch.cuda.current_stream(result.device)
    host.send(store, layout, result.data_ptr(), ordinal, stream)
    return result.permute(*reversed(range(result.ndim))) if fortran else result
