"""Scripts over all that the model can do, with each backend call failing in turn."""

import itertools
import re
import warnings

import numpy as np
import pytest
from lifetimes import allocated, no_daemon, no_gc
from signals import sweep
from support import KiB, MiB, random, same
from table_model import STEPS, Faults, Model

import memotable
from memotable.resources import DriverResource

SCRIPT = [
    ("request", "shared", 0, "whole", "default", True),
    ("request", "asarray", 0, "whole", "first", True),
    ("write", 0, 5),
    ("request", "shared", 0, "whole", "second", False),
    ("write", 0, 6),
    ("request", "buffer", 0, "whole", "handle", True),
    ("drop_result", 2, False),
    ("request", "shared", 3, "reversed", "handle", False),
    ("request", "lookup", 3, "reversed", "per-thread", False),
    ("request_and_spoil", "shared", 3, "half", "first", 9),
    ("drop_result", 2, False),
    ("insert", 1, True),
    ("spoil", 2, 5),
    ("drop_result", 2, False),
    ("request", "asarray", 1, "whole", "second", False),
    ("request", "asarray", 2, "whole", "default", False, (2, 6)),
    ("request", "shared", 2, "flipped", "first", False, (4, 9)),
    ("slow_refresh", 2, "second", (0, 16)),
    ("set_limit", 0.9),
    ("slow_reader", 2, "first", "second"),
    ("drop_result", 0, True),
    ("replace_host", 3, True),
    ("collect",),
    ("move", "own context"),
    ("request", "shared", 2, "transposed", "first", False),
    ("request", "shared", 1, "half", "default", False),
    ("discard", 1),
    ("destroy", "own context"),
    ("move", "device 0"),
    ("reclaim", True),
]
GIVING_WAY_SCRIPT = [
    ("request", "asarray", 0, "half", "default", False),
    ("request", "asarray", 0, "flipped", "handle", False),
    ("lose_and_request", "asarray", 1, "whole", "first", False),
    ("request", "shared", 1, "whole", "default", False),
    ("slow_copy", 2, "first", "second"),
    ("squeeze",),
    ("request", "asarray", 3, "whole", "default", False),
    ("crowd",),
]
SCRIPTS = {"default": SCRIPT, "gives way": GIVING_WAY_SCRIPT}


def run_script(resource, error, fail_at):
    """The model, the bytes that were never freed, and the bytes that warnings own up to."""
    # Between scripts the daemon must run, or its postponed tasks would keep every emulator alive.
    with warnings.catch_warnings(record=True) as seen, no_daemon():
        warnings.simplefilter("always")
        model = Model(resource)
        model.faults.error, model.faults.fail_at = error, fail_at
        for name, *arguments in SCRIPTS[resource]:
            getattr(model, name)(*arguments)
            if model.faults.failed or fail_at is None:
                model.check()
        leaked = model.finish()
    admitted = re.findall(r"leaked (\d+) device", " ".join(str(w.message) for w in seen))
    return model, leaked, sum(map(int, admitted))


@pytest.mark.parametrize("resource", SCRIPTS)
def test_the_scripts_take_every_step_and_leak_nothing(resource):
    assert {name for name, *_ in SCRIPT + GIVING_WAY_SCRIPT} == set(STEPS)
    with no_gc():
        model, leaked, admitted = run_script(resource, None, None)
    assert (leaked, admitted) == (0, 0)
    assert model.faults.calls > 200


def calls_to_fail(resource):
    """The numbers of a sample of the script's calls, with the first and the last of each kind."""
    model, *_ = run_script(resource, None, fail_at=0)  # No call has that number.
    names = dict(enumerate(model.faults.history, 1))
    last = {name: number for number, name in names.items()}
    first = {name: number for number, name in reversed(names.items())}
    sample = itertools.takewhile(names.__contains__, sweep(1, first=10, stride=13))
    return sorted({*sample, *first.values(), *last.values()})


@pytest.mark.parametrize("error", [memotable.BackendError, KeyboardInterrupt])
@pytest.mark.parametrize("resource", SCRIPTS)
def test_any_call_may_fail(resource, error):
    """Values stay right, nothing is freed twice or early, and only a failed free leaks, aloud."""
    failed = set()
    with no_gc():
        for number in calls_to_fail(resource):
            model, leaked, admitted = run_script(resource, error, number)
            failed.add(model.faults.failed)
            assert leaked <= admitted, (number, model.faults.failed)
    own = {"malloc", "free"} if resource == "default" else {"listing", "wait_event"}
    assert {"pool_malloc", "pool_free", "record", "copy_to_device", *own} <= failed


@pytest.mark.parametrize("error", [memotable.BackendError, MemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("how", ["asarray", "shared"])
@pytest.mark.parametrize("refresh", [False, True])
def test_a_failed_upload_leaves_nothing_even_while_its_error_is_kept(emulator, error, how, refresh):
    faults = Faults(emulator.driver)
    x, kept = random(1536 * KiB), []
    with memotable.MemoTable(backend=emulator) as table, no_gc(), no_daemon():
        for number in itertools.count(1):
            older = table.shared(x) if refresh else None
            x[100_000] += 1
            faults.calls, faults.fail_at, faults.error, faults.failed = 0, number, error, None
            try:
                with faults.armed():
                    same(getattr(table, how)(x), x)
            except error as failure:
                kept.append(failure)
                assert refresh or len(table) == 0
            assert not refresh or older[100_000] == x[100_000] - 1
            del older
            same(table.shared(x), x)
            table.clear()
            assert allocated(emulator) == 0, faults.failed
            if not faults.failed:
                break
    assert len(kept) > 5


def test_a_failed_free_warns_and_never_raises(emulator, monkeypatch):
    def refuse(ptr):
        raise memotable.BackendError("the driver says no")

    table = memotable.MemoTable(backend=emulator, resource=DriverResource(emulator))
    x = random(MiB)
    table.shared(x)
    monkeypatch.setattr(emulator.driver, "free", refuse)
    with pytest.warns(RuntimeWarning, match=f"leaked {MiB} device bytes.*the driver says no"):
        table.clear()
    monkeypatch.undo()
    same(table.shared(x), x)
    table.close()
    assert allocated(emulator) == MiB


def test_a_failed_free_is_logged_where_warnings_are_errors(emulator, monkeypatch, caplog):
    with memotable.MemoTable(backend=emulator) as table:
        table.shared(x := np.ones(10))
        monkeypatch.setattr(emulator.driver, "pool_free", None)
        table.discard(x)
    assert "leaked 80 device bytes" in caplog.text


def test_an_interrupted_drop_is_completed(emulator, monkeypatch):
    def interrupt(entry):
        monkeypatch.undo()
        raise KeyboardInterrupt

    with memotable.MemoTable(backend=emulator) as table:
        table.shared(x := np.ones(10))
        monkeypatch.setattr(table._store, "_unlist", interrupt)
        with pytest.raises(KeyboardInterrupt):
            table.discard(x)
        assert (len(table), allocated(emulator)) == (0, 0)
        same(table.shared(x), x)
