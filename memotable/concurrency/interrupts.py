"""Keeping ownership intact when a signal handler raises, as Ctrl-C does.

CPython runs a handler in only three places: on entry to a Python function or generator, at the
end of a loop's body, and after a call to anything but a Python function. Nothing strikes between a
`return` and the assignment that takes its value, or between plain assignments. So a function can
be *atomic*: it either raises having done nothing, or returns. All that acquires or releases a
driver's resource is atomic, and its caller stores the result before it makes another call.

A clean-up that one exception cuts short is run again. If a second one strikes there, memory is
still safe, because whatever is dropped is released by the reaper.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import io
import operator
import sys
import threading
from collections.abc import Callable, Generator
from itertools import islice, starmap
from types import FrameType
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

T = TypeVar("T")
_CO_VARARGS = 0x04  # From `inspect`, which is slow to import.


def atomic(function: Callable[..., T], *arguments: object) -> T:
    """Call C code so that no handler can run before the caller has the result."""
    [result] = starmap(function, (arguments,))  # CPython does not check after unpacking.
    return result


def is_interrupt(error: BaseException) -> bool:
    """Whether a caught error came from a signal handler, and not from the call that raised it."""
    if not isinstance(error, Exception):
        return True
    return any(map(_is_handler, _frames_of(error)[1:]))


def _frames_of(error: BaseException) -> list[FrameType]:
    """An error's frames, outermost first. Importing `traceback` would slow every run."""
    frames, traceback = [], error.__traceback__
    while traceback is not None:
        frames.append(traceback.tb_frame)
        traceback = traceback.tb_next
    return frames


def reraise_interrupt(error: BaseException) -> None:
    """Re-raise a caught error if it came from a signal handler, as a timeout's may.

    Call this first in any `except` clause that is broad enough to catch such an error.
    """
    if is_interrupt(error):
        del error  # This frame joins its traceback, and must not close a cycle.
        raise
    if (hidden := _hidden_interrupt(error)) is not None:
        try:
            raise hidden
        finally:
            del error, hidden


def _hidden_interrupt(error: BaseException) -> BaseException | None:
    """The interrupt that was on its way out when a clean-up failed, and raised `error` over it."""
    frames = set(_frames_of(error))
    earlier = error.__context__
    # An earlier error that has left these frames is being handled by a caller.
    while earlier is not None and getattr(earlier.__traceback__, "tb_frame", None) in frames:
        if not isinstance(earlier, GeneratorExit) and is_interrupt(earlier):
            return earlier
        earlier = earlier.__context__
    return None


class ignoring:
    """As `contextlib.suppress`, but a signal handler's error comes out whatever its class."""

    def __init__(self, *kinds: type[Exception]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        return isinstance(error, self._kinds) and not (
            is_interrupt(error) or _hidden_interrupt(error)
        )


def start_thread(target: Callable[[], object]) -> bool:
    """Start a daemon thread, atomically. Return False at exit, or if the system has none left.

    An interrupt in `threading.Thread.start` can leak a lock that every later thread needs.
    """
    if sys.is_finalizing():
        return False
    try:
        atomic(_thread.start_new_thread, target, ())
    except RuntimeError as error:
        reraise_interrupt(error)
        return False
    return True


def _is_handler(frame: FrameType) -> bool:
    """Whether `frame` is that of a signal handler.

    A handler is passed the frame that it interrupts, and is registered with `signal`. Either sign
    is enough, since a handler may rebind its argument or uninstall itself.
    """
    code, values = frame.f_code, frame.f_locals
    count = code.co_argcount + code.co_kwonlyargcount
    extra = values.get(code.co_varnames[count]) if code.co_flags & _CO_VARARGS else ()
    passed = [
        *map(values.get, code.co_varnames[:count]),
        *(extra if isinstance(extra, tuple) else ()),
    ]
    if frame.f_back is not None and any(value is frame.f_back for value in passed):
        return True
    # `signal.getsignal` tries to make an enum of each, which takes fifty times as long.
    handlers = map(_signal.getsignal, _signal.valid_signals())
    return any(getattr(handler, "__code__", None) is frame.f_code for handler in handlers)


class _Closing(io.IOBase):
    """A base whose `__exit__` is in C. One in Python can be interrupted before its first line.

    That `__exit__` calls `close`, which subclasses point at a generator that waits inside a `try`.
    """

    closed = True  # This keeps IOBase's finalizer from calling `close` too.


class Guard(_Closing, Generic[T]):
    """`with Guard(enter, leave)` calls `leave` whatever happens, also if `enter` is cut short.

    `leave` must be safe to repeat.
    """

    def __init__(self, enter: Callable[[], T], leave: Callable[[], object]) -> None:
        self._steps = _guard(enter, leave)
        self.close = self._steps.close  # type: ignore[method-assign]

    def __enter__(self) -> T:  # type: ignore[override]
        [value] = islice(self._steps, 1)
        return value


def always(leave: Callable[[], object]) -> Guard[None]:
    """A `finally` clause that no interrupt can skip. `leave` must be safe to repeat."""
    return Guard(lambda: None, leave)


def _guard(enter: Callable[[], T], leave: Callable[[], object]) -> Generator[T, None, None]:
    try:
        yield enter()
    finally:
        try:
            leave()
        except BaseException:
            leave()
            raise


class _Thread(threading.local):
    innermost: Generator[None, None, None] | None = None


_this_thread = _Thread()


class _Innermost(_Closing):
    """Its `__exit__` closes the calling thread's innermost `Reentrant` scope."""

    thread = _this_thread
    close: Any = property(operator.attrgetter("thread.innermost.close"))


class Reentrant:
    """As `Guard`, for an object that many threads enter again and again, in nested order."""

    def enter(self) -> Any:
        """Enter the scope, atomically. The result is passed to `leave`."""

    def leave(self, saved: Any) -> None:
        """Leave the scope. If this raises, it is called once more."""

    def __enter__(self) -> Self:
        [_] = islice(steps := self._scope(_this_thread.innermost), 1)
        _this_thread.innermost = steps
        return self

    if TYPE_CHECKING:

        def __exit__(self, *error: object) -> None: ...

    else:
        __exit__ = _Innermost().__exit__

    def _scope(self, outer: Generator[None, None, None] | None) -> Generator[None, None, None]:
        thread, saved = _this_thread.__dict__, self.enter()
        try:
            yield
        finally:
            # A forked child also closes other threads' scopes, and must not leave those.
            if _this_thread.__dict__ is thread:
                _this_thread.innermost = outer
                try:
                    self.leave(saved)
                except BaseException:
                    self.leave(saved)
                    raise
