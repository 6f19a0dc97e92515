"""Making room: under a limit, without one, and when an allocation fails."""

import weakref

import numpy as np
import pytest
from lifetimes import Cycle, allocated, no_gc, small_device
from support import GiB, KiB, MiB, pointer, random, same

import memotable
from memotable import MemoTable, OutOfMemoryError
from memotable.resources import CachingResource, DriverResource

SIZE = 64 * KiB


def arrays(count, nbytes=SIZE):
    return [random(nbytes, seed=seed) for seed in range(count)]


@pytest.fixture
def four(backend):
    with MemoTable(backend=backend, limit=4 * SIZE) as table, no_gc():
        yield table


@pytest.fixture
def device():
    """It has room for twenty."""
    with small_device(20 * SIZE) as emulator:
        yield emulator


def test_cyclic_garbage_makes_room_under_a_limit(four):
    for x in arrays(50):
        same(Cycle(x, four.shared(x)).contents[1], x)
    assert four.stats().peak_bytes == 4 * SIZE


@pytest.mark.parametrize("how", ["shared", "asarray"])
def test_cyclic_garbage_makes_room_on_a_full_device(how):
    with small_device(4 * SIZE) as emulator, MemoTable(backend=emulator) as table:
        for x in arrays(50):
            same(Cycle(x, getattr(table, how)(x)).contents[1], x)


def test_idle_entries_go_and_come_back_but_one_in_use_stays(four):
    first, *rest = arrays(10)
    view = four.shared(first)[1:]
    for x in rest * 2:
        same(four.shared(x), x)
    same(view, first[1:])
    assert pointer(four.shared(first)[1:]) == pointer(view)
    stats = four.stats()
    assert (stats.misses, stats.evictions, stats.peak_bytes) == (19, 15, 4 * SIZE)


def test_the_least_recently_used_goes_first(four):
    xs = arrays(5)
    for index in (0, 1, 2, 3, 0, 4):
        four.shared(xs[index])
    assert [x in four for x in xs] == [True, False, True, True, True]


def test_with_all_in_use_shared_fails_and_asarray_goes_uncached(four):
    *xs, extra = arrays(5)
    held = [four.shared(x) for x in xs]
    with pytest.raises(OutOfMemoryError, match=r"limit is 256\.0 KiB") as caught:
        four.shared(extra)
    assert isinstance(caught.value, MemoryError)
    same(four.asarray(extra), extra)
    assert (extra in four, four.stats().misses) == (False, 5)
    held.pop()
    same(four.shared(extra), extra)


def test_what_can_never_fit_evicts_nothing(four):
    x, large = random(SIZE), random(5 * SIZE)
    four.shared(x)
    with pytest.raises(OutOfMemoryError):
        four.shared(large)
    same(four.asarray(large), large)
    assert x in four


def test_setting_the_limit(four, controls):
    xs = arrays(4)
    held = [four.shared(x) for x in xs][0]  # noqa: RUF015
    four.limit = "128KiB"
    assert (four.limit, [x in four for x in xs]) == (2 * SIZE, [True, False, False, True])
    four.limit = 0
    assert len(four) == 1
    same(held, xs[0])
    four.limit = "50%"
    with pytest.raises(ValueError, match="limit"):
        four.limit = "much"
    assert four.limit == controls.mem_info()[1] // 2
    four.limit = None
    assert four.limit is None


def test_without_a_limit_idle_entries_of_all_tables_get_half_the_device(device):
    xs = arrays(30)
    with MemoTable(backend=device) as one, MemoTable(backend=device) as other:
        for x in xs[:15]:
            one.shared(x)
        assert len(one) == 10
        for x in xs[15:21]:
            other.shared(x)
        assert (len(one), len(other)) == (4, 6)


def test_without_a_limit_a_tenth_of_the_device_stays_free(device):
    with MemoTable(backend=device) as table:
        device.driver.context_id()
        device.driver.malloc(14 * SIZE)
        for x in (xs := arrays(10)):
            table.shared(x)
            assert allocated(device) <= 18 * SIZE
        assert [x in table for x in xs] == [False] * 6 + [True] * 4


