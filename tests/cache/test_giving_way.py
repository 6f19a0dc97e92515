"""Idle entries that give way to other allocators, and shrink when other processes need room."""

import contextlib
import gc
import itertools
import logging

import numpy as np
import pytest
from lifetimes import allocated, in_threads, no_daemon, same, small_device, squeeze
from support import GiB, KiB, MiB, eventually, pointer, random

from memotable import BackendError, MemoTable, upload
from memotable.api import store_of
from memotable.cache.inserts import remember
from memotable.device import arena
from memotable.device.release import reaper
from memotable.device.slab import Slab
from memotable.driver.base import LEGACY
from memotable.host.inputs import owner_of
from memotable.host.layout import Layout
from memotable.resources import DriverResource

MEMORY, GRANULE, SIZE = 32 * MiB, 256 * KiB, 64 * KiB


def arrays(count, nbytes=SIZE):
    return [random(nbytes, seed=seed) for seed in range(count)]


def giving_way(backend, **options):
    table = MemoTable(backend=backend, **options)
    store_of(table).gives_way = True
    return table


def fill(table, xs, **options):
    for x in xs:
        assert same(table.asarray(x, **options), x)


def counts(table):
    """Unlike `table.stats`, this does not look for lost entries."""
    stats = store_of(table).stats()
    return stats.hits, stats.misses


def used(backend):
    backend.runtime.sweep()
    return allocated(backend)


@pytest.fixture
def gpu():
    with small_device(MEMORY) as emulator:
        assert emulator.driver.granule == GRANULE
        yield emulator


@pytest.fixture
def cache(gpu):
    with giving_way(gpu) as table, no_daemon():
        yield table
    gpu.runtime.sweep()
    table.reclaim()
    assert (allocated(gpu), gpu.runtime.slabs) == (0, {})


def test_entries_of_any_size_hit_on_any_stream(backend):
    xs = [random(nbytes) for nbytes in (4, KiB, MiB, 40 * MiB)]
    with giving_way(backend) as table:
        for stream in None, backend.create_stream(), None:
            fill(table, xs, stream=stream)
        assert backend.runtime.current().device.has_slabs
        assert counts(table) == (8, 4)
        xs[3][-9000] = 0
        fill(table, [xs[3], xs[3][::-1], xs[3][5:]])
        assert table.stats().bytes_uploaded < 46 * MiB


@pytest.mark.parametrize("nbytes", [KiB, SIZE, 3 * GRANULE + 4])
def test_another_allocator_can_have_the_whole_device(gpu, cache, nbytes):
    xs = arrays(8, nbytes)
    fill(cache, xs * 2)
    gpu.runtime.sweep()
    gpu.driver.free(gpu.driver.malloc(MEMORY))
    fill(cache, xs * 2)
    assert counts(cache) == (16, 16)


@pytest.mark.parametrize(
    "ask",
    [
        lambda table, x: same(table.asarray(x[::-2]), x[::-2]),
        lambda table, x: same(table.shared(x), x),
        lambda table, x: same(table.shared(x[::-1]), x[::-1]),
        lambda table, x: same(table.asarray(x, validate="paranoid"), x),
        lambda table, x: same(table.asarray(x, validate="trust"), x),
        lambda table, x: table.lookup(x) is None,
        lambda table, x: table.lookup(x[::-1]) is None,
        lambda table, x: x not in table,
    ],
)
@pytest.mark.parametrize("written", [False, True])
def test_every_kind_of_call_finds_a_loss(gpu, cache, ask, written):
    x = random(2 * GRANULE)
    fill(cache, [x] * 3)
    x[9000] += written
    gpu.runtime.sweep()
    gpu.driver.free(gpu.driver.malloc(MEMORY))
    assert ask(cache, x)
    assert counts(cache)[0] == 2


def test_lost_entries_leave_the_books(gpu, cache):
    fill(cache, xs := arrays(6))
    data = cache.report(holders=False).to_dict()["devices"][0]
    assert (data["split"]["idle"], data["split"]["other"]) == (6 * SIZE, 0)
    assert data["memotable_bytes"] == MEMORY - gpu.mem_info()[0] >= 2 * GRANULE
    assert squeeze(gpu)
    stats = cache.stats()
    assert (stats.entries, stats.device_bytes, stats.evictions) == (0, 0, len(xs))
    assert used(gpu) == 0


