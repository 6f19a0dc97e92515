"""Reading a `stream=` argument, which may be any library's."""

import sys
from typing import Any


def handle_of(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        protocol = stream.__cuda_stream__
        handle = (protocol() if callable(protocol) else protocol)[1]
    else:
        handle = getattr(stream, "cuda_stream", stream)  # PyTorch before it had the protocol
    if isinstance(handle, bool) or not hasattr(handle, "__index__"):
        raise TypeError(
            "stream must be a CuPy or PyTorch stream, an object with __cuda_stream__, an integer "
            f"handle or None, not {type(stream).__name__}"
        )
    if handle < 0:
        raise ValueError(f"{handle} is not a stream handle")
    return int(handle)


def is_pooled_torch_stream(stream: Any) -> bool:
    """PyTorch never destroys the streams that it makes. An external one's id is its handle."""
    kind = getattr(sys.modules.get("torch.cuda"), "Stream", None)
    return type(stream) is kind and stream.stream_id != stream.cuda_stream
