"""What clean-up does when it fails, since it has no caller to raise to."""

import warnings

from memotable.concurrency.interrupts import reraise_interrupt

leaked: list[object] = []
"""Owners of memory that the device may still use after a failure. They are never freed."""


def warn_from_cleanup(message: str) -> None:
    """Warn, or log where warnings are errors, since clean-up must go on."""
    try:
        warnings.warn(f"memotable: {message}", RuntimeWarning, stacklevel=2)
    except Exception as error:
        reraise_interrupt(error)
        import logging  # Imported late, so that `memotable run` starts without it.

        logging.getLogger("memotable").warning("%s", message)


def warn_of_leak(nbytes: int, error: BaseException) -> None:
    warn_from_cleanup(f"leaked {nbytes} device bytes, whose free failed: {error!r}")
