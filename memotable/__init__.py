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

# `memotable run` must not import NumPy before its program does, which may yet set variables such as
# OMP_NUM_THREADS. It leaves these names to the program's own import: see `workers/package.py`.
_command = sys.orig_argv[-len(sys.argv) :]  # While `-m` imports a package, `argv` does not name it.
if TYPE_CHECKING or _command[1:2] != ["run"] or Path(_command[0]).stem != "memotable":
    from memotable.exports import *