def test_a_loss_at_the_last_moment_shows_in_the_ids(gpu, cache, monkeypatch):
    fill(cache, xs := arrays(1))
    allocate, pointers = gpu.driver.pool_malloc, []

    def lose_first(pool, nbytes, stream):
        if pool is slab._pool:
            gpu.driver.trim_pool(pool)
        pointers.append(allocate(pool, nbytes, stream))
        return pointers[-1]

    [slab] = gpu.runtime.slabs
    monkeypatch.setattr(gpu.driver, "pool_malloc", lose_first)
    fill(cache, xs)
    assert slab._ptr in pointers[:2]
    assert counts(cache) == (0, 2)


def test_a_hit_asks_only_about_the_granules_that_it_reads(gpu, cache, monkeypatch):
    fill(cache, [x := random(16 * GRANULE, np.uint8)])
    ask, asked = gpu.driver.physical_id, []
    monkeypatch.setattr(gpu.driver, "physical_id", lambda ptr: asked.append(ptr) or ask(ptr))
    fill(cache, [x[3 * GRANULE - 1 : 4 * GRANULE]])
    [slab] = gpu.runtime.slabs
    assert [ptr - slab._ptr for ptr in asked] == [2 * GRANULE, 3 * GRANULE]


def test_ids_that_never_agree_cost_only_the_hits(gpu, cache, monkeypatch):
    fill(cache, xs := arrays(1))
    ids = itertools.count()
    monkeypatch.setattr(gpu.driver, "physical_id", lambda _: next(ids))
    fill(cache, xs * 3)
    assert counts(cache) == (0, 4)


def test_queued_work_keeps_its_slab_and_other_streams_do_not_wait(gpu, cache):
    (x, y), first, second = arrays(2), gpu.create_stream(), gpu.create_stream()
    fill(cache, [x])
    with gpu.hold(first):
        copy = cache.asarray(x, stream=first)
        assert not squeeze(gpu)
        fill(cache, [y], stream=second)
        assert second.done
        again = cache.asarray(x, stream=second)
    assert same(copy, x)
    assert same(again, x)
    assert counts(cache) == (2, 2)


def test_a_remembered_download_gives_way(gpu, cache):
    d, context = upload(x := random(SIZE), backend=gpu), gpu.runtime.current()
    remember(store_of(cache), context, *owner_of(x), Layout.of(x), pointer(d), LEGACY, id)
    fill(cache, [x])
    assert counts(cache) == (1, 0)
    gpu.runtime.sweep()
    assert squeeze(gpu)
    assert len(cache) == 0


def test_shared_arrays_never_give_way(gpu, cache):
    fill(cache, [x := random(SIZE)])
    d = cache.shared(x)
    squeeze(gpu)
    assert same(d, x)
    assert pointer(cache.shared(x)) == pointer(d)
    assert cache.stats().bytes_uploaded == SIZE


def test_other_resources_and_contexts_do_without(gpu, cache):
    with giving_way(gpu, resource=DriverResource(gpu)) as table:
        fill(table, arrays(1))
    with gpu.use_context(gpu.create_context()):
        fill(cache, arrays(1))
        cache.clear()
    assert gpu.runtime.current().device.has_slabs is None


def forgets(driver):
    allocate = driver.pool_malloc

    def pool_malloc(pool, nbytes, stream):
        ptr = allocate(pool, nbytes, stream)
        driver._heap.cells[ptr].data.fill(0)
        return ptr

    return "pool_malloc", pool_malloc


