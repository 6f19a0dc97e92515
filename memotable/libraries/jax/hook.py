"""JAX: `device_put`, `jnp.asarray`, `jnp.array`, NumPy arguments of jitted functions, downloads.

All these uploads end in `shard_args`, after JAX has traced, and has chosen the dtype, the sharding
and the commitment. So only the step from a host array to one device's buffer is replaced.

A jitted function's C++ path uploads by itself, except for an argument that has a layout, so large
NumPy arguments are given one. Wrapping `jax.jit` would slow every call, and `from_dlpack` would
commit the result.
"""

import importlib
import inspect
import os
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from memotable.cache.store import Store
from memotable.cuda.context import Context
from memotable.diagnostics.traffic import Reason, traffic
from memotable.hook import copies, rules
from memotable.hook.adapter import Adapter, UnrecognizedError, require, require_version
from memotable.hook.copies import DeclinedError, Upload, in_context
from memotable.hook.fallback import examine, guarded
from memotable.hook.state import HookState
from memotable.host import Array
from memotable.host.layout import Layout
from memotable.libraries.jax.arrays import (
    CompileBudget,
    is_plain_dtype,
    ordinal_of,
    wait_or_decline,
)
from memotable.sizes import MiB

# Each result takes a run of a small program, which is compiled once for each shape. So a copy must
# be this large to gain from a hit, and this large to gain from the engine alone.
MIN_BYTES, MIN_UNCACHED_BYTES = 8 * MiB, 16 * MiB
STOCK_BYTES_PER_S = 9e9

_PACKAGE = os.path.abspath(os.path.join(__file__, *[os.pardir] * 3))

# JAX 0.12 downloads through the second, unless its jaxlib is older.
_TO_HOST = "_single_device_array_to_np_array_did_copy", "_to_np_array_did_copy"
_PARTS = {
    "array": (f"ArrayImpl.{_TO_HOST[0]}", "ArrayImpl._copy_single_device_array_to_host_async"),
    "config": (
        "debug_infs",
        "debug_nans",
        "transfer_guard_device_to_host",
        "transfer_guard_host_to_device",
    ),
    "core": ("shaped_abstractify", "trace_state_clean"),
    "dtypes": ("canonicalize_dtype",),
    "interpreters.pxla": ("shard_args", "batched_device_put", "cc_shard_arg"),
    "layout": ("Layout",),
    "lib": ("guard_lib.thread_local_state", "_jax.PjitFunctionCache.clear_all"),
    "literals": ("TypedNdArray",),
    "mesh": ("get_concrete_mesh",),
    "numpy.array_constructors": ("array",),
    "pjit": ("_get_fastpath_data",),
    "source_info_util": ("register_exclusion",),
    "traceback_util": ("register_exclusion",),
}
_SIGNATURES = {
    "pxla.shard_args": ("shardings", "layouts", "copy_semantics", "args", "canonicalize"),
    "pjit._get_fastpath_data": ("executable", "out_tree", "args_flat"),
}


def _internals() -> Any:
    parts = SimpleNamespace()
    for path, names in _PARTS.items():
        try:
            module = importlib.import_module(f"jax._src.{path}")
        except ImportError:
            raise UnrecognizedError(f"this version has no jax._src.{path}") from None
        require(module, *names)
        setattr(parts, path.rpartition(".")[2], module)
    for name, expected in _SIGNATURES.items():
        part, _, function = name.partition(".")
        found = tuple(inspect.signature(getattr(getattr(parts, part), function)).parameters)
        if found[: len(expected)] != expected:
            raise UnrecognizedError(f"in this version {name} takes other arguments")
    return parts


def _nbytes(a: Any) -> int:
    """Up to JAX 0.9.1, a `TypedNdArray` is no ndarray, and has no `nbytes`."""
    return int(a.size * a.dtype.itemsize)


