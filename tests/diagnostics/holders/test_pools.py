"""Libraries' pools and caches in the report and in `reclaim`, with no GPU.

These use each library's real classes where they work without a driver.
"""

import logging
import re
import sys
import threading
import types
import weakref

import numpy as np
import pytest
from holding import Box, temporary_module, totals, words
from support import KiB, MiB

import memotable
from memotable.libraries.cupy import memory as cupy_memory
from memotable.libraries.jax import memory as jax_memory
from memotable.libraries.memory import PoolUsage
from memotable.libraries.numba import memory as numba_memory
from memotable.libraries.torch import memory as torch_memory

TERABYTE = 1 << 40


@pytest.fixture
def table(emulator):
    with memotable.MemoTable(backend=emulator) as table:
        yield table


def pools(table):
    (device,) = table.report(holders=False).to_dict()["devices"]
    return {p["library"]: (p["live_bytes"], p["cached_bytes"]) for p in device["pools"]}


def caches(report):
    return {cache["name"]: cache["nbytes"] for cache in report.to_dict()["caches"]}


@pytest.fixture
def numba(emulator, monkeypatch):
    """Numba's own context and memory manager, over the emulator's driver."""
    module = pytest.importorskip("numba.cuda.cudadrv.driver")
    arrays = pytest.importorskip("numba.cuda.cudadrv.devicearray")

    def cuMemFree(pointer):
        emulator.driver.free(int(pointer))

    driver, device = vars(module.driver), types.SimpleNamespace(id=0)
    monkeypatch.setattr(module, "_logger", logging.getLogger(__name__), raising=False)
    monkeypatch.setitem(driver, "cuMemFree", cuMemFree)
    monkeypatch.setitem(
        driver, "cuMemAlloc", lambda n: module.binding.CUdeviceptr(emulator.driver.malloc(n))
    )
    monkeypatch.setitem(driver, "devices", {0: device})
    context = device.primary_context = module.Context(device, None)
    context.memory_manager.deallocations.memory_capacity = emulator.mem_info()[1]
    emulator.framework.libraries = [numba_memory.NumbaMemory()]

    def device_array(nbytes, start=0):
        whole = context.memalloc(nbytes)
        memory = whole.view(start)
        return arrays.DeviceNDArray((nbytes - start,), (1,), "u1", gpu_data=memory)

    return types.SimpleNamespace(device_array=device_array, defer_cleanup=context.defer_cleanup)


def test_a_numba_array_is_named_and_then_freed(app, table, numba):
    app.cache = {"k": numba.device_array(64 * MiB, start=MiB)}
    report = table.report()
    assert totals(report) == {"app.cache": (64 * MiB, 1)}
    assert "Not explained: nothing" in words(report)
    assert "app.cache['k']" in str(report)
    app.cache.clear()
    assert pools(table) == {"numba": (0, 64 * MiB)}
    with numba.defer_cleanup():
        assert "0 B live, 64.0 MiB cached" in str(table.reclaim())
    result = table.reclaim()
    assert result.foreign_bytes == result.driver_bytes == 64 * MiB
    assert pools(table) == {}


def test_a_failed_allocation_makes_numbas_deferred_frees(emulator, numba):
    emulator.driver.malloc(emulator.mem_info()[0] - 64 * MiB)
    numba.device_array(60 * MiB)
    assert memotable.upload(np.empty(32 * MiB, "u1"), backend=emulator).size == 32 * MiB


def test_a_device_that_only_a_library_uses_is_described(table, emulator):
    library = types.SimpleNamespace(name="torch", devices=lambda: [1])
    library.pool = lambda device: PoolUsage(MiB, 2 * MiB) if device else None
    emulator.framework.libraries = [library]
    first, second = table.report(holders=False).to_dict()["devices"]
    assert (first["pools"], second["device"], second["split"]["torch_pool"]) == ([], 1, 3 * MiB)


