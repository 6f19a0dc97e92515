import compileall
import contextlib
import functools
import gc
import os
import sys

import heap
import numpy as np
import pytest
from support import ROOT, CudaControls, why_no_cuda

import memotable
from memotable._native import loader
from memotable.concurrency.reaper import reaper
from memotable.cuda.backends import get_backend
from memotable.detect.registry import registry
from memotable.diagnostics.traffic import traffic
from memotable.hook import Hook, rules, start_interposer, stop_interposer
from memotable.testing import EmulatedBackend

# Streams that share one of the driver's queues wait for each other, which `hold` would show.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
# In each new interpreter, OpenBLAS would start a spinning thread for every core.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_configure(config):
    vars(np).setdefault("row_stack", np.vstack)  # numba-cuda 0.30 needs it, and NumPy 2.5 has none.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    name = "emulated" if why_no_cuda() else "cuda"
    os.environ["MEMOTABLE_BACKEND"] = name  # also for the processes that tests start
    if name == "emulated":  # The emulator would take a GPU's pointers for the host's.
        os.environ["JAX_PLATFORMS"] = "cpu"
    # Hundreds of new interpreters would otherwise each compile the package.
    if sys.dont_write_bytecode and os.access(ROOT, os.W_OK) and not hasattr(config, "workerinput"):
        for folder in "memotable", "tests/helpers":
            compileall.compile_dir(ROOT / folder, quiet=2)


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


@pytest.fixture(autouse=True)
def small_heap(request):
    """Collections and searches for holders see little besides what the test itself has made."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        if any(map(request.node.get_closest_marker, ("whole_heap", "cuda"))):
            gc.unfreeze()
        else:
            heap.freeze()
            heap.narrow_searches(monkeypatch, request.node)
        yield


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


@pytest.fixture
def hooking(table, fresh_traffic, hashing_pays):
    """`with hooking("torch"):` patches that library for `table`, also on the emulator.

    The adapters run against the real libraries: on the GPU, or else on their CPU builds, where the
    emulator takes any host pointer for a device's.
    """

    @contextlib.contextmanager
    def hooking(library):
        hook = Hook(lambda: table, [library])
        try:
            cause = traffic.left_alone.get(library, "")
            if "the hook supports" in cause or "needs the copy engine" in cause:
                pytest.skip(f"the adapter is off: {cause}")
            assert [each.name for each in hook.state.libraries] == [library], traffic.left_alone
            assert table.backend.name == "emulated" or start_interposer() is None
            hook.state.start()
            yield table
        finally:
            stop_interposer()
            hook.remove()

    return hooking


@pytest.fixture
def stock_calls(monkeypatch):
    """CuPy's own upload cannot run on the emulator, so this stands in for it."""
    calls = []

    def array(*args, **options):
        calls.append((args[1:], options))
        return "left to CuPy"

    monkeypatch.setattr(pytest.importorskip("cupy")._core, "array", array)
    return calls


@pytest.fixture
def hooked_cupy(stock_calls, emulator, fresh_traffic):
    """A table on the emulator, which the real `cupy.asarray` uploads through."""
    with memotable.MemoTable(backend=emulator) as table:
        hook = Hook(lambda: table, ["cupy"])
        hook.state.start()
        yield table
        stop_interposer()
        hook.remove()
