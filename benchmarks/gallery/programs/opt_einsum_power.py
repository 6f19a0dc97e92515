"""opt_einsum on CuPy: 100 steps of power iteration on a product of two 4096 by 4096 matrices.

The expert uploads them once.
"""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np
import opt_einsum

from benchmarks.gallery.programs.job import Job, Results, run


def power_iteration(
    size: int, steps: int, backend: str, move: Callable[..., Any] = np.asarray
) -> Callable[[], np.ndarray]:
    """Make the matrices, and return the function that iterates."""
    left, right = np.random.default_rng(0).random((2, size, size))
    product = opt_einsum.contract_expression("ij,jk,k->i", left.shape, right.shape, (size,))

    def iterate() -> np.ndarray:
        vector, matrices = np.ones(size), [move(left), move(right)]
        for _ in range(steps):
            vector = product(*matrices, move(vector), backend=backend)
            vector = vector if isinstance(vector, np.ndarray) else vector.get()
            vector = vector / np.linalg.norm(vector)
        return vector

    return iterate


def main(job: Job) -> Results:
    xp = importlib.import_module(backend := "numpy" if job.cpu else "cupy")
    move = xp.asarray if job.expert else np.asarray
    iterate = power_iteration(64 if job.tiny else 4096, 100, backend, move)
    with job.phase():
        return {"vector": iterate()}


if __name__ == "__main__":
    run(main)
