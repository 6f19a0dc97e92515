"""PyTorch's tensors, its caching allocators, and its cuBLAS workspaces."""

import functools
import inspect
import os
import re
import threading
from collections.abc import Callable, Iterator, MutableSequence, Sequence
from itertools import repeat
from operator import is_
from types import SimpleNamespace
from typing import Any

from memotable.concurrency.interrupts import atomic, ignoring, reraise_interrupt
from memotable.libraries import peek
from memotable.libraries.memory import (
    HOST,
    LibraryCache,
    LibraryMemory,
    MemoryRange,
    PoolUsage,
    Segment,
)
from memotable.libraries.modules import imported
from memotable.libraries.torch.autograd import checkpoint_inputs, walk_graphs
from memotable.libraries.torch.roles import count_roles
from memotable.sizes import KiB, MiB

_ALLOCATOR_VARIABLES = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"
_POOL_SIZES = "reserved_bytes", "allocated_bytes"
_CSR_PARTS = "crow_indices", "col_indices", "values"
_CSC_PARTS = "ccol_indices", "row_indices", "values"
_SPARSE_PARTS = {
    "torch.sparse_coo": ("_indices", "_values"),
    "torch.sparse_csr": _CSR_PARTS,
    "torch.sparse_bsr": _CSR_PARTS,
    "torch.sparse_csc": _CSC_PARTS,
    "torch.sparse_bsc": _CSC_PARTS,
}


def started_torch() -> Any:
    """The module, if it has begun to use CUDA."""
    torch = imported("torch")
    return torch if torch is not None and torch.cuda.is_initialized() else None


def ordinal_of(device: Any) -> int | None:
    """The number of a CUDA device, or HOST. Other kinds of device have none."""
    kind = device.type
    return device.index if kind == "cuda" else HOST if kind == "cpu" else None


def memory_fraction(torch: Any, device: int) -> float:
    """This raises RuntimeError for a pluggable allocator, such as RMM, which has no such limit."""
    native, cuda = torch._C, torch.cuda
    if device == native._cuda_getDevice():  # Every large upload comes here.
        return float(native._cuda_getMemoryFraction(device))
    if device >= cuda.device_count():
        return 1.0
    with cuda.device(device):  # Some versions would leave that device current.
        return float(native._cuda_getMemoryFraction(device))


