"""Idle entries that give way to other allocators, expire, and shrink on a full device."""

import gc
import threading

import numpy as np
import pytest
from lifetimes import allocated, in_threads, no_daemon, read_later, small_device, squeeze
from support import PER_THREAD, GiB, KiB, MiB, eventually, pointer, random, run_python, same

import memotable
from memotable import MemoTable
from memotable.api import store_of
from memotable.resources import DriverResource

MEMORY, SIZE = 32 * MiB, 256 * KiB


def arrays(count, nbytes=SIZE):
    return [random(nbytes, seed=seed) for seed in range(count)]


def giving_way(backend, **options):
    table = MemoTable(backend=backend, **options)
    store_of(table).gives_way = True
    return table


def fill(table, xs, **options):
    for x in xs:
        same(table.asarray(x, **options), x)


def counts(table):
    """Unlike `table.stats`, this does not look for lost entries."""
    stats = store_of(table).stats()
    return stats.hits, stats.misses


def used(backend):
    """By the driver's own figure, which counts what is idle in pools."""
    free, total = backend.mem_info()
    return total - free


def look(table):
    """Do the daemon's round now."""
    with table.backend.current() as context:
        store_of(table).giving_way(context).look()


def mark(table, xs, is_explicit):
    addresses = {x.ctypes.data for x in xs}
    for entry in store_of(table).live_entries():
        if entry.image.address in addresses:
            entry.is_explicit = is_explicit


def fill_as_hook(table, xs, **options):
    fill(table, xs, **options)
    mark(table, xs, is_explicit=False)


def take_whole_device(gpu):
    gpu.sweep()  # Dropped results do not give way.
    gpu.driver.free(gpu.driver.malloc(MEMORY))


@pytest.fixture
def gpu():
    with small_device(MEMORY, devices=2) as emulator:
        yield emulator


@pytest.fixture(params=["listed", "without the extension"])
def either_way(request, gpu):
    gpu.driver.can_list_idle = lambda: request.param == "listed"


@pytest.fixture
def cache(gpu):
    with giving_way(gpu) as table, no_daemon():
        yield table
    gpu.sweep()
    table.reclaim()
    assert (allocated(gpu), gpu.driver._devices[0].listed) == (0, {})


def test_entries_of_any_size_hit_on_any_stream(backend):
    xs = [random(nbytes) for nbytes in (4, KiB, MiB, 40 * MiB)]
    with giving_way(backend) as table:
        for stream in None, backend.create_stream(), None:
            fill(table, xs, stream=stream)
        assert counts(table) == (8, 4)
        xs[3][-9000] = 0
        fill(table, [xs[3], xs[3][::-1], xs[3][5:]])
        assert table.stats().bytes_uploaded < 46 * MiB


@pytest.mark.parametrize("nbytes", [KiB, 3 * SIZE + 4])
def test_another_allocator_can_have_the_whole_device(gpu, cache, nbytes):
    xs = arrays(8, nbytes)
    fill(cache, xs * 2)
    take_whole_device(gpu)
    fill(cache, xs * 2)
    assert counts(cache) == (16, 16)


def is_gone(answer):
    assert answer


@pytest.mark.parametrize(
    "ask",
    [
        lambda table, x: same(table.asarray(x[::-2]), x[::-2]),
        lambda table, x: same(table.shared(x), x),
        lambda table, x: same(table.shared(x[::-1]), x[::-1]),
        lambda table, x: same(table.asarray(x, validate="paranoid"), x),
        lambda table, x: same(table.asarray(x, validate="trust"), x),
        lambda table, x: is_gone(table.lookup(x) is None),
        lambda table, x: is_gone(table.lookup(x[::-1]) is None),
        lambda table, x: is_gone(x not in table),
    ],
)
@pytest.mark.parametrize("written", [False, True])
def test_every_kind_of_call_finds_a_loss(gpu, cache, ask, written):
    x = random(2 * SIZE)
    fill(cache, [x] * 3)
    x[9000] += written
    take_whole_device(gpu)
    ask(cache, x)
    assert counts(cache)[0] == 2


def test_only_the_least_recently_used_go_and_they_leave_the_books(gpu, cache):
    fill(cache, xs := arrays(6))
    fill(cache, xs[:1])
    gpu.sweep()
    assert squeeze(gpu)
    assert squeeze(gpu)
    split = cache.report(holders=False).to_dict()["devices"][0]["split"]
    assert (split["idle"], split["other"]) == (4 * SIZE, 0)
    stats = cache.stats()
    assert (stats.entries, stats.device_bytes, stats.evictions) == (4, 4 * SIZE, 2)
    assert [x in cache for x in xs] == [True, False, False, True, True, True]