@pytest.fixture
def cupy(emulator, monkeypatch):
    """CuPy's own pool of chunks, over addresses that are never read."""
    cupy = pytest.importorskip("cupy")
    memory = cupy.cuda.memory
    pool = memory.SingleDeviceMemoryPool.__new__(memory.SingleDeviceMemoryPool)
    try:
        pool.__init__()
    except cupy.cuda.runtime.CUDARuntimeError:  # Only its device's number is missing by then.
        assert pool.n_free_blocks() == 0
    monkeypatch.setattr(cupy_memory, "pools", list)
    monkeypatch.setattr(cupy_memory, "_device_pools", lambda: [(0, pool)])
    emulator.framework.libraries = [cupy_memory.CupyMemory()]

    def pointer(terabyte, nbytes, segment=0):
        whole = memory.UnownedMemory(terabyte * TERABYTE, segment or nbytes, None, 0)
        chunk = memory._Chunk(whole, 0, whole.size, pool._arena(0))
        if (rest := chunk.split(nbytes)) is not None:
            memory.PooledMemory(rest, weakref.ref(pool)).free()
        return memory.MemoryPointer(memory.PooledMemory(chunk, weakref.ref(pool)), 0)

    monkeypatch.setattr(cupy, "pointer", pointer, raising=False)
    return cupy


def test_a_small_array_is_blamed_for_the_block_that_it_splits(app, table, cupy):
    app.small = cupy.ndarray(KiB, "u1", cupy.pointer(1, KiB, segment=512 * MiB))
    app.rounded = cupy.ndarray(MiB, "u1", cupy.pointer(2, MiB, segment=2 * MiB))
    app.raw = cupy.pointer(3, KiB)
    report = table.report()
    expected = {"app.small": 512 * MiB, "app.rounded": MiB, "app.raw": KiB}
    assert totals(report) == {path: (nbytes, 1) for path, nbytes in expected.items()}
    assert "app.small 512.0 MiB of it is cached memory that cannot go back" in words(report)


