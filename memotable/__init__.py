"""Remembers which NumPy arrays are already on the GPU.

The public interface is the names below, and the modules `resources`, `testing`, `torch`, `jax` and
`dask`.

PYTEST_DONT_REWRITE: pytest would rewrite this package's asserts, since it comes with a plugin.
"""

import os
import sys

TYPE_CHECKING = False  # Even `typing` must wait for the end of this file.

__version__ = "0.3.0"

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

# These names need NumPy, which would slow the start and the end of every `memotable run`. Neither
# uses them, and the program in between imports the package as usual. Anywhere else they load at
# once, since a late import can fail in a signal handler, a finalizer or a forked child.
_command = sys.orig_argv[-len(sys.argv) :]  # While `-m` imports a package, `argv` does not name it.
_program = os.path.splitext(os.path.basename(_command[0]))[0] if _command else None
_is_starting = _command[1:2] == ["run"] and _program == "memotable"
if _is_starting and sys.argv[0] == "-m" and not sys.flags.safe_path:
    del sys.path[0]  # This is the program's folder, whose files may be named like standard modules.
_is_ending = getattr(sys.modules.get("_memotable_startup"), "is_ending", False)
if TYPE_CHECKING or not (_is_starting or _is_ending):
    from memotable.exports import *
