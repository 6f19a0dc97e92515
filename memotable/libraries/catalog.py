"""The libraries that memotable knows. To add one, give it a row here and a folder beside this file.

Every Python of a run loads this file as it starts, so it imports nothing, and runs on Python 3.7.
"""


class Library:
    def __init__(
        self,
        module: str,
        distribution: str,
        tested: "tuple[tuple[int, int], tuple[int, int]]",
        pool_title: "str | None" = None,
        has_small_pages: bool = False,
    ) -> None:
        self.module = module  # The library is patched when this module is imported.
        self.distribution = distribution  # What pip calls it.
        self.tested = tested  # The oldest and the newest release that its hook's tests passed on.
        # What a report calls its device memory. A library with none has no `memory.py`.
        self.pool_title = pool_title
        self.has_small_pages = has_small_pages  # Unlike NumPy's, its host arrays get no huge pages.


LIBRARIES = {
    "cupy": Library("cupy", "cupy", ((14, 1), (14, 2)), "CuPy pool"),
    "torch": Library("torch", "torch", ((2, 8), (2, 16)), "PyTorch pool", has_small_pages=True),
    "jax": Library("jax", "jax", ((0, 8), (0, 12)), "JAX pool", has_small_pages=True),
    "numba": Library("numba.cuda", "numba-cuda", ((0, 27), (0, 30)), "Numba memory"),
    "safetensors": Library("safetensors", "safetensors", ((0, 8), (0, 8))),
}
ARRAY_LIBRARIES = {name: library for name, library in LIBRARIES.items() if library.pool_title}
