"""The errors that memotable raises, and what clean-up does in place of raising."""

import warnings

from memotable.concurrency.interrupts import reraise_interrupt


class MemoTableError(Exception):
    """The base of every error that memotable defines.

    It is raised itself for a call on a stream that is capturing a CUDA graph, and when
    `validate="paranoid"` finds a fault.
    """


class OutOfMemoryError(MemoTableError, MemoryError):
    """There is no room, even with everything collectable, pooled or idle gone."""


class UnsupportedArrayError(MemoTableError, TypeError):
    """The object cannot go to a device as it is."""


class FreedError(MemoTableError):
    """A freed buffer or a closed table was used."""


class ForeignPointerError(MemoTableError):
    """A pointer is not the resource's own, was freed already, or cannot be inserted in a table."""


class BackendError(MemoTableError):
    """The driver cannot start or has refused a call, or this process is a forked child."""


leaked: list[object] = []
"""Owners of memory that the device may still use after a failure. They are never freed."""


def warn_from_cleanup(message: str) -> None:
    """Warn, or log where warnings are errors, since clean-up must go on."""
    try:
        warnings.warn(f"memotable: {message}", RuntimeWarning, stacklevel=2)
    except Exception as error:
        reraise_interrupt(error)
        import logging  # The package has loaded it, but the start of a run need not.

        logging.getLogger("memotable").warning("%s", message)


def warn_of_leak(nbytes: int, error: BaseException) -> None:
    warn_from_cleanup(f"leaked {nbytes} device bytes, whose free failed: {error!r}")
