import weakref

import numpy as np
import pytest
from lifetimes import allocated
from support import KiB, MiB, pointer, random, same

import memotable
from memotable import ForeignPointerError


@pytest.mark.parametrize("nbytes", [4 * KiB, 5 * MiB])
def test_an_inserted_array_is_a_hit_and_is_never_written(table, nbytes):
    x = random(nbytes)
    old, d = x.copy(), memotable.upload(x)
    table.insert(x, d)
    assert pointer(table.shared(x)) == pointer(d)
    assert (table.stats().hits, table.stats().bytes_uploaded) == (1, 0)
    x[500] = 0
    same(table.shared(x), x)
    same(d, old)


def test_the_table_keeps_an_inserted_array_as_long_as_it_needs_it(table):
    x = random(4 * KiB)
    d = memotable.upload(x)
    table.insert(x, d)
    alive, lent = weakref.ref(d), table.shared(x)
    del d
    table.discard(x)
    table.reclaim()
    assert alive() is not None
    same(lent, x)
    del lent
    table.reclaim()
    assert alive() is None


def test_insert_replaces_an_entry(table):
    x = random(4 * KiB)
    first, d = table.shared(x), memotable.upload(x)
    table.insert(x, d)
    assert pointer(table.shared(x)) == pointer(d) != pointer(first)
    assert (len(table), table.stats().device_bytes) == (1, x.nbytes)


def test_other_streams_wait_for_the_work_that_fills_an_inserted_array(emulator):
    x, (filler, reader) = random(4 * KiB), (emulator.create_stream(), emulator.create_stream())
    with memotable.MemoTable(backend=emulator) as table:
        with emulator.hold(filler):
            table.insert(x, memotable.upload(x, stream=filler), stream=filler)
            copy = table.asarray(x, stream=reader, validate="trust")
            assert not reader.done
        same(copy, x)


def test_a_pointer_passes_to_the_table(table, backend):
    x = random(4 * KiB)
    backend.driver.context_id()
    ptr = backend.driver.malloc(x.nbytes)
    backend.driver.copy_to_device(ptr, x.ctypes.data, x.nbytes, 0)
    table.insert(x, ptr)
    assert pointer(table.shared(x)) == ptr
    same(table.shared(x), x)
    with pytest.raises(ForeignPointerError, match="already"):
        table.insert(x.copy(), np.uint64(ptr))
    table.discard(x)
    table.reclaim()
    assert backend.driver.allocation_size(ptr) is None


def test_a_refused_pointer_stays_the_callers(emulator):
    emulator.driver.context_id()
    ptr, other = emulator.driver.malloc(1024), emulator.create_context()
    with memotable.MemoTable(backend=emulator, limit=512) as table:
        with pytest.raises(ValueError, match="has 1024 bytes"):
            table.insert(np.ones(1000), ptr)
        with pytest.raises(memotable.OutOfMemoryError, match="limit"):
            table.insert(np.ones(100), ptr)
        for stray in (0, -1, ptr + 8):
            with pytest.raises(ForeignPointerError):
                table.insert(np.ones(4), stray)
        with emulator.use_context(other), pytest.raises(ForeignPointerError, match="context"):
            table.insert(np.ones(4), ptr)
        assert len(table) == 0
    assert allocated(emulator) == 1024


def test_a_wrong_array_is_refused(table):
    x = np.ones((4, 4))
    for wrong, words in [
        (memotable.upload(np.ones((2, 8))), "shape"),
        (memotable.upload(np.ones((4, 4), "f4")), "dtype"),
        (memotable.upload(np.ones((4, 8)))[:, ::2], "contiguous"),
    ]:
        with pytest.raises(ValueError, match=words):
            table.insert(x, wrong)
    for wrong in ("gpu", None, True, 1.5):
        with pytest.raises(TypeError, match="device array"):
            table.insert(x, wrong)
    with pytest.raises(memotable.UnsupportedArrayError, match="first argument"):
        table.insert(memotable.upload(x), x)
    assert len(table) == 0


def test_an_array_that_was_downloaded_over_its_entry_can_be_inserted(table):
    table.shared(x := random(4 * KiB))
    d = memotable.upload(x + 1)
    table.insert(memotable.download(d, out=x), d)
    assert pointer(table.shared(x)) == pointer(d)