@pytest.mark.parametrize(
    "flaw",
    [
        forgets,
        lambda driver: ("physical_id", lambda ptr: None),
        lambda driver: ("physical_id", lambda ptr: 7),
        lambda driver: ("physical_id", lambda ptr, ask=driver.physical_id: (ask(ptr), ptr >> 16)),
        lambda driver: ("pool_reserved", lambda pool: 0),
        lambda driver: ("has_pools", lambda: False),
    ],
)
def test_a_driver_that_fails_the_self_test_gets_plain_entries(gpu, cache, flaw, caplog):
    setattr(gpu.driver, *flaw(gpu.driver))
    with caplog.at_level(logging.INFO, "memotable"):
        fill(cache, arrays(2) * 2)
    assert (counts(cache), gpu.runtime.slabs) == ((2, 2), {})
    assert caplog.text.count("cannot give way") == 1


def test_a_full_device_puts_off_the_self_test(gpu):
    xs = arrays(1)
    with giving_way(gpu, limit=MiB) as table:
        gpu.driver.context_id()
        ptr = gpu.driver.malloc(MEMORY - GRANULE)
        fill(table, xs)
        assert len(table) == 0
        gpu.driver.free(ptr)
        fill(table, xs)
        assert (len(table), len(gpu.runtime.slabs)) == (1, 1)


def test_a_slab_that_cannot_be_parked_is_never_used_again(gpu, monkeypatch):
    def fail(ptr, stream):
        raise BackendError("injected")

    with giving_way(gpu) as table, no_daemon():
        fill(table, xs := arrays(2))
        with monkeypatch.context() as patch, pytest.raises(BackendError, match="injected"):  # noqa: PT012
            patch.setattr(gpu.driver, "pool_free", fail)
            table.asarray(xs[0], stream=gpu.create_stream())
        with pytest.warns(RuntimeWarning, match=f"leaked {GRANULE} device bytes"):
            fill(table, xs[1:])
        assert counts(table)[0] == 0


def test_many_entries_share_few_slabs_and_waste_little(gpu, cache):
    fill(cache, xs := arrays(1500, 8 * KiB))
    assert len(cache) == len(xs)
    assert len(gpu.runtime.slabs) < 30
    assert used(gpu) <= 1500 * 8 * KiB * 9 / 8


def test_busy_streams_do_not_each_add_an_eighth(gpu, cache):
    fill(cache, xs := arrays(40, GRANULE))
    before, copies = used(gpu), []
    with contextlib.ExitStack() as holds:
        for x in (ys := arrays(14, KiB)):
            holds.enter_context(gpu.hold(stream := gpu.create_stream()))
            copies.append(cache.asarray(x, stream=stream))
    copies.clear()
    assert len(cache) == len(xs) + len(ys)
    assert used(gpu) - before < before


def test_the_number_of_slabs_is_bounded(gpu, cache, monkeypatch):
    monkeypatch.setattr(arena, "_MOST_SLABS", 3)
    fill(cache, xs := arrays(5, GRANULE))
    assert [x in cache for x in xs] == [True] * 3 + [False] * 2


@pytest.mark.parametrize(("elsewhere", "slabs"), [(3, 3), (5, 1), (6, 0)])
def test_other_devices_spare_pools_count_too(gpu, cache, monkeypatch, elsewhere, slabs):
    monkeypatch.setattr(arena, "_MOST_SLABS", 3)
    monkeypatch.setattr(gpu.driver, "spare_pools_elsewhere", lambda device: elsewhere)
    fill(cache, xs := arrays(5, GRANULE))
    assert sum(x in cache for x in xs) == slabs


def test_evictions_make_room_in_place(gpu):
    with giving_way(gpu, limit=2 * GRANULE) as table:
        fill(table, xs := arrays(40))
        assert xs[-1] in table
        assert used(gpu) == 2 * GRANULE


def test_scattered_survivors_do_not_keep_their_slabs(gpu, cache):
    fill(cache, xs := arrays(64))
    del xs[1::2], xs[1::2]
    fill(cache, [large := random(2 * GRANULE)])
    assert used(gpu) <= cache.stats().device_bytes * 5 / 4 + GRANULE
    fill(cache, [*xs, large])


def test_a_lowered_cap_frees_memory(gpu, cache):
    fill(cache, xs := arrays(32))
    store_of(cache).caps.append(lambda _: GRANULE)
    store_of(cache).enforce_caps()
    assert used(gpu) == GRANULE
    assert xs[-1] in cache


