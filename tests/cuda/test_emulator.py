"""The emulator must notice each misuse, or the tests that rely on it prove nothing."""

import numpy as np
import pytest
from lifetimes import in_threads
from support import KiB, MiB

from memotable import BackendError
from memotable.cuda.driver import PER_THREAD, Stream
from memotable.cuda.emulator.memory import POISON
from memotable.cuda.emulator.streams import DeadlockError
from memotable.host.memory import address_range, aligned_bytes
from memotable.testing import EmulatedBackend


@pytest.fixture
def gpu():
    gpu = EmulatedBackend(memory="1MiB", devices=2)
    gpu.driver.context_id()
    return gpu


def over(gpu, ptr, nbytes=16, owner=None):
    return gpu.framework.wrap(ptr, (nbytes,), np.dtype("u1"), "C", owner, 0, True)


def refused(gpu, words, call, *arguments):
    with pytest.raises(BackendError, match=words):
        call(*arguments)
    assert words in gpu.errors.pop()


@pytest.mark.parametrize(
    ("options", "words"), [({"memory": "50%"}, "percentage"), ({"devices": 0}, "devices")]
)
def test_bad_options(options, words):
    with pytest.raises(ValueError, match=words):
        EmulatedBackend(**options)


def test_memory_is_finite_poisoned_and_reused(gpu):
    ptr = gpu.driver.malloc(MiB)
    assert gpu.mem_info() == (0, MiB)
    with pytest.raises(MemoryError):
        gpu.driver.malloc(1)
    over(gpu, ptr)[:] = 1
    gpu.driver.free(ptr)
    assert set(over(gpu, ptr)) == {POISON}
    assert gpu.driver.malloc(MiB) == ptr


def test_bad_frees_and_copies_are_recorded(gpu):
    ptr, data = gpu.driver.malloc(16), np.zeros(32, np.uint8)
    with gpu.use_context(gpu.create_context()):
        refused(gpu, "wrong context", gpu.driver.free, ptr)
    in_threads(lambda: refused(gpu, "no current context", gpu.driver.free, ptr))
    refused(gpu, "past a block's end", gpu.driver.copy_to_device, ptr, data.ctypes.data, 32, 0)
    gpu.driver.free(ptr)
    refused(gpu, "double free", gpu.driver.free, ptr)
    refused(gpu, "freed memory", gpu.driver.copy_to_device, ptr, data.ctypes.data, 16, 0)
    refused(gpu, "freed memory", gpu.framework.assign, over(gpu, ptr), data[:16], Stream(0))


@pytest.mark.parametrize("kernel", [False, True], ids=["copy", "kernel"])
def test_a_free_under_queued_work_is_recorded_even_if_the_pointer_is_reused(gpu, kernel):
    stream, source, target = gpu.create_stream(), gpu.driver.malloc(16), gpu.driver.malloc(16)
    with gpu.hold(stream):
        if kernel:
            gpu.framework.assign(over(gpu, target)[::-2], over(gpu, source)[:8], Stream(stream.ptr))
        else:
            gpu.driver.copy_on_device(target, source, 16, stream.ptr)
        gpu.driver.free(source)
        assert gpu.driver.malloc(16) == source
    assert gpu.errors == ["memory was freed or unlocked under a queued copy"]


def test_a_held_copy_reads_locked_memory_late_and_pageable_memory_at_once(gpu):
    stream, locked, pageable = gpu.create_stream(), aligned_bytes(4 * KiB), np.zeros(16, np.uint8)
    late, early = gpu.driver.malloc(16), gpu.driver.malloc(16)
    gpu.driver.pin(address_range(locked), False)
    with gpu.hold(stream):
        gpu.driver.copy_to_device(late, locked.ctypes.data, 16, stream.ptr)
        gpu.driver.copy_to_device(early, pageable.ctypes.data, 16, stream.ptr)
        locked[:] = pageable[:] = 7
        assert (stream.done, over(gpu, late)[0]) == (False, POISON)
    assert (over(gpu, late)[0], over(gpu, early)[0]) == (7, 0)
    refused(
        gpu, "spans the edge", gpu.driver.copy_to_device, late, address_range(locked)[1] - 8, 16, 0
    )
    with pytest.raises(BackendError, match="locked already"):
        gpu.driver.pin(address_range(locked[8:]), False)


def test_events_and_the_legacy_stream_order_work(gpu):
    a, b, event, ran = gpu.create_stream(), gpu.create_stream(), gpu.driver.create_event(), []
    with gpu.hold(0):
        gpu.launch(0, lambda: ran.append("legacy"))
        gpu.launch(PER_THREAD, lambda: ran.append("per-thread"))
        gpu.driver.record(event, PER_THREAD)
        gpu.driver.wait_event(b.ptr, event)
        gpu.launch(b, lambda: ran.append("b"))
        gpu.launch(a, lambda: ran.append("a"))
        with pytest.raises(DeadlockError):
            b.synchronize()
    assert ran == ["a", "legacy", "per-thread", "b"]


def test_a_pool_frees_in_stream_order_and_yields_to_plain_allocations(gpu):
    pool, stream = gpu.driver.create_pool(MiB), gpu.create_stream()
    ptr = gpu.driver.pool_malloc(pool, MiB, stream.ptr)
    with gpu.hold(stream):
        gpu.driver.pool_free(ptr, stream.ptr)
        assert gpu.driver.pool_idle(pool) == 0
        refused(gpu, "double free", gpu.driver.pool_free, ptr, stream.ptr)
    assert (gpu.driver.pool_idle(pool), gpu.mem_info()[0]) == (MiB, 0)
    gpu.driver.malloc(MiB)
    assert gpu.driver.pool_idle(pool) == 0


def test_a_destroyed_pool_gives_no_memory(gpu):
    gpu.driver.release_pool(pool := gpu.driver.create_pool(0))
    refused(gpu, "destroyed", gpu.driver.pool_malloc, pool, KiB, 0)


def test_a_dead_context_takes_its_things_along_and_leaves_its_handle(gpu):
    with gpu.use_context(old := gpu.create_context()):
        ptr, stream, event = gpu.driver.malloc(16), gpu.create_stream(), gpu.driver.create_event()
    refused(gpu, "another context", gpu.driver.record, gpu.driver.create_event(), stream.ptr)
    gpu.destroy_context(old)
    refused(gpu, "does not exist", gpu.driver.synchronize_stream, stream.ptr)
    refused(gpu, "destroyed", gpu.driver.event_done, event)
    with pytest.raises(BackendError, match="destroyed"):
        gpu.destroy_context(old)
    with gpu.use_context(new := gpu.create_context()):
        assert (new.handle, gpu.driver.malloc(16)) == (old.handle, ptr)
        assert gpu.driver.context_id() != old.id


def test_an_unsafe_call_breaks_a_capture_unless_the_thread_is_relaxed(gpu):
    stream, first, second = gpu.create_stream(), gpu.driver.malloc(16), gpu.driver.malloc(16)
    with pytest.raises(BackendError, match="broken by a free"), gpu.capture(stream):
        refused(gpu, "during a graph capture", gpu.driver.free, first)
    gpu.driver.exchange_capture_mode()
    with gpu.capture(stream):
        gpu.driver.free(second)
    with pytest.raises(BackendError, match="broken by a context"), gpu.capture(stream):
        refused(gpu, "during a graph capture", gpu.driver.synchronize_context)


def test_a_finalizer_inside_queued_work_may_wait_for_its_stream(gpu):
    stream, ran = gpu.create_stream(), []
    in_threads(lambda: gpu.launch(stream, lambda: ran.append(stream.synchronize())))
    assert ran == [None]
