"""Remembers which NumPy arrays are already on the GPU.

The public interface is the names below, and the modules `resources`, `testing`, `torch`, `jax` and
`dask`.

They are all loaded at the first use of one. `memotable run` must start a program before NumPy is
imported, since the program may yet set variables that NumPy reads only once, as OMP_NUM_THREADS is.
"""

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

if TYPE_CHECKING:
    from memotable import jax as jax
    from memotable import torch as torch
    from memotable.exports import *
else:

    def __getattr__(name: str) -> object:
        if name not in _NAMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from memotable import exports

        globals().update({each: getattr(exports, each) for each in _NAMES})
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_NAMES})
