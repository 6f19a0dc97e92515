"""One vocabulary for tests, over the emulator and a real GPU."""

import contextlib
import ctypes
import functools
import os
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import numpy as np

import memotable
from memotable.cuda.backends import get_backend

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30
PER_THREAD = 2  # CUDA's handle for the calling thread's own default stream.
IS_EXHAUSTIVE = os.environ.get("POINTS") == "all"  # `make test-sweeps` sets this.
ROOT = Path(__file__).parents[2]
# Each library's code for a device array of n MiB.
NEW_ARRAY = {
    "torch": "torch.ones(n * MiB, dtype=torch.uint8, device='cuda')",
    "cupy": "cupy.ones(n * MiB, 'u1')",
    "jax": "jax.numpy.ones(n * MiB, 'u1').block_until_ready()",
}


@functools.cache
def why_no_cuda():
    if os.environ.get("MEMOTABLE_BACKEND") == "emulated":
        return "MEMOTABLE_BACKEND=emulated"
    try:
        get_backend("cuda").driver.device_count()
    except memotable.BackendError as error:
        if os.environ.get("MEMOTABLE_BACKEND") == "cuda":
            raise
        return str(error.__cause__ or error).splitlines()[0]
    return None


def sample_size(usual, exhaustive):
    """How many cases `make test` tries, and how many `make test-sweeps` does."""
    return exhaustive if IS_EXHAUSTIVE else usual


def random(nbytes, dtype=np.int32, seed=0):
    """A new array that owns its memory."""
    dtype = np.dtype(dtype)
    values = np.random.default_rng(seed).integers(1, 100, nbytes // dtype.itemsize, np.int16)
    return values.astype(dtype)


def host(d):
    """A device array's values, read without memotable once all queued work is done."""
    if isinstance(d, np.ndarray):
        return np.array(d)
    d.device.synchronize()
    return d.get(order="A")


def same(d, a, dtype=None):
    """Assert that the device array `d` has the shape, dtype and values that NumPy makes of `a`."""
    expected = np.asarray(a, dtype)
    expected = expected.astype(expected.dtype.newbyteorder("="), copy=False)
    found, wanted = (d.shape, d.dtype), (expected.shape, expected.dtype)
    assert found == wanted, f"{found} is not {wanted}"
    assert np.array_equal(host(d), expected), f"{host(d)} is not {expected}"


def pointer(d):
    return d.ctypes.data if isinstance(d, np.ndarray) else d.data.ptr


def eventually(condition, seconds=10):
    """For what a background thread does."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def python_path():
    """With this PYTHONPATH, a new interpreter can import all that the tests can."""
    path = [str(ROOT), str(ROOT / "tests" / "helpers"), os.environ.get("PYTHONPATH")]
    return os.pathsep.join(filter(None, path))


def start_python(*args, cwd=None, **environment):
    """Run a new interpreter to its end, on the suite's backend."""
    inherited = {**os.environ, "PYTHONPATH": python_path()}
    # Only `hold` needs many queues. They make a context slow to create, and a card runs out.
    inherited.pop("CUDA_DEVICE_MAX_CONNECTIONS", None)
    options = {"capture_output": True, "text": True, "timeout": 120}
    return subprocess.run([sys.executable, *args], cwd=cwd, env=inherited | environment, **options)


def run_python(code, *args, **environment):
    return start_python("-c", textwrap.dedent(code), *args, **environment)


class CudaControls:
    """The emulator's controls, for a real GPU."""

    def __init__(self, backend):
        from cuda.bindings import driver

        self.cu = driver
        self.create_stream = backend.create_stream
        self.mem_info = backend.mem_info
        backend.driver.context_id()
        backend.driver.can_fingerprint()  # Loading a kernel would wait for a held stream.
        self._flag = self._call(driver.cuMemHostAlloc, 4096, 3)
        self._holds = 0

    def _call(self, function, *args):
        reply = function(*args)
        assert not reply[0], reply[0]
        return reply[-1]

    def create_context(self, device=0):
        extra = (None,) if self.cu.CUDA_VERSION >= 13000 else ()
        context = self._call(self.cu.cuCtxCreate, *extra, 0, device)
        self._call(self.cu.cuCtxPopCurrent)
        return context

    @contextlib.contextmanager
    def use_context(self, context):
        self._call(self.cu.cuCtxPushCurrent, context)
        try:
            yield context
        finally:
            self._call(self.cu.cuCtxPopCurrent)

    def destroy_context(self, context):
        self._call(self.cu.cuCtxDestroy, context)

    @contextlib.contextmanager
    def hold(self, stream):
        """Inside, avoid all that waits for the whole device: see the contributing page."""
        self._holds += 1
        flag = ctypes.c_uint32.from_address(self._flag + 4 * (self._holds % 1024))
        flag.value = 0
        handle = getattr(stream, "ptr", stream or 0)
        self._call(self.cu.cuStreamWaitValue32, handle, ctypes.addressof(flag), 1, 1)
        watchdog = threading.Timer(8, setattr, (flag, "value", 1))
        watchdog.start()
        try:
            yield
            assert not flag.value, "something waited for the held stream"
        finally:
            watchdog.cancel()
            flag.value = 1
