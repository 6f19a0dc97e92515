"""A pipeline's streams wait for each other wherever `fn` could tell."""

import contextlib

import numpy as np
from lifetimes import allocated, read_later
from support import KiB, eventually

from memotable import map_chunks
from memotable.concurrency.reaper import reaper
from memotable.copy.chunks.block_pool import BlockPool
from memotable.resources import PoolResource


def test_fns_work_follows_that_of_the_call_before(emulator):
    ran = []

    def fn(chunk):
        first = int(chunk[0])
        if first == 0:
            held.enter_context(emulator.hold(None))
        emulator.launch(None, lambda: ran.append(first))
        if first == 10:
            held.close()

    with contextlib.ExitStack() as held:
        map_chunks(fn, np.arange(20), chunk=10, backend=emulator)
    assert ran == [0, 10]


def test_an_upload_spares_a_dropped_chunk_that_later_work_still_reads(emulator):
    a, seen, carried, turns = np.arange(50), np.zeros(10, int), [], iter(range(5))

    def fn(chunk):
        turn = next(turns)
        if turn == 0:
            carried.append(chunk)
        elif turn == 1:
            held.enter_context(emulator.hold(None))
            read_later(emulator, emulator.framework.current_stream(), carried.pop(), seen)
        elif turn == 2:
            eventually(lambda: len(sent) == 4)  # The fourth chunk goes where the first one was.
            held.close()
        return 0

    sent, copy = [], emulator.driver.copy_to_device
    emulator.driver.copy_to_device = lambda dst, *rest: (copy(dst, *rest), sent.append(dst))
    with contextlib.ExitStack() as held:
        map_chunks(fn, a, chunk=10, collect=True, backend=emulator)
    assert sent[3] == sent[0]
    assert np.array_equal(seen, a[:10])


def test_a_dropped_pools_blocks_wait_for_all_its_streams(emulator):
    context, natives = emulator.current(), [emulator.create_stream() for _ in range(2)]
    streams = list(map(context.resolve, natives))
    pool = BlockPool(context, PoolResource(emulator), streams, streams[0])
    pool.lend(KiB)
    with emulator.hold(natives[1]):
        del pool
        reaper.drain()
        assert allocated(emulator) == KiB
    eventually(lambda: allocated(emulator) == 0)
