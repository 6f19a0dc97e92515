import dataclasses

import numpy as np
import pytest
from lifetimes import Cycle, no_daemon, no_gc, small_device
from support import GiB, KiB, MiB, random, same

import memotable
from memotable import MemoTable
from memotable.resources import CachingResource, DriverResource


@pytest.fixture
def device():
    with small_device("16MiB", devices=2) as emulator, no_daemon():
        yield emulator


@pytest.fixture
def emulated(device):
    with MemoTable(backend=device) as table:
        yield table


def figures(result):
    return result.entries, result.freed_bytes, result.driver_bytes, result.retained_bytes


@pytest.mark.parametrize("resource", [None, DriverResource, CachingResource])
def test_the_figures_agree_with_the_driver(device, resource):
    if resource is CachingResource:
        resource = CachingResource(DriverResource(device))
    elif resource is not None:
        resource = resource(device)
    with MemoTable(backend=device, resource=resource) as table:
        kept, dropped, garbage = random(MiB), random(2 * MiB), random(3 * MiB)
        for x in (kept, dropped, garbage):
            table.shared(x)
        Cycle(garbage)
        del x, dropped, garbage
        result = table.reclaim()
        assert figures(result) == (2, 5 * MiB, 5 * MiB, MiB)
        assert (result.free_after, result.total) == device.mem_info() == (15 * MiB, 16 * MiB)
        assert (result.device, result.foreign_bytes, result.satisfied) == (0, 0, True)
        assert figures(table.reclaim()) == (0, 0, 0, MiB)
        assert figures(table.reclaim(evict=True)) == (1, MiB, MiB, 0)
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.entries = 0


def test_memory_that_was_idle_in_the_pool_counts_as_freed(emulated):
    emulated.shared(random(MiB))
    assert len(emulated) == 0
    assert figures(emulated.reclaim()) == (0, MiB, MiB, 0)


def test_the_first_call_in_a_context_may_be_reclaim(emulated, device):
    assert figures(emulated.reclaim()) == (0, 0, 0, 0)
    emulated.shared(random(3 * MiB))
    with device.use_context(device.create_context()):
        assert figures(emulated.reclaim()) == (1, 3 * MiB, 3 * MiB, 0)


def test_need_evicts_the_oldest_and_only_enough(emulated):
    xs = [random(MiB, seed=n) for n in range(6)]
    held = [emulated.shared(x) for x in xs][0]  # noqa: RUF015
    assert emulated.reclaim(need="1MiB").entries == 0
    result = emulated.reclaim(need="75%")
    assert (result.entries, result.free_after, result.satisfied) == (2, 12 * MiB, True)
    assert [x in emulated for x in xs] == [True, False, False, True, True, True]
    result = emulated.reclaim(need=16 * MiB)
    assert (result.entries, result.satisfied) == (3, False)
    assert "less free memory than was needed" in str(result)
    same(held, xs[0])
    with pytest.raises(ValueError, match="need must be"):
        emulated.reclaim(need="plenty")


def test_the_text_says_what_is_left_and_why(emulated):
    idle, used = random(MiB), random(2 * MiB)
    emulated.shared(idle)
    held = emulated.shared(used)
    emulated.shared(random(512 * KiB))
    first, *rest = str(emulated.reclaim()).splitlines()
    assert first.startswith("device 0: freed 512.0 KiB (1 entry) in ")
    assert first.endswith("the driver saw 512.0 KiB, and has 13.0 MiB free of 16.0 MiB")
    assert rest == [
        "  evict=True would free 1.0 MiB more, in idle entries",
        "  2.0 MiB is retained: memotable.report() says who holds it",
    ]
    same(held, used)


def test_the_text_explains_a_gap(emulated, device):
    class Foreign(Cycle):
        def __del__(self):
            device.driver.free(*self.contents)

    device.driver.context_id()
    Foreign(device.driver.malloc(4 * MiB))
    result = emulated.reclaim()
    assert figures(result) == (0, 0, 4 * MiB, 0)
    assert "4.0 MiB more: other threads, libraries and processes" in str(result)


