"""Run the benchmarks, print each ratio beside its target, and write them as JSON."""

import argparse
import json
import os
import platform
import sys
from pathlib import Path

import cupy
import numpy as np

import memotable
from benchmarks import (
    clients,
    cold,
    digests,
    interposer,
    losses,
    models,
    pressure,
    programs,
    scaling,
    staging,
    transfers,
    uploads,
    views,
)
from memotable.detect.registry import registry

SECTIONS = {
    section.__name__: section
    for section in (
        scaling.scaling,  # first, while the process has few objects of its own
        uploads.main,
        uploads.smaller,
        uploads.sizes,
        cold.cold,
        staging.staging,
        transfers.transfers,
        views.views,
        views.epochs,
        digests.digests,
        clients.clients,
        interposer.interposer,
        interposer.startup,
        models.loading,
        models.saving,
        programs.pytorch,
        programs.jax,
        programs.numba,
        programs.pipelines,
        losses.losses,
        pressure.pressure,
    )
}


def machine() -> dict[str, object]:
    names = "cupy", "numpy", "torch", "jax"
    return {
        "gpu": cupy.cuda.runtime.getDeviceProperties(0)["name"].decode(),
        "cuda": cupy.cuda.runtime.driverGetVersion(),
        "cores": os.cpu_count(),
        "linux": platform.release().partition("-")[0],
        "python": platform.python_version(),
        "write watch": registry.start() is not None,
        **{name: sys.modules[name].__version__ for name in names if name in sys.modules},
    }


def main() -> None:
    listing = "\n".join(f"  {name:10} {section.__doc__}" for name, section in SECTIONS.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog=f"sections:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("sections", nargs="*", help="by default, all")
    parser.add_argument("--json", type=Path, help="write the results here")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {unknown.pop()!r}")
    if memotable.default_table().backend.name != "cuda":
        parser.error("timings need a real GPU, but MEMOTABLE_BACKEND names the emulator")
    results: dict[str, object] = {}
    for name in options.sections or SECTIONS:
        rows = []
        try:
            for row in SECTIONS[name]():
                notes = {k: float(f"{v:.3g}") if np.isreal(v) else v for k, v in row.notes.items()}
                print(row, notes or "", flush=True)
                rows.append(vars(row) | {"ratio": row.ratio})
        except ModuleNotFoundError as error:
            print(f"{name}: skipped the rest, because {error.name} is not installed")
        results |= {name: rows, "machine": machine()}
        memotable.reclaim(evict=True)
        if options.json:
            options.json.write_text(json.dumps(results, indent=1) + "\n")


main()
