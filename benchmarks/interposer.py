"""Copies that their library makes by itself, under the hook and stock, and what the hook costs."""

import ctypes
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Row, random, size
from benchmarks.programs import Program, compare
from memotable.sizes import GiB, KiB, MiB

_LATE_INSTALL = """
import time, cupy, memotable, torch
torch.ones(1).cuda(), cupy.ones(1)
start = time.perf_counter()
memotable.install()
print(time.perf_counter() - start)
"""


def _each(call: Any, items: list[Any]) -> Program:
    def loop() -> Any:
        for item in items:
            result = call(item)
        return result

    return loop


def interposer() -> Iterator[Row]:
    """PyTorch's copies of 4 KiB to 1 GiB, a model's weights, and a C++ library."""
    import torch

    x = torch.rand(GiB // 4, device="cuda").cpu()
    on_device = x.cuda()
    for nbytes, targets in (MiB, (5, 2, 1.8)), (4 * MiB, (15, 3.5, 2.7)):
        hit, new, down = targets
        # Together they do not fit the CPU's cache.
        sources = [part.clone() for part in x[: 128 * MiB].split(nbytes // 4)]
        uploads = _each(torch.Tensor.cuda, sources)
        yield compare(f"PyTorch: hits, {size(nbytes)}", uploads, hit, warm=True)
        yield compare(f"PyTorch: new sources, {size(nbytes)}", uploads, new)
        downloads = _each(torch.Tensor.cpu, list(on_device[: 64 * MiB].split(nbytes // 4)))
        yield compare(f"PyTorch: downloads, {size(nbytes)}", downloads, down)
        yield from _batches(x.numpy(), nbytes)
    small = _each(torch.Tensor.cuda, list(x[: 500 * KiB].split(KiB)))
    yield compare("PyTorch: uploads, 4 KiB", small, 0.97, rounds=15)

    def upload_on_a_stream(part: Any) -> Any:
        with torch.cuda.stream(streams[part.storage_offset()]):
            return part.cuda()

    streams = {part.storage_offset(): torch.cuda.Stream() for part in x.chunk(4)}
    with ThreadPoolExecutor(4) as pool:
        name = "PyTorch: four threads upload 256 MiB each"
        yield compare(name, lambda: [*pool.map(upload_on_a_stream, x.chunk(4))][-1], 1)

    def assign() -> Any:
        on_device[:] = x
        return on_device[:: 1 << 12]

    yield compare("PyTorch: gpu[:] = cpu, 1 GiB", assign, 5)
    recorded = on_device.clone().requires_grad_()
    yield compare("PyTorch: .cpu() that autograd records, 1 GiB", recorded.cpu, 9, rounds=2)
    layers = [torch.nn.Linear(1152, 1152, False, "cuda", torch.half) for _ in range(809)]
    model = torch.nn.Sequential(*layers)
    name = "PyTorch: 2 GiB of 2.5 MiB weights, off and on"
    yield compare(name, lambda: model.cpu().cuda()[-1].weight, 6, rounds=2)
    yield from _static_runtime()


def _batches(x: np.ndarray, nbytes: int) -> Iterator[Row]:
    import torch

    steps, rows = 100 * MiB // nbytes, x.reshape(-1, KiB)
    buffer = np.empty(nbytes // 4, x.dtype)
    picks = list(np.random.default_rng(0).integers(0, len(rows), (steps, nbytes // (4 * KiB))))

    def refill(step: int) -> Any:
        buffer.fill(step)
        return torch.from_numpy(buffer).cuda()

    refilled = _each(refill, list(range(steps)))
    yield compare(f"PyTorch: a refilled buffer, {size(nbytes)}", refilled, 0.95, rounds=7)
    shuffled = _each(lambda pick: torch.from_numpy(rows[pick]).cuda(), picks)
    yield compare(f"PyTorch: shuffled batches, {size(nbytes)}", shuffled, 0.95, rounds=7)


def _static_runtime() -> Iterator[Row]:
    if (nvcc := shutil.which("nvcc")) is None:
        raise ModuleNotFoundError(name="nvcc")
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_name("round_trip.cu"), f"{folder}/round_trip.so"
        options = ["-shared", "-Xcompiler", "-fPIC", "-cudart", "static"]
        subprocess.run([nvcc, *options, source, "-o", built], check=True)
        function = ctypes.CDLL(built).round_trip
    function.argtypes = [ctypes.c_size_t] * 3
    x = random(256 * MiB)

    def round_trip() -> np.ndarray:
        result = np.empty_like(x)
        if error := function(x.ctypes.data, result.ctypes.data, x.nbytes):
            raise RuntimeError(f"the CUDA runtime has returned error {error}")
        return result

    yield compare("C++ with a static runtime: 256 MiB up and down", round_trip, 4)


def _python(*arguments: str) -> tuple[float, str]:
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True)
    return time.perf_counter() - start, done.stdout


def startup() -> Iterator[Row]:
    """What `install` and `run` add, each beside the most that it should."""
    late = float(_python("-c", _LATE_INSTALL)[1])
    yield Row("install() after PyTorch and CuPy have started", late, "the limit", 0.1, 1)
    with tempfile.TemporaryDirectory() as folder:
        for name, code, rounds in ("nothing", "pass", 9), ("CuPy", "import cupy", 5):
            (script := Path(folder, "program.py")).write_text(code)
            commands = [str(script)], ["-m", "memotable", "run", str(script)]
            times = [[_python(*command)[0] for command in commands] for _ in range(rounds)]
            stock, hooked = map(statistics.median, zip(*times, strict=True))
            what = f"run, added to a program that imports {name}"
            yield Row(what, hooked - stock, "the limit", 0.05, 1, {"stock": stock})