def test_reclaim_takes_no_credit_for_what_had_gone(gpu, cache):
    fill(cache, _ := arrays(3))
    take_whole_device(gpu)
    result = cache.reclaim(evict=True)
    assert (result.freed_bytes, result.driver_bytes, result.retained_bytes) == (0, 0, 0)


def test_a_new_entry_may_get_the_address_of_one_whose_loss_is_not_yet_known(gpu, cache):
    x, y = arrays(2)
    fill(cache, [x])
    take_whole_device(gpu)
    d = cache.shared(y)
    assert len(cache) == 1
    same(d, y)


@pytest.mark.parametrize("is_dropped", [False, True])
@pytest.mark.parametrize("is_borrowed", [False, True])
def test_an_allocation_waits_for_queued_copies(gpu, cache, is_borrowed, is_dropped):
    x, streams = random(20 * SIZE), [gpu.create_stream() for _ in range(3)]
    fill(cache, [x] * 3)
    with gpu.hold(streams[1]):
        copies = [cache.asarray(x, stream=s.ptr if is_borrowed else s) for s in streams]
        if is_dropped:
            cache.clear()
        cache.stats()
        results = []
        thread = threading.Thread(target=lambda: results.append(squeeze(gpu)))
        thread.start()
        eventually(lambda: not gpu.driver._devices[0].listed)
        assert results == []
    thread.join()
    assert results == [True]
    for copy in copies:
        same(copy, x)


def test_no_stream_waits_for_another_that_has_a_copy_queued(gpu, cache):
    (x, y), busy, idle = arrays(2), gpu.create_stream(), gpu.create_stream()
    fill(cache, [x, y] * 3)
    before = x.copy()
    with gpu.hold(busy):
        copy = cache.asarray(x, stream=busy)
        fill(cache, [y, x], stream=idle)
        x[9000] += 1
        fill(cache, [x], stream=idle)
        assert idle.done
    same(copy, before)
    assert cache.stats().refreshes == 1


def test_a_stream_follows_a_refresh_that_is_queued_on_another(gpu, cache):
    x, first, second = random(SIZE), gpu.create_stream(), gpu.create_stream()
    for stream in first, second, first:
        fill(cache, [x], stream=stream)
    x[9000] += 1
    with gpu.hold(first):
        copies = [cache.asarray(x, stream=stream) for stream in (first, second)]
    for copy in copies:
        same(copy, x)


def test_many_passing_streams_leave_few_events(gpu, cache):
    fill(cache, [x := random(KiB)])
    for _ in range(100):
        stream = gpu.create_stream()
        fill(cache, [x], stream=stream.ptr)
    [[extent]] = [entry.owned for entry in store_of(cache).live_entries()]
    assert len(extent.block.fences) <= 16
    cache.reclaim()
    assert squeeze(gpu)


