"""A backend: a driver and an array library, with all the state that memotable keeps for them."""

import sys
from typing import Any

from memotable.concurrency.weak import OrderedWeakSet
from memotable.copy.staging.stager import Stager
from memotable.cuda.context import Runtime
from memotable.cuda.driver import Driver
from memotable.cuda.framework import Framework
from memotable.errors import BackendError

_backends: "OrderedWeakSet[Backend]" = OrderedWeakSet()


class Backend:
    """`name`, `xp` and `create_stream` are public. The rest is memotable's own business."""

    def __init__(self, driver: Driver, framework: Framework) -> None:
        _check_gil()
        self.name = driver.name
        self.driver = driver
        self.framework = framework
        self.runtime = Runtime(driver, framework)
        self.stager = Stager(self.runtime)
        _backends.add(self)

    @property
    def xp(self) -> Any:
        """The module of this backend's device arrays: `cupy`, or `numpy` on the emulator."""
        return self.framework.xp

    def create_stream(self) -> Any:
        """Return a new non-blocking stream in the current context.

        It has `ptr`, `done` and `synchronize()`, and is the current stream inside a `with` block.
        """
        return self.framework.create_stream()

    def mem_info(self) -> tuple[int, int]:
        """The free and total bytes of the current device."""
        return self.driver.mem_info()


def _check_gil() -> None:
    """Ownership relies on threads switching only where a signal handler could run."""
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        raise BackendError(
            "memotable needs the GIL, and this free-threaded Python runs without it: start it "
            "with PYTHON_GIL=1 or -X gil=1, or use a standard build"
        )


def all_backends() -> list[Backend]:
    """Oldest first."""
    return list(_backends)
