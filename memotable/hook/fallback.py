"""An error in memotable must never reach the program: the library then makes the call itself."""

from collections.abc import Callable
from typing import TypeVar

from memotable import tracing
from memotable.concurrency.interrupts import reraise_interrupt

T = TypeVar("T")


def contain(error: Exception) -> None:
    """Call this first in an `except` clause. Only a signal handler's error comes out of it."""
    reraise_interrupt(error)
    tracing.log("hook", "a call is left to its library after %s", repr(error))


def examine(question: Callable[[], T], otherwise: T) -> T:
    """Return `question()`, or `otherwise` if that fails."""
    try:
        return question()
    except Exception as error:
        contain(error)
        return otherwise


def guarded(work: Callable[[Callable[[], T]], T], stock: Callable[[], T]) -> T:
    """Return `work(stock)`. Only an error from `stock` comes out, and that runs at most once."""
    results: list[T] = []
    is_called = False

    def call_stock() -> T:
        nonlocal is_called
        is_called = True
        results.append(stock())
        return results[0]

    try:
        return work(call_stock)
    except Exception as error:
        # A library may give a warning only once, so one that has become an error must come out.
        if (is_called and not results) or isinstance(error, Warning):
            raise
        contain(error)
    return results[0] if results else stock()
