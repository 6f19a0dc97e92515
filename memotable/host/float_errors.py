"""The floating-point errors of casts, which NumPy ignores, warns of or raises as `errstate` says.

A hit makes no cast. So an entry records which errors its casts raised, and uploads those bytes
again for a caller whose `errstate` would report them.
"""

import contextvars
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

# Casting each value to float32 causes that error. The keys are those of `np.errstate`.
_TRIGGERS = {
    "over": np.array([1e300]),
    "under": np.array([1e-300]),
    "invalid": np.array([0x7FF0_0000_0000_0001], np.uint64).view(np.float64),
}
_KEY_BY_MESSAGE = {"overflow": "over", "underflow": "under", "invalid value": "invalid"}
ALL = frozenset(_TRIGGERS)


def report(errors: Collection[str]) -> None:
    """Cause these errors in NumPy, so that it warns or raises as the real cast would have."""
    np.concatenate([_TRIGGERS[name] for name in errors]).astype(np.float32)


def collect(errors: set[str], work: Callable[..., T], *arguments: Any) -> T:
    """Run `work`, and add the errors that it causes to `errors` in place of reporting them."""

    def run() -> T:
        np.seterrcall(lambda name, _: errors.add(_KEY_BY_MESSAGE.get(name, "invalid")))
        np.seterr(all="call")
        return work(*arguments)

    return contextvars.copy_context().run(run)  # No interrupt can leave NumPy's state changed.


def would_be_reported(errors: Collection[str], warnings_count: bool) -> bool:
    """Whether the caller would notice that these errors were not reported."""
    silent, modes = ("ignore",) if warnings_count else ("ignore", "warn"), dict(np.geterr())
    return any(modes[name] not in silent for name in errors)
