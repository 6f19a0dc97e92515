"""The trace on the memotable.gc logger."""

import itertools
import logging

import pytest
from support import KiB, random, run_python

import memotable
from memotable import tracing
from memotable.concurrency.reaper import reaper

_numbers = itertools.count()


@pytest.fixture
def name():
    return f"traced {next(_numbers)}"


@pytest.fixture
def lines(caplog, name):
    """Gives the lines about this test's table since it was last called."""
    caplog.set_level(logging.DEBUG, logger="memotable.gc")

    def take():
        reaper.drain()
        found = [line for line in caplog.messages if f": {name}: " in line]
        caplog.clear()
        return found

    return take


def test_each_step_of_an_entrys_life_is_one_line(backend, name, lines):
    table = memotable.MemoTable(backend=backend, name=name, limit=4 * KiB)
    x, y = random(4 * KiB), random(4 * KiB)
    what = f"{name}: (1024,) int32 at {x.ctypes.data:#x}, 4096 bytes"
    table.shared(x)
    table.shared(x)
    x[0] += 1
    table.shared(x)
    insert, hit, refresh = lines()
    assert insert.startswith(f"insert: {what}, 4096 sent")
    assert hit == f"hit: {what}"
    assert refresh.startswith(f"refresh: {what}")
    table.shared(y)
    evict, insert = lines()
    assert evict.startswith(f"evict: {what}")
    del y
    (line,) = lines()
    assert line.startswith("finalize: ")
    assert line.endswith("live table, live context")


def test_a_collected_table_is_called_dead(backend, name, lines):
    table, x = memotable.MemoTable(backend=backend, name=name), random(KiB)
    table.shared(x)
    del table
    _, line = lines()
    assert line.startswith("finalize: ")
    assert line.endswith("dead table, live context")


@pytest.mark.parametrize("first_to_go", ["context", "array"])
def test_a_destroyed_context_is_called_dead(emulator, name, lines, first_to_go):
    table, x = memotable.MemoTable(backend=emulator, name=name), random(KiB)
    with emulator.use_context(emulator.create_context()) as context:
        table.shared(x)
    emulator.destroy_context(context)
    if first_to_go == "array":
        del x
        reaper.drain()
    assert len(table) == 0
    _, line = lines()
    assert line.startswith("finalize: ")
    assert line.endswith("live table, dead context")


def test_a_reclaim_is_traced_with_its_result(table, lines, caplog):
    result = table.reclaim()
    assert f"reclaim: {result}" in caplog.messages


def test_a_hit_builds_no_line_when_the_trace_is_off(table, caplog, monkeypatch):
    caplog.set_level(logging.INFO, logger="memotable.gc")
    x = random(KiB)
    table.shared(x)
    reaper.drain()
    calls = []
    monkeypatch.setattr(tracing, "log", lambda *line: calls.append(line))
    table.shared(x)
    assert (calls, table.stats().hits) == ([], 1)


@pytest.mark.parametrize("setting", ["1", "0"])
def test_the_variable_prints_it(setting):
    code = """
        import logging, memotable, numpy
        logging.basicConfig()
        x = numpy.ones(8)
        memotable.shared(x), memotable.shared(x)
        del x
        memotable.reclaim()
    """
    result = run_python(code, MEMOTABLE_TRACE=setting)
    assert (result.returncode, result.stdout) == (0, "")
    lines = [line for line in result.stderr.splitlines() if "memotable.gc" in line]
    tags = [line.partition("] ")[2].partition(":")[0] for line in lines]
    assert tags == (["insert", "hit", "finalize", "free", "reclaim"] if setting == "1" else [])
