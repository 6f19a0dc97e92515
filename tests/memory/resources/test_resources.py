"""The contract that every shipped resource keeps, and what uses them."""

import contextlib
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from lifetimes import no_daemon
from support import KiB, MiB, eventually, host, pointer, random

import memotable
from memotable.concurrency.reaper import reaper
from memotable.memory.resources.using import Scope
from memotable.resources import (
    CachingResource,
    CupyResource,
    DriverResource,
    PoolResource,
    Resource,
    TrackingResource,
)


class Memory:
    """What a CuPy allocator returns."""

    def __init__(self, backend, nbytes):
        self.ptr = backend.driver.malloc(nbytes)
        weakref.finalize(self, backend.driver.free, self.ptr).atexit = False


def cupy_resource(backend):
    if backend.name == "cuda":
        return CupyResource(backend.xp.cuda.MemoryPool(), backend)
    return CupyResource(lambda nbytes: Memory(backend, nbytes), backend)


MAKERS = {
    "driver": DriverResource,
    "pool": PoolResource,
    "cupy": cupy_resource,
    "caching": lambda backend: CachingResource(DriverResource(backend)),
    "tracking": lambda backend: TrackingResource(PoolResource(backend)),
}


@pytest.fixture(params=MAKERS)
def resource(request, backend):
    backend.driver.context_id()
    resource = MAKERS[request.param](backend)
    yield resource
    memotable.reclaim()
    resource.trim()


def test_blocks_are_distinct_aligned_and_usable(backend, resource):
    assert isinstance(resource, Resource)
    blocks = [(resource.allocate(n, 0), n) for n in (0, 0, 1, 1000, 1000, MiB)]
    assert len({ptr for ptr, _ in blocks}) == len(blocks)
    assert all(type(ptr) is int and ptr % 256 == 0 for ptr, _ in blocks)
    for fill, (ptr, n) in enumerate(blocks[2:]):
        out = backend.framework.wrap(ptr, (n,), np.dtype("u1"), "C", None, 0, True)
        memotable.upload(np.full(n, fill, "u1"), out)
    for fill, (ptr, n) in enumerate(blocks[2:]):
        assert (
            host(backend.framework.wrap(ptr, (n,), np.dtype("u1"), "C", None, 0, True)) == fill
        ).all()
    for ptr, n in blocks:
        resource.deallocate(ptr, n, 0)


def test_a_block_comes_back_only_once_and_only_to_its_own_resource(backend, resource):
    other = DriverResource(backend)
    theirs, ours = other.allocate(KiB, 0), resource.allocate(KiB, 0)
    resource.deallocate(ours, KiB, 0)
    for ptr in (theirs, ours, 0):
        with pytest.raises(memotable.ForeignPointerError, match=type(resource).__name__):
            resource.deallocate(ptr, KiB, 0)
    other.deallocate(theirs, KiB, 0)


@pytest.mark.whole_device
def test_too_much_is_a_memory_error_and_bad_sizes_are_refused(backend, resource):
    with pytest.raises(MemoryError):
        resource.allocate(2 * backend.mem_info()[1], 0)
    with pytest.raises(MemoryError):
        resource.allocate(2**64 + KiB, 0)
    with pytest.raises(ValueError, match="-1 bytes"):
        resource.allocate(-1, 0)
    with pytest.raises(TypeError):
        resource.allocate(1.5, 0)
    resource.deallocate(resource.allocate(KiB, 0), KiB, 0)


def test_trim_gives_back_what_is_idle(backend, resource):
    resource.deallocate(resource.allocate(4 * MiB, 0), 4 * MiB, 0)
    backend.driver.synchronize_stream(0)
    idle = resource.idle_bytes
    assert (resource.trim(), resource.idle_bytes, resource.trim()) == (idle, 0, 0)


def test_a_resource_serves_every_allocation_of_its_table(backend, resource):
    tracked, a = TrackingResource(resource), random(MiB)
    with memotable.MemoTable(resource=tracked) as table:
        shared, private = table.shared(a), table.asarray(a)
        a[0] += 1
        patched, cast = table.shared(a), table.shared(a[::2], dtype=np.int64)
        assert (tracked.allocations, tracked.current_bytes) == (4, 4 * MiB)
        assert set(tracked._live_blocks.out) == set(map(pointer, (shared, private, patched, cast)))
        assert np.array_equal(host(patched), a)
        assert np.array_equal(host(private), host(shared))
        del shared, private, patched, cast
    memotable.reclaim()
    assert (tracked.current_bytes, tracked.idle_bytes) == (0, 0)