@pytest.mark.parametrize("is_copied_first", [False, True])
def test_a_lent_entry_gives_way_only_after_its_arrays_and_their_work(gpu, cache, is_copied_first):
    x, stream, seen = random(SIZE), gpu.create_stream(), np.zeros(SIZE // 4, np.int32)
    fill(cache, [x] * is_copied_first)
    d = cache.shared(x, stream=stream)
    look(cache)
    assert not squeeze(gpu)
    assert pointer(cache.shared(x)) == pointer(d)
    with gpu.hold(stream):
        read_later(gpu, stream, d, seen)
        del d
        look(cache)
        assert not squeeze(gpu)
    assert np.array_equal(seen, x)
    assert cache.stats().bytes_uploaded == SIZE
    assert squeeze(gpu)
    same(cache.shared(x), x)


def test_a_loan_on_a_borrowed_stream_ends_when_that_turns_up_again(gpu, cache):
    cache.shared(x := random(SIZE), stream=PER_THREAD)
    look(cache)
    assert not squeeze(gpu)
    fill(cache, [x], stream=PER_THREAD)
    look(cache)
    cache.reclaim()
    assert squeeze(gpu)


def test_other_resources_and_contexts_are_not_listed(gpu, cache):
    with giving_way(gpu, resource=DriverResource(gpu)) as table:
        fill(table, xs := arrays(1))
        with gpu.use_context(gpu.create_context()):
            fill(cache, xs)
            assert gpu.driver._devices[0].listed == {}
            cache.clear()


@pytest.mark.parametrize("limit", [None, "100%"])
def test_a_new_entry_leaves_a_tenth_of_the_device(gpu, limit):
    with giving_way(gpu, limit=limit) as table, no_daemon():
        gpu.driver.context_id()
        gpu.driver.malloc(MEMORY * 3 // 4)
        fill(table, _ := arrays(32))
        assert 0 < table.stats().device_bytes <= MEMORY // 4 - MEMORY // 10


def test_a_lowered_cap_frees_memory(gpu, cache):
    fill(cache, xs := arrays(8))
    store_of(cache).caps.append(lambda _: SIZE)
    store_of(cache).enforce_caps()
    assert allocated(gpu) == SIZE
    assert xs[-1] in cache


@pytest.mark.usefixtures("either_way")
def test_the_daemon_makes_room_for_other_processes(gpu):
    """A tenth of the device is the size of 13 entries."""
    with giving_way(gpu) as table:
        fill(table, xs := arrays(32))
        with no_daemon():
            table.reclaim()
            gpu.driver.malloc(gpu.mem_info()[0])
        eventually(lambda: gpu.mem_info()[0] >= MEMORY // 10)
        assert [x in table for x in xs] == [False] * 13 + [True] * 19


def test_the_daemon_books_a_loss(gpu):
    with giving_way(gpu) as table:
        fill(table, _ := arrays(3))
        take_whole_device(gpu)
        eventually(lambda: store_of(table).stats().device_bytes == 0)


@pytest.mark.usefixtures("either_way")
def test_the_hooks_entries_expire_when_unused(gpu, cache):
    old, fresh, explicit = xs = arrays(3)
    fill(cache, xs)
    for extent in store_of(cache).lrus[0].extents():
        extent.last_use -= 10
    fill_as_hook(cache, [fresh])
    mark(cache, [old], is_explicit=False)
    mark(cache, [explicit], is_explicit=True)
    look(cache)
    assert used(gpu) == 2 * SIZE
    assert [x in cache for x in xs] == [False, True, True]


def test_it_is_the_daemon_that_lets_them_expire(gpu, monkeypatch):
    with giving_way(gpu) as table:
        fill_as_hook(table, _ := arrays(2))
        monkeypatch.setattr("memotable.cache.giving_way._EXPIRY_S", 0)
        eventually(lambda: used(gpu) == 0)


@pytest.mark.usefixtures("either_way")
def test_the_hooks_entries_are_released_on_all_devices(gpu, cache):
    explicit, *xs = arrays(3)
    fill(cache, [explicit])
    mark(cache, [explicit], is_explicit=True)
    fill_as_hook(cache, xs)
    with gpu.use_device(1):
        fill_as_hook(cache, xs)
    with gpu.use_context(gpu.create_context()):
        fill_as_hook(cache, xs)
    store_of(cache).release_hook_entries()
    assert used(gpu) == SIZE
    with gpu.use_device(1):
        assert used(gpu) == 0
    assert (len(cache), explicit in cache) == (1, True)


def test_the_release_covers_entries_that_have_just_died(gpu, cache):
    fill_as_hook(cache, arrays(2))
    store_of(cache).release_hook_entries()
    assert used(gpu) == 0


def test_a_release_with_nothing_to_do_does_not_call_the_driver(gpu, cache, monkeypatch):
    store = store_of(cache)
    store.release_hook_entries()
    assert gpu.contexts == {}
    fill_as_hook(cache, _ := arrays(1))
    store.release_hook_entries()
    with monkeypatch.context() as patch:
        patch.setattr(gpu.driver, "is_alive", pytest.fail)
        store.release_hook_entries()


@pytest.mark.usefixtures("either_way")
def test_the_release_spares_a_capture(gpu, cache):
    fill_as_hook(cache, _ := arrays(2))
    with gpu.capture(gpu.create_stream()):
        store_of(cache).release_hook_entries()
    assert used(gpu) == 0


def test_a_device_reset_frees_the_entries_once(gpu, cache):
    fill_as_hook(cache, xs := arrays(3))
    gpu.destroy_context(gpu.driver.primary_context(0))
    store_of(cache).release_hook_entries()
    fill(cache, xs * 2)
    assert counts(cache) == (3, 6)
    gpu.sweep()
    assert allocated(gpu) == 3 * SIZE


def test_threads_and_a_hungry_library(gpu):
    def work(seed):
        xs, stream = arrays(6, 48 * KiB + 4 * seed), gpu.create_stream()
        for turn in range(120):
            x = xs[turn % 6]
            x[turn] += turn % 5 == 0
            copy = table.asarray(x, stream=stream)
            stream.synchronize()
            same(copy, x)
            if turn % 20 == seed:
                with pytest.raises(MemoryError):
                    gpu.driver.malloc(MEMORY + 1)

    with giving_way(gpu) as table:
        in_threads(*[lambda seed=seed: work(seed) for seed in range(4)])
        stats = table.stats()
        assert stats.hits + stats.misses + stats.refreshes == 480
        assert stats.evictions > 0


@pytest.fixture
def hooked():
    """The default table, with the interposer on."""
    with memotable.install(memotable.default_table()) as table:
        table.clear()
        gc.collect()
        yield table
    table.clear()


def take_with_cuda_malloc(nbytes):
    import cupy

    cupy.cuda.runtime.free(cupy.cuda.runtime.malloc(nbytes))


def take_with_cuda_malloc_async(nbytes):
    from cupy.cuda import runtime

    runtime.freeAsync(runtime.mallocAsync(nbytes, 0), 0)
    runtime.deviceSynchronize()


def take_with_torch(nbytes):
    torch = pytest.importorskip("torch")
    torch.empty(nbytes, dtype=torch.uint8, device="cuda")
    torch.cuda.empty_cache()


@pytest.mark.cuda
@pytest.mark.native
@pytest.mark.whole_device
@pytest.mark.parametrize(
    "take", [take_with_cuda_malloc, take_with_cuda_malloc_async, take_with_torch]
)
@pytest.mark.parametrize("nbytes", [MiB, 512 * MiB])
def test_a_real_allocator_takes_the_room_of_idle_entries(hooked, take, nbytes):
    take(MiB)
    free, (hits, misses) = hooked.reclaim().free_after, counts(hooked)
    xs = [np.full(nbytes // 8, n + 1) for n in range(2 * GiB // nbytes)]
    fill(hooked, xs * 2)
    mark(hooked, xs, is_explicit=True)
    assert counts(hooked) == (hits + len(xs), misses + len(xs))
    assert hooked.reclaim().free_after <= free - 2 * GiB + 64 * MiB
    assert hooked.backend.xp.cuda.runtime.memGetInfo()[0] >= free - 64 * MiB
    take(free - GiB)
    assert hooked.stats().device_bytes <= GiB
    fill(hooked, xs)


@pytest.mark.cuda
@pytest.mark.native
@pytest.mark.whole_device
def test_a_real_allocation_waits_for_a_queued_hit(hooked, controls):
    x, stream = np.full(2 * GiB // 8, 7), hooked.backend.create_stream()
    fill(hooked, [x] * 3, stream=stream)
    hooked.reclaim()
    with controls.hold(stream):
        copy = hooked.asarray(x, stream=stream)
        nbytes, results = hooked.backend.mem_info()[0] + GiB + GiB // 2, []
        thread = threading.Thread(target=lambda: results.append(take_with_cuda_malloc(nbytes)))
        thread.start()
        thread.join(0.5)
    thread.join()
    assert (results, x in hooked) == ([None], False)
    same(copy, x)


@pytest.mark.cuda
@pytest.mark.whole_device
@pytest.mark.parametrize("how", ["release", "expiry"])
def test_a_child_process_gets_the_room_of_the_hooks_entries(hooked, how, monkeypatch):
    free = hooked.reclaim().free_after
    xs = [np.full(GiB // 8, n + 1) for n in range(4)]
    fill_as_hook(hooked, xs)
    if how == "release":
        store_of(hooked).release_hook_entries()
    else:
        monkeypatch.setattr("memotable.cache.giving_way._EXPIRY_S", 0)
        eventually(lambda: hooked.backend.mem_info()[0] > free - GiB - 256 * MiB)
    child = run_python(f"import cupy; cupy.empty({free - 3 * GiB}, 'u1')")
    assert child.returncode == 0, child.stderr


@pytest.mark.cuda
def test_the_look_and_the_release_spare_a_real_capture_on_the_last_stream(backend):
    stream = backend.create_stream()
    with giving_way(backend) as table, no_daemon():
        fill_as_hook(table, _ := arrays(1), stream=stream)
        table.reclaim()
        counter = backend.xp.zeros(1, "i4")
        counter += 1  # This compiles the kernel.
        backend.driver.synchronize_context()
        with stream:
            stream.begin_capture(backend.xp.cuda.runtime.streamCaptureModeGlobal)
            counter += 1
            look(table)
            store_of(table).release_hook_entries()
            stream.end_capture().launch(stream)
            assert (int(counter[0]), len(table)) == (2, 0)
