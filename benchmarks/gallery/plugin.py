"""A pytest plugin that records each outcome, and with `--hook` hooks even the smallest copies."""

import functools
import json
import math
import random
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import benchmarks.gallery.programs  # noqa: F401  # It makes numba-cuda work with NumPy 2.5.
from memotable import default_table, hook
from memotable._native import loader
from memotable.diagnostics.traffic import DIRECTIONS, OUTCOMES, traffic
from memotable.hook import copies, naming, rules
from memotable.libraries.jax import arrays
from memotable.libraries.jax import hook as jax_adapter

THRESHOLD = 64  # In bytes. The interposer samples this many.


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--hook", action="store_true", help="run under memotable's hook")
    parser.addoption("--outcomes", type=Path, help="add a line of JSON here after each test")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(recorder := Recorder(config.getoption("outcomes")))
    if config.getoption("hook"):
        rules.MIN_BYTES = jax_adapter.MIN_BYTES = jax_adapter.MIN_UNCACHED_BYTES = THRESHOLD
        if (native := loader.extension()) is not None:
            native.set_smallest_copy(THRESHOLD)
        # JAX would keep copies this small: they pay for no compiling, and are worth no wait.
        arrays.FIRST_BUDGET, jax_adapter.STOCK_BYTES_PER_S = math.inf, THRESHOLD
        arrays.COMPILE_COST = 0
        copies.Upload.send = recorder.counting("uploads", copies.Upload.send)
        copies.fetch = recorder.counting("downloads", copies.fetch)
        naming.UploadListener.note = recorder.counting_named(naming.UploadListener.note)
        hook.install_lazily(default_table)


def pytest_runtest_setup() -> None:
    """Tests that draw unseeded numbers must get the same ones with and without the hook."""
    random.seed(0)
    np.random.seed(0)  # noqa: NPY002  # That is the generator that they draw from.


@pytest.fixture(scope="class")
def initialize_from_pytest_config() -> None:
    """numba-cuda's tests ask for this, but the conftest.py that defines it is not installed."""


class Recorder:
    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._taken = Counter[str]()

    def counting(self, name: str, copy: Callable[..., None]) -> Callable[..., None]:
        """The table's own counters would include copies that were left to the library."""

        @functools.wraps(copy)
        def counted(*args: Any, **options: Any) -> None:
            copy(*args, **options)
            self._taken[name] += 1

        return counted

    def counting_named(self, note: Callable[..., None]) -> Callable[..., None]:
        def counted(listener: object, copied: naming.Copied, answer: object) -> None:
            note(listener, copied, answer)
            self._taken[f"{DIRECTIONS[copied[0]]}s"] += OUTCOMES[copied[1]] is None

        return counted

    def _copies(self) -> dict[str, int]:
        rows = traffic.rows()
        return {
            "seen": sum(row["calls"] for row in rows),
            "uploads": self._taken["uploads"],
            "downloads": self._taken["downloads"],
            "hits": sum(row["hits"] for row in rows),
        }

    def _record(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        """The file is closed after each line, so that a crash loses none."""
        if self._path is not None:
            error = report.longreprtext if report.failed else None
            line = {"test": report.nodeid, "outcome": report.outcome, "error": error}
            with self._path.open("a") as file:
                print(json.dumps(line | {"copies": self._copies()}), file=file)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._record(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._record(report)

    def pytest_terminal_summary(self, terminalreporter: Any, config: pytest.Config) -> None:
        if config.getoption("hook"):
            terminalreporter.write_line(describe_copies(self._copies()))
            for library, cause in traffic.left_alone.items():
                terminalreporter.write_line(f"the hook left {library} alone: {cause}")


def describe_copies(counts: dict[str, int]) -> str:
    return (
        "the hook saw {seen} copies, and took {uploads} uploads ({hits} hits) "
        "and {downloads} downloads"
    ).format_map(counts)
