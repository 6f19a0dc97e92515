"""Choosing a backend. Nothing here imports an array library."""

import importlib

from memotable.concurrency.interrupts import reraise_interrupt
from memotable.concurrency.locks import new_lock
from memotable.cuda.context import Backend
from memotable.cuda.driver import cannot_start
from memotable.cuda.emulator.backend import EmulatedBackend, backend_of
from memotable.errors import BackendError
from memotable.libraries.catalog import ARRAY_LIBRARIES
from memotable.libraries.modules import is_installed, load
from memotable.settings import default_backend_name

_named: dict[str, Backend] = {}
_starting = new_lock()


def get_backend(backend: Backend | str | None = None) -> Backend:
    """The backend itself, the process's one of that name, or the default."""
    if isinstance(backend, Backend):
        return backend
    name = default_backend_name() if backend is None else backend
    if name not in ("cuda", "emulated"):
        if backend is None:
            raise BackendError(f"MEMOTABLE_BACKEND must be 'cuda' or 'emulated', not {name!r}")
        error = ValueError if isinstance(name, str) else TypeError
        raise error(f"backend must be 'cuda', 'emulated' or a backend object, not {name!r}")
    if name not in _named:
        with _starting:
            if name not in _named:
                _named[name] = _start(name)
    return _named[name]


def backend_for(backend: Backend | str | None, *hints: object) -> Backend:
    """As `get_backend`, but an array or a stream among `hints` may imply its own backend."""
    if backend is None:
        backend = next(filter(None, map(backend_of, hints)), None)
    return get_backend(backend)


def started_default() -> bool:
    return default_backend_name() in _named


def _start(name: str) -> Backend:
    if name == "emulated":
        return EmulatedBackend()
    try:
        return _start_cuda()
    except Exception as error:
        reraise_interrupt(error)
        refusal = error if isinstance(error, BackendError) else cannot_start(error)
        if "memotable[cuda13]" not in str(refusal) and not is_installed("cupy"):
            missing = "cupy is missing too: memotable[cuda12] or memotable[cuda13] installs it"
            refusal = BackendError(f"{refusal}. {missing}")
        if refusal is error:
            raise
        raise refusal from error


def _start_cuda() -> Backend:
    if not any(map(is_installed, ARRAY_LIBRARIES)):
        raise ModuleNotFoundError(f"none of {', '.join(ARRAY_LIBRARIES)} is installed")
    # CuPy needs this module, which cannot be imported once the main thread has ended.
    importlib.import_module("concurrent.futures.thread")
    from memotable.cuda.libcuda import CudaDriver

    driver = CudaDriver()
    return Backend(driver, load("cupy", "framework").CupyFramework(driver.version()))