def test_a_table_evicts_only_its_own_and_the_module_from_all(backend):
    x = random(MiB)
    with MemoTable(backend=backend) as one, MemoTable(backend=backend) as other, no_gc():
        one.shared(x), other.shared(x)
        one.reclaim(evict=True)
        assert (len(one), len(other)) == (0, 1)
        one.shared(x)
        assert memotable.reclaim(evict=True).entries >= 2
        assert (len(one), len(other)) == (0, 0)


def test_each_device_is_reclaimed_by_itself(emulated, device):
    x = random(MiB)
    emulated.shared(x)
    with device.use_device(1):
        emulated.shared(x)
    result = emulated.reclaim(evict=True, device=1)
    assert (result.device, *figures(result)) == (1, 1, MiB, MiB, 0)
    assert (emulated.stats(0).entries, emulated.stats(1).entries) == (1, 0)


def test_another_library_gets_the_memory(emulated, device):
    xs = [random(MiB) for _ in range(8)]
    held = [emulated.shared(x) for x in xs]
    with pytest.raises(MemoryError):
        device.driver.malloc(16 * MiB)
    del xs, held
    assert emulated.reclaim().free_after == 16 * MiB
    assert device.driver.malloc(16 * MiB)


@pytest.mark.cuda
@pytest.mark.whole_device
def test_pytorch_gets_the_memory(table, backend):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    torch.zeros(1, device="cuda")
    memotable.reclaim(evict=True)
    xs = [np.ones(256 * MiB, np.uint8) for _ in range(4)]
    held = [table.shared(x) for x in xs]
    ballast = backend.driver.malloc(backend.mem_info()[0] - 256 * MiB)
    try:
        with pytest.raises(torch.cuda.OutOfMemoryError):
            torch.empty(GiB, dtype=torch.uint8, device="cuda")
        del xs, held
        assert table.reclaim().free_after >= GiB
        assert torch.empty(GiB, dtype=torch.uint8, device="cuda").numel() == GiB
    finally:
        backend.driver.free(ballast)
        torch.cuda.empty_cache()


@pytest.mark.cuda
@pytest.mark.parametrize(("resource", "granule"), [(None, 32 * MiB), (DriverResource, 4 * MiB)])
@pytest.mark.whole_device
def test_the_figures_agree_with_a_real_driver(backend, resource, granule):
    memotable.reclaim(evict=True)
    with MemoTable(backend=backend, resource=resource and resource(backend)) as table, no_gc():
        for _ in range(4):
            x = np.ones(100 * MiB, np.uint8)
            Cycle(x, table.shared(x), backend.xp.empty(64 * MiB, np.uint8))
        del x
        backend.driver.synchronize_context()
        result = table.reclaim()
    assert result.entries == 4
    assert result.freed_bytes >= 400 * MiB - granule
    assert result.foreign_bytes >= 192 * MiB  # one may share a block with something that lives
    assert abs(result.freed_bytes + result.foreign_bytes - result.driver_bytes) <= granule


def test_the_first_use_of_a_full_device_collects_and_then_explains(emulated, device, monkeypatch):
    class Foreign(Cycle):
        def __del__(self):
            device.driver.free(*self.contents)

    def describe_with_an_anchor():
        device.driver.free(device.driver.malloc(1))
        return describe()

    describe = device.driver.describe_context
    monkeypatch.setattr(device.driver, "describe_context", describe_with_an_anchor)
    device.driver.context_id()
    everything = Foreign(device.driver.malloc(16 * MiB))
    with pytest.raises(memotable.OutOfMemoryError, match="first use"):
        emulated.reclaim()
    del everything
    assert emulated.reclaim().free_after == 16 * MiB
