"""Passing one kind of object where another is expected, and reclaiming after the table has gone."""

import numpy as np
import pytest

import memotable
from memotable.testing import EmulatedBackend


def test_a_buffer_is_already_on_the_device(table):
    x = np.arange(10.0)
    with table.buffer(x) as buffer:
        d = table.asarray(buffer)
        assert (memotable.download(d) == x).all()
        assert table.stats().bytes_uploaded == x.nbytes


def test_converting_a_freed_buffer_raises(table):
    x = np.arange(10.0)
    buffer = table.buffer(x)
    buffer.free()
    for convert in (np.asarray, table.asarray):
        with pytest.raises(memotable.FreedError):
            convert(buffer)


def test_a_host_array_is_not_its_own_entry(table):
    x = np.arange(10.0)
    with pytest.raises(TypeError, match="must be a device array"):
        table.insert(x, x)
    assert len(table) == 0


def test_reclaim_gives_back_what_a_closed_table_left():
    backend, x = EmulatedBackend(memory="64MiB"), np.ones(1 << 17)
    with memotable.MemoTable(backend=backend) as table:
        table.shared(x)
    memotable.reclaim()
    assert backend.mem_info() == (64 << 20, 64 << 20)
    assert backend.errors == []
