"""Host memory: where an array lies, and how to read it in the device's order. No CUDA here.

Start at `layout.py` (the array that the device will hold) and `image.py` (the host bytes that fill
it). `packing.py` reads an image with NumPy, and `native.py` describes one to the copy engine.
`memory.py` and `ranges.py` have the arithmetic of addresses and byte ranges. `mappings.py` and
`ram.py` ask the operating system, and `tokens.py` notices when an array's memory goes.
"""

from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Span: TypeAlias = tuple[int, int]  # A half-open range of addresses, byte offsets or elements.
