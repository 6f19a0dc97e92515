"""Getting device memory from JAX's own allocator, to be written before JAX sees it again."""

import functools
import time
from typing import Any

import numpy as np

from memotable.diagnostics.traffic import Reason
from memotable.hook import rules
from memotable.hook.copies import DeclinedError
from memotable.host import Array
from memotable.sizes import MiB

_POLL_S = 20e-6
COMPILE_COST = 256 * MiB  # JAX uploads about this much in the time that one compilation takes.
FIRST_BUDGET = 4 * COMPILE_COST
_PROGRAMS = 256


def is_cuda(device: Any) -> bool:
    return bool(device.platform == "gpu" and "cuda" in device.client.platform_version.lower())


def ordinal_of(sharding: Any) -> int | None:
    """The GPU's number, if the sharding is all in the memory of one GPU of this process."""
    if sharding.num_devices != 1 or not sharding.is_fully_addressable:
        return None
    [device] = sharding.device_set
    on_device = is_cuda(device) and sharding.memory_kind in (None, "device")
    return (device.local_hardware_id or 0) if on_device else None


def is_plain_dtype(dtype: Any) -> bool:
    """Whether its elements lie on the device as they do on the host. Sub-byte ones are packed."""
    return isinstance(dtype, np.dtype) and (
        dtype.name == "bfloat16" or (dtype.isbuiltin == 1 and dtype.kind in "biufc")
    )


def zeros(shape: tuple[int, ...], dtype: np.dtype[Any], device: Any) -> Any:
    """A new row-major array: committed to `device`, or on the default one and not committed.

    JAX has no way to get memory but to run a program.
    """
    import jax

    result = _program(shape, dtype, device, jax.config.jax_default_device)()
    if result.dtype != dtype or result.sharding.num_devices != 1:
        raise ValueError(f"JAX's settings rule out an array of {dtype} on one device")
    return result


@functools.lru_cache(_PROGRAMS)
def _program(shape: tuple[int, ...], dtype: np.dtype[Any], device: Any, default: Any) -> Any:
    """It is compiled ahead of time, so that neither a trace nor `disable_jit` affects its runs."""
    import jax

    def allocate() -> Any:
        return jax.numpy.zeros(shape, dtype)

    # From JAX 0.12 on, the class's name is deprecated.
    on = vars(jax.sharding).get("make_single_device_sharding") or jax.sharding.SingleDeviceSharding
    placed = {} if device is None else {"out_shardings": on(device)}
    traced = jax.jit(allocate, **placed).trace()
    if traced.jaxpr.consts:  # All its results could then share one buffer.
        raise ValueError("JAX cannot allocate an array inside ensure_compile_time_eval")
    return traced.lower().compile()


class CompileBudget:
    """A program for each shape of an ever-changing array would cost far more than its copies.

    So compiling is paid for out of what the programs have saved, and a small share of all uploads.
    """

    def __init__(self) -> None:
        self._nbytes: float = FIRST_BUDGET
        self._known: dict[tuple[Any, ...], None] = {}
        self._uncached: dict[tuple[int, ...], int] = {}  # In bytes, by shape.

    def note_upload(self, nbytes: int) -> None:
        self._nbytes += rules.REPAID_SHARE * nbytes

    def pays_for_program(self, host: Array) -> bool:
        """Note an uncached upload, and say if those of its shape now outweigh one compilation."""
        if len(self._uncached) >= _PROGRAMS:
            self._uncached.clear()
        self._uncached[host.shape] = total = self._uncached.get(host.shape, 0) + host.nbytes
        return total >= COMPILE_COST

    def zeros(self, host: Array, dtype: np.dtype[Any], device: Any) -> Any:
        if (key := (host.shape, dtype, device)) in self._known:
            self._nbytes += host.nbytes / 2
            return zeros(*key)
        if self._nbytes < COMPILE_COST:
            raise DeclinedError(Reason.NEW_SHAPE)
        self._nbytes -= COMPILE_COST
        result = zeros(*key)
        if len(self._known) >= _PROGRAMS:
            self._known.clear()
        self._known[key] = None
        return result


def wait_or_decline(array: Any, seconds: float) -> None:
    deadline = time.perf_counter() + seconds
    while not array.is_ready():
        if time.perf_counter() > deadline:
            raise DeclinedError(Reason.OVERLAPPED)
        time.sleep(_POLL_S)
