"""Remembers which NumPy arrays are already on the GPU.

The public interface is the names below, and the modules `resources`, `testing`, `torch`, `jax` and
`dask`.
"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

__version__ = "0.2.0"

# `torch` and `jax` are left out, since `import *` would hide the libraries behind them.
__all__ = [
    "BackendError",
    "DeviceBuffer",
    "ForeignPointerError",
    "FreedError",
    "MemoTable",
    "MemoTableError",
    "OutOfMemoryError",
    "Reclaimed",
    "Report",
    "Stats",
    "Transfer",
    "UnsupportedArrayError",
    "asarray",
    "default_table",
    "discard",
    "download",
    "download_async",
    "empty_pinned",
    "install",
    "lookup",
    "map_chunks",
    "pinned",
    "reclaim",
    "report",
    "resources",
    "shared",
    "testing",
    "uninstall",
    "upload",
    "upload_async",
    "using_resource",
]
_NAMES = {*__all__, "jax", "torch", "load_ipython_extension", "unload_ipython_extension"}


def _load() -> None:
    from memotable import exports

    for name in _NAMES:
        globals().setdefault(name, getattr(exports, name))


if TYPE_CHECKING:
    from memotable.exports import *
elif sys.argv[1:2] != ["run"] or Path(sys.argv[0]).stem not in ("-m", "memotable"):
    _load()
else:
    # This is `memotable run`, which must not import NumPy before its program does. The program may
    # yet set variables that NumPy reads only once, such as OMP_NUM_THREADS.

    def __getattr__(name: str) -> object:
        if name not in _NAMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        _load()
        return globals()[name]