class TorchMemory(LibraryMemory):
    name = "torch"
    allocator_files = ("libc10_cuda",)
    limit_setting = "torch.cuda.set_per_process_memory_fraction"
    out_of_memory_message = (
        r"(CUDA out of memory|OutOfMemoryError Allocation on device)"
        r"(.*?(Tried to allocate|Requested *:) (?P<size>[\d.]+) (?P<unit>[bKMG]))?"
        r"(\w+\. GPU (?P<device>\d+))?"
    )

    @functools.cached_property
    def _extension(self) -> dict[str, Any]:
        return peek.module_globals("torch._C")

    @functools.cached_property
    def _getters(self) -> SimpleNamespace:
        """The base classes' own descriptors, which a subclass cannot override."""
        tensor, storage = (vars(self._extension[cls]) for cls in ("TensorBase", "StorageBase"))
        names = "dtype", "grad", "grad_fn", "is_leaf", "layout", "retains_grad", "shape"
        getters = {name: tensor[name].__get__ for name in names}
        getters["storage_device"] = storage["device"].__get__
        return SimpleNamespace(**getters, plain_class=imported("torch").Tensor)

    def array_types(self) -> tuple[type, ...]:
        classes = peek.imported_classes("torch._C", "TensorBase")
        checkpoints = peek.imported_classes("torch.utils.checkpoint", "_CheckpointFrame")
        return classes + checkpoints if classes and imported("torch") else ()

    def inner_types(self) -> tuple[type, ...]:
        return peek.imported_classes("torch._C", "StorageBase")

    def borrower_types(self) -> tuple[type, ...]:
        return peek.imported_classes("torch.optim.optimizer", "Optimizer")

    def run_without_user_hooks(self, work: Callable[[], None]) -> None:
        inner = functools.partial(_run_in_scope, self._extension["_DisableTorchDispatch"], work)
        _run_in_scope(self._extension["DisableTorchFunction"], inner)

    def memory_of(self, array: Any) -> list[MemoryRange]:
        try:
            return self._memory_of(array)
        except (RuntimeError, TypeError) as error:  # Batched and traced tensors have no storage.
            reraise_interrupt(error)
            return []

    def _memory_of(self, array: Any) -> list[MemoryRange]:
        cls, device_of = self._extension["StorageBase"], self._getters.storage_device
        return [
            MemoryRange(device, start, cls.nbytes(storage))
            for storage in ([array] if peek.is_a(array, cls) else self._storages(array))
            if (device := ordinal_of(device_of(storage))) is not None
            and (start := cls.data_ptr(storage))
        ]

    def _storages(self, tensor: Any) -> list[Any]:
        extension = self._extension
        cls = extension["TensorBase"]
        if not peek.is_a(tensor, cls):
            return []
        # A subclass with this key answers through its own code, and wraps tensors as attributes.
        is_subclass = type(tensor) is not self._getters.plain_class
        if is_subclass and extension["_dispatch_keys"](tensor).has(extension["DispatchKey"].Python):
            return []
        if parts := _SPARSE_PARTS.get(str(self._getters.layout(tensor))):
            return [cls.untyped_storage(getattr(cls, part)(tensor)) for part in parts]
        return [cls.untyped_storage(tensor)]

    def describe(self, array: Any) -> tuple[tuple[int, ...], str]:
        get = self._getters
        with ignoring(RuntimeError, TypeError):  # A storage or a nested tensor has no shape.
            return tuple(get.shape(array)), str(get.dtype(array)).removeprefix("torch.")
        return (sum(memory.nbytes for memory in self.memory_of(array)),), "bytes"

    def hidden_referents(self, array: Any) -> Sequence[object]:
        get, is_tensor = self._getters, peek.is_a(array, self._extension["TensorBase"])
        if not is_tensor and not peek.is_a(array, self._extension["StorageBase"]):
            return checkpoint_inputs(array)
        # Asking any other tensor for its gradient warns.
        if is_tensor and (get.is_leaf(array) or get.retains_grad(array)):
            return () if (grad := get.grad(array)) is None else (grad,)
        return ()

    def path_to_hidden(self, array: Any) -> str | None:
        return ".grad" if peek.is_a(array, self._extension["TensorBase"]) else None

    def _grad_fn(self, array: Any) -> Any:
        if peek.is_a(array, self._extension["TensorBase"]) and not self._getters.is_leaf(array):
            with ignoring(RuntimeError):  # Some views refuse once their base has been changed.
                return self._getters.grad_fn(array)
        return None

    def saved_by_autograd(
        self, arrays: Sequence[Any], seen: dict[int, object], links: MutableSequence[int]
    ) -> Iterator[tuple[int, Sequence[object]]]:
        roots = [pair for pair in enumerate(map(self._grad_fn, arrays)) if pair[1] is not None]
        for position, node in roots:
            links.extend((id(arrays[position]), id(node)))
        return walk_graphs(roots, seen, links) if roots else iter(())

    def roles(self, device: int, error: BaseException, deadline: float) -> dict[str, int]:
        roles: dict[str, int] = {}
        self.run_without_user_hooks(
            lambda: roles.update(count_roles(self, device, error, deadline))
        )
        return roles

    def devices(self) -> list[int]:
        if (torch := started_torch()) is None:
            return []
        return list(filter(torch.cuda.memory_reserved, range(torch.cuda.device_count())))

    def pool(self, device: int) -> PoolUsage | None:
        # `memory_reserved` and its kin each flatten and sort all of these.
        stats = torch.cuda.memory_stats_as_nested_dict(device) if (torch := started_torch()) else {}
        total, live = (stats.get(name, {}).get("all", {}).get("current", 0) for name in _POOL_SIZES)
        return PoolUsage(live, max(total - live, 0)) if total else None

    def limit(self, device: int, total: int) -> int | None:
        fraction = memory_fraction(started_torch(), device)
        return int(fraction * total) if fraction < 1 else None

    def caches_and_segments(self, device: int) -> tuple[list[LibraryCache], list[Segment]]:
        if (torch := started_torch()) is None:
            return [], []
        segments = [each for each in _snapshot(torch) if each["device"] == device]
        shared = [each for each in segments if not any(each["segment_pool_id"])]
        private = [each for each in segments if any(each["segment_pool_id"])]
        compiled = _pools_of_torch_compile() if private else set()
        plans = torch.backends.cuda.cufft_plan_cache[device].size
        caches = [
            _cublas_workspaces(torch, device, segments),
            LibraryCache(
                "the CUDA graphs of torch.compile",
                sum(_cached_bytes(s) for s in private if tuple(s["segment_pool_id"]) in compiled),
                "drop the compiled model's outputs, call torch.compiler.reset(), then reclaim()",
            ),
            LibraryCache(
                "PyTorch's private pools",
                sum(
                    _cached_bytes(s) for s in private if tuple(s["segment_pool_id"]) not in compiled
                ),
                "drop each CUDAGraph and MemPool, and the tensors made in it; then reclaim()",
            ),
            LibraryCache(
                "PyTorch's cuFFT plan cache", None if plans else 0, "reclaim(caches=True) frees it"
            ),
        ]
        split = [
            Segment(each["address"], each["total_size"], _cached_bytes(each))
            for each in shared
            # An expandable segment gives its idle pages back one by one.
            if 0 < each["active_size"] < each["total_size"] and not each.get("is_expandable")
        ]
        return [cache for cache in caches if cache.nbytes != 0], split

    def fragmentation_remedy(self) -> str:
        settings = "".join(os.environ.get(name, "") for name in _ALLOCATOR_VARIABLES)
        if "expandable_segments:True" in settings.replace(" ", ""):
            return super().fragmentation_remedy()
        return f"start it with {_ALLOCATOR_VARIABLES[0]}=expandable_segments:True"

    def pinned_cache(self) -> LibraryCache | None:
        if (torch := started_torch()) is None:
            return None
        # PyTorch's count of bytes in use misses most frees, so only the total is of any use.
        stats = torch.cuda.host_memory_stats()
        nbytes = stats.get("reserved_bytes.current") or stats.get("allocated_bytes.current")
        remedy = "reclaim() frees the blocks that no tensor uses"
        return LibraryCache("PyTorch's pinned blocks", nbytes, remedy) if nbytes else None

    def trim(self, device: int) -> None:
        if torch := _torch_outside_capture():
            torch.cuda.empty_cache()

    def trim_pinned(self) -> None:
        if _torch_outside_capture() and (empty := self._extension.get("_host_emptyCache")):
            empty()

    def clear_caches(self, device: int) -> None:
        if torch := _torch_outside_capture():
            self._extension["_cuda_clearCublasWorkspaces"]()
            torch.backends.cuda.cufft_plan_cache[device].clear()


