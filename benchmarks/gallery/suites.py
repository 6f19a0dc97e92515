"""Run slices of the libraries' installed test suites with and without the hook, and compare."""

import argparse
import importlib.util
import json
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.gallery.catalog import why_skipped
from benchmarks.gallery.plugin import describe_copies
from benchmarks.gallery.processes import run_process

_ENVIRONMENT = {
    "OMP_NUM_THREADS": "2",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "PYTHONHASHSEED": "0",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # Several processes share the device.
}
_COMPLETE = None, "exited with status 1"  # pytest's status is 1 when some tests have failed.
_MAX_SHOWN = 10


@dataclass(frozen=True)
class Slice:
    library: str  # This is the array library that the tests copy with.
    package: str
    paths: Sequence[str]  # These are relative to the package.
    keywords: str = ""  # This is for pytest's -k.
    environment: Mapping[str, str] = field(default_factory=dict)
    needs: Sequence[str] = ()  # The tests import these too.
    copied: bool = False  # The files run from a copy, as pytest would misname their package.


_TENSORLY = "tests/test_core.py", "tests/test_cp_tensor.py", "tenalg/tests"
_NUMBA = (
    "cudadrv/test_cuda_array_slicing.py",
    "cudadrv/test_cuda_devicerecord.py",
    "cudadrv/test_cuda_ndarray.py",
    "cudapy/test_array_args.py",
    "cudapy/test_retrieve_autoconverted_arrays.py",
)
SLICES = {
    "opt_einsum-cupy": Slice("cupy", "opt_einsum", ["tests"], "cupy"),
    "opt_einsum-torch": Slice("torch", "opt_einsum", ["tests"], "torch"),
    "opt_einsum-jax": Slice("jax", "opt_einsum", ["tests"], "jax"),
    "tensorly-cupy": Slice("cupy", "tensorly", _TENSORLY, "", {"TENSORLY_BACKEND": "cupy"}),
    "tensorly-jax": Slice("jax", "tensorly", _TENSORLY[:2], "", {"TENSORLY_BACKEND": "jax"}),
    # The test that is left out writes into the source tree.
    "skorch": Slice(
        "torch",
        "skorch",
        ["tests/test_net.py", "tests/test_utils.py"],
        "(cuda or device) and not test_pickle_load",
        needs=["flaky"],
    ),
    "optax": Slice("jax", "optax", ["losses/_regression_test.py"]),
    "numba": Slice(
        "numba",
        "numba_cuda",
        [f"numba/cuda/tests/{path}" for path in _NUMBA],
        needs=["filecheck"],
        copied=True,
    ),
}


@dataclass
class Outcomes:
    """What one run of a slice has recorded."""

    tests: dict[str, str] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    copies: dict[str, int] = field(default_factory=dict)
    failure: str | None = None  # pytest itself has crashed, or has not finished.
    output: str = ""  # This is the end of what it printed.

    @property
    def passed(self) -> set[str]:
        return {test for test, outcome in self.tests.items() if outcome == "passed"}


def run_slice(tests: Slice, hooked: bool, timeout: float) -> Outcomes:
    """An empty configuration keeps this project's own pytest options out."""
    spec = importlib.util.find_spec(tests.package)
    assert spec is not None
    assert spec.submodule_search_locations is not None
    package = Path(spec.submodule_search_locations[0]).absolute()
    with tempfile.TemporaryDirectory(prefix="gallery-") as name:
        log, config = Path(name, "outcomes"), Path(name, "pytest.ini")
        log.touch()
        config.touch()
        root, paths = package, [str(package / path) for path in tests.paths]
        if tests.copied:
            root, paths = Path(name), [shutil.copy(path, name) for path in paths]
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-k", tests.keywords]
        command += ["-c", str(config), f"--rootdir={root}", f"--confcutdir={root}"]
        command += ["-p", "no:cacheprovider", "--continue-on-collection-errors"]
        command += ["-p", "benchmarks.gallery.plugin", f"--outcomes={log}", *["--hook"] * hooked]
        command += paths
        done = run_process(command, Path(name), {**_ENVIRONMENT, **tests.environment}, timeout)
        lines = log.read_text().split("\n")[:-1]  # A kill may have cut the last one short.
    failure = None if done.failure in _COMPLETE else done.failure
    outcomes = Outcomes(failure=failure, output=done.output[-2000:])
    for record in map(json.loads, lines):
        outcomes.tests[record["test"]], outcomes.copies = record["outcome"], record["copies"]
        if record["error"] is not None:
            outcomes.errors[record["test"]] = record["error"]
    return outcomes


