"""The floating-point errors of casts, which NumPy ignores, warns of or raises as `errstate` says.

A hit makes no cast. So an entry notes which errors its casts have met, and sends those bytes again
for a caller who would hear of them.
"""

import contextvars
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

# Narrowing each of these meets that error. The names are those of `np.errstate`.
_CAUSES = {
    "over": np.array([1e300]),
    "under": np.array([1e-300]),
    "invalid": np.array([0x7FF0_0000_0000_0001], np.uint64).view(np.float64),
}
_NAMES = {"overflow": "over", "underflow": "under", "invalid value": "invalid"}
ALL = frozenset(_CAUSES)


def report(errors: Collection[str]) -> None:
    """Have NumPy meet the same errors, so that it warns or raises as it would have."""
    np.concatenate([_CAUSES[name] for name in errors]).astype(np.float32)


def collect(errors: set[str], work: Callable[..., T], *arguments: Any) -> T:
    """Run `work`, and add the errors that it meets to `errors` in place of reporting them."""

    def run() -> T:
        np.seterrcall(lambda name, _: errors.add(_NAMES.get(name, "invalid")))
        np.seterr(all="call")
        return work(*arguments)

    return contextvars.copy_context().run(run)  # No interrupt can leave NumPy's state changed.


def would_be_missed(errors: Collection[str], warnings_count: bool) -> bool:
    """Whether the caller would notice that these errors were not reported."""
    silent, modes = ("ignore",) if warnings_count else ("ignore", "warn"), dict(np.geterr())
    return any(modes[name] not in silent for name in errors)
