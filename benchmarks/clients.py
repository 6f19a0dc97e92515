"""Unmodified libraries under the hook."""

from collections.abc import Callable, Iterator

import numpy as np

import memotable
from benchmarks.harness import Case, Row, race


def _compare(name: str, run: Callable[[], np.ndarray], target: float) -> Iterator[Row]:
    expected = run()  # this also compiles the kernels, for both

    def check(result: np.ndarray) -> None:
        np.testing.assert_array_equal(result, expected)

    with memotable.MemoTable() as table:
        hooked = Case(run, check, lambda: memotable.install(table))
        [first] = hooked.turn(0, checked=True)
        times = race({"hooked": hooked, "stock": Case(run, before=memotable.uninstall)}, 3)
    yield Row(f"{name}, first run", first, "stock", times["stock"])
    yield Row(f"{name}, warm", times["hooked"], "stock", times["stock"], target)


def _sense(size: int, steps: int, device: int) -> Callable[[], np.ndarray]:
    """Simulate a scan that skips every third line, and return the function that reconstructs it."""
    import sigpy.mri

    coils = sigpy.mri.birdcage_maps((32, size, size)).astype(np.complex64)
    kspace = sigpy.fft(coils * sigpy.shepp_logan((size, size)), axes=(-2, -1)).astype(np.complex64)
    kspace[:, ::3] = 0
    options = {"lamda": 0.01, "device": sigpy.Device(device), "max_iter": steps, "show_pbar": False}
    return lambda: sigpy.to_device(sigpy.mri.app.SenseRecon(kspace, coils, **options).run())


def clients() -> Iterator[Row]:
    """opt_einsum and SigPy, which must be installed, with results equal to stock's."""
    from benchmarks.gallery.programs.opt_einsum_power import power_iteration

    yield from _compare("opt_einsum", power_iteration(4096, 20, "cupy"), 50)

    yield from _compare("SigPy SENSE", _sense(512, 30, 0), 4)
