import functools
import os

import numpy as np
import pytest
from support import CudaControls, why_no_cuda

import memotable
from memotable._native import loader
from memotable.concurrency.reaper import reaper
from memotable.cuda.backends import get_backend
from memotable.detect.registry import registry
from memotable.diagnostics.traffic import traffic
from memotable.hook import rules
from memotable.testing import EmulatedBackend

# Streams that share one of the driver's queues wait for each other, which `hold` would show.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")


def pytest_configure():
    vars(np).setdefault("row_stack", np.vstack)  # numba-cuda 0.30 needs it, and NumPy 2.5 has none.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    name = "emulated" if why_no_cuda() else "cuda"
    os.environ["MEMOTABLE_BACKEND"] = name  # also for the processes that tests start
    if name == "emulated":  # The emulator would take a GPU's pointers for the host's.
        os.environ["JAX_PLATFORMS"] = "cpu"


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Some tests need the whole card, so with a GPU they run in one process."""
    return None if why_no_cuda() else 0


def pytest_report_header():
    backend = (
        f"emulated ({why_no_cuda()})" if why_no_cuda() else get_backend().driver.device_name(0)
    )
    watch = "available" if registry.start() else f"unavailable ({registry.cause})"
    engine = f"unavailable ({cause})" if (cause := loader.why_unavailable()) else "available"
    return f"memotable backend: {backend}; write watch: {watch}; copy engine: {engine}"


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and why_no_cuda():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("native") and loader.why_unavailable():
        pytest.skip("needs the copy engine")
    if item.get_closest_marker("watch") and not registry.start():
        pytest.skip("needs the kernel's write watch")


@pytest.fixture
def emulator():
    """An emulator of the test's own, which must have seen no misuse by the end."""
    backend = EmulatedBackend(memory="8GiB", devices=2)
    yield backend
    reaper.drain()
    assert backend.errors == []


@pytest.fixture
def backend():
    """The process's default backend: the GPU if there is one."""
    backend = get_backend()
    yield backend
    reaper.drain()
    errors = getattr(backend, "errors", [])
    seen, errors[:] = list(errors), []
    assert seen == []


_cuda_controls = functools.cache(CudaControls)


@pytest.fixture
def controls(backend):
    """create_stream, hold, create_context, use_context, destroy_context and mem_info."""
    return backend if why_no_cuda() else _cuda_controls(backend)


@pytest.fixture
def table(backend):
    with memotable.MemoTable(backend=backend) as table:
        yield table


@pytest.fixture
def no_watch(monkeypatch):
    """As in a default Docker container."""
    monkeypatch.setattr(registry, "kernel", None)
    monkeypatch.setattr(registry, "cause", "turned off for this test")


@pytest.fixture
def hashing_pays(monkeypatch):
    """The hook then finds even 1 MiB worth hashing, and so caches alike with any detector."""
    monkeypatch.setattr(rules, "hashing_pays", lambda nbytes: True)


@pytest.fixture
def fresh_traffic(monkeypatch):
    monkeypatch.setattr(traffic, "left_alone", {})
    traffic.clear()
    yield
    traffic.clear()
