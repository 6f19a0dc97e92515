"""`memotable demo`: the three uses, each with what it has measured here."""

import os

from memotable.cuda.context import Backend
from memotable.errors import BackendError
from memotable.libraries.modules import is_installed
from memotable.run.commands import measure
from memotable.run.commands.demo_programs import show_copies, show_out_of_memory, working_library
from memotable.run.commands.demo_table import show_table
from memotable.sizes import parse_size


def demo(size: str) -> int:
    backend = _any_backend()
    is_emulated = backend.name == "emulated"
    library = None if is_emulated else working_library()

    _heading("1. Faster copies, with no change to the program")
    if library is not None:
        show_copies(library, _array_bytes(backend, size))
    elif is_emulated:
        print("This needs a GPU. The emulator has no CUDA driver to hook, so nothing is timed.")
    else:
        print("This needs CuPy or PyTorch, and neither is installed with support for this GPU.")

    _heading("2. An answer when a program runs out of memory")
    show_out_of_memory(library)

    _heading("3. For library authors: a weak table of device arrays, and reclaim()")
    if not is_emulated and not is_installed("cupy"):
        print("A table's arrays are CuPy's, which is not installed. So this part is emulated,")
        print("and its times are not a GPU's.")
        backend = measure.started("emulated")
    show_table(backend, _array_bytes(backend, size))
    print("\nEvery timed result was compared with the host array, and was equal.")
    return 0


def _any_backend() -> Backend:
    try:
        backend = measure.started()
    except BackendError as error:
        if os.environ.get("MEMOTABLE_BACKEND"):
            raise
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        print(f"Falling back to the emulated backend, because CUDA cannot start: {cause}")
        backend = measure.started("emulated")
    if backend.name == "emulated":
        print("backend: emulated. Its device is host memory, so its times are not a GPU's.")
    else:
        print(f"backend: {backend.name}, on {backend.driver.device_name(0)}")
    return backend


def _array_bytes(backend: Backend, size: str) -> int:
    free, total = backend.mem_info()
    return min(parse_size(size).of(total), free // 8)


def _heading(text: str) -> None:
    print(f"\n{text}\n{'-' * len(text)}", flush=True)