class JaxAdapter(Adapter):
    name = "jax"

    def __init__(self, module: Any, state: HookState) -> None:
        super().__init__(module, state)
        require_version("jax", module.__version__)
        self._jax = module
        self._src = src = _internals()
        self._arrays = np.ndarray, np.memmap, src.literals.TypedNdArray
        self._marked = type("Layout", (src.layout.Layout,), {})
        self._budget = CompileBudget()
        self._has_allocated = False
        # These arrays are being copied to the host by JAX already, by their ids.
        self._prefetched: dict[int, weakref.ref[Any]] = {}

    def patch(self) -> None:
        src, arrays = self._src, self._src.array.ArrayImpl
        for util in src.source_info_util, src.traceback_util:  # These frames are not the user's.
            util.register_exclusion(_PACKAGE)
        self.wrap(src.pxla, "shard_args", self._wrap_shard_args)
        self.wrap(src.pjit, "_get_fastpath_data", self._wrap_fast_path)
        self.wrap(self._jax.numpy, "array", self._wrap_array)
        self.patches.set(src.array_constructors, "array", self._jax.numpy.array)
        for name in _TO_HOST:
            if hasattr(arrays, name):
                self.wrap(arrays, name, self._wrap_to_host)
        self.wrap(arrays, "_copy_single_device_array_to_host_async", self._wrap_prefetch)
        if hasattr(src.lib._jax, "batched_copy_to_host_async"):
            self.wrap(src.lib._jax, "batched_copy_to_host_async", self._wrap_batched_prefetch)
        self._forget_fast_paths()

    def remove(self) -> None:
        self._forget_fast_paths()
        super().remove()
        self._forget_fast_paths()

    def _forget_fast_paths(self) -> None:
        """They are made again by the next calls, with no tracing or compiling."""
        self._src.lib._jax.PjitFunctionCache.clear_all()

    def _is_large(self, obj: Any, least: int) -> bool:
        return type(obj) in self._arrays and _nbytes(obj) >= least

    # Uploads

    def _wrap_fast_path(self, stock: Callable[..., Any]) -> Any:
        """A jitted function uploads in C++, except for an argument that has a layout."""

        def wanted(arg: Any) -> bool:
            """A profile also shows the batches that are large, though too small to gain."""
            return self._is_large(arg, rules.MIN_BYTES if traffic.profiling else MIN_BYTES)

        def get_data(executable: Any, tree: Any, flat: Any, *rest: Any, **options: Any) -> Any:
            data = stock(executable, tree, flat, *rest, **options)
            return examine(partial(with_layouts, data, flat), data)

        def with_layouts(data: Any, flat: Any) -> Any:
            if data is None or not self.state.active or not any(map(wanted, flat)):
                return data
            args = [*data.const_args, *flat]
            kept = [arg for arg, keep in zip(args, data.kept_var_bitvec, strict=True) if keep]
            layouts = [
                self._marked(tuple(range(arg.ndim)))
                if layout is None and wanted(arg) and ordinal_of(sharding) is not None
                else layout
                for arg, sharding, layout in zip(
                    kept, data.in_shardings, data.in_device_local_layouts, strict=True
                )
            ]
            return data._replace(in_device_local_layouts=layouts)

        return get_data

    def _wrap_shard_args(self, stock: Callable[..., Any]) -> Any:
        marked = self._marked

        def choose(shardings: Sequence[Any], layouts: list[Any], args: Sequence[Any]) -> list[int]:
            least = 0 if traffic.profiling else MIN_BYTES
            return [
                i
                for i, arg in enumerate(args)
                if self._is_large(arg, least)
                if layouts[i] is None and ordinal_of(shardings[i]) is not None
            ]

        def shard_args(
            shardings: Sequence[Any],
            layouts: Sequence[Any],
            copy_semantics: Sequence[Any],
            args: Sequence[Any],
            canonicalize: bool = True,
        ) -> Any:
            layouts = [None if type(layout) is marked else layout for layout in layouts]
            columns = shardings, layouts, copy_semantics, args
            chosen: list[int] = []
            if canonicalize:
                chosen = examine(partial(choose, shardings, layouts, args), chosen)
            ours = {i: self._upload(stock, *(column[i] for column in columns)) for i in chosen}
            if not ours:
                return stock(*columns, canonicalize)
            rest = ([item for i, item in enumerate(column) if i not in ours] for column in columns)
            others = iter(stock(*rest) if len(ours) < len(args) else ())
            return [ours[i] if i in ours else next(others) for i in range(len(args))]

        return shard_args

    def _allocating(self, work: Callable[[], Any]) -> Any:
        """Return `work()`. JAX's first allocation reserves its pool, which can take seconds."""
        is_first, self._has_allocated = not self._has_allocated, True
        return traffic.time_start(work) if is_first else work()

    def _upload(self, shard: Any, sharding: Any, layout: None, semantics: Any, a: Array) -> Any:
        def stock() -> Any:
            return self._allocating(partial(shard, [sharding], [layout], [semantics], [a]))[0]

        def ours(upload: Upload) -> Any:
            src, host = self._src, np.asarray(a)
            aval, [device] = src.core.shaped_abstractify(a), sharding.device_set
            guard = src.config.transfer_guard_host_to_device.value
            if guard not in (None, "allow") or not is_plain_dtype(aval.dtype):
                raise DeclinedError
            is_worthwhile = host.nbytes >= MIN_UNCACHED_BYTES and rules.engine_helps()
            if upload.reason and not (is_worthwhile and self._budget.pays_for_program(host)):
                raise upload.leave_to_library(ordinal_of(sharding))
            form = Layout(host, aval.dtype, "C")
            result = self._allocating(partial(self._budget.zeros, host, aval.dtype, device))
            # The memory is ours once the device has got to it. JAX's own copy need not wait for
            # that, so it is the quicker if the device is busy for longer than it takes.
            longest = host.nbytes / STOCK_BYTES_PER_S
            upload.waited += copies.seconds_of(partial(wait_or_decline, result, longest))

            def work(context: Context) -> None:
                upload.refuse_pinned()
                ptr = result.unsafe_buffer_pointer()
                copies.on_own_stream(context, partial(upload.send, context, form, ptr))

            in_context(upload.store.backend, ordinal_of(sharding), work)
            return src.pxla.batched_device_put(aval, sharding, [result], [device])

        def work(stock: Callable[[], Any]) -> Any:
            if (nbytes := _nbytes(a)) < MIN_BYTES:
                return copies.leave(self, "upload", nbytes, stock, Reason.SMALL)
            self._budget.note_upload(nbytes)
            return copies.upload(self, self.state, np.asarray(a), ours, stock)

        return guarded(work, stock)

    def _wrap_array(self, stock: Callable[..., Any]) -> Any:
        """Stock would narrow a float64 array on the host, to a new temporary each time."""

        def array(object: Any, dtype: Any = None, *args: Any, **options: Any) -> Any:
            is_ndarray = type(object) in (np.ndarray, np.memmap) and not args
            if is_ndarray and examine(partial(self._only_narrows, object, dtype, options), False):
                return stock(self._jax.device_put(object), dtype, **{**options, "copy": False})
            return stock(object, dtype, *args, **options)

        return array

    def _only_narrows(self, a: Array, dtype: Any, options: dict[str, Any]) -> bool:
        src = self._src
        if a.nbytes < MIN_BYTES or a.dtype.char not in "dDlLqQ" or not a.dtype.isnative:
            return False
        # Stock runs a program on the array, and these check that program's result.
        if src.config.debug_nans.value or src.config.debug_infs.value:
            return False
        placed = options.get("device") is not None or options.get("out_sharding") is not None
        if placed or not src.core.trace_state_clean() or not src.mesh.get_concrete_mesh().empty:
            return False
        narrow = src.dtypes.canonicalize_dtype(a.dtype)
        wanted = dtype is None or (isinstance(dtype, type | np.dtype | str) and narrow == dtype)
        is_guarded = src.config.transfer_guard_host_to_device.value not in (None, "allow")
        return bool(narrow != a.dtype and wanted and not is_guarded and self.state.active)

    # Downloads

    def _can_fetch(self, array: Any) -> bool:
        large = array.nbytes >= rules.MIN_BYTES and is_plain_dtype(array.dtype)
        return bool(large and self.state.active and ordinal_of(array.sharding) is not None)

    def _lets_prefetch(self, array: Any) -> bool:
        """Whether JAX is to begin its own download of the array. If so, we make none."""
        if self._can_fetch(array):
            # `device_get` asks for the values next, and the engine can beat this head start.
            is_next = self._src.lib.guard_lib.thread_local_state().explicit_device_get
            if is_next and rules.engine_helps():
                return False
            forget = partial(self._prefetched.pop, id(array))
            self._prefetched[id(array)] = weakref.ref(array, forget)
        return True

    def _wrap_prefetch(self, stock: Callable[[Any], None]) -> Any:
        def prefetch(array: Any) -> None:
            if examine(partial(self._lets_prefetch, array), True):
                stock(array)

        return prefetch

    def _wrap_batched_prefetch(self, stock: Callable[[Any], None]) -> Any:
        def prefetch(arrays: Any) -> None:
            if rest := examine(lambda: list(filter(self._lets_prefetch, arrays)), arrays):
                stock(rest)

        return prefetch

    def _wrap_to_host(self, stock: Callable[[Any], tuple[Array, bool]]) -> Any:
        def to_host(array: Any) -> tuple[Array, bool]:
            if id(array) in self._prefetched or not examine(partial(self._can_fetch, array), False):
                return stock(array)

            def work(stock: Callable[[], tuple[Array, bool]]) -> tuple[Array, bool]:
                ours = partial(self._fetch, array)
                return copies.download(
                    self, self.state, array.nbytes, array.block_until_ready, ours, stock
                )

            return guarded(work, lambda: stock(array))

        return to_host

    def _fetch(self, array: Any, store: Store) -> tuple[Array, bool]:
        layout, guard = array.format.layout, self._src.config.transfer_guard_device_to_host.value
        row_major = layout.major_to_minor == tuple(range(array.ndim)) and not layout.tiling
        if not row_major or guard not in (None, "allow"):
            raise DeclinedError
        host = np.empty(array.shape, array.dtype)
        ptr = array.unsafe_buffer_pointer()

        def work(context: Context) -> None:
            copies.fetch(store, context, host, ptr, context.stream)

        in_context(store.backend, ordinal_of(array.sharding), work)
        if array.is_deleted():  # Another thread has donated it meanwhile, and may have written it.
            raise DeclinedError
        host.flags.writeable = False
        return host, True


ADAPTER = JaxAdapter
