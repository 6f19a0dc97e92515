"""Where the CUDA backend meets the rules of CuPy and the driver. Some tests need no GPU."""

import gc
from types import SimpleNamespace

import numpy as np
import pytest
from support import KiB, MiB, host, random

import memotable

cupy = pytest.importorskip("cupy")
driver = pytest.importorskip("memotable.cuda.libcuda")
arrays = pytest.importorskip("memotable.libraries.cupy.framework")


@pytest.fixture
def driverless():
    return object.__new__(driver.CudaDriver)


@pytest.mark.parametrize(
    "call", ["cuMemAlloc", "cuMemAllocFromPoolAsync", "cuMemPoolCreate", "cuStreamCreate"]
)
def test_a_full_device_is_a_memory_error_where_making_room_can_help(call):
    name = getattr(driver.cu, call).__name__
    full = driver.cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY
    assert isinstance(driver._failure(name, full), MemoryError)


def test_managed_memory_counts_as_locked(driverless):
    memory = driver._Memory(type=2, is_managed=1, on_device=5000, start=4096, size=8192)
    driverless._describe = lambda address: memory
    assert driverless.pinned_span(5000) == (4096, 12288)
    memory.is_managed = 0
    assert driverless.pinned_span(5000) is None


def test_cupy_still_has_the_conversion_that_never_copies():
    assert hasattr(cupy._core.core, arrays._NO_COPY)


@pytest.mark.cuda
@pytest.mark.parametrize("nbytes", [4 * KiB, MiB])
def test_the_driver_reads_pageable_memory_before_it_returns(backend, controls, nbytes):
    x, stream = random(nbytes), controls.create_stream()
    expected, d = x.copy(), cupy.empty_like(x)
    with controls.hold(stream):
        backend.driver.copy_to_device(d.data.ptr, x.ctypes.data, nbytes, stream.ptr)
        x[:] = 0
    assert np.array_equal(host(d), expected)


@pytest.mark.cuda
def test_a_stream_that_was_made_current_with_use_stays_current(backend):
    mine, other = backend.create_stream(), backend.create_stream()
    mine.use()
    try:
        memotable.upload(np.ones(4), stream=other)
        assert cupy.cuda.get_current_stream() is mine
        memotable.map_chunks(lambda chunk: None, np.ones(4))
        assert cupy.cuda.get_current_stream() is mine
    finally:
        cupy.cuda.Stream.null.use()


@pytest.mark.cuda
def test_an_array_that_is_exported_read_only_is_no_destination(backend):
    d = cupy.zeros(4)
    interface = d.__cuda_array_interface__ | {"data": (d.data.ptr, True)}
    with pytest.raises(ValueError, match="read-only"):
        memotable.upload(np.ones(4), SimpleNamespace(__cuda_array_interface__=interface))
    assert not host(d).any()


@pytest.mark.cuda
def test_reclaim_trims_cupys_async_pool(backend):
    pool = cupy.cuda.MemoryAsyncPool()
    with cupy.cuda.using_allocator(pool.malloc):
        cycle = [cupy.empty(64 * MiB, np.uint8)]
        cycle.append(cycle)
        gc.disable()
        try:
            del cycle
            assert memotable.reclaim().foreign_bytes >= 64 * MiB
        finally:
            gc.enable()
    assert pool.total_bytes() == 0


@pytest.mark.cuda
def test_the_async_allocator_is_not_given_a_stream_that_it_would_forget(backend):
    x, stream = random(4 * KiB), backend.create_stream()
    foreign = SimpleNamespace(__cuda_stream__=stream.__cuda_stream__)
    with cupy.cuda.using_allocator(cupy.cuda.malloc_async):
        ours, cupys = memotable.upload(x, stream=foreign), memotable.upload(x, stream=stream)
    assert [type(d.data.mem).__name__ for d in (ours, cupys)] == ["UnownedMemory", "MemoryAsync"]
    assert np.array_equal(host(ours), x)
    del ours, cupys
    memotable.reclaim()


def test_an_external_stream_is_trusted_only_as_far_as_its_source():
    owns_handle, wrap = arrays.CupyFramework(99000).owns_handle, cupy.cuda.Stream.from_external
    foreign, own = SimpleNamespace(__cuda_stream__=lambda: (0, 1234)), cupy.cuda.Stream.null
    streams = 1234, foreign, wrap(foreign), wrap(wrap(foreign)), own, wrap(own)
    assert list(map(owns_handle, streams)) == [False] * 4 + [True] * 2
