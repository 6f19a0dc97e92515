"""The gallery's programs, and what each needs."""

import importlib.util
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Program:
    module: str
    needs: tuple[str, ...]  # These are top-level modules, and the first is the array library.
    control: bool = False  # It has no large copy to speed up, so it shows what the hook costs.
    has_expert: bool = False  # With `--expert` it runs an expert's rewrite.

    @property
    def name(self) -> str:
        return self.module.rpartition(".")[2]


def _program(name: str, *needs: str, control: bool = False, has_expert: bool = False) -> Program:
    return Program(f"benchmarks.gallery.programs.{name}", needs, control, has_expert)


PROGRAMS = (
    _program("transformers_loading", "torch", "accelerate", "transformers"),
    _program("torch_checkpoints", "torch", has_expert=True),
    _program("torch_swapping", "torch", has_expert=True),
    _program("diffusers_offload", "torch", "diffusers", "transformers", has_expert=True),
    _program("accelerate_offload", "torch", "accelerate", "transformers", has_expert=True),
    _program("torch_save_on_cpu", "torch", has_expert=True),
    _program("torchvision_segmentation", "torch", "torchvision", has_expert=True),
    _program("cupyx_filter", "cupy", "scipy"),
    _program("opt_einsum_power", "cupy", "opt_einsum", has_expert=True),
    _program("jaxopt_regression", "jax", "jaxopt", has_expert=True),
    _program("cufftw_transforms", "cuda"),
    _program("torch_training", "torch", control=True),
    _program("optax_training", "jax", "optax", control=True),
    _program("stumpy_join", "numba", "stumpy", control=True),
)


def why_skipped(needs: Iterable[str]) -> str | None:
    """This names the first module that is missing, and imports none."""
    missing = (name for name in needs if importlib.util.find_spec(name) is None)
    return next((f"{name} is not installed" for name in missing), None)
