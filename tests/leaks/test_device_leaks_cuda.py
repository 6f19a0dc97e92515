"""`pytest --device-leaks` with each library, on a real device."""

import pytest
from inner_pytest import Run

pytestmark = pytest.mark.cuda

# Each defines `new(mib)`, and `work()`, whose first call makes the library's workspaces and caches.
LIBRARIES = {
    "torch": """
import torch

def new(mib):
    return torch.zeros(mib << 20, dtype=torch.uint8, device="cuda")

def work():
    x = torch.ones(1024, 1024, device="cuda")
    torch.nn.Linear(1024, 1024, device="cuda")(x @ x).sum().backward()
    torch.nn.Conv2d(1, 4, 3, device="cuda")(x[None, None]).sum().backward()
    torch.fft.fft2(x)
    torch.cuda.synchronize()
""",
    "cupy": """
import cupy

def new(mib):
    return cupy.empty(mib << 20, "u1")

def work():
    x = cupy.ones((1024, 1024), "f4")
    (x @ x).sum().item()
    cupy.fft.fft(cupy.ones(1_000_003, "c8"))  # A prime length needs a large work area.
    cupy.cuda.Device().synchronize()
""",
    "jax": """
import jax
import numpy as np

def new(mib):
    return jax.numpy.zeros(mib << 20, "u1").block_until_ready()

constant = np.ones((1024, 1024), "f4")

@jax.jit
def step(x):
    return x @ constant + jax.numpy.asarray(constant)

def work():
    jax.numpy.fft.fft2(step(jax.numpy.ones((1024, 1024)))).block_until_ready()
""",
}
CASES = """
import pytest

kept = []

def test_workspaces():
    work()

def test_idle_pool():
    new(64)

def test_garbage():
    cycle = [new(16)]
    cycle.append(cycle)

def test_leak():
    kept.append(new(8))

def test_failed():
    x = new(32)
    raise RuntimeError("its own failure")

def test_leak_after_failure():
    kept.append(new(4))

@pytest.fixture(scope="module")
def weights():
    return new(16)

@pytest.fixture
def batch():
    return new(16)

def test_fixtures(weights, batch):
    work()

def test_leak_as_the_module_ends(weights):
    kept.append(new(2))
"""


def needs(library):
    module = pytest.importorskip(library)
    if library == "torch" and not module.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    if library == "jax" and module.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA")


@pytest.mark.parametrize("library", LIBRARIES)
def test_leaks_fail_and_workspaces_do_not(tmp_path, library):
    needs(library)
    run = Run(tmp_path, {"test_a.py": LIBRARIES[library] + CASES}, "--device-leaks", "-Wdefault")
    assert run.leaks() == {
        "leak": ["8.0 MiB is held by test_a.kept"],
        "leak_after_failure": ["4.0 MiB is held by test_a.kept"],
        "leak_as_the_module_ends": ["2.0 MiB is held by test_a.kept"],
    }, run.output
    assert run.others() == {"failed": "failure"}, run.output


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_leak_is_found_in_the_test_that_makes_the_workspaces(tmp_path, library):
    needs(library)
    source = LIBRARIES[library] + "def test_both():\n global kept\n work()\n kept = new(4)"
    run = Run(tmp_path, {"test_a.py": source}, "--device-leaks", "-Wdefault")
    assert run.leaks() == {"both": ["4.0 MiB is held by test_a.kept"]}, run.output


@pytest.mark.parametrize("library", LIBRARIES)
def test_it_does_not_start_cuda(tmp_path, library):
    needs(library)
    source = f"""
        import ctypes
        import {library}

        def status():
            return ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context))

        context = ctypes.c_void_p()
        at_import = status()  # This is an error until something has called cuInit.

        def test_first():
            pass

        def test_second():
            assert (status(), context.value) == (at_import, None)
    """
    run = Run(tmp_path, {"test_a.py": source}, "--device-leaks", "-Wdefault")
    assert run.outcomes == {"first": "passed", "second": "passed"}, run.output
