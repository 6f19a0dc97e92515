"""A call that fails leaves no copy queued that still uses the host's memory."""

import contextlib

import numpy as np
import pytest
from support import KiB, MiB, random
from transfer_support import break_call, is_pinned

import memotable


@contextlib.contextmanager
def held_until_waited_for(emulator, stream, interrupts=0):
    """The first waits for the stream are interrupted, and the next one ends the hold."""
    wait, left = emulator.driver.synchronize_stream, iter(range(interrupts))

    def synchronize(handle):
        if next(left, None) is not None:
            raise KeyboardInterrupt
        held.close()
        wait(handle)

    with contextlib.ExitStack() as held:
        held.enter_context(emulator.hold(stream))
        emulator.driver.synchronize_stream = synchronize
        yield


def test_an_interrupted_download_to_pinned_memory_writes_nothing_later(emulator):
    d, stream = memotable.upload(random(KiB), backend=emulator), emulator.create_stream()
    out = memotable.empty_pinned(d.shape, d.dtype, backend=emulator)
    with held_until_waited_for(emulator, stream, interrupts=1):
        with pytest.raises(KeyboardInterrupt):
            memotable.download(d, out, stream=stream)
        out[:] = 0
    assert not out.any()


def test_a_failed_async_upload_unpins_only_after_its_copy(emulator, monkeypatch):
    a, stream = random(2 * MiB), emulator.create_stream()
    out = memotable.upload(0 * a, backend=emulator)
    with held_until_waited_for(emulator, stream):
        emulator.launch(stream, int)  # An idle stream would get a staged copy.
        break_call(monkeypatch, emulator, "record")
        with pytest.raises(memotable.BackendError, match="out of order"):
            memotable.upload_async(a, out, stream=stream)
        monkeypatch.undo()
        assert not is_pinned(emulator, a)
    assert np.array_equal(out, a)
