"""Asking about the array libraries without importing them."""

import importlib.util
import re
import sys
from typing import Any


def load(library: str, part: str) -> Any:
    """One of memotable's own modules for a library, such as `load("torch", "hook")`."""
    return importlib.import_module(f"memotable.libraries.{library}.{part}")


def imported(name: str) -> Any:
    """The module, if the program has finished importing it, and otherwise None."""
    module = sys.modules.get(name)
    return None if getattr(getattr(module, "__spec__", None), "_initializing", False) else module


def is_installed(name: str) -> bool:
    """This takes the name of a top-level package, since finding a submodule imports its parent."""
    return sys.modules.get(name) is not None or importlib.util.find_spec(name) is not None


def release_of(version: str) -> tuple[int, ...]:
    """The major and minor numbers of a version such as "2.13.0+cpu"."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
