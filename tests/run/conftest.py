import os
import textwrap

import pytest
from support import ROOT, start_python

PRELUDE = """
import multiprocessing, os, signal, subprocess, sys, warnings
warnings.simplefilter("ignore", DeprecationWarning)  # of a fork beside threads
MiB = 1 << 20
"""


@pytest.fixture
def site(tmp_path):
    """A folder on the program's PYTHONPATH, and the variable that puts it there."""
    (tmp_path / "site").mkdir()
    return tmp_path / "site", {"PYTHONPATH": f"{tmp_path / 'site'}{os.pathsep}{ROOT}"}


@pytest.fixture
def run(tmp_path):
    """Runs a script under `memotable run`. It must succeed."""

    def run(*parts, options="", **environment):
        (tmp_path / "s.py").write_text("\n".join([PRELUDE, *map(textwrap.dedent, parts)]))
        arguments = "-m", "memotable", "run", *options.split(), "s.py"
        result = start_python(*arguments, cwd=tmp_path, **environment)
        assert result.returncode == 0, result.stderr
        return result

    return run