@pytest.mark.parametrize(("has_slabs", "idle"), [(None, 0), (None, 3), (False, 0)])
def test_the_daemon_makes_room_for_other_processes(gpu, has_slabs, idle):
    """A tenth of the device is 13 granules. What is idle in the default pool counts first."""
    device, xs = gpu.runtime.current().device, arrays(32, GRANULE)
    device.has_slabs = has_slabs
    with giving_way(gpu) as table:
        fill(table, xs)
        with no_daemon():
            table.reclaim()  # A busy daemon delays frees, so the pool may have any size.
            results = [table.asarray(xs[-1]) for _ in range(idle)]
            results.clear()
            gpu.runtime.sweep()
            assert device.pool.idle_bytes == idle * GRANULE
            gpu.driver.malloc(gpu.mem_info()[0])
        eventually(lambda: gpu.mem_info()[0] >= MEMORY // 10)
        assert [x in table for x in xs] == [False] * (13 - idle) + [True] * (19 + idle)


def test_the_daemon_frees_the_slabs_of_a_dead_table(gpu):
    table, xs = giving_way(gpu), arrays(3)
    fill(table, xs)
    assert gpu.runtime.slabs
    del table
    eventually(lambda: not (allocated(gpu) or gpu.runtime.slabs))


def test_a_pool_is_given_up_only_after_a_wait_has_seen_its_last_free_end(gpu, monkeypatch):
    calls, driver, stream = [], gpu.driver, gpu.create_stream()

    def spy(name, call):
        monkeypatch.setattr(driver, name, lambda subject: (calls.append(name), call(subject))[1])

    with giving_way(gpu) as table:
        fill(table, xs := arrays(1), stream=stream)
        [slab] = gpu.runtime.slabs
        with no_daemon(), gpu.hold(stream):
            table.asarray(xs[0], stream=stream)
            spy("synchronize_event", driver.synchronize_event)
            spy("release_pool", driver.release_pool)
            table.clear(), reaper.drain()
            assert (slab.trim(), slab.lost, calls) == (0, True, [])
        eventually(lambda: not gpu.runtime.slabs)
        assert calls == ["synchronize_event", "release_pool"]


def test_the_daemon_frees_a_slab_that_was_made_while_its_table_closed(gpu, monkeypatch):
    def close_first(context):
        table.close()
        eventually(lambda: not (reaper.due or reaper.is_postponed(lru.giving_way)))
        reaper.drain()
        return True

    table = giving_way(gpu)
    lru = store_of(table).lru(gpu.runtime.current())
    monkeypatch.setattr("memotable.cache.giving_way.has_slabs", close_first)
    fill(table, arrays(1))
    eventually(lambda: not gpu.runtime.slabs)


def test_an_interrupt_leaves_no_slab_of_the_self_test(gpu, monkeypatch):
    def interrupt(slab, work):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(Slab, "_if_unused", interrupt)
    with pytest.raises(KeyboardInterrupt):
        arena.has_slabs(gpu.runtime.current())
    assert gpu.runtime.slabs == {}


def test_a_failed_self_test_waits_for_its_own_free_and_leaves_no_slab(gpu, monkeypatch):
    driver, ended = gpu.driver, []
    monkeypatch.setattr(driver, "physical_id", lambda ptr: None)
    monkeypatch.setattr(driver, "event_done", lambda event: event in ended)
    monkeypatch.setattr(driver, "synchronize_event", ended.append)
    assert not arena.has_slabs(gpu.runtime.current())
    assert gpu.runtime.slabs == {}


def test_a_slab_that_fails_to_open_goes_whatever_other_streams_are_doing(gpu):
    context, stream = gpu.runtime.current(), gpu.create_stream()
    filler = gpu.driver.malloc(gpu.mem_info()[0] - GRANULE)
    with gpu.hold(stream):
        context.spare_events.append(context.mark(stream.ptr))
        with pytest.raises(MemoryError):
            arena.has_slabs(context)
        assert gpu.runtime.slabs == {}
    gpu.driver.free(filler)


@pytest.mark.cuda
def test_polling_and_dropping_a_slab_spare_a_capture_on_its_last_stream(backend):
    stream, before = backend.create_stream(), set(backend.runtime.slabs)
    with giving_way(backend) as table, no_daemon():
        fill(table, arrays(1), stream=stream)
        [slab] = set(backend.runtime.slabs) - before
        counter = backend.xp.zeros(1, "i4")
        counter += 1  # This compiles the kernel.
        backend.driver.synchronize_context()
        with stream:
            stream.begin_capture(backend.xp.cuda.runtime.streamCaptureModeGlobal)
            counter += 1
            with slab.context:
                slab.poll()
            slab.lost = True
            slab.trim()
            stream.end_capture().launch(stream)
            assert (int(counter[0]), slab in backend.runtime.slabs) == (2, False)


def test_slabs_go_after_a_device_reset(gpu):
    with giving_way(gpu) as table:
        fill(table, xs := arrays(3))
        gpu.destroy_context(gpu.driver.primary_context(0))
        fill(table, xs * 2)
        assert counts(table) == (3, 6)
        assert used(gpu) == GRANULE


def test_a_finalizer_may_use_the_slab_that_it_interrupts(gpu, cache, monkeypatch):
    x, y = arrays(2)
    for name in "pool_malloc", "physical_id", "copy_on_device", "pool_free":
        fill(cache, [x, y])
        with monkeypatch.context() as patch:
            call, nested = getattr(gpu.driver, name), []

            def interrupted(*arguments, call=call, nested=nested, patch=patch):
                patch.undo()
                result = call(*arguments)
                nested.append(cache.asarray(y))
                return result

            patch.setattr(gpu.driver, name, interrupted)
            fill(cache, [x])
        assert same(nested.pop(), y)


def test_threads_and_a_hungry_library(gpu):
    def work(seed):
        xs, stream = arrays(6, 48 * KiB + 4 * seed), gpu.create_stream()
        for turn in range(120):
            x = xs[turn % 6]
            x[turn] += turn % 5 == 0
            copy = table.asarray(x, stream=stream)
            stream.synchronize()
            assert same(copy, x)
            if turn % 20 == seed:
                for pool in list(gpu.driver._devices[0].pools):
                    gpu.driver.trim_pool(pool)

    with giving_way(gpu) as table:
        assert arena.has_slabs(gpu.runtime.current())  # The trims below could make it fail.
        in_threads(*[lambda seed=seed: work(seed) for seed in range(4)])
        stats = table.stats()
        assert stats.hits + stats.misses + stats.refreshes == 480
        assert stats.evictions > 0


def take_with_cuda_malloc(nbytes):
    import cupy

    cupy.cuda.runtime.free(cupy.cuda.runtime.malloc(nbytes))


def take_with_torch(nbytes):
    torch = pytest.importorskip("torch")
    torch.empty(nbytes, dtype=torch.uint8, device="cuda")
    torch.cuda.empty_cache()


@pytest.mark.cuda
@pytest.mark.whole_device
@pytest.mark.parametrize("take", [take_with_cuda_malloc, take_with_torch])
@pytest.mark.parametrize("nbytes", [MiB, 512 * MiB])
def test_a_real_allocator_takes_the_room_of_idle_entries(backend, take, nbytes):
    take(MiB)
    with giving_way(backend) as table, no_daemon():
        gc.collect()
        free = table.reclaim().free_after
        xs = [np.full(nbytes // 8, n + 1) for n in range(2 * GiB // nbytes)]
        fill(table, xs * 2)
        assert counts(table) == (len(xs), len(xs))
        backend.xp.get_default_memory_pool().free_all_blocks()
        take(free - GiB)
        fill(table, xs)
        assert counts(table)[1] > len(xs)


@pytest.mark.cuda
def test_a_real_stream_gets_the_same_block_behind_a_queued_free(backend, controls):
    x, first, second = random(MiB), backend.create_stream(), backend.create_stream()
    with giving_way(backend) as table:
        for stream in (first, second) * 2:
            fill(table, [x, x], stream=stream)  # The results' memory is pooled from now on.
        with controls.hold(first):
            copies = [table.asarray(x, stream=stream) for stream in (first, first, second)]
        assert all(same(copy, x) for copy in copies)
        assert counts(table) == (10, 1)
