"""The choices that decide the speed of a job in the engine. They are made in tuning.c."""

import functools
import threading
from typing import NamedTuple

from memotable._native import loader
from memotable._native.cores import usable_cores

_UPLOAD, _DOWNLOAD, _DIGEST = range(3)


class Tuning(NamedTuple):
    """The fields are described in tuning.h."""

    piece: int
    batch: int
    depth: int
    threads: int
    pool_size: int
    spin_us: int
    signal_us: int
    prefault: int
    streaming: bool
    caller_works: bool


def for_upload(nbytes: int, dense: bool, hashed: bool) -> Tuning:
    return _tune(_UPLOAD, _round_up(nbytes), dense, hashed, usable_cores(), _signal_us())


def for_download(nbytes: int, dense: bool, hashed: bool) -> Tuning:
    return _tune(_DOWNLOAD, _round_up(nbytes), dense, hashed, usable_cores(), _signal_us())


def for_digest(nbytes: int) -> Tuning:
    return _tune(_DIGEST, _round_up(nbytes), True, True, usable_cores(), _signal_us())


def _round_up(nbytes: int) -> int:
    return 1 << (nbytes - 1).bit_length()


def _signal_us() -> int:
    """Python runs signal handlers only on the main thread, so no other takes the GIL to look.

    The main thread looks every 5 ms, so that Ctrl-C is answered during a long copy.
    """
    return 5000 if threading.get_ident() == threading.main_thread().ident else 0


@functools.cache
def _tune(kind: int, nbytes: int, dense: bool, hashed: bool, cores: int, signal_us: int) -> Tuning:
    choices = Tuning(*loader.engine().tune(kind, nbytes, dense, hashed, cores))
    return choices._replace(signal_us=signal_us)