def _run_in_scope(kind: Callable[[], Any], work: Callable[[], None]) -> None:
    """As `with kind()`, for a scope in C. No signal can come between its start and the `try`."""
    scope = atomic(kind)  # Some of PyTorch's scopes start as soon as they are made.
    try:
        scope.__enter__()
        work()
    finally:
        scope.__exit__(None, None, None)


def _torch_outside_capture() -> Any:
    torch = started_torch()
    return None if torch is None or torch.cuda.is_current_stream_capturing() else torch


def _snapshot(torch: Any) -> list[dict[str, Any]]:
    if torch.cuda.get_allocator_backend() != "native":  # No other allocator has snapshots.
        return []
    snapshot = torch.cuda.memory_snapshot
    brief = "include_traces" in inspect.signature(snapshot).parameters
    return list(snapshot(include_traces=False) if brief else snapshot())


def _pools_of_torch_compile() -> set[tuple[int, ...]]:
    """The ids of the pools of mode="reduce-overhead". Only the collector can list all threads'."""
    kinds = peek.imported_classes("torch._inductor.cudagraph_trees", "CUDAGraphTreeManager")
    if not kinds:
        return set()
    managers = list(peek.tracked_objects(lambda types: map(is_, types, repeat(kinds[0]))))
    return {tuple(getattr(manager, "cuda_graphs_thread_pool", ())) for manager in managers}


def _cached_bytes(segment: dict[str, Any]) -> int:
    return int(segment["total_size"] - segment["active_size"])


def _cublas_workspaces(torch: Any, device: int, segments: list[dict[str, Any]]) -> LibraryCache:
    """Estimate the workspaces, which PyTorch does not list.

    Each stream has a live block of a known size for each thread.
    """
    sizes = _cublas_workspace_sizes(torch)
    streams: dict[int, list[MemoryRange]] = {}
    for segment in segments:
        for block in segment["blocks"]:
            if block["state"] == "active_allocated" and block["requested_size"] in sizes:
                memory = MemoryRange(device, block["address"], block["size"])
                streams.setdefault(segment["stream"], []).append(memory)
    threads = threading.active_count() + 1  # Autograd has a thread that Python does not know.
    return LibraryCache(
        "PyTorch's cuBLAS workspaces",
        sum(memory.nbytes for blocks in streams.values() for memory in blocks[:threads]),
        "reclaim(caches=True) frees them, which is safe unless a captured CUDA graph uses them",
        [memory for blocks in streams.values() for memory in blocks],
        estimated=True,
    )


def _cublas_workspace_sizes(torch: Any) -> set[int]:
    if ask := getattr(torch.backends.cuda, "cublas_workspace_size", None):
        return {ask()}
    setting = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", ""))
    if setting:
        return {sum(int(size) * KiB * int(count) for size, count in setting)}
    return {32 * MiB, 8 * MiB + 128 * KiB}  # These are the defaults from Hopper on, and before it.


MEMORY = TorchMemory()