def test_every_threads_fft_plans_are_named_and_dropped_on_request(table, cupy, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy.cuda.cufft", sys.modules.get("cupy.cuda.cufft", types))
    plans = [cupy.fft._cache.PlanCache(dev=0) for _ in range(2)]  # Each thread has its own.
    for n, cache in enumerate(plans, 1):
        cache[n,] = types.SimpleNamespace(gpus=None, work_area=cupy.pointer(n, n * 64 * MiB))
    report = table.report()
    name = "CuPy's cuFFT plan cache"
    assert caches(report)[name] == 192 * MiB
    row = {"path": name, "nbytes": 192 * MiB, "arrays": 0, "parts": [], "also_held_by": []}
    assert report.to_dict()["holders"][0] == row
    assert "work_area" not in str(report)
    table.reclaim()
    assert [cache.get_curr_size() for cache in plans] == [1, 1]
    table.reclaim(caches=True)
    assert [cache.get_curr_size() for cache in plans] == [0, 0]


def test_cupys_idle_pinned_blocks_are_named_and_freed(table, cupy, monkeypatch):
    def allocate(nbytes):
        memory = Box()
        memory.ptr, memory.size = TERABYTE, nbytes
        return cupy.cuda.PinnedMemoryPointer(memory, 0)

    pool = cupy.cuda.PinnedMemoryPool(allocate)
    monkeypatch.setattr(cupy, "get_default_pinned_memory_pool", lambda: pool)
    block = pool.malloc(8 * MiB)
    assert caches(table.report(holders=False)) == {}
    del block
    assert caches(table.report(holders=False)) == {"CuPy's idle pinned blocks": 8 * MiB}
    assert "other libraries unpinned 8.0 MiB" in str(table.reclaim())
    assert pool.n_free_blocks() == 0


class TorchCuda:
    """Stands in for `torch.cuda`, in the form of its snapshots. Each block is a segment."""

    def __init__(self):
        self.segments, self.pinned, self.capturing = [], 0, False
        self.workspaces = []

    def add(self, address, nbytes, stream=0, cached=0, pool=(0, 0), expandable=False):
        block = {"address": address, "size": nbytes, "requested_size": nbytes}
        self.segments.append(
            {
                "device": 0,
                "address": address,
                "total_size": nbytes + cached,
                "active_size": nbytes,
                "stream": stream,
                "segment_pool_id": pool,
                "is_expandable": expandable,
                "blocks": [block | {"state": "active_allocated"}],
            }
        )
        return self.segments[-1]

    def clear_workspaces(self):
        for segment in self.workspaces:
            segment |= {"active_size": 0, "blocks": []}

    def empty_cache(self):
        self.segments = [segment for segment in self.segments if segment["active_size"]]

    def memory_snapshot(self, mempool_id=None, include_traces=True):
        return self.segments

    def memory_reserved(self, device):
        return sum(segment["total_size"] for segment in self.segments)

    def memory_stats_as_nested_dict(self, device):
        live = sum(segment["active_size"] for segment in self.segments)
        sizes = {"reserved_bytes": self.memory_reserved(device), "allocated_bytes": live}
        return {name: {"all": {"current": nbytes}} for name, nbytes in sizes.items()}

    def host_memory_stats(self):
        return {"allocated_bytes.current": self.pinned}

    def is_current_stream_capturing(self):
        return self.capturing

    def get_allocator_backend(self):
        return "native"

    def device_count(self):
        return 1


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cuda(torch, emulator, monkeypatch):
    cuda, plans = TorchCuda(), types.SimpleNamespace(size=0, clear=list)
    backends = types.SimpleNamespace(cuda=types.SimpleNamespace(cufft_plan_cache=[plans]))
    started = types.SimpleNamespace(cuda=cuda, backends=backends)
    monkeypatch.setattr(torch_memory, "started_torch", lambda: started)
    monkeypatch.setattr(torch_memory, "ordinal_of", lambda device: 0)
    monkeypatch.setitem(vars(torch._C), "_cuda_clearCublasWorkspaces", cuda.clear_workspaces)
    monkeypatch.setitem(vars(torch._C), "_host_emptyCache", lambda: setattr(cuda, "pinned", 0))
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    emulator.framework.libraries = [torch_memory.TorchMemory()]
    return cuda


def test_cublas_workspaces_are_told_from_tensors_and_freed_on_request(app, table, torch, cuda):
    app.same_size = torch.empty(32 * MiB, dtype=torch.uint8)
    cuda.add(app.same_size.data_ptr(), 32 * MiB, stream=9)
    cuda.workspaces = [cuda.add(n * TERABYTE, 32 * MiB, stream=n) for n in range(1, 9)]
    report = table.report()
    assert caches(report) == {"PyTorch's cuBLAS workspaces": 256 * MiB}
    assert "256.0 MiB - PyTorch's cuBLAS workspaces (estimated)" in words(report)
    assert totals(report) == {"app.same_size": (32 * MiB, 1)}
    line = "about 256.0 MiB is in PyTorch's cuBLAS workspaces: reclaim(caches=True) frees them"
    assert line in str(table.reclaim())
    cuda.capturing = True
    assert table.reclaim(caches=True).foreign_bytes == 0
    cuda.capturing = False
    assert table.reclaim(caches=True).foreign_bytes == 256 * MiB
    assert caches(table.report()) == {}


def test_a_stream_has_at_most_one_workspace_for_each_thread(table, cuda, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":1024:2")
    monkeypatch.setattr(threading, "active_count", lambda: 1)
    for n in range(1, 31):
        cuda.add(n * TERABYTE, 2 * MiB)
    assert caches(table.report(holders=False)) == {"PyTorch's cuBLAS workspaces": 4 * MiB}


def test_pytorchs_pool_is_split_and_its_cached_memory_is_blamed(app, table, torch, cuda):
    app.plain, app.expandable, app.captured = (torch.empty(KiB) for _ in range(3))
    cuda.add(app.plain.data_ptr(), 4 * KiB)["total_size"] += 64 * MiB
    cuda.segments[0]["address"] = app.plain.data_ptr() + 4 * KiB - cuda.segments[0]["total_size"]
    cuda.add(TERABYTE, 4 * KiB, cached=128 * MiB, expandable=True)
    cuda.add(2 * TERABYTE, 4 * KiB, cached=256 * MiB, pool=(0, 1))
    assert pools(table) == {"torch": (12 * KiB, 448 * MiB)}
    report = table.report()
    assert (
        sum(details["parts"]["trapped"] for details in report.to_dict()["holder_details"])
        == 64 * MiB
    )
    assert caches(report) == {"PyTorch's private pools": 256 * MiB}
    assert "PyTorch pool: 12.0 KiB live, 448.0 MiB cached" in words(report)


def test_the_pool_of_torch_compile_is_told_from_other_private_pools(table, cuda):
    cuda.add(TERABYTE, 4 * KiB, cached=256 * MiB, pool=(0, 1))
    cuda.add(2 * TERABYTE, 4 * KiB, cached=64 * MiB, pool=(0, 2))
    with temporary_module("torch._inductor.cudagraph_trees") as trees:
        trees.CUDAGraphTreeManager = type("CUDAGraphTreeManager", (), {})
        trees.manager = trees.CUDAGraphTreeManager()
        trees.manager.cuda_graphs_thread_pool = (0, 1)
        lines = str(table.reclaim()).splitlines()
    (compiled,) = (line for line in lines if "torch.compiler.reset()" in line)
    assert "256.0 MiB is in the CUDA graphs of torch.compile" in compiled
    assert any("64.0 MiB is in PyTorch's private pools: drop each" in line for line in lines)


def test_reclaim_does_not_advise_itself_for_what_it_could_not_free(table, cuda):
    cuda.add(TERABYTE, 4 * KiB, cached=64 * MiB)
    assert "64.0 MiB cached; the library cannot give that back yet" in str(table.reclaim())


def test_pytorchs_pinned_blocks_are_named_and_freed(table, cuda):
    cuda.pinned = 64 * MiB
    assert "64.0 MiB PyTorch's pinned blocks, pinned host memory" in words(table.report())
    assert "other libraries unpinned 64.0 MiB of host memory" in str(table.reclaim())
    assert cuda.pinned == 0


def test_a_library_whose_internals_have_changed_does_not_cost_the_report(table, cuda):
    del cuda.add(TERABYTE, MiB)["segment_pool_id"]
    assert pools(table) == {"torch": (MiB, 0)}


def test_jaxs_pool_and_compiled_programs(table, emulator, monkeypatch):
    jax = pytest.importorskip("jax")
    function = jax.jit(lambda x: x + 1)
    function(1)
    stats = {"bytes_in_use": MiB, "pool_bytes": 64 * MiB}
    monkeypatch.setattr(jax_memory, "ordinal_of", lambda device: 0)
    monkeypatch.setattr(type(jax.devices()[0]), "memory_stats", lambda device: stats)
    emulator.framework.libraries = [jax_memory.JaxMemory()]
    assert pools(table) == {"jax": (MiB, 63 * MiB)}
    text = str(table.reclaim())
    assert "JAX's compiled programs: reclaim(caches=True)" in text
    assert function._cache_size() == 1
    table.reclaim(caches=True)
    assert function._cache_size() == 0


@pytest.mark.parametrize(
    ("settings", "advised"),
    [
        ({}, {"PREALLOCATE=false", "ALLOCATOR=platform"}),
        ({"PREALLOCATE": "true"}, {"PREALLOCATE=false", "ALLOCATOR=platform"}),
        ({"PREALLOCATE": "false"}, {"ALLOCATOR=platform"}),
        ({"PREALLOCATE": "0"}, {"ALLOCATOR=platform"}),
        ({"ALLOCATOR": "platform"}, set()),
    ],
)
def test_no_setting_of_jax_is_advised_twice(table, emulator, jax, monkeypatch, settings, advised):
    stats = {"bytes_in_use": MiB, "pool_bytes": 64 * MiB}
    monkeypatch.setattr(type(jax.devices()[0]), "memory_stats", lambda device: stats)
    emulator.framework.libraries = [jax_memory.JaxMemory()]
    for name in "PREALLOCATE", "ALLOCATOR":
        monkeypatch.setenv(f"XLA_PYTHON_CLIENT_{name}", settings.get(name, ""))
    for text in str(table.reclaim()), words(table.report(holders=False)):
        assert "JAX never gives that back" in text
        assert set(re.findall(r"XLA_PYTHON_CLIENT_(\w+=\w+)", text)) == advised
