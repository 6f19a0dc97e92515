"""Loading, saving and swapping models, under the hook and stock, beside the fastest loaders."""

import ctypes
import functools
import mmap
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import memotable
from benchmarks.harness import Row, synchronize
from memotable.cuda.backends import get_backend
from memotable.sizes import GiB, format_size

Tensors = Mapping[str, Any]
Load = Callable[[], Tensors]


def llama(layers: int) -> Any:
    """With 16 layers it has the shapes of Llama 3.2 1B, in 2.47 GB. Each more adds 0.12 GB."""
    import torch
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    with torch.device("cuda"):
        return transformers.LlamaForCausalLM(config).bfloat16()


def weights_of(model: Any) -> dict[str, Any]:
    return {name: weight.detach() for name, weight in model.named_parameters()}


def evict_from_page_cache(path: Path) -> None:
    for file in path.iterdir() if path.is_dir() else [path]:
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            with mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_COPY) as mapping:
                resident = np.zeros(-(-len(mapping) // mmap.PAGESIZE), np.uint8)
                start = ctypes.c_void_p(np.frombuffer(mapping, np.uint8).ctypes.data)
                size, flags = ctypes.c_size_t(len(mapping)), ctypes.c_void_p(resident.ctypes.data)
                if ctypes.CDLL(None).mincore(start, size, flags) or (resident & 1).mean() > 0.01:
                    raise RuntimeError("the file stays in the page cache: something has it mapped")


def other_loaders(path: Path) -> dict[str, Load]:
    """Each mode of InstantTensor and fastsafetensors that needs no GPUDirect Storage."""
    os.environ["INSTANTTENSOR_CACHE_BUFFER"] = "1"  # Its staging buffers stay warm, as ours do.
    import fastsafetensors
    import instanttensor

    def instant(backend: str) -> Tensors:
        options = {"backend": instanttensor.Backend[backend]}
        with instanttensor.safe_open(str(path), "pt", 0, **options) as file:
            return dict(file.tensors())

    def fast(block: int) -> Tensors:
        options = {"device": "cuda:0", "nogds": True, "max_copy_block_size": block}
        with fastsafetensors.fastsafe_open(str(path), **options) as file:
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118

    backends = (
        "URING",
        "URING_BUFFERED",
        "AIO",
        "AIO_BUFFERED",
        "MMAP",
    )  # The last keeps its mapping.
    return {
        "fastsafetensors default": functools.partial(fast, 16 * GiB),
        "fastsafetensors 16 blocks": functools.partial(fast, path.stat().st_size // 16 & -4096),
        **{f"InstantTensor {name}": functools.partial(instant, name) for name in backends},
    }


class Race:
    """Times loads in turns, and checks every tensor of each one's first result."""

    def __init__(self, expected: Tensors, before: Callable[[], object] = tuple) -> None:
        self._expected, self._before = expected, before
        self.seconds: dict[str, list[float]] = {}
        self.peak_bytes: dict[str, int] = {}

    def run(self, name: str, load: Load) -> None:
        import torch

        self._before()
        synchronize()
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        began = time.perf_counter()
        result = load()
        synchronize()
        seconds = time.perf_counter() - began
        self.peak_bytes[name] = torch.cuda.max_memory_allocated() - held
        if name not in self.seconds:
            for key, tensor in self._expected.items():
                if not torch.equal(result[key].cuda(), tensor.cuda()):
                    raise AssertionError(f"{name}: {key} has the wrong values")
        self.seconds.setdefault(name, []).append(seconds)

    def against_stock(self, load: Load, rounds: int) -> None:
        with memotable.MemoTable() as table:
            for _ in range(rounds):
                self.run("stock", load)
                with memotable.install(table):
                    self.run("hooked", load)
            self.peak_bytes["hooked"] += table.stats().peak_bytes

    def median(self, name: str) -> float:
        return statistics.median(self.seconds[name])

    def row(self, title: str, target: float | None) -> Row:
        notes = {
            "peak over stock's": self.peak_bytes["hooked"] / max(self.peak_bytes["stock"], 1),
            "staging": format_size(get_backend().driver.ring_bytes()),
        }
        return Row(title, self.median("hooked"), "stock", self.median("stock"), target, notes)

    def against_others(self, title: str, path: Path, rounds: int, target: float) -> Iterator[Row]:
        """Every mode has one turn, and then each loader's fastest has more."""
        modes = other_loaders(path)
        for name, load in modes.items():
            try:
                self.run(name, load)
            except (RuntimeError, ValueError) as error:
                print(f"{name} does not work here: {str(error).splitlines()[0]}")
        for loader in "InstantTensor", "fastsafetensors":
            best = min((name for name in self.seconds if name.startswith(loader)), key=self.median)
            for _ in range(rounds - 1):
                self.run(best, modes[best])
            yield Row(title, self.median("hooked"), best, min(self.seconds[best]), target)


def loading() -> Iterator[Row]:
    """`from_pretrained`, `torch.load` and safetensors, from the page cache and from the disk."""
    import safetensors.torch
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as name:
        folder, model = Path(name), llama(16)
        model.save_pretrained(folder / "llama")
        torch.save(weights := weights_of(model), folder / "llama.pt")

        def from_pretrained() -> Tensors:
            kind = transformers.LlamaForCausalLM
            return weights_of(kind.from_pretrained(folder / "llama", device_map="cuda"))

        (race := Race(weights)).against_stock(from_pretrained, 5)
        yield race.row("from_pretrained, 2.5 GB", 3.5)
        load = functools.partial(torch.load, folder / "llama.pt", map_location="cuda")
        (race := Race(weights)).against_stock(load, 2)
        yield race.row("torch.load, 2.5 GB", 5)

        path, weights = folder / "large.safetensors", weights_of(llama(29))
        safetensors.torch.save_file(weights, path)
        os.sync()
        load = functools.partial(safetensors.torch.load_file, path, device="cuda")
        (race := Race(weights)).against_stock(load, 3)
        yield race.row(title := "load_file, 4.1 GB", 5)
        yield from race.against_others(title, path, 2, 1)

        safetensors.torch.save_file(
            weights := weights_of(model), path := folder / "cold.safetensors"
        )
        load = functools.partial(safetensors.torch.load_file, path, device="cuda")
        (race := Race(weights, lambda: evict_from_page_cache(path))).against_stock(load, 2)
        yield race.row(title := "load_file, 2.5 GB, cold", None)
        yield from race.against_others(title, path, 1, 0.9)


def saving() -> Iterator[Row]:
    """`torch.save`, and swapping one model for another."""
    import torch

    with tempfile.TemporaryDirectory() as folder:
        tensors, path = {"x": torch.rand(GiB // 4, device="cuda")}, Path(folder, "x.pt")

        class Saved:
            def __getitem__(self, name: str) -> Any:
                return torch.load(path)[name]

        def save() -> Any:
            torch.save(tensors, path)
            return Saved()

        (race := Race(tensors, lambda: path.unlink(missing_ok=True))).against_stock(save, 3)
        yield race.row("torch.save, 1 GiB", 2)

    models = [llama(16), llama(16).cpu()]
    expected = {name: weight.clone() for name, weight in weights_of(models[0]).items()}

    def swap_twice() -> Tensors:
        for off, on in models, models[::-1]:
            off.cpu()
            on.cuda()
        return weights_of(models[0])

    (race := Race(expected)).against_stock(swap_twice, 3)
    yield race.row("one 2.3 GiB model off and another on, twice", 6)
