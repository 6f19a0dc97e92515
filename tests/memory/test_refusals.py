"""A refusal evicts only the entries that can help, and collects only if that can."""

import gc

import numpy as np
import pytest
from lifetimes import Cycle, Recorder, no_gc, small_device
from support import MiB, random, same

import memotable
from memotable import MemoTable
from memotable.resources import CupyResource, PoolResource, TrackingResource


def full_collections():
    return gc.get_stats()[-1]["collections"]


class Arena(Recorder):
    """A user's resource with a limit that memotable cannot see."""

    def allocate(self, nbytes, stream):
        if sum(self.live.values()) + nbytes > 2 * MiB:
            raise MemoryError("the arena is full")
        return super().allocate(nbytes, stream)


CAPPED = {
    "tracking": lambda pool, backend: TrackingResource(pool, limit=2 * MiB),
    "arena": Arena,
}


@pytest.mark.parametrize("kind", CAPPED)
def test_a_cap_evicts_from_the_tables_under_it_and_no_others(emulator, kind):
    pool, xs = PoolResource(emulator), [random(MiB, seed=n) for n in range(3)]
    capped = CAPPED[kind](pool, emulator)
    resources = None, pool, capped, capped
    default, sibling, peer, table = [MemoTable(backend=emulator, resource=r) for r in resources]
    with no_gc():
        for older in default, sibling, peer:
            older.shared(xs[0])
        before = full_collections()
        held = [table.shared(x) for x in xs[1:]]
        assert (len(peer), full_collections()) == (0, before)
        with pytest.raises(memotable.OutOfMemoryError):
            table.shared(xs[0])
        assert (len(default), len(sibling)) == (1, 1)
        Cycle(held.pop())
        same(table.shared(xs[0]), xs[0])


def test_a_request_beyond_the_cap_disturbs_nothing(emulator):
    capped, x = TrackingResource(PoolResource(emulator), limit=2 * MiB), random(MiB)
    with MemoTable(resource=capped) as table, no_gc():
        table.shared(x)
        before = full_collections()
        with pytest.raises(memotable.OutOfMemoryError, match="TrackingResource's limit"):
            table.asarray(np.ones(3 * MiB, "u1"))
        assert (len(table), full_collections()) == (1, before)


@pytest.mark.parametrize("kind", CAPPED)
def test_a_full_device_evicts_from_any_table_whatever_the_resource(kind):
    with small_device("8MiB") as emulator:
        xs, y = [random(MiB, seed=n) for n in range(8)], random(MiB)
        other = MemoTable(backend=emulator, limit="100%")
        for x in xs:
            other.shared(x)
        capped = CAPPED[kind](PoolResource(emulator), emulator)
        with other, MemoTable(backend=emulator, limit="100%", resource=capped) as table:
            same(table.shared(y), y)
            assert len(other) == 7


@pytest.mark.cuda
def test_cupys_pool_limit_evicts_only_the_entries_in_that_pool(backend):
    cupy, xs = backend.xp, [random(8 * MiB, seed=n) for n in range(2)]
    pool = cupy.cuda.MemoryPool()
    pool.set_limit(size=20 * MiB)
    with MemoTable() as outside, MemoTable(resource=CupyResource(pool)) as inside, no_gc():
        outside.shared(xs[0]), inside.shared(xs[1])
        large, too_large, before = random(16 * MiB), random(24 * MiB), full_collections()
        with cupy.cuda.using_allocator(pool.malloc):
            with pytest.raises(MemoryError):
                memotable.upload(too_large)
            assert (len(outside), len(inside), full_collections()) == (1, 1, before)
            same(memotable.upload(large), large)
        assert (len(outside), len(inside)) == (1, 0)
