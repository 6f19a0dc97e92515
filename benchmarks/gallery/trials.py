"""Running each program stock and hooked, in turns."""

import re
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np

from benchmarks.gallery.catalog import Program, why_skipped
from benchmarks.gallery.memory import PeakMemory, nvml_gauge
from benchmarks.gallery.processes import ROOT, run_process
from benchmarks.gallery.programs.job import PHASE
from benchmarks.gallery.results import Agreement, Arrays, compare

Side: TypeAlias = Literal["warm-up", "stock", "hooked", "expert"]

_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    # XLA would choose its kernels by timing them, so its results could differ between any two runs.
    "XLA_FLAGS": "--xla_gpu_autotune_level=0",
}
_ERROR_LINES = 15
_UNITS = {"s": 1, "ms": 1e-3, "us": 1e-6}


@dataclass(frozen=True)
class Settings:
    rounds: int = 3
    seconds: float = 450  # No round starts that is expected to end later than this.
    timeout: float = 90  # This is for one process.
    profile: bool = True
    arguments: Sequence[str] = ()  # Every program gets these.


@dataclass
class Run:
    side: Side
    seconds: float
    phase_seconds: float
    peak_bytes: int | None
    results: Arrays


@dataclass
class Trial:
    """All the runs of one program."""

    program: Program
    runs: list[Run] = field(default_factory=list)
    profile: str = ""  # This is what `memotable run` said at the end of the last hooked run.
    skipped: str | None = None
    failure: str | None = None

    def of(self, *sides: Side) -> list[Run]:
        return [run for run in self.runs if run.side in sides]

    @property
    def measured(self) -> bool:
        return self.failure is None and bool(self.of("stock") and self.of("hooked"))

    def seconds(self, side: Side) -> float:
        return statistics.median(run.seconds for run in self.of(side))

    def phase_seconds(self, side: Side) -> float:
        return statistics.median(run.phase_seconds for run in self.of(side))

    def phase_ratio(self, side: Side = "hooked") -> float | None:
        seconds = self.phase_seconds(side) if self.of(side) else 0
        return self.phase_seconds("stock") / seconds if seconds else None

    @property
    def seconds_saved(self) -> float:
        return self.phase_seconds("stock") - self.phase_seconds("hooked")

    @property
    def estimate(self) -> float:
        """The seconds that the last hooked run's summary said were saved."""
        found = re.search(r"time saved: an estimated ([\d.,]+) (\w+)", self.profile)
        return float(found[1].replace(",", "")) * _UNITS[found[2]] if found else 0

    def peak_bytes(self, side: Side) -> int | None:
        peaks = [run.peak_bytes for run in self.of(side) if run.peak_bytes is not None]
        return max(peaks, default=None)

    @property
    def ratio(self) -> float:
        return self.seconds("stock") / self.seconds("hooked")

    @property
    def agreement(self) -> Agreement:
        stock, hooked = self.of("warm-up", "stock"), self.of("hooked")
        return compare([run.results for run in stock], [run.results for run in hooked])

    def run(self, side: Side, folder: Path, settings: Settings) -> None:
        """Add one run, or note why it failed."""
        (path := folder / "results.npz").unlink(missing_ok=True)
        command = [sys.executable]
        if side == "hooked":
            command += ["-m", "memotable", "run", *["--profile"] * settings.profile]
        command += ["-m", self.program.module, str(path), *settings.arguments]
        command += ["--expert"] * (side == "expert")
        # Left to itself, a JAX that cannot use the GPU would quietly compute on the CPU.
        platforms = "cpu" if "--cpu" in settings.arguments else "cuda,cpu"
        environment = _ENVIRONMENT | {"JAX_PLATFORMS": platforms} | _bytecode_in(folder.parent)
        with PeakMemory(nvml_gauge()) as peak:
            seconds, output, failure = run_process(command, folder, environment, settings.timeout)
        if failure is not None or not path.exists():
            lines = output.splitlines()[-_ERROR_LINES:]
            self.failure = "\n".join([f"the {side} run {failure or 'wrote no results'}", *lines])
            return
        with np.load(path) as results:
            arrays = dict(results)
        self.runs.append(Run(side, seconds, float(arrays.pop(PHASE)), peak.nbytes, arrays))
        if side == "hooked":
            self.profile = "".join(output.partition("memotable: ")[1:]).rstrip()


def _bytecode_in(folder: Path) -> dict[str, str]:
    """Some installations have none, and would compile every module in every run."""
    return {"PYTHONPYCACHEPREFIX": str(folder / "bytecode")}


def take_turns(trials: Sequence[Trial], folder: Path, settings: Settings) -> Iterator[Trial]:
    """Yield a trial after each of its rounds. Every program has one before any has a second."""
    deadline = time.monotonic() + settings.seconds
    compiling = sys.executable, "-m", "compileall", str(ROOT / "memotable")
    run_process(compiling, folder, _bytecode_in(folder), settings.timeout)  # No warm-up imports it.
    for number in range(settings.rounds):
        for trial in trials:
            if trial.skipped or trial.failure:
                continue
            sides: list[Side] = ["stock", "hooked"] if number % 2 else ["hooked", "stock"]
            if trial.program.has_expert:
                sides.append("expert")
            if number == 0:
                sides.insert(0, "warm-up")  # It fills the caches of files and of compiled kernels.
                out_of_time = "the time ran out" if time.monotonic() > deadline else None
                trial.skipped = why_skipped(trial.program.needs) or out_of_time
            elif time.monotonic() + sum(map(trial.seconds, sides)) > deadline:
                continue
            (own := folder / trial.program.name).mkdir(exist_ok=True)
            for side in sides:
                if not (trial.skipped or trial.failure):
                    trial.run(side, own, settings)
            yield trial
