"""Raising from a real signal handler, at a chosen one of the points where CPython runs handlers.

The handler trips its own signal again each time, so the interpreter itself finds the points.
"""

import _thread
import collections
import dis
import functools
import itertools
import os
import random
import signal
import sys

from support import IS_EXHAUSTIVE

from memotable.cuda.driver import Driver

_ATOMIC = {"push", "pop", "exchange_capture_mode", "pin", "unpin"}
_ATOMIC |= {"malloc", "free", "pool_malloc", "pool_free", "create_pool", "release_pool"}


class Timeout(TimeoutError):
    """What a handler for SIGALRM usually raises. It is an Exception, and an OSError too."""


@functools.cache
def _is_emulator(code):
    path = code.co_filename.replace("\\", "/")
    is_driver = "cuda/emulator" in path and not path.endswith(("backend.py", "framework.py"))
    return is_driver or code.co_qualname.startswith("Faults.")


@functools.cache
def _entry(code):
    return next(i.offset for i in dis.get_instructions(code) if i.opname == "RESUME")


def _is_inside_the_driver(frame):
    """The emulator stands for C code, which a handler can precede but cannot split."""
    if _is_emulator(frame.f_code) and frame.f_lasti > _entry(frame.f_code):
        return True
    while frame := frame.f_back:
        if _is_emulator(frame.f_code):
            return True
    return False


def expose_returns(driver):
    """Let a handler run just after each of an emulator's calls that a real driver would let it."""

    def exposed(method):
        return lambda *arguments: next(iter([method(*arguments)]))

    for name in Driver.__abstractmethods__ - _ATOMIC:
        setattr(driver, name, exposed(getattr(driver, name)))


class Striker:
    """Runs a call, and raises `error` at the first point for which `strikes(place)` is true."""

    def __init__(self, strikes, error=Timeout, inside=False):
        self._strikes, self._error, self._on = strikes, error, False
        self._inside = inside  # The emulator is not spared.
        self.struck = None  # a description of where

    def _handle(self, number, frame):
        if not self._on:
            return
        ours = frame.f_code is Striker.run.__code__
        if not ours and (self._inside or not _is_inside_the_driver(frame)):
            caller = frame.f_back
            if self._strikes((frame.f_code, frame.f_lasti, caller.f_code, caller.f_lasti)):
                self.struck = " < ".join(_describe(frame))
                raise self._error
        [_] = map(_thread.interrupt_main, (number,))  # A plain call would handle it at once.

    def run(self, call):
        previous = signal.signal(signal.SIGUSR1, self._handle)
        try:
            self._on = True
            _thread.interrupt_main(signal.SIGUSR1)
            return call()
        finally:
            self._on = False
            signal.signal(signal.SIGUSR1, previous)


def _describe(frame):
    while frame.f_code is not Striker.run.__code__:
        yield f"{frame.f_code.co_qualname}:{frame.f_lineno}"
        frame = frame.f_back


def count_points(call):
    """How often the call passes each place, which is an instruction and its caller's."""
    seen = collections.Counter()
    Striker(lambda place: seen.update([place])).run(call)
    return seen


def sweep(start=0, first=30, stride=7):
    """The points to try, until the caller finds none there: with POINTS=all each, or a sample."""
    if IS_EXHAUSTIVE:
        return itertools.count(start)
    later = start + first + int(os.environ.get("SEED", "0")) % stride
    return itertools.chain(range(start, start + first), itertools.count(later, stride))


def nest(outer, inner, point, counts=lambda place: True):
    """Call `inner` at that point of `outer`, and say whether there is such a point."""
    passed = itertools.count()

    def visit(place):
        if counts(place) and next(passed) == point:
            inner()

    Striker(visit).run(outer)
    return next(passed) > point


def strikers(points, seed, most):
    """One for each place, or for `most` of them. The seed picks the visit and the error."""
    chance = random.Random(seed)
    for target, visits in chance.sample(list(points.items()), min(most, len(points))):
        countdown = iter(range(chance.randrange(visits)))
        yield Striker(
            lambda place, target=target, countdown=countdown: (
                place == target and next(countdown, None) is None
            ),
            KeyboardInterrupt if chance.random() < 0.25 else Timeout,
        )


def unraisable_errors(monkeypatch):
    """The list that errors go to when CPython discards them."""
    errors = []
    monkeypatch.setattr(sys, "unraisablehook", lambda event: errors.append(event.exc_type))
    return errors
