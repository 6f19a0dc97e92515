"""What `CachingResource` and `TrackingResource` add to the contract."""

import itertools

import numpy as np
import pytest
from support import KiB, MiB, random

import memotable
from memotable.concurrency.reaper import reaper
from memotable.resources import CachingResource, DriverResource, PoolResource, TrackingResource
from memotable.testing import EmulatedBackend


class Plain:
    """A user's resource, which knows nothing of memotable."""

    idle_bytes = 0

    def __init__(self):
        self.out, self._pointers = {}, itertools.count(1 << 40, 1 << 30)

    def allocate(self, nbytes, stream):
        self.out[ptr := next(self._pointers)] = nbytes
        return ptr

    def deallocate(self, ptr, nbytes, stream):
        assert self.out.pop(ptr) == nbytes

    def trim(self):
        return 0


def test_tracking_counts_and_caps():
    tracked = TrackingResource(plain := Plain(), limit="3KiB")
    first, second = tracked.allocate(KiB, 0), tracked.allocate(2 * KiB, 0)
    with pytest.raises(memotable.OutOfMemoryError, match=r"limit of 3\.0 KiB"):
        tracked.allocate(1, 0)
    tracked.deallocate(second, 2 * KiB, 0)
    assert (tracked.allocations, tracked.current_bytes, tracked.peak_bytes) == (2, KiB, 3 * KiB)
    assert plain.out == {first: KiB}


def test_a_limit_can_be_a_share_of_the_device():
    assert TrackingResource(DriverResource(EmulatedBackend("8MiB")), "25%").limit == 2 * MiB


def test_a_block_is_reused_at_once_on_its_stream_and_later_on_another(backend, controls):
    memotable.reclaim()
    cache = CachingResource(plain := Plain(), backend)
    one, other = controls.create_stream(), controls.create_stream()
    ptr = cache.allocate(KiB, one.ptr)
    with controls.hold(one):
        cache.deallocate(ptr, KiB, one.ptr)
        assert cache.allocate(KiB, other.ptr) != ptr
        assert cache.allocate(KiB - 1, one.ptr) == ptr
        cache.deallocate(ptr, KiB - 1, one.ptr)
    one.synchronize()
    assert cache.allocate(8, other.ptr) != ptr
    assert cache.allocate(KiB, other.ptr) == ptr
    assert (len(plain.out), cache.idle_bytes) == (3, 0)


def test_idle_bytes_are_bounded_and_the_oldest_go_first(backend):
    cache = CachingResource(plain := Plain(), backend, max_idle="2KiB")
    blocks = [cache.allocate(KiB, 0) for _ in range(5)]
    for ptr in blocks:
        cache.deallocate(ptr, KiB, 0)
    assert (list(plain.out), cache.idle_bytes) == (blocks[3:], 2 * KiB)
    del cache
    memotable.reclaim()
    assert plain.out == {}


def test_shrinking_holds_no_stream_up_behind_another(emulator):
    cache = CachingResource(plain := Plain(), emulator, max_idle=KiB)
    one, other = emulator.create_stream(), emulator.create_stream()
    busy, free = cache.allocate(KiB, one.ptr), cache.allocate(KiB, other.ptr)
    with emulator.hold(one):
        cache.deallocate(busy, KiB, one.ptr)
        cache.deallocate(free, KiB, other.ptr)
        assert other.done
        assert list(plain.out) == [busy]


def test_a_block_that_memotable_has_just_freed_is_reused_behind_that_free(emulator):
    cache, stream = CachingResource(Plain(), emulator), emulator.create_stream()
    ptr, ours = cache.allocate(KiB, 0), emulator.current().stream.handle
    with emulator.hold(ours):
        cache.deallocate(ptr, KiB, ours)
        assert cache.allocate(KiB, stream.ptr) == ptr
        assert not stream.done


def test_idle_blocks_make_way_when_upstream_is_full(backend):
    cache = CachingResource(tracked := TrackingResource(Plain(), limit="4KiB"), backend)
    cache.deallocate(cache.allocate(KiB, 0), KiB, 0)
    cache.allocate(4 * KiB, 0)
    assert (tracked.current_bytes, cache.idle_bytes) == (4 * KiB, 0)


@pytest.mark.parametrize("source", [DriverResource, PoolResource])
@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("heir_is_known", [False, True])
def test_a_dead_contexts_blocks_leave_the_books(emulator, source, cached, heir_is_known):
    tracked, a = TrackingResource(source(emulator)), random(KiB)
    resource = CachingResource(tracked) if cached else tracked
    table, doomed = memotable.MemoTable(resource=resource), emulator.create_context()
    if heir_is_known:  # it gets the dead context's pointers before that death has been seen
        emulator.current()
    with emulator.use_context(doomed):
        table.shared(a)
        table.asarray(a)
        reaper.drain()
    emulator.destroy_context(doomed)
    shared, private = table.shared(a), table.asarray(a)
    memotable.reclaim()
    assert tracked.current_bytes == 2 * KiB
    assert np.array_equal(shared, a)
    assert np.array_equal(private, a)
    del shared, private
    table.clear()
    table.reclaim()
    assert tracked.current_bytes == 0
    assert emulator.mem_info()[0] == emulator.mem_info()[1]


def test_tracking_counts_a_free_by_a_finalizer_inside_an_allocation(emulator, monkeypatch):
    tracker = TrackingResource(DriverResource(emulator))
    first, malloc = tracker.allocate(100), emulator.driver.malloc
    monkeypatch.setattr(
        emulator.driver, "malloc", lambda n: tracker.deallocate(first, 100) or malloc(n)
    )
    second = tracker.allocate(7)
    assert tracker.current_bytes == 7
    tracker.deallocate(second, 7)


def test_an_idle_block_whose_free_fails_is_owned_up_to_and_spares_the_rest(emulator):
    cache = CachingResource(plain := Plain(), emulator)
    lost, other = cache.allocate(KiB, 0), cache.allocate(8, 0)
    cache.deallocate(lost, KiB, 0), cache.deallocate(other, 8, 0)
    del plain.out[lost]
    with pytest.warns(RuntimeWarning, match="leaked 1024 device bytes"):
        cache.trim()
    assert (plain.out, cache.idle_bytes) == ({}, 0)
