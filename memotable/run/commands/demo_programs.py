"""The demo's first two parts: small programs, each run stock and then under `memotable run`."""

import os
import re
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import NamedTuple

import memotable
from memotable.errors import MemoTableError
from memotable.libraries.modules import is_installed


class Library(NamedTuple):
    """How a program says each thing, of the host array `x` and the device array `d`."""

    name: str
    upload: str
    wait: str
    download: str
    limit: str  # It allows the program 256 MiB, so that a shared card is not filled.


# None of this compiles a kernel, for which CuPy would need the CUDA toolkit.
LIBRARIES = (
    Library(
        "cupy",
        upload="cupy.asarray(x)",
        wait="cupy.cuda.Device().synchronize()",
        download="d.get()",
        limit="cupy.get_default_memory_pool().set_limit(size=256 << 20)",
    ),
    Library(
        "torch",
        upload="torch.from_numpy(x).cuda()",
        wait="torch.cuda.synchronize()",
        download="d.cpu().numpy()",
        limit="free, total = torch.cuda.mem_get_info()\n"
        "torch.cuda.set_per_process_memory_fraction((256 << 20) / total)",
    ),
)
_EMULATOR = Library(
    "memotable",
    upload="memotable.upload(x, backend=device)",
    wait="",
    download="",
    limit='device = memotable.testing.EmulatedBackend(memory="256MiB")',
)

_PROBE = "import numpy as np, {library.name}; x = np.ones(1); {library.upload}"
_COPIES = """\
import time
import numpy as np
import {library.name}

x = np.random.default_rng(0).random({count:_}, np.float32)
{library.wait}  # Start CUDA before the clock.
for _ in range(4):
    t0 = time.perf_counter()
    d = {library.upload}
    {library.wait}
    t1 = time.perf_counter()
    y = {library.download}
    t2 = time.perf_counter()
    assert np.array_equal(x, y)
    print(f"upload {{(t1 - t0) * 1e3:7.2f}} ms, download {{(t2 - t1) * 1e3:7.2f}} ms")
    del d, y
"""
_GROWS = """\
import numpy as np
import {library.name}

{library.limit}
history = []
for step in range(32):
    x = np.full(16 << 20, step, np.uint8)
    history.append({library.upload})
"""
_FRAMES = re.compile(r"^(Traceback .*\n)(?: .*\n)+", re.MULTILINE)
_STOCK, _UNDER_RUN = ("program.py",), ("-m", "memotable", "run", "program.py")


def working_library() -> Library | None:
    """The first that can upload. One that is installed may be built for the CPU alone."""
    for library in LIBRARIES:
        if is_installed(library.name):
            probe = _python(_PROBE.format(library=library), _STOCK)
            if probe.returncode == 0:
                return library
    return None


def show_copies(library: Library, nbytes: int) -> None:
    program = _COPIES.format(library=library, count=max(nbytes // 4, 1))
    _show("cat program.py", program)
    for arguments in _STOCK, _UNDER_RUN:
        done = _python(program, arguments)
        if done.returncode:
            raise MemoTableError(f"the demo's program has failed:\n{done.stdout}")
        _show(_command(arguments), done.stdout)


def show_out_of_memory(library: Library | None) -> None:
    """With no library, the program fills an emulated device."""
    program = _GROWS.format(library=library or _EMULATOR)
    variables = {} if library else {"MEMOTABLE_BACKEND": "emulated"}
    _show("cat program.py", program)
    for arguments in _STOCK, _UNDER_RUN:
        done = _python(program, arguments, **variables)
        if "OutOfMemoryError" not in done.stdout:
            raise MemoTableError(f"the demo's program has not run out of memory:\n{done.stdout}")
        _show(_command(arguments), _abridged(done.stdout))


def _python(
    program: str, arguments: tuple[str, ...], **variables: str
) -> subprocess.CompletedProcess[str]:
    """Run Python in a folder that has only the program, and outside any run that is under way."""
    environment = {k: v for k, v in os.environ.items() if k != "MEMOTABLE_RUN"} | variables
    root = Path(memotable.__file__).absolute().parents[1]
    if root.name not in ("site-packages", "dist-packages"):  # A checkout may not be installed.
        paths = filter(None, [str(root), environment.get("PYTHONPATH")])
        environment["PYTHONPATH"] = os.pathsep.join(paths)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "program.py").write_text(program)
        return subprocess.run(
            [sys.executable, *arguments],
            cwd=folder,
            env=environment | {"PYTHON_COLORS": "0"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )


def _command(arguments: tuple[str, ...]) -> str:
    return " ".join(["python", *arguments]).removeprefix("python -m ")


def _abridged(output: str) -> str:
    """Without the traceback's frames, and with only the start of the error's own long message."""
    return "\n".join(
        textwrap.shorten(line, 96) if "OutOfMemoryError" in line else line
        for line in _FRAMES.sub(r"\1  [...]\n", output).splitlines()
    )


def _show(command: str, output: str) -> None:
    print(f"$ {command}\n{textwrap.indent(output.rstrip(), '  ')}", flush=True)
