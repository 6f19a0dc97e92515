"""`memotable.jax.device_put`."""

from typing import Any

from memotable.api import MemoTable
from memotable.errors import UnsupportedArrayError
from memotable.hook.explicit import OWN_STREAM, HostArray, open_store
from memotable.host.layout import Layout, target_dtype
from memotable.libraries.jax.arrays import is_cuda, is_plain_dtype, zeros


def device_put(a: Any, device: Any = None, *, table: MemoTable | None = None) -> Any:
    """Return a JAX array with `a`'s values on one GPU, uploading only what is not cached.

    The call waits for the device's queued work and for the copy. The result comes from JAX's
    allocator and may be donated. With a table on the emulated backend it is on the CPU.

    Args:
        a: A host array, which gets JAX's dtype for it. A JAX array is passed to `jax.device_put`.
        device: The `jax.Device` to commit the result to. None is JAX's default, uncommitted.
        table: The table to cache in. None is `memotable.default_table()`.

    Raises:
        UnsupportedArrayError: JAX has no dtype for `a`.
    """
    import jax

    store = open_store(table)
    if isinstance(a, jax.Array):  # Tracers are among these.
        return jax.device_put(a, device)
    if device is not None and not isinstance(device, jax.Device):
        raise TypeError(f"device must be a jax.Device or None, not {type(device).__name__}")
    host = HostArray.of(a)
    dtype = jax.dtypes.canonicalize_dtype(target_dtype(host.array, None))
    layout = Layout.of(host.array, dtype, "C")
    if not is_plain_dtype(layout.dtype):
        raise UnsupportedArrayError(
            f"JAX has no dtype for {layout.dtype}: convert it to a numeric dtype first"
        )
    emulated, default = store.backend.name == "emulated", jax.config.jax_default_device
    if emulated and default is None:
        default = jax.local_devices(backend="cpu")[0]
    with jax.default_device(default):
        result = zeros(layout.shape, layout.dtype, device).block_until_ready()
    [found] = result.devices()
    if not (found.platform == "cpu" if emulated else is_cuda(found)):
        raise ValueError(f"a table on the {store.backend.name} backend cannot serve {found!r}")
    ordinal = 0 if emulated else found.local_hardware_id
    host.send(store, layout, result.unsafe_buffer_pointer(), ordinal, OWN_STREAM)
    return result
