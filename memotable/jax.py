"""The explicit form for JAX. Importing this module does not import JAX."""

from memotable.libraries.jax.explicit import device_put

__all__ = ["device_put"]
