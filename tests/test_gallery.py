"""The gallery's runner, on toy programs and a toy suite. No test here looks at a real time."""

import json
import os
import textwrap
import threading
from unittest.mock import Mock

import numpy as np
import pytest

from benchmarks.gallery import report, suites
from benchmarks.gallery.__main__ import main
from benchmarks.gallery.catalog import PROGRAMS, Program
from benchmarks.gallery.memory import PeakMemory
from benchmarks.gallery.plugin import Recorder
from benchmarks.gallery.processes import ROOT
from benchmarks.gallery.results import compare
from benchmarks.gallery.trials import Run, Settings, Trial, take_turns

TOY = """
import os, sys, threading
from benchmarks.gallery.programs.job import run

hooked = "MEMOTABLE_RUN" in os.environ
run(lambda job: {{"x": {}}})
"""


@pytest.fixture
def importable(tmp_path, monkeypatch):
    monkeypatch.setenv("MEMOTABLE_BACKEND", "emulated")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


@pytest.fixture
def toy(importable):
    def toy(name, result):
        (importable / f"{name}.py").write_text(TOY.format(result))
        return Program(name, ("numpy",))

    return toy


def test_the_runner_takes_turns_and_skips_what_is_missing(toy, tmp_path, capsys):
    programs = [toy("steady", "[1, 2]"), Program("absent", ("numpy", "no_such_library"))]
    path = tmp_path / "gallery.json"
    assert main(["--cpu", "--rounds", "2", "--json", str(path)], programs) == 0
    steady, absent = json.loads(path.read_text())["programs"]
    sides = [run["side"] for run in steady["runs"]]
    assert sides == ["warm-up", "hooked", "stock", "stock", "hooked"]
    assert steady["results"]["verdict"] == "identical"
    assert steady["profile"].endswith("No transfers were recorded.")
    assert absent["runs"] == []
    assert "skipped: no_such_library is not installed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("result", "said"),
    [
        ("[hooked]", "no result changes: MISSED by bad"),
        ("[1 / (not hooked)]", "FAILED: the hooked run exited with status 1"),
        ("[float('nan')]", "not finite"),
        ("sys.exit()", "the warm-up run wrote no results"),
    ],
)
def test_a_bad_program_fails_the_gallery(toy, capsys, result, said):
    assert main(["--cpu", "--rounds", "1"], [toy("bad", result)]) == 1
    assert said in capsys.readouterr().out


def test_time_limits_end_a_program_and_the_gallery(toy, tmp_path):
    stuck, late = Trial(toy("stuck", "threading.Event().wait()")), Trial(toy("late", "[1]"))
    list(take_turns([stuck], tmp_path, Settings(timeout=0.1)))
    assert stuck.failure.startswith("the warm-up run did not finish")
    list(take_turns([late], tmp_path, Settings(seconds=-1)))
    assert (late.skipped, late.runs) == ("the time ran out", [])


@pytest.mark.parametrize(
    ("stock", "hooked", "verdict"),
    [
        ([1.0, 1.0], 1.0, "identical"),
        ([1.0, 1.0], np.nextafter(1, 2), "CHANGED"),
        ([0.0, 0.0], -0.0, "CHANGED"),
        ([2**60, 2**60], 2**60 + 1, "CHANGED"),
        ([1.0, 1.0], np.float32(1), "CHANGED"),
        ([1.0, 1.001], 1.002, "as stock varies"),
        ([1.0, 1.001], 1.1, "CHANGED"),
        ([1.0, 1.001], np.nan, "CHANGED"),
    ],
)
def test_results_may_differ_only_as_stock_does(stock, hooked, verdict):
    runs = [{"x": np.array([value])} for value in (*stock, hooked)]
    assert compare(runs[:-1], runs[-1:]).verdict == verdict


def test_one_varying_array_excuses_no_other():
    runs = [{"noisy": np.array(n), "exact": np.array(e)} for n, e in [(1, 9), (2, 9), (2, 8)]]
    assert compare(runs[:2], runs[2:]).verdict == "CHANGED"


def test_losses_and_bad_estimates_are_named():
    def trial(name, hooked_seconds, estimate):
        times = {"warm-up": 100, "stock": 10, "hooked": hooked_seconds, "expert": 4.5}
        runs = [Run(side, seconds, seconds - 4, 1 << 30, {}) for side, seconds in times.items()]
        return Trial(Program(name, ("cupy",)), runs, profile=f"time saved: an estimated {estimate}")

    loser, winner = trial("loser", 11, "900.0 ms"), trial("winner", 5, "9.00 s")
    trials = [loser, winner, trial("boaster", 9, "2.10 s"), Trial(PROGRAMS[0], skipped="absent")]
    assert "0.909x" in report.row(loser)
    assert (
        " ".join(report.row(winner).split()[2:12])
        == "6.00 s 6.000x 12.000x 10.00 s 2.000x 5.00 s 9.00"
    )
    assert list(report.targets(trials)) == [
        "no result changes: unknown, with 1 not measured",
        "none runs below 0.97 of stock: MISSED by loser",
        "the estimates are within a factor of two: MISSED by boaster",
    ]
    assert next(report.explanations(trials)).startswith("loser, at 0.909x:\ntime saved")


def test_peak_memory_is_the_largest_rise_on_one_device():
    readings, finished = [[500, 10], [520, 90], [510, 20]], threading.Event()

    def gauge():
        if len(readings) > 1:
            return readings.pop(0)
        finished.set()
        return readings[0]

    with PeakMemory(gauge) as peak:
        assert finished.wait(60)
    assert peak.nbytes == 80


def test_every_program_is_listed_and_none_knows_of_memotable():
    files = {path.stem: path.read_text() for path in ROOT.glob("benchmarks/gallery/programs/*.py")}
    assert files.keys() - {"__init__", "data", "encoder", "job", "llama"} == {
        program.name for program in PROGRAMS
    }
    assert [name for name, text in files.items() if "memotable" in text] == []


def test_a_slice_reports_the_tests_that_differ(importable, capsys):
    tests = """
        from memotable.hook import rules

        def test_always(): pass
        def test_never(): assert False
        def test_thresholds(): assert rules.MIN_BYTES > 64
    """
    (package := importable / "toy_library").mkdir()
    (package / "__init__.py").touch()
    (package / "test_toy.py").write_text(textwrap.dedent(tests))
    assert suites.main([], {"toy": suites.Slice("numpy", "toy_library", ["test_toy.py"])}) == 1
    assert capsys.readouterr().out.splitlines()[1:] == [
        "  2 of 3 passed without the hook, and 1 of 3 with it",
        "  the hook saw 0 copies, and took 0 uploads (0 hits) and 0 downloads",
        "  test_toy.py::test_thresholds: passed without the hook, and failed with it",
        "  the hook took no copy, so this proves nothing",
    ]


def test_counting_a_copy_passes_on_all_its_arguments():
    copy = Mock()
    Recorder(None).counting("downloads", copy)(1, new=True)
    copy.assert_called_once_with(1, new=True)


def test_a_slice_passes_only_if_both_runs_end():
    stock = suites.Outcomes({"a": "passed", "b": "failed"})
    hooked = suites.Outcomes({"a": "passed", "b": "failed"}, copies={"uploads": 1})
    assert suites.problems(stock, hooked) == []
    hooked.failure = "exited with status -11"
    assert suites.problems(stock, hooked) == ["the hooked run exited with status -11"]
