"""What `demo` and `doctor` share: a started backend, a test array, and checked timings."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from memotable.cuda.backends import get_backend
from memotable.cuda.context import Backend
from memotable.cuda.framework import DeviceArray
from memotable.errors import MemoTableError
from memotable.host import Array


def started(name: str | None = None) -> Backend:
    """The backend with a context current, or a BackendError that says why not."""
    backend = get_backend(name)
    backend.driver.device_count()
    backend.driver.context_id()
    return backend


def random_array(nbytes: int) -> Array:
    return np.random.default_rng(0).random(max(nbytes // 4, 1), np.float32)


def timed(backend: Backend, call: Callable[[Any], DeviceArray], a: Array) -> tuple[Any, float]:
    """The device array that `call(a)` gives, and the seconds until it was complete and right."""
    backend.driver.synchronize_context()
    start = time.perf_counter()
    result = call(a)
    backend.driver.synchronize_context()
    seconds = time.perf_counter() - start
    check(np.array_equal(to_host(result), a), "the device array differs from the host's")
    return result, seconds


def best_time(backend: Backend, call: Callable[[Any], DeviceArray], a: Array) -> float:
    return min(timed(backend, call, a)[1] for _ in range(3))


def to_host(d: DeviceArray) -> Any:
    """Without memotable, which is what is being checked."""
    return d if isinstance(d, np.ndarray) else d.get()


def check(condition: bool, problem: str) -> None:
    if not condition:
        raise MemoTableError(f"{problem}. This is a bug: please report it with `memotable doctor`")
