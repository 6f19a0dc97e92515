"""Running Python on the fake libcuda.so.1 in tests/fake_cuda/. Its controls are in controls.h.

    run_on_fake_driver('''
        from fake_driver import cu, fake
        cu.start()
        ptr = cu.new("cuMemAlloc_v2", array.nbytes)
        cu.cuMemcpyHtoD_v2(ptr, array, array.nbytes)
        assert fake.pageable_copies() == 1
    ''', FAKE_CUDA_MEMORY=64 * MiB)

It runs no kernels, and so no library that uses the CUDA runtime: that needs the real driver's
private tables. cuda-bindings and Numba's copies work. For explicit calls, see fake_arrays.py.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

SOURCES = Path(__file__).parents[1] / "fake_cuda"
_FLAGS = "-std=gnu11 -D_GNU_SOURCE -O1 -g -pthread -shared -fPIC -fvisibility=hidden"
_LINK = "-Wl,-Bsymbolic,-soname,libcuda.so.1"


@functools.cache
def fake_driver_directory():
    """Build the library unless that has been done, or skip the test if it cannot be."""
    import pytest

    if not (compiler := shutil.which("cc")) or os.uname().sysname != "Linux":
        pytest.skip("the fake driver needs Linux and a C compiler")
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(SOURCES.glob("*.[ch]")))))
    directory = SOURCES.parents[1] / "build" / "fake_cuda" / digest.hexdigest()[:16]
    if not (library := directory / "libcuda.so.1").exists():
        directory.mkdir(parents=True, exist_ok=True)
        partial = directory / f"{os.getpid()}.partial"
        command = [compiler, *_FLAGS.split(), _LINK, *SOURCES.glob("*.c"), "-o", partial]
        subprocess.run(command, check=True)
        partial.replace(library)
    return directory


def fake_driver_environment(**more):
    """The variables that put a new process on the fake driver, as for `start_python`."""
    path = filter(None, [str(fake_driver_directory()), os.environ.get("LD_LIBRARY_PATH")])
    variables = {"LD_LIBRARY_PATH": os.pathsep.join(path), "MEMOTABLE_BACKEND": "cuda"} | more
    return {name: str(value) for name, value in variables.items()}


def run_on_fake_driver(code, *args, check=True, **environment):
    """As `run_python`. With `check`, the process must succeed and the driver see no misuse."""
    from support import run_python

    done = run_python(code, *args, **fake_driver_environment(**environment))
    if check:
        assert done.returncode == 0, done.stdout + done.stderr
        assert "fake CUDA misuse" not in done.stderr, done.stderr
    return done


def on_fake_driver(**environment):
    """Make a test that takes no arguments run its body in such a process."""

    def decorate(body):
        def test():
            code = "import runpy, sys; runpy.run_path(sys.argv[1])[sys.argv[2]].body()"
            run_on_fake_driver(code, body.__code__.co_filename, body.__name__, **environment)

        test.body = body
        return test

    return decorate


# The rest is for the code that runs in that process.


class CudaError(Exception):
    """Its arguments are the entry point and the result."""


def _word(value):
    if isinstance(value, str):
        return value.encode()
    if hasattr(value, "__array_interface__"):
        value = value.__array_interface__["data"][0]
    return ctypes.c_uint64(value) if isinstance(value, int) else value


@functools.cache
def _library():
    library = ctypes.CDLL("libcuda.so.1")
    assert hasattr(library, "fake_calls"), "this process has loaded the real driver"
    return library


class _Client:
    """Calls the driver as a library would, through the interposer if that is bound.

    Each call looks its function up anew. A NumPy array stands for its address.
    """

    def result(self, name, *args):
        return _library()[name](*map(_word, args))

    def __getattr__(self, name):
        if not name.startswith("cu"):
            raise AttributeError(name)

        def call(*args):
            if result := self.result(name, *args):
                raise CudaError(name, result)

        return call

    def new(self, name, *args):
        """Call a function whose first parameter receives a handle or an address."""
        getattr(self, name)(ctypes.byref(out := ctypes.c_uint64()), *args)
        return out.value

    def start(self, device=0):
        """Make a device's primary context current, and return it."""
        self.cuInit(0)
        self.cuCtxSetCurrent(context := self.new("cuDevicePrimaryCtxRetain", device))
        return context


class _Controls:
    """`fake.calls("cuMemcpy")` is `fake_calls("cuMemcpy")`, and so on."""

    def __getattr__(self, name):
        function = getattr(_library(), f"fake_{name}")
        function.restype = ctypes.c_size_t
        return lambda *args: function(*map(_word, args))

    @contextlib.contextmanager
    def holding(self, stream):
        self.hold(stream)
        try:
            yield
        finally:
            self.release(stream)


cu, fake = _Client(), _Controls()