def test_without_a_limit_pools_are_trimmed_before_entries_go(device):
    resource = CachingResource(DriverResource(device), max_idle="100%")
    with MemoTable(backend=device) as table:
        for x in (xs := arrays(3)):
            table.shared(x)
        resource.deallocate(resource.allocate(15 * SIZE, 0), 15 * SIZE, 0)
        table.shared(extra := random(SIZE))
        assert all(x in table for x in [*xs, extra])


def test_without_a_limit_arrays_in_use_may_fill_the_device(device):
    with MemoTable(backend=device) as table:
        held = [table.shared(x) for x in arrays(20)]
        with pytest.raises(OutOfMemoryError) as caught:
            table.shared(random(SIZE))
    for words in (f"{SIZE} bytes", "0 B free of 1.2 MiB", "1.2 MiB is in use", "report()"):
        assert words in str(caught.value)
    for d, x in zip(held, arrays(20), strict=True):
        same(d, x)


def test_an_array_that_cannot_be_cached_evicts_nothing(device):
    x, large, huge = random(SIZE), random(11 * SIZE), random(21 * SIZE)
    with MemoTable(backend=device) as table:
        table.shared(x)
        same(table.asarray(large), large)
        with pytest.raises(OutOfMemoryError):
            table.shared(huge)
        assert (x in table, len(table)) == (True, 1)


def test_a_failed_allocation_takes_the_oldest_from_any_table(device):
    xs = arrays(20)
    with MemoTable(backend=device, limit="100%") as a, MemoTable(backend=device, limit="100%") as b:
        for index, x in enumerate(xs):
            (a, b)[index % 2].shared(x)
        large = random(3 * SIZE)
        same(memotable.upload(large, backend=device), large)
        assert [x in a or x in b for x in xs] == [False] * 3 + [True] * 17


def test_a_refresh_needs_room_for_only_one_block():
    x = random(6 * MiB)
    with small_device(8 * MiB) as emulator, MemoTable(backend=emulator) as table:
        stream = emulator.create_stream()
        table.shared(x, stream=stream.ptr)  # after a bare handle, nothing is patched in place
        x[700_000] = 0
        same(table.shared(x), x)
        assert len(table) == 1


def test_out_of_memory_keeps_nothing_alive_once_it_is_handled(device):
    with MemoTable(backend=device, resource=CachingResource(DriverResource(device))) as table:
        held, x = table.shared(random(15 * SIZE)), random(10 * SIZE)
        try:
            table.shared(x)
        except OutOfMemoryError:
            alive = weakref.ref(x)
        del x, held
        assert alive() is None


def test_cycling_through_four_times_the_limit(backend):
    nbytes = 32 * MiB if backend.name == "cuda" else 512 * KiB
    xs = [np.full(nbytes // 4, n, np.int32) for n in range(16)]
    with MemoTable(backend=backend, limit=4 * nbytes) as table:
        for x in xs * 2:
            same(table.shared(x), x)
        assert (table.stats().evictions, table.stats().peak_bytes) == (28, 4 * nbytes)


@pytest.mark.cuda
@pytest.mark.whole_device
def test_garbage_and_idle_entries_are_recovered_on_a_full_gpu(backend):
    xs = [np.full(256 * MiB, n, np.uint8) for n in range(14)]
    with MemoTable(backend=backend, limit="100%") as table, no_gc():
        same(table.asarray(xs[0]), xs[0])
        memotable.reclaim(evict=True)
        ballast = backend.driver.malloc(backend.mem_info()[0] - GiB - 128 * MiB)
        try:
            for x in xs:
                same(table.shared(x), x)
            assert table.stats().evictions >= 9
            for how in (table.shared, table.asarray):
                for x in xs:
                    same(Cycle(how(x)).contents[0], x)
        finally:
            backend.driver.free(ballast)
            memotable.reclaim(evict=True)
