"""What a child Python goes through as it starts."""

import glob
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from support import ROOT


def child(code, python=sys.executable):
    return f"subprocess.run([{str(python)!r}, '-c', {code!r}], check=True)"


def stock(code, python=sys.executable, **options):
    return subprocess.run([python, "-c", code], capture_output=True, text=True, **options).stdout


def test_a_child_without_a_gpu_library_imports_next_to_nothing_more(run, site):
    ours = "_memotable", "_posixsubprocess", "atexit", "time"
    code = (
        f"import sys; print(sys.path, [m for m in sorted(sys.modules) if not m.startswith({ours})])"
    )
    result = run(child(code), **site[1])
    assert result.stdout == stock(code, env=os.environ | site[1])
    assert result.stderr.count("\n") == 1


@pytest.mark.parametrize("ending", ["", "import missing_module"])
def test_an_existing_sitecustomize_still_runs_once(run, site, ending):
    folder, path = site
    (folder / "sitecustomize.py").write_text(f"print('theirs')\n{ending}")
    code = "import sys, memotable; print(sys.modules.get('sitecustomize'))"
    result = run(child(code), PYTHONUNBUFFERED="1", **path)
    # The command's own Python and the main process have each run it before the child.
    assert result.stdout == "theirs\n" * 2 + stock(code, env=os.environ | path)
    assert result.stderr.count("No module named 'missing_module'") == 3 * bool(ending)


def test_a_library_joins_the_run_when_it_is_imported_and_not_when_it_is_looked_for(run, site):
    folder, path = site
    look = "print('memotable' in sys.modules)"
    (folder / "jax.py").write_text(f"import sys, torch\n{look}")
    (folder / "torch.py").write_text("")
    (folder / "cupy.py").write_text("raise ImportError")
    code = f"""if True:
        import contextlib, importlib.util, sys
        print(importlib.util.find_spec('jax').loader.get_source('jax')[:6])
        with contextlib.suppress(ImportError):
            import cupy
        {look}
        import jax
        {look}
        print(type(jax.__loader__).__name__, jax.__spec__.loader is jax.__loader__)
    """
    result = run(child(code), **path)
    assert result.stdout == "import\nFalse\nFalse\nTrue\nSourceFileLoader True\n"


def test_numba_on_the_cpu_does_not_count(run):
    pytest.importorskip("numba_cuda")
    look = "print('memotable' in sys.modules)"
    assert run(child(f"import sys, numba; {look}; import numba.cuda; {look}")).stdout == (
        "False\nTrue\n"
    )


@pytest.mark.parametrize("missing", ["memotable", "numpy"])
def test_a_python_that_lacks_a_package_runs_unharmed_and_is_named(run, site, tmp_path, missing):
    folder, path = site
    venv.create(tmp_path / "bare")
    python = tmp_path / "bare" / "bin" / "python"
    (folder / "torch.py").write_text("answer = 42")
    hide = f"os.environ['PYTHONPATH'] = os.environ['PYTHONPATH'].removesuffix(':{ROOT}')"
    start = child("import torch; print(torch.answer)", python)
    result = run(hide * (missing == "memotable"), start, start, **path)
    assert result.stdout == "42\n42\n"
    assert result.stderr.splitlines()[1:] == [
        f"memotable: left 2 child processes alone: {python}: No module named '{missing}'"
    ]


STARTS = {
    "inherited": "subprocess.run(command)",
    "given": "subprocess.run(command, env=dict(os.environ))",
    "given as bytes": "subprocess.run(command, env=dict(os.environb))",
    "posix_spawn": "os.waitpid(os.posix_spawn(command[0], command, os.environ), 0)",
    "execve": "os.spawnve(os.P_WAIT, command[0], command, os.environ)",
    "shell": "import shlex; os.system(shlex.join(command))",
}
CHANGES = {
    "setdefault": "os.environ.setdefault('PYTHONPATH', 'src')",
    "replaced": "os.environ['PYTHONPATH'] = 'src'",
    "removed": "os.environ.pop('PYTHONPATH', None)",
    "untouched": "",
}


@pytest.mark.parametrize("given", [None, "", "lib"])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_pythonpath_is_the_programs_own_and_workers_are_still_hooked(tmp_path, change, given):
    """Each worker prints what it sees, and then says on stderr whether it belongs to the run."""
    worker = (
        "import os, sys; print(os.environ.get('PYTHONPATH'), sys.path);"
        "print('_memotable_startup' in sys.modules, file=sys.stderr)"
    )
    lines = "import os, subprocess, sys", f"command = [sys.executable, '-c', {worker!r}]", change
    (tmp_path / "s.py").write_text("\n".join([*lines, "exec(command[2])", *STARTS.values()]))
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables |= {"PYTHONUNBUFFERED": "1"} | ({} if given is None else {"PYTHONPATH": given})
    options = {"cwd": ROOT, "env": variables, "capture_output": True, "text": True}
    expected, ours = (
        subprocess.run([sys.executable, *lead, tmp_path / "s.py"], check=True, **options)
        for lead in ([], ["-m", "memotable", "run"])
    )
    assert ours.stdout == expected.stdout
    assert ours.stderr.splitlines()[:-1] == ["True"] * (1 + len(STARTS))


def test_a_child_with_a_clean_environment_gets_nothing_of_ours(run):
    assert run("subprocess.run(['/usr/bin/env'], env={'A': 'b'})").stdout == "A=b\n"


def test_another_version_of_memotable_stays_out(run):
    change = (
        "os.environ['MEMOTABLE_RUN'] = os.environ['MEMOTABLE_RUN'].replace('n\": \"', 'n\": \"9')"
    )
    result = run(change, child("import memotable"))
    assert "left 1 child process alone" in result.stderr
    assert ", not 9" in result.stderr


def other_pythons():
    found = glob.glob(str(Path.home() / ".pyenv/versions/*/bin/python"))
    return sorted(filter(None, {*found, shutil.which("python3", path=os.defpath)}))


def test_any_python_on_this_machine_starts_as_it_would_have(run, site):
    folder, path = site
    (folder / "torch.py").write_text("")
    code = "import sys, torch; print(sys.path); print(sys.modules.get('sitecustomize'))"
    result = run(*(child(code, python) for python in other_pythons()), **path)
    expected = [stock(code, python, env=os.environ | path) for python in other_pythons()]
    assert result.stdout == "".join(expected)
    assert [line for line in result.stderr.splitlines() if not line.startswith("memotable: ")] == []
