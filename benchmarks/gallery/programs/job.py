"""The command line that all the programs share."""

import argparse
import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

Results: TypeAlias = Mapping[str, ArrayLike]

PHASE = "phase seconds"  # The file of results has this too.


@dataclass(frozen=True)
class Job:
    folder: Path  # It lasts through all the runs, so the first can leave a checkpoint there.
    tiny: bool
    cpu: bool
    expert: bool  # The program is to be as an expert would rewrite it.
    phase_seconds: list[float] = field(default_factory=list)

    @property
    def torch_device(self) -> str:
        return "cpu" if self.cpu else "cuda:0"

    @contextlib.contextmanager
    def phase(self) -> Iterator[None]:
        """Time the job itself, without imports, the start of CUDA and the making of its data."""
        self._wait_for_device()
        began = time.perf_counter()
        yield
        self._wait_for_device()
        self.phase_seconds.append(time.perf_counter() - began)

    def _wait_for_device(self) -> None:
        if self.cpu:
            return
        if torch := sys.modules.get("torch"):
            torch.cuda.synchronize()
        elif jax := sys.modules.get("jax"):
            jax.device_put(0).block_until_ready()
        elif cupy := sys.modules.get("cupy"):
            cupy.cuda.runtime.deviceSynchronize()


def run(main: Callable[[Job], Results]) -> None:
    """Call `main` and save what it returns."""
    parser = argparse.ArgumentParser()
    parser.add_argument("results", type=Path, help="write the results here, as .npz")
    parser.add_argument("--tiny", action="store_true", help="do a very small job")
    parser.add_argument("--cpu", action="store_true", help="use the library's CPU path")
    parser.add_argument("--expert", action="store_true", help="run the rewrite, if there is one")
    options = parser.parse_args()
    results = main(job := Job(options.results.parent, options.tiny, options.cpu, options.expert))
    arrays = {name: np.asarray(value) for name, value in results.items()}
    for name, array in arrays.items():
        if not (array.size and np.isfinite(array).all()):
            raise SystemExit(f"the result {name!r} is empty or not finite, so it proves nothing")
    np.savez(options.results, **arrays, **{PHASE: sum(job.phase_seconds)})
