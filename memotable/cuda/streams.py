"""Reading a `stream=` argument, which may be any library's."""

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
