"""What the adapters for all libraries share."""

import functools
import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

import numpy as np

from memotable._native import loader
from memotable.cuda.context import Context
from memotable.diagnostics.traffic import traffic
from memotable.hook import rules
from memotable.hook.fallback import examine
from memotable.hook.patches import Patches
from memotable.hook.state import HookState
from memotable.host import Span
from memotable.libraries.catalog import LIBRARIES
from memotable.libraries.inputs import owner_of
from memotable.libraries.modules import release_of

T = TypeVar("T")


class UnrecognizedError(Exception):
    """This build or version of a library cannot be hooked. The message says why."""


def require(module: Any, *names: str) -> None:
    """Check that a library still has the dotted names that its adapter relies on."""
    for name in names:
        try:
            operator.attrgetter(name)(module)
        except AttributeError:
            raise UnrecognizedError(f"this version has no {module.__name__}.{name}") from None


def require_version(library: str, version: str) -> None:
    """A private name that still exists may have changed its meaning, or be used no more."""
    package, (oldest, newest) = LIBRARIES[library].distribution, LIBRARIES[library].tested
    if not oldest <= release_of(version) <= newest:
        tested = " to ".join(f"{major}.{minor}" for major, minor in (oldest, newest))
        raise UnrecognizedError(f"this is {package} {version}, and the hook supports {tested}")


def require_engine() -> None:
    """Only the interposer can see the copies that a library makes by itself."""
    if (cause := loader.why_unavailable()) is not None:
        raise UnrecognizedError(f"this needs the copy engine, which is unavailable: {cause}")


def find_array_owner(source: object) -> tuple[object, Span] | None:
    return owner_of(source) if isinstance(source, np.ndarray) else None


def is_noticed(nbytes: int) -> bool:
    """Whether a copy of this size concerns the hook. The others must cost next to nothing."""
    return nbytes >= rules.MIN_BYTES or traffic.profiling


class Adapter:
    """The patches to one library. Making one changes nothing, and may raise UnrecognizedError."""

    name: str

    def __init__(self, module: Any, state: HookState) -> None:
        self.state = state
        self.patches = Patches()

    def patch(self) -> None:
        raise NotImplementedError

    def wrap(self, target: Any, name: str, make: Callable[[Any], Any]) -> None:
        """Replace `target.name` by `make(stock)`, which takes on its looks and can be pickled."""
        stock = getattr(target, name)
        wrapper = functools.update_wrapper(make(stock), stock, ["__doc__", "__annotations__"])
        wrapper.__name__ = name
        if isinstance(target, type):
            wrapper.__module__ = target.__module__
            wrapper.__qualname__ = f"{target.__qualname__}.{name}"
        else:
            wrapper.__module__, wrapper.__qualname__ = target.__name__, name
        self.patches.set(target, name, wrapper)

    def remove(self) -> None:
        """It is safe to repeat, and to call after `patch` has failed."""
        self.patches.undo()

    def emptying(self, stock: Callable[..., T]) -> Callable[..., T]:
        """Wrap a function that empties the library's pool, so that the hook's entries go too."""

        def empty(*args: Any, **options: Any) -> T:
            store = self.state.store
            if store is not None and self.state.active and _is_programs_call(self.name):
                examine(store.release_hook_entries, None)
            return stock(*args, **options)

        return empty

    def cap(self, context: Context) -> int | None:
        """The bytes that the library's own memory limit leaves for the table, if it has one."""
        return None


def _is_programs_call(library: str) -> bool:
    """Whether the wrapper that asks was called to get memory back. Two callers are not.

    memotable empties the libraries' pools as a step that comes before any eviction. And accelerate
    does after each weight that it uploads, so none of an offloaded model's could ever hit.
    """
    frame = sys._getframe(1).f_back
    while frame is not None and _package_of(frame) == library:
        frame = frame.f_back
    if frame is not None and _package_of(frame) == "accelerate" and frame.f_back is not None:
        return frame.f_back.f_code.co_name != "set_module_tensor_to_device"
    return frame is None or _package_of(frame) != "memotable"


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