def problems(stock: Outcomes, hooked: Outcomes) -> list[str]:
    """There are none only if the same tests have passed, and the hook has taken some copies."""
    sides = {"stock": stock, "hooked": hooked}
    found = [f"the {name} run {side.failure}" for name, side in sides.items() if side.failure]
    differing = stock.passed ^ hooked.passed
    if found:  # The tests that only one side has reached say nothing more.
        differing &= stock.tests.keys() & hooked.tests.keys()
    for test in sorted(differing):
        before, after = (side.tests.get(test, "not run") for side in (stock, hooked))
        found.append(f"{test}: {before} without the hook, and {after} with it")
    if not stock.passed:
        found.append("no test passed without the hook, so this proves nothing")
    elif not (hooked.copies.get("uploads") or hooked.copies.get("downloads")):
        found.append("the hook took no copy, so this proves nothing")
    return found


def describe(name: str, stock: Outcomes, hooked: Outcomes) -> str:
    found = problems(stock, hooked)
    lines = [
        f"{name}: {'FAILED' if found else 'the same tests pass'}",
        f"{len(stock.passed)} of {len(stock.tests)} passed without the hook, "
        f"and {len(hooked.passed)} of {len(hooked.tests)} with it",
        *([describe_copies(hooked.copies)] if hooked.copies else []),
        *found[:_MAX_SHOWN],
        *([f"and {len(found) - _MAX_SHOWN} more"] if len(found) > _MAX_SHOWN else []),
    ]
    return "\n  ".join(lines)


def main(arguments: Sequence[str] | None = None, slices: Mapping[str, Slice] = SLICES) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gallery.suites", description=__doc__)
    parser.add_argument("slices", nargs="*", help=f"by default, all: {', '.join(slices)}")
    parser.add_argument("--json", type=Path, help="write every outcome and error here")
    parser.add_argument("--timeout", type=float, default=120, help="seconds allowed to one process")
    parser.add_argument("--jobs", type=int, default=4, help="processes to run at a time")
    options = parser.parse_args(arguments)
    if unknown := set(options.slices) - set(slices):
        parser.error(f"there is no slice {unknown.pop()!r}")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"there is no folder {options.json.parent}")
    results: dict[str, dict[str, Any]] = {}
    pool = ThreadPoolExecutor(options.jobs)
    try:
        pending = {}
        for name in options.slices or slices:
            tests = slices[name]
            if cause := why_skipped([tests.library, tests.package, *tests.needs]):
                print(f"{name}: skipped: {cause}", flush=True)
                continue
            pending[name] = [
                pool.submit(run_slice, tests, on, options.timeout) for on in (False, True)
            ]
        for name, futures in pending.items():
            stock, hooked = (future.result() for future in futures)
            print(describe(name, stock, hooked), flush=True)
            found = problems(stock, hooked)
            results[name] = {"problems": found, "stock": vars(stock), "hooked": vars(hooked)}
            if options.json:
                options.json.write_text(json.dumps(results, indent=1) + "\n")
    finally:
        pool.shutdown(cancel_futures=True)
    return int(not results or any(each["problems"] for each in results.values()))


if __name__ == "__main__":
    sys.exit(main())
