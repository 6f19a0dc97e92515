"""Images in the form that the copy engine takes, and its casts' errors in NumPy's form."""

import functools
from typing import Any, TypeAlias

import numpy as np

from memotable._native import loader
from memotable.host import float_errors
from memotable.host.image import Image

NativeImage: TypeAlias = tuple[int, tuple[int, ...], tuple[int, ...], str, str]


def of_bytes(start: int, nbytes: int) -> NativeImage:
    return start, (nbytes,), (1,), "|V1", "|V1"


def describe(image: Image) -> NativeImage | None:
    """The image for the engine, or None if there is no engine or only NumPy can do the cast."""
    if loader.why_unavailable():
        return None
    if image.plain:
        return of_bytes(image.address, image.nbytes)
    names = _dtype_names(image.source, image.dtype)
    return names and (image.address, image.shape, image.strides, *names)


@functools.lru_cache(256)
def _dtype_names(source: np.dtype[Any], target: np.dtype[Any]) -> tuple[str, str] | None:
    if source == target:
        return (f"|V{source.itemsize}",) * 2
    # Another package's dtype can claim one of these kinds, but does not derive from np.number.
    if not all(d.kind in "iufc" and issubclass(d.type, np.number) for d in (source, target)):
        return None
    return (source.str, target.str) if loader.engine().converts(source.str, target.str) else None


def report_float_errors(flags: int) -> None:
    engine = loader.engine()
    names = {engine.OVERFLOW: "over", engine.UNDERFLOW: "under", engine.INVALID: "invalid"}
    float_errors.report([name for flag, name in names.items() if flags & flag])
