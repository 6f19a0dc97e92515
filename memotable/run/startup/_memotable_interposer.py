"""Turns the interposer on as a Python of the run starts, so that it also serves a program whose
only CUDA code is in a C++ library. Importing the package would take far longer than this."""

import os
import sys

_imports = __import__("_memotable_imports")
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

engine: "Any" = None


def start(is_main: bool) -> "str | None":
    """Return why the interposer has stood aside, if it was tried and has."""
    global engine
    is_off = os.environ.get("MEMOTABLE_NATIVE") == "0"
    is_off = is_off or os.environ.get("MEMOTABLE_BACKEND", "").strip().lower() == "emulated"
    has_stable_abi = sys.hexversion >= 0x030B0000 and "t" not in getattr(sys, "abiflags", "t")
    if is_off or not has_stable_abi or not (is_main or _has_this_memotable()):
        return None
    try:
        engine, cores = _imports.load_alone("_native.engine"), _imports.load_alone("_native.cores")
    except ImportError:  # The hook will meet the same error, and say so.
        return None
    if not os.environ.get("MEMOTABLE_RUN"):  # This run leaves child processes alone.
        os.register_at_fork(after_in_child=engine.stop_interposer)
    cause: str | None = engine.start_interposer(cores.core_limit(), True)
    return cause


def _has_this_memotable() -> bool:
    for finder in sys.meta_path:
        spec = finder.find_spec("memotable", None) if hasattr(finder, "find_spec") else None
        if spec is not None:
            found, ours = os.path.dirname(spec.origin or ""), str(_imports.PACKAGE)
            return os.path.realpath(found) == os.path.realpath(ours)
    return False
