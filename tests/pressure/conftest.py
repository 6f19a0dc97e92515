import shutil
import subprocess
import textwrap

import pytest
from fake_driver import fake_driver_directory, fake_driver_environment
from support import start_python

PRELUDE = """
import gc, os, sys, threading, time
import memotable
from fake_driver import CudaError, cu, fake
from toy_pools import MiB, ToyPool

context = cu.start()
full_collections = []
gc.callbacks.append(
    lambda phase, info: phase == "stop" and info["generation"] == 2 and full_collections.append(1)
)
gc.set_threshold(10**9)  # The collector is on, but never starts by itself.

def make_garbage(pool, steps, mebibytes=32):
    for _ in range(steps):
        state = {"array": pool(mebibytes)}
        state["self"] = state
"""

LIBRARY = """
#include <stddef.h>
int cuMemAlloc_v2(unsigned long long *, size_t), cuMemFree_v2(unsigned long long);
unsigned long long take(size_t nbytes, void (*callback)(void)) {
    unsigned long long start = 0;
    cuMemAlloc_v2(&start, nbytes);
    if (callback) callback();
    return start;
}
"""


@pytest.fixture
def run(tmp_path):
    """Runs a script under `memotable run`, on a fake device of 1 GiB."""

    def run(code, status=0, prelude=PRELUDE, hooked=True, **environment):
        (tmp_path / "s.py").write_text(prelude + textwrap.dedent(code))
        # `run` asks for a device file before it starts, and the fake driver has none.
        start = "import memotable.run.commands as c, memotable.run.commands.run, sys\n"
        start += "sys.modules[c.__name__ + '.run']._DEVICE_FILES = ['/dev/null']\n"
        (tmp_path / "start.py").write_text(start + "sys.exit(c.main(['run', 's.py']))")
        arguments = ["start.py" if hooked else "s.py"]
        result = start_python(*arguments, cwd=tmp_path, **fake_driver_environment(**environment))
        assert result.returncode == status, result.stdout + result.stderr
        assert "fake CUDA misuse" not in result.stderr, result.stderr
        return result

    return run


@pytest.fixture
def build_library(tmp_path):
    """A shared library of that name, whose `take(nbytes, callback)` allocates from the driver."""

    def build(name):
        (source := tmp_path / "library.c").write_text(LIBRARY)
        driver = fake_driver_directory() / "libcuda.so.1"
        command = [shutil.which("cc"), "-shared", "-fPIC", source, driver, "-o", tmp_path / name]
        subprocess.run(command, check=True)
        return str(tmp_path / name)

    return build
