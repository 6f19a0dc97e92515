"""The real hook on real JAX with no GPU, for tests that cannot reach into the hooked process.

Install the hook while MEMOTABLE_BACKEND is "cuda". The table is made later, so it can be emulated.
"""

import os

import jax
import numpy as np

from memotable.hook import rules
from memotable.libraries.jax import arrays
from memotable.libraries.jax import hook as adapter

os.environ["MEMOTABLE_BACKEND"] = "emulated"
arrays.is_cuda = rules.hashing_pays = lambda _: True
rules.engine_helps = lambda: True
adapter.MIN_BYTES = adapter.MIN_UNCACHED_BYTES = 1 << 20
adapter.is_ready_within = lambda array, _: array.block_until_ready() is array


def upload_five_times():
    x = np.arange(1 << 20, dtype=np.float32)
    for _ in range(5):
        assert jax.device_put(x).sum() == jax.numpy.arange(x.size, dtype=x.dtype).sum()
    return x
