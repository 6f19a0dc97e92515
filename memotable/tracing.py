"""The trace: one line for each thing that happens to an entry, led by a tag to grep for."""

import functools
import logging
import os

logger = logging.getLogger("memotable.gc")

enabled = functools.partial(logger.isEnabledFor, logging.DEBUG)


def log(tag: str, message: str, *args: object) -> None:
    """Log one event. Paths that must be fast ask `enabled()` before they build arguments."""
    logger.debug(f"{tag}: {message}", *args)


@functools.cache
def print_trace_if_asked() -> None:
    """Honour MEMOTABLE_TRACE. Called at first use, so that importing has no side effect."""
    if os.environ.get("MEMOTABLE_TRACE", "0") not in ("", "0"):
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("memotable.gc [%(threadName)s] %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(logging.DEBUG)
        logger.propagate = False
