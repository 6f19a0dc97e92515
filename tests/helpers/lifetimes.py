"""Helpers for tests of when memory goes."""

import contextlib
import gc
import threading
from unittest import mock

import numpy as np
from support import pointer

from memotable.cache import loans
from memotable.concurrency.reaper import reaper
from memotable.cuda.backends import get_backend
from memotable.testing import EmulatedBackend


class Cycle:
    """Garbage that only the collector can free, as soon as it is dropped."""

    def __init__(self, *contents):
        self.itself, self.contents = self, contents


class Recorder:
    """A resource that notes each call that it passes on."""

    def __init__(self, upstream, backend):
        self.upstream, self.backend = upstream, backend
        self.live, self.freed_under = {}, []
        self._lock = threading.RLock()  # a pointer is reused as soon as it is freed

    def allocate(self, nbytes, stream):
        with self._lock:
            ptr = self.upstream.allocate(nbytes, stream)
            self.live[ptr] = nbytes
        return ptr

    def deallocate(self, ptr, nbytes, stream):
        with self._lock:
            self.upstream.deallocate(ptr, nbytes, stream)
            self.freed_under.append(self.backend.driver.context_id())
            assert self.live.pop(ptr) == nbytes

    def trim(self):
        return self.upstream.trim()

    @property
    def idle_bytes(self):
        return self.upstream.idle_bytes


@contextlib.contextmanager
def no_gc():
    """No automatic collections.

    Other libraries' callbacks are taken off, since CPython discards a signal that lands in one.
    """
    callbacks, gc.callbacks[:] = list(gc.callbacks), []
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        gc.callbacks[:0] = callbacks


@contextlib.contextmanager
def no_daemon():
    """Only this thread does deferred work, so it is known when that happens."""
    with reaper.lock:
        yield


@contextlib.contextmanager
def small_device(memory, devices=1):
    """An emulator that must have seen no misuse by the end."""
    emulator = EmulatedBackend(memory=memory, devices=devices)
    with no_gc():
        yield emulator
    reaper.drain()
    assert emulator.errors == []


def allocated(emulator, device=0):
    """The bytes of the emulator's live blocks, by its own account."""
    return sum(c.nbytes for c in list(emulator.driver._heap.cells.values()) if c.device == device)


def squeeze(backend):
    """Take more than is free or idle in the default pool. Say whether that worked."""
    driver, pool = backend.driver, backend.current().device.pool
    extra = 1 + (pool.idle_bytes if pool else 0)
    try:
        driver.free(driver.malloc(driver.mem_info()[0] + extra))
    except MemoryError:
        return False
    return True


def read_later(backend, stream, d, into):
    """Queue a reader that, like a kernel, does not keep `d` alive."""
    backend.driver.copy_on_device(
        pointer(into), pointer(d), d.nbytes, getattr(stream, "ptr", stream)
    )


def scribble(backend, d, offset):
    """Change one byte of a device array, as a kernel could, whatever its flags say."""
    driver, byte = backend.driver, np.empty(1, np.uint8)
    driver.synchronize_context()
    driver.copy_to_host(byte.ctypes.data, pointer(d) + offset, 1, 0)
    byte ^= 0x40
    driver.copy_to_device(pointer(d) + offset, byte.ctypes.data, 1, 0)
    driver.synchronize_stream(0)


def unchecked_loans():
    """A hit on lent memory waits for its streams, which would hide how the device orders them.

    In this scope it does not, as under trust, though changes on the host are still found.
    """

    def is_intact(*arguments, **options):  # A Mock would keep its arguments alive.
        return True

    return mock.patch.object(loans, "is_intact", is_intact)


def raw_values(ptr, like, backend=None):
    """Read device memory through the driver, which works in any context."""
    backend, out = get_backend(backend), np.empty_like(like)
    backend.driver.synchronize_context()
    backend.driver.copy_to_host(out.ctypes.data, ptr, out.nbytes, 0)
    backend.driver.synchronize_stream(0)
    return out


def in_threads(*jobs):
    """Run each job on a new thread, and return their results or raise the first error."""
    results, errors = [None] * len(jobs), []

    def run(index):
        try:
            results[index] = jobs[index]()
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=run, args=(i,), daemon=True) for i in range(len(jobs))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
        assert not thread.is_alive(), "a thread hangs"
    if errors:
        raise errors[0]
    return results
