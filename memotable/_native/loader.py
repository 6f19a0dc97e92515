"""Finding the engine, and lending it the hash function of the installed xxhash package."""

import ctypes
import functools
import importlib
import os
from typing import Any

from memotable.concurrency.interrupts import ignoring

# The wheel exports these without promising to. The first choice picks vector instructions.
_UPDATES = "XXH3_128bits_update_dispatch", "XXH3_128bits_update"


class _Digest(ctypes.Structure):
    _fields_ = (("low", ctypes.c_uint64), ("high", ctypes.c_uint64))


@functools.cache
def engine() -> Any:
    """The extension module, for a caller that has seen `why_unavailable` return None."""
    return importlib.import_module("memotable._native.engine")


def extension() -> Any:
    """The extension module, if it was built.

    MEMOTABLE_NATIVE=0 turns off the engine and the interposer, but not this: tokens still use it.
    """
    with ignoring(ImportError):
        return engine()
    return None


def is_turned_off() -> bool:
    return os.environ.get("MEMOTABLE_NATIVE") == "0"


@functools.cache
def why_unavailable() -> str | None:
    """Load the engine and return None, or say why it cannot be used."""
    if is_turned_off():
        return "MEMOTABLE_NATIVE=0"
    try:
        engine()
    except ModuleNotFoundError:
        return "it was not built; reinstall memotable on Linux with a C compiler"
    except ImportError as error:
        return f"it did not load: {error}"
    if functions := hash_functions():
        engine().set_hasher(functions)
    return None


def driver_function(library: ctypes.CDLL, name: str, *parameters: Any) -> Any:
    """The driver's own function, whether or not the interposer has taken its place."""
    native = extension()
    address = native and native.original(name)
    address = address or ctypes.cast(library[name], ctypes.c_void_p).value or 0
    return ctypes.CFUNCTYPE(ctypes.c_int, *parameters)(address)


@functools.cache
def hash_functions() -> tuple[int, ...] | None:
    """The addresses that `engine.set_hasher` takes, if xxhash exports functions that work."""
    import xxhash  # The end of a run loads this module, and must not need any other package.

    path = getattr(getattr(xxhash, "_xxhash", None), "__file__", None)
    if path is None:
        return None
    library = ctypes.CDLL(path)  # Python has loaded it already, and never unloads it.
    update = next((name for name in _UPDATES if hasattr(library, name)), _UPDATES[-1])
    names = "XXH3_createState", "XXH3_freeState", "XXH3_128bits_reset", update
    if not all(hasattr(library, name) for name in (*names, "XXH3_128bits_digest")):
        return None
    functions = [library[name] for name in (*names, "XXH3_128bits_digest")]
    addresses = tuple(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions)
    return addresses if _agree_with_xxhash(addresses) else None


def _agree_with_xxhash(addresses: tuple[int, ...]) -> bool:
    import xxhash

    pointer, function = ctypes.c_void_p, ctypes.CFUNCTYPE
    create = function(pointer)(addresses[0])
    destroy = function(ctypes.c_int, pointer)(addresses[1])
    reset = function(ctypes.c_int, pointer)(addresses[2])
    update = function(ctypes.c_int, pointer, ctypes.c_char_p, ctypes.c_size_t)(addresses[3])
    finish = function(_Digest, pointer)(addresses[4])
    state = create()
    if not state:
        return False
    try:
        for sample in b"short", bytes(range(251)) * 20:  # XXH3 treats long inputs differently.
            reset(state)
            for part in sample[:3], sample[3:]:
                update(state, part, len(part))
            digest = finish(state)
            if digest.high << 64 | digest.low != xxhash.xxh3_128_intdigest(sample):
                return False
        return True
    finally:
        destroy(state)