@pytest.mark.parametrize("name", MAKERS)
def test_queued_work_keeps_its_block_and_all_memory_returns(emulator, name):
    resource, stream = MAKERS[name](emulator), emulator.create_stream()
    a, wait = random(KiB), emulator.driver.synchronize_stream
    ptr = resource.allocate(KiB, 0)
    with contextlib.ExitStack() as held:
        held.enter_context(emulator.hold(stream))
        emulator.driver.synchronize_stream = lambda handle: (held.close(), wait(handle))
        emulator.driver.copy_to_device(ptr, a.ctypes.data, KiB, stream.ptr)
        resource.deallocate(ptr, KiB, stream.ptr)
        again = resource.allocate(KiB, 0)
        assert again != ptr or stream.done
    resource.deallocate(again, KiB, 0)
    resource.trim()
    assert emulator.mem_info()[0] == emulator.mem_info()[1]


@pytest.mark.parametrize(
    "use",
    [
        lambda r: memotable.MemoTable(resource=r),
        lambda r: memotable.using_resource(r).__enter__(),
        CachingResource,
        TrackingResource,
    ],
)
@pytest.mark.parametrize("wrong", [object(), DriverResource, SimpleNamespace(allocate=id), "pool"])
def test_what_is_not_a_resource_is_refused(backend, use, wrong):
    with pytest.raises(TypeError, match="resource"):
        use(wrong)


def test_a_resource_stays_with_one_backend(backend, emulator):
    with pytest.raises(ValueError, match="another backend"):
        memotable.MemoTable(resource=TrackingResource(PoolResource(emulator)), backend=backend)


def test_a_scope_frees_in_stream_order_and_leaves_live_blocks(emulator):
    tracked, stream = TrackingResource(PoolResource(emulator)), emulator.create_stream()
    scope = Scope(emulator, tracked)
    with stream, emulator.hold(stream):
        kept = scope.lend(KiB)
        for _ in range(10):
            scope.lend(MiB)
        scope.lend(0)
        scope.lend(MiB)
        scope.close()
        assert (tracked.peak_bytes, tracked.current_bytes) == (MiB + KiB, KiB)
        del scope, kept
        reaper.drain()
        assert tracked.current_bytes == KiB
    reaper.drain()
    assert tracked.current_bytes == 0


def test_a_scope_does_not_free_on_one_stream_what_another_is_using(emulator):
    tracked, stream = TrackingResource(PoolResource(emulator)), emulator.create_stream()
    scope = Scope(emulator, tracked)
    with emulator.hold(stream):
        with stream:
            busy = scope.lend(MiB)[0]
        assert scope.lend(MiB)[0] != busy
        scope.close()
        assert tracked.current_bytes == MiB


@pytest.mark.cuda
def test_using_resource_serves_the_temporaries_of_a_sort(backend, resource):
    cupy, a, tracked = backend.xp, random(8 * MiB), TrackingResource(resource)
    d, allocator = cupy.asarray(a), cupy.cuda.get_allocator()
    with memotable.using_resource(tracked):
        result = cupy.sort(d)
    assert cupy.cuda.get_allocator() == allocator
    assert tracked.peak_bytes >= 16 * MiB
    assert tracked.current_bytes < tracked.peak_bytes
    assert np.array_equal(host(result), np.sort(a))
    del result
    memotable.reclaim()
    assert tracked.current_bytes == 0


@pytest.mark.parametrize("ending", ["nothing", "trim", "death"])
def test_a_wait_follows_a_pools_last_free_so_that_it_can_shrink(emulator, monkeypatch, ending):
    monkeypatch.setattr("memotable.memory.resources.sources._TRIM_AFTER_S", 0.05)
    resource, own, waits = PoolResource(emulator), emulator.current().stream.handle, []
    ptr = resource.allocate(MiB, own)
    with no_daemon():
        monkeypatch.setattr(emulator.driver, "synchronize_stream", waits.append)
        resource.deallocate(ptr, MiB, own)
        if ending == "trim":
            resource.trim()
            assert waits.pop() == own
        elif ending == "death":
            alive = weakref.ref(resource)
            del resource
            assert alive() is None
    eventually(lambda: waits == [own])


def test_an_interrupt_does_not_leak_the_pool_of_a_dead_resource(emulator, monkeypatch):
    def interrupt(pool):
        monkeypatch.undo()
        raise KeyboardInterrupt

    resource, (free, _) = PoolResource(emulator), emulator.mem_info()
    with no_daemon():
        resource.deallocate(resource.allocate(MiB), MiB)
        monkeypatch.setattr(emulator.driver, "release_pool", interrupt)
        del resource
        with pytest.raises(KeyboardInterrupt):
            reaper.drain()
        reaper.drain()
    assert emulator.mem_info()[0] == free
