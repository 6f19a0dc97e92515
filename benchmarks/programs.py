"""Unmodified programs for each of the four libraries, under the hook and stock."""

import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import cupy
import numpy as np

import memotable
from benchmarks.harness import Case, Row, race, random
from memotable.sizes import MiB

Program = Callable[[], Any]


def _values(result: Any) -> np.ndarray:
    return np.asarray(result.detach().cpu() if hasattr(result, "detach") else result)


def compare(name: str, program: Program, target: float, warm: bool = False, rounds: int = 3) -> Row:
    """Unless it is `warm`, each hooked run starts with an empty table and nothing learned."""
    expected, hits = _values(program()), []

    def check(result: Any) -> None:
        if not np.array_equal(_values(result), expected):
            raise AssertionError(f"{name}: the result has the wrong values")

    def unhook() -> None:
        hits.append(table.stats().hits)
        memotable.uninstall()

    def hook() -> None:
        if not warm:
            memotable.uninstall()
            table.clear()
        memotable.install(table)

    def prepare(switch: Callable[[], None]) -> Callable[[], None]:
        def before() -> None:
            switch()
            for _ in range(3 if warm else 0):
                program()

        return before

    with memotable.MemoTable() as table:
        cases = {"hooked": Case(program, check, prepare(hook))}
        times = race(cases | {"stock": Case(program, check, prepare(unhook))}, rounds)
    return Row(name, times["hooked"], "stock", times["stock"], target, {"hits": hits[-1]})


def pytorch() -> Iterator[Row]:
    """PyTorch: uploads, a download, an offloaded transformer, and a launch-bound training step."""
    import torch

    x = random(512 * MiB)
    for name, parts in ("whole", [x]), ("in batches of 16 MiB", np.split(x, 32)):

        def upload(parts: list[np.ndarray] = parts) -> list[int]:
            peaks = [torch.from_numpy(part).cuda().max() for part in parts * 6]
            return torch.stack(peaks).tolist()

        yield compare(f"PyTorch: 512 MiB up six times, {name}", upload, 6)
    on_device = torch.from_numpy(x).cuda()
    yield compare("PyTorch: 512 MiB down", on_device.cpu, 8)
    # Its turns differ by a tenth, so it takes many to show a loss of 2%.
    yield compare("PyTorch: a launch-bound training step", _training(), 0.98, warm=True, rounds=25)
    yield compare("accelerate: cpu_offload, a warm step", _offloaded(), 10, warm=True)


def _training() -> Program:
    import torch

    torch.manual_seed(0)
    layers = [torch.nn.TransformerEncoderLayer(64, 4, 128, 0, batch_first=True) for _ in range(4)]
    model, batch = torch.nn.Sequential(*layers).cuda(), torch.randn(8, 16, 64)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)  # Every step then has the same loss.

    def steps() -> float:
        for _ in range(20):
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                loss = model(batch.to("cuda")).to(torch.float32).square().mean()
            loss.backward()
            optimizer.step()
        return loss.detach().cpu().item()

    return steps


def _offloaded() -> Program:
    import accelerate
    import torch
    import transformers

    torch.manual_seed(0)
    shape = {"hidden_size": 2048, "intermediate_size": 5504, "num_attention_heads": 16}
    config = transformers.LlamaConfig(num_hidden_layers=4, **shape)
    model = transformers.LlamaForCausalLM(config).eval()
    accelerate.cpu_offload(model, torch.device("cuda", 0))
    tokens = torch.arange(32, device="cuda")[None]

    @torch.no_grad()
    def step() -> Any:
        return model(tokens, use_cache=False).logits[0, -1].cpu()

    return step


def jax() -> Iterator[Row]:
    """JAX: a jitted function that is called twelve times with one NumPy array, and new arrays."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    x, peak = random(512 * MiB), jax.jit(lambda a, i: (a ^ i).max())
    yield compare(
        "JAX: jit on 512 MiB, twelve calls", lambda: [int(peak(x, i)) for i in range(12)], 6
    )
    sources = [row.copy() for row in [*x.reshape(16, -1)] * 4]
    for name, finish in ("one at a time", jax.block_until_ready), ("all at once", lambda a: a):

        def upload(finish: Any = finish) -> Any:
            return jax.block_until_ready([finish(jax.device_put(a)) for a in sources])[-1]

        yield compare(f"JAX: 64 new arrays of 32 MiB, {name}", upload, 1)


def numba() -> Iterator[Row]:
    """Numba: a kernel that is launched six times on host arrays."""
    vars(np).setdefault("row_stack", np.vstack)  # numba-cuda 0.30 needs it.
    from numba import cuda

    @cuda.jit
    def negate(out: Any, a: Any) -> None:
        for i in range(cuda.grid(1), a.size, cuda.gridsize(1)):
            out[i] = -a[i]

    x = random(256 * MiB)
    out = np.zeros_like(x)

    def launch() -> np.ndarray:
        out[:: 1 << 20] = 0  # The check must not pass on an earlier run's values.
        with warnings.catch_warnings(action="ignore"):
            for _ in range(6):
                negate[1024, 256](out, x)
        return out[:: 1 << 12].copy()

    yield compare("Numba: two host arrays of 256 MiB, six launches", launch, 4)


def pipelines() -> Iterator[Row]:
    """CuPy: steps that pass their data through the host, and batches from a file."""
    x = random(256 * MiB)

    def steps() -> np.ndarray:
        y = x
        for i in range(6):
            y = cupy.asnumpy(cupy.asarray(y) ^ i)
        return y

    yield compare("CuPy: up, compute, down, six steps of 256 MiB", steps, 6)
    with tempfile.NamedTemporaryFile() as file:
        np.tile(x, 2).tofile(file)
        file.flush()
        batches = np.memmap(file.name, x.dtype, "r").reshape(32, -1)

        def read() -> list[int]:
            return cupy.stack([cupy.asarray(batch).max() for batch in [*batches] * 6]).tolist()

        yield compare("CuPy: six passes over a memmap, by 16 MiB", read, 2.5)
