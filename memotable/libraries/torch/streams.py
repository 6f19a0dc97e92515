"""PyTorch's streams."""

import sys
from typing import Any


def is_pooled_torch_stream(stream: Any) -> bool:
    """PyTorch never destroys the streams that it makes. An external one's id is its handle."""
    kind = getattr(sys.modules.get("torch.cuda"), "Stream", None)
    return type(stream) is kind and stream.stream_id != stream.cuda_stream
