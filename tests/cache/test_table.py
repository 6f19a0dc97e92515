"""The MemoTable's methods, counters and errors."""

import dataclasses
import logging
import pickle

import numpy as np
import pytest
from support import KiB, MiB, host, pointer, random, run_python, same

import memotable
from memotable import FreedError, MemoTable


def calls(table):
    stats = table.stats()
    return stats.misses, stats.hits, stats.refreshes


def test_shared_hands_out_one_block_and_asarray_private_copies(table):
    x = random(64 * KiB)
    first, second, copy = table.shared(x), table.shared(x), table.asarray(x)
    assert pointer(first) == pointer(second) != pointer(copy)
    assert isinstance(copy, table.xp.ndarray)
    copy[...] = 0
    same(first, x)
    same(table.asarray(x), x)
    assert calls(table) == (1, 3, 0)


def test_counters_are_exact(table):
    x, y = random(4 * KiB), random(8 * KiB)
    kept = table.shared(x)
    table.shared(y)
    table.shared(y)
    y[0] = 0
    table.shared(y)
    assert table.stats().to_dict() == {
        "hits": 1,
        "misses": 2,
        "refreshes": 1,
        "evictions": 0,
        "entries": 2,
        "device_bytes": 12 * KiB,
        "idle_bytes": 8 * KiB,
        "peak_bytes": 12 * KiB,
        "bytes_uploaded": 20 * KiB,
        "bytes_downloaded": 0,
        "bytes_saved": 8 * KiB,
        "bytes_hashed": table.stats().bytes_hashed,
    }
    assert table.stats().bytes_hashed >= 28 * KiB
    del kept
    assert table.stats().idle_bytes == 12 * KiB
    with pytest.raises(dataclasses.FrozenInstanceError):
        table.stats().hits = 0


def test_each_dtype_and_order_gets_its_own_values(table):
    x = random(4 * KiB).reshape(32, 32)
    cast, turned = table.shared(x, dtype="float64"), table.asarray(x, None, "F")
    assert (cast.dtype, turned.flags.f_contiguous) == (np.float64, True)
    same(cast, x, "float64")
    same(turned, x)
    same(table.lookup(x), x)
    assert table.lookup(x, order="F") is not None
    assert len(table) == 2


def test_lookup_never_uploads(table):
    x = random(4 * KiB)
    assert table.lookup(x) is None
    d = table.shared(x)
    assert pointer(table.lookup(x)) == pointer(d)
    x[3] = 0
    assert table.lookup(x) is None
    assert x not in table
    assert table.stats().bytes_uploaded == x.nbytes
    same(table.shared(x, validate="trust"), x)  # it is known to be out of date


def test_discard_forgets_what_overlaps_and_nothing_else(table):
    x = random(4 * KiB)
    views = x[:100], x[50:200], x[500:]
    results = [table.shared(view) for view in views]
    table.discard(x[60:70])
    assert [view in table for view in views] == [False, False, True]
    for d, view in zip(results, views, strict=True):
        same(d, view)
    table.discard(np.ones(3))
    table.discard(x)
    assert len(table) == 0


def test_trust_needs_a_discard(backend):
    x = np.zeros(10)
    with MemoTable(validate="trust", backend=backend) as table:
        table.shared(x)
        x[0] = 1
        assert host(table.shared(x))[0] == 0
        table.discard(x)
        assert host(table.shared(x))[0] == 1
        assert table.stats().bytes_hashed == 0


def test_paranoid_catches_a_write_to_a_shared_array(table, backend):
    x, zeros = random(4 * KiB), np.zeros(8, np.uint8)
    d = table.shared(x, validate="paranoid")
    same(table.shared(x, validate="paranoid"), x)
    backend.driver.copy_to_device(pointer(d), zeros.ctypes.data, 8, 0)
    with pytest.raises(memotable.MemoTableError, match="someone wrote to it"):
        table.shared(x, validate="paranoid")
    same(table.shared(x), x)


