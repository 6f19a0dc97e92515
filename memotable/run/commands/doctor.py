"""`memotable doctor`: what this machine offers, and what to do about what it lacks."""

import contextlib
import functools
import os
import platform
import re
import textwrap
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import memotable
from memotable import hook
from memotable._native import loader
from memotable._native.cores import usable_cores
from memotable.cuda.context import Backend
from memotable.detect.advice import describe_detector
from memotable.detect.registry import registry
from memotable.diagnostics.transfers import format_seconds
from memotable.errors import BackendError, MemoTableError
from memotable.libraries.catalog import LIBRARIES
from memotable.libraries.modules import is_installed
from memotable.run.commands import measure
from memotable.settings import choose_libraries
from memotable.sizes import MiB, format_size

_PACKAGES = (
    "numpy",
    "psutil",
    "xxhash",
    "jinja2",
    "cuda-bindings",
    *(library.distribution for name, library in LIBRARIES.items() if name != "cupy"),
    "distributed",
)
_CUPY_BUILDS = ("cupy", "cupy-cuda12x", "cupy-cuda13x")
_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")

_HMM = (
    "HMM is on, and NVIDIA's driver does not serve kernels' faults on watched memory. If a kernel "
    "of yours reads a cached NumPy array through its host pointer, set MEMOTABLE_WATCH=0."
)

Lines = Iterator[tuple[str, str]]


def doctor() -> int:
    """What is missing is a finding, not a failure."""
    _section("Versions", _versions())
    _section("Host", _host())
    try:
        backend = measure.started()
    except BackendError as error:
        _section("Libraries", _hooks("there is no backend"))
        _section("Devices", iter([("backend", f"none: {error}")]))
        return 0
    is_emulated = backend.name == "emulated"
    _section("Libraries", _hooks("the backend is emulated" if is_emulated else None))
    _section("Devices", _devices(backend))
    _section("Upload rates", _rates(backend))
    return 0


def _section(title: str, lines: Lines) -> None:
    print(title)
    try:
        for label, text in lines:
            lead = f"  {label:23} "
            print(textwrap.fill(text, 100, initial_indent=lead, subsequent_indent=" " * len(lead)))
    except (MemoTableError, MemoryError) as error:
        print(f"  failed: {error}")


def _installed(names: tuple[str, ...]) -> dict[str, str]:
    versions = {}
    for name in names:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _versions() -> Lines:
    yield "memotable", memotable.__version__
    yield "python", f"{platform.python_version()} ({platform.python_implementation()})"
    builds = _installed(_CUPY_BUILDS)
    yield from builds.items() or [("cupy", "not installed")]
    if len(builds) > 1:
        yield "", "these builds of CuPy overwrite each other: uninstall all, then install one"
    versions = _installed(_PACKAGES)
    for name in _PACKAGES:
        yield name, versions.get(name, "not installed")


def _hooks(obstacle: str | None) -> Lines:
    """`obstacle` is what keeps the hook from acting even on a library that it recognizes."""
    obstacle = obstacle or hook.why_process_left_alone()
    if (cause := obstacle or loader.why_unavailable()) is not None:
        yield "CUDA driver", f"left alone: {cause}"
    else:
        yield "CUDA driver", "hooked: the large copies of any library take the engine"
    try:
        wanted = choose_libraries()
    except ValueError as error:
        yield "none is hooked", str(error)
        return
    for library in LIBRARIES:
        if not is_installed(library):
            yield library, "not installed"
        elif library not in wanted:
            yield library, "installed, but left alone: it is not in MEMOTABLE_LIBRARIES"
        elif (cause := hook.why_left_alone(library) or obstacle) is not None:
            yield library, f"installed, but left alone: {cause}"
        else:
            yield library, "installed and hooked"


def _host() -> Lines:
    yield "system", f"{platform.system()} {platform.release()} on {platform.machine()}"
    yield "cores", str(usable_cores())
    if (cause := loader.why_unavailable()) is not None:
        yield "copy engine", f"unavailable: {cause}"
        yield "", "Results are still right, but copies and digests run on the calling thread alone."
    elif loader.hash_functions() is None:
        yield "copy engine", "available, but this build of xxhash exports no hash for it to call"
        yield "", "Results are still right, but digests are taken on the calling thread alone."
    else:
        yield "copy engine", "available: copies and digests run on native threads"
    if registry.start() is not None:
        yield "write watch", "available: unchanged arrays are recognized without being read"
    else:
        yield "write watch", f"unavailable: {registry.cause}"
        yield "", "Results are still right: digests find changes, but each hit reads the array."
    yield "detector", describe_detector(os.environ.get("MEMOTABLE_VALIDATE") or "auto")
    with contextlib.suppress(OSError):
        if mode := re.search(r"\[(\w+)\]", _HUGE_PAGES.read_text()):
            advice = f": hits on large arrays are quicker with 'madvise' in {_HUGE_PAGES}"
            yield "huge pages", mode[1] + advice * (mode[1] == "never")
    for name, value in sorted(os.environ.items()):
        if name.startswith("MEMOTABLE_") or name == "CUDA_VISIBLE_DEVICES":
            yield name, value or "(empty)"


def _devices(backend: Backend) -> Lines:
    if backend.name == "emulated":
        yield "backend", "emulated: its device is host memory, so its rates are not a GPU's"
    else:
        yield "backend", backend.name
        major, minor = divmod(backend.driver.version(), 1000)
        yield "driver", f"for CUDA {major}.{minor // 10}"
    free, total = backend.mem_info()
    for device in range(backend.driver.device_count()):
        # Asking another device for its memory would start a context there.
        memory = "" if device else f", {format_size(free)} free of {format_size(total)}"
        yield f"device {device}", backend.driver.device_name(device) + memory
        model = backend.driver.memory_model(device)
        if model.host_page_tables:
            yield "", "It shares the host's page tables, so digests stand in for the write watch."
        elif model.hmm and registry.start() is not None:
            yield "warning", _HMM


def _rates(backend: Backend) -> Lines:
    most = 32 * MiB if backend.name == "emulated" else 256 * MiB
    x = measure.random_array(min(most, backend.mem_info()[0] // 8))

    def rate(seconds: float) -> str:
        return f"{x.nbytes / seconds / 1e9:.1f} GB/s"

    yield "array", f"{format_size(x.nbytes)}; the best of three runs, with the values checked"
    if backend.framework.has_allocator:
        yield "cupy.asarray", rate(measure.best_time(backend, backend.xp.asarray, x))
    upload = functools.partial(memotable.upload, backend=backend)
    yield "upload, pageable", rate(measure.best_time(backend, upload, x))
    locked = memotable.empty_pinned(x.shape, x.dtype, backend=backend)
    locked[...] = x
    yield "upload, pinned", rate(measure.best_time(backend, upload, locked))
    for label, validate in (("hit", "auto"), ("hit, digests only", "digest")):
        with memotable.MemoTable(backend=backend, validate=validate) as table:
            table.shared(x)
            yield label, format_seconds(measure.best_time(backend, table.shared, x))
