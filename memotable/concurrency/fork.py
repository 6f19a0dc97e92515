"""The one fork handler. Each module that keeps process-wide state registers its reset here."""

import os
from collections.abc import Callable

_resets: list[Callable[[], None]] = []


def after_fork(reset: Callable[[], None]) -> Callable[[], None]:
    """Call `reset` in each forked child. Lower layers register first, and so run first."""
    _resets.append(reset)
    return reset


def _reset_all() -> None:
    for reset in _resets:
        reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_all)