def test_a_device_array_comes_back_itself(table):
    x = random(4 * KiB)
    d = table.asarray(x)
    assert table.asarray(d) is table.shared(d) is table.lookup(d) is d
    same(table.asarray(d, "float32"), x.astype("float32"))
    assert calls(table) == (1, 0, 0)
    with pytest.raises(TypeError, match="host array"):
        table.discard(d)


def test_clear_keeps_counters_and_results(table):
    x = random(4 * KiB)
    d = table.shared(x)
    table.clear()
    assert (len(table), table.stats().device_bytes, calls(table)) == (0, 0, (1, 0, 0))
    same(d, x)


def test_a_closed_table_refuses_requests(backend):
    x = random(4 * KiB)
    with MemoTable(backend=backend, name="weights") as table:
        d = table.shared(x)
        assert repr(table) == f"<MemoTable 'weights' on {backend.name}, 1 entries>"
    for use in (table.asarray, table.shared, table.lookup, table.buffer):
        with pytest.raises(FreedError, match="'weights' has been closed"):
            use(x)
    with pytest.raises(FreedError):
        table.insert(x, d)
    with pytest.raises(FreedError), table:
        pass
    table.close()
    assert (len(table), table.stats().misses) == (0, 1)
    same(d, x)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"limit": "lots"}, ValueError, "limit must be"),
        ({"limit": -1}, ValueError, "negative"),
        ({"limit": [1]}, TypeError, "limit must be"),
        ({"validate": "never"}, ValueError, "validate must be one of"),
        ({"resource": object()}, TypeError, "not a memory resource"),
        ({"backend": "opencl"}, ValueError, "backend must be"),
        ({"name": 3}, TypeError, "name must be"),
    ],
)
def test_bad_options(options, error, words):
    with pytest.raises(error, match=words):
        MemoTable(**options)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"order": "Z"}, ValueError, "order must be"),
        ({"validate": "never"}, ValueError, "validate must be"),
        ({"stream": "main"}, TypeError, "stream must be"),
        ({"stream": True}, TypeError, "stream must be"),
        ({"stream": -1}, ValueError, "not a stream handle"),
        ({"dtype": "U3"}, memotable.UnsupportedArrayError, "cannot hold"),
    ],
)
def test_bad_arguments_leave_no_entry(table, options, error, words):
    x = np.ones(4)
    for method in (table.asarray, table.shared, table.buffer):
        with pytest.raises(error, match=words):
            method(x, **options)
    assert table.stats() == memotable.Stats()


def test_bad_devices_and_pickling(table):
    with pytest.raises(ValueError, match="no device 99"):
        table.stats(99)
    with pytest.raises(TypeError, match="device's number"):
        table.reclaim(device="gpu")
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(table)


def test_the_trace_tells_an_entrys_life(table, caplog):
    x = np.ones(4)
    with caplog.at_level(logging.DEBUG, "memotable.gc"):
        table.shared(x)
        table.shared(x)
        x[0] = 2
        table.shared(x)
        del x
        assert len(table) == 0
    tags = [line.partition(":")[0] for line in caplog.messages if table.name in line]
    assert tags == ["insert", "hit", "refresh", "finalize"]


def test_the_module_level_functions_share_a_table_that_the_environment_sets_up():
    code = """
        import memotable, numpy as np
        x, table = np.ones(4), memotable.default_table()
        assert memotable.lookup(x) is None
        memotable.asarray(x), memotable.shared(x)
        assert memotable.lookup(x) is not None
        memotable.discard(x)
        print(table.limit, table.validate, table.stats().hits, len(table))
        table.close()
        assert memotable.shared(x).size == 4 and memotable.default_table() is not table
    """
    done = run_python(code, MEMOTABLE_LIMIT="1MiB", MEMOTABLE_VALIDATE="digest")
    assert (done.stdout, done.stderr) == (f"{MiB} digest 2 0\n", "")
