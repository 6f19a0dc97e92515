"""`memotable demo` and `memotable doctor`."""

import re
from unittest.mock import ANY

import pytest
from support import run_python

from memotable import MemoTableError, hook
from memotable.run.commands import demo, demo_programs, main, measure
from memotable.run.commands.doctor import _hooks

WITHOUT_CUPY = """
    import sys
    sys.modules.update(dict.fromkeys(["cupy", "torch", "jax", "numba"]))
    import memotable.run.commands.run
    from memotable.run.commands import main
    sys.modules["memotable.run.commands.run"]._DEVICE_FILES = []  # As on a machine with no GPU.
    sys.exit(main(sys.argv[1:]))
"""
# With this in a library's place, the demo's programs run on the host.
ON_HOST = demo_programs.Library("numpy", "numpy.array(x)", "pass", "d.copy()", limit="")


@pytest.mark.parametrize("size", ["8MiB", "0"])
def test_the_demo_says_what_it_measured_and_where(backend, capsys, size):
    assert main(["demo", "--size", size]) == 0
    out = capsys.readouterr().out
    assert out.startswith(f"backend: {backend.name}")
    assert len(re.findall(r"a hit: .* 0 B\n", out)) == 2
    assert "reclaim()\n  device 0: freed" in out
    assert len(re.findall(r"asarray\(x\[.*\]\) .* 0 B\n", out)) == 2
    assert re.search(r"blames `history .*train\(\)` for .* in 64 arrays", out)
    _, copies, failure, table = re.split(r"\n\d\. .*\n-+\n", out)
    assert len(re.findall(r"upload +[\d.]+ ms", copies)) == (0 if backend.name == "emulated" else 8)
    assert ("no CUDA driver to hook" in copies) == (backend.name == "emulated")
    assert_only_our_run_explains(failure)
    assert table.endswith("was equal.\n")


def assert_only_our_run_explains(out):
    _, stock, ours = out.split("\n$ ")
    assert "OutOfMemoryError" in stock
    assert "cause:" not in stock
    assert re.search(r"cause: +a growing holder. __main__.history has \d+ items", ours), ours


@pytest.mark.cuda
@pytest.mark.parametrize("library", demo_programs.LIBRARIES, ids=lambda library: library.name)
def test_the_demos_programs_run_with_each_library(capsys, library):
    pytest.importorskip(library.name)
    demo_programs.show_copies(library, 16 << 20)
    assert len(re.findall(r"upload +[\d.]+ ms", capsys.readouterr().out)) == 8
    demo_programs.show_out_of_memory(library)
    assert_only_our_run_explains(capsys.readouterr().out)


def test_the_demo_times_one_program_stock_and_under_run(capsys):
    demo_programs.show_copies(ON_HOST, 4000)
    program, stock, ours = capsys.readouterr().out.split("\n$ ")
    assert "random(1_000, np.float32)" in program
    assert [len(re.findall(r"upload +[\d.]+ ms", each)) for each in (stock, ours)] == [4, 4]
    assert ["\n  memotable: " in each for each in (stock, ours)] == [False, True]


def test_the_demo_fails_if_its_program_gets_a_wrong_value():
    with pytest.raises(MemoTableError, match="AssertionError"):
        demo_programs.show_copies(ON_HOST._replace(download="d + 1"), 4000)


def test_the_demo_fails_if_its_program_dies_of_something_else():
    with pytest.raises(MemoTableError, match="ZeroDivisionError"):
        demo_programs.show_out_of_memory(ON_HOST._replace(limit="1 / 0"))


def test_the_demo_passes_over_a_library_that_cannot_upload(monkeypatch):
    missing, broken = ON_HOST._replace(name="not_installed"), ON_HOST._replace(upload="1 / 0")
    monkeypatch.setattr(demo_programs, "LIBRARIES", (missing, broken, ON_HOST))
    assert demo_programs.working_library() is ON_HOST


@pytest.mark.cuda
def test_without_cupy_the_demo_says_that_its_table_is_emulated(capsys, monkeypatch):
    monkeypatch.setattr(demo, "is_installed", lambda name: False)
    monkeypatch.setattr(demo_programs, "LIBRARIES", ())
    assert main(["demo", "--size", "1MiB"]) == 0
    out = capsys.readouterr().out
    assert "This needs CuPy or PyTorch" in out
    assert "this part is emulated" in out


def test_the_demo_fails_on_a_wrong_value(capsys, monkeypatch):
    right = measure.to_host
    monkeypatch.setattr(measure, "to_host", lambda d: right(d) + 1)
    assert main(["demo", "--size", "1MiB"]) == 1
    assert "differs from the host's" in capsys.readouterr().err


def test_the_demo_falls_back_and_says_so():
    result = run_python(WITHOUT_CUPY, "demo", "--size", "1MiB", MEMOTABLE_BACKEND="")
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.startswith("Falling back to the emulated backend, because CUDA cannot")


@pytest.mark.parametrize(("arguments", "chosen"), [("demo", "cuda"), ("run -m this", "")])
def test_nothing_else_falls_back(arguments, chosen):
    result = run_python(WITHOUT_CUPY, *arguments.split(), MEMOTABLE_BACKEND=chosen)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert "MEMOTABLE_BACKEND=emulated" in result.stderr


def test_the_doctor_measures_the_backend_and_explains_a_missing_watch(backend, capsys, no_watch):
    assert main(["doctor"]) == 0
    out = capsys.readouterr().out
    for line in (
        r"numpy +2\.",
        r"Libraries\n  CUDA driver .*\n(   .*\n)*  cupy +(not )?installed",
        rf"backend +{backend.name}",
        r"device 0 .* free of",
        r"write watch +unavailable: turned off for this test",
        r"detector +digests alone; for faster hits, \w+",
        r"upload, pageable +[\d.]+ GB/s",
        r"upload, pinned +[\d.]+ GB/s",
        r"hit, digests only +[\d.]+ [um]s",
    ):
        assert re.search(line, out), out


def test_the_doctor_says_of_each_library_whether_it_is_hooked_and_why_not(monkeypatch):
    monkeypatch.setitem(_hooks.__globals__, "is_installed", lambda name: name != "cupy")
    monkeypatch.setattr(hook, "why_left_alone", {"jax": "its seam is unknown"}.get)
    monkeypatch.setattr(hook, "why_process_left_alone", lambda: None)
    monkeypatch.setenv("MEMOTABLE_LIBRARIES", "cupy,torch,jax")
    assert dict(_hooks(None)) == {
        "CUDA driver": ANY,
        "cupy": "not installed",
        "torch": "installed and hooked",
        "jax": "installed, but left alone: its seam is unknown",
        "numba": "installed, but left alone: it is not in MEMOTABLE_LIBRARIES",
        "safetensors": "installed, but left alone: it is not in MEMOTABLE_LIBRARIES",
    }
    assert dict(_hooks("no GPU"))["torch"] == "installed, but left alone: no GPU"
    monkeypatch.setenv("MEMOTABLE_LIBRARIES", "tensorflow")
    assert "tensorflow" in dict(_hooks(None))["none is hooked"]


def test_the_doctor_names_the_remedy_for_a_missing_backend():
    result = run_python(WITHOUT_CUPY, "doctor", MEMOTABLE_BACKEND="")
    assert (result.returncode, result.stderr) == (0, "")
    assert "memotable[cuda13]" in result.stdout
    assert "GB/s" not in result.stdout
