"""The settings that users give, as arguments or as MEMOTABLE_ variables, and their checks."""

import os
from collections.abc import Iterable

from memotable.libraries.catalog import LIBRARIES
from memotable.sizes import parse_size

MODES = ("auto", "digest", "trust", "paranoid")


def default_backend_name() -> str:
    return os.environ.get("MEMOTABLE_BACKEND", "").strip().lower() or "cuda"


def default_limit() -> str | None:
    if (limit := os.environ.get("MEMOTABLE_LIMIT") or None) is not None:
        parse_size(limit, "MEMOTABLE_LIMIT")
    return limit


def default_mode() -> str:
    return check_mode(os.environ.get("MEMOTABLE_VALIDATE") or "auto", "MEMOTABLE_VALIDATE")


def check_mode(mode: str, what: str = "validate") -> str:
    if mode not in MODES:
        raise ValueError(f"{what} must be one of {', '.join(map(repr, MODES))}, not {mode!r}")
    return mode


def parse_libraries(text: str, what: str = "libraries") -> tuple[str, ...]:
    """The names in a list such as "cupy,torch"."""
    return _check_libraries(
        [name.strip().lower() for name in text.split(",") if name.strip()], what
    )


def _check_libraries(names: Iterable[str], what: str) -> tuple[str, ...]:
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise TypeError(f"{what} must be a list of names, not {names!r}")
    names = list(names)
    if unknown := [name for name in names if name not in LIBRARIES]:
        raise ValueError(f"{what} must be among {', '.join(LIBRARIES)}, not {unknown[0]!r}")
    return tuple(name for name in LIBRARIES if name in names)


def choose_libraries(libraries: Iterable[str] | None = None) -> tuple[str, ...]:
    """Those that are given, or else those in MEMOTABLE_LIBRARIES, or else all."""
    if libraries is not None:
        return _check_libraries(libraries, "libraries")
    text = os.environ.get("MEMOTABLE_LIBRARIES", "").strip()
    return parse_libraries(text, "MEMOTABLE_LIBRARIES") if text else tuple(LIBRARIES)
