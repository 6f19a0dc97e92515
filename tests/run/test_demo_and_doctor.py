"""`memotable demo` and `memotable doctor`."""

import re
from unittest.mock import ANY

import pytest
from support import run_python

from memotable import hook
from memotable.run.commands import main, measure
from memotable.run.commands.doctor import _hooks

WITHOUT_CUPY = """
    import sys
    sys.modules.update(dict.fromkeys(["cupy", "torch", "jax", "numba"]))
    from memotable.run.commands import main
    sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.parametrize("size", ["8MiB", "0"])
def test_the_demo_says_what_it_measured_and_where(backend, capsys, size):
    assert main(["demo", "--size", size]) == 0
    out = capsys.readouterr().out
    assert out.startswith(f"backend: {backend.name}")
    assert len(re.findall(r"a hit: .* 0 B\n", out)) == 2
    assert "reclaim()\n  device 0: freed" in out
    assert len(re.findall(r"asarray\(x\[.*\]\) .* 0 B\n", out)) == 2
    assert re.search(r"blames `history .*train\(\)` for .* in 64 arrays", out)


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
