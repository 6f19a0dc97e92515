"""Run the examples of earlier releases' manuals with this interpreter. Nothing is installed.

    python scripts/old_examples.py [--cuda] [--write FOLDER | --read FOLDER]

They come from git's history. For a machine that lacks it, --write saves them as scripts, and --read
runs those. They use the emulator unless --cuda is given, and then those that need a GPU run too.
"""

import argparse
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from isolation import ROOT, call

RELEASES = "8a1e5f4", "9670736"
GPU_LIBRARIES = "cupy", "torch", "jax", "numba"
BLOCK = re.compile(r"^```(python|py|ipython)\n(.*?)^```", re.MULTILINE | re.DOTALL)

# A block that is not marked "python" takes some names for granted. A word in it picks its setting.
SETTINGS = {
    "memotable.dask": """\
import distributed

with distributed.Client(processes=False, dashboard_address=None) as client:
    exec({!r})
""",
    "donate_argnums": """\
import jax
import numpy as np
import memotable

x, update = np.ones(1_000_000, np.float32), lambda state: state + 1
exec({!r})
state.block_until_ready()
""",
    "%%memotable": """\
import torch
from IPython import InteractiveShell

names = dict(model=torch.nn.Linear(1024, 1).cuda(), batches=torch.ones(3, 1024, 1024), losses=[])
shell = InteractiveShell.instance(user_ns=names)
for cell in "%load_ext memotable", {!r}:
    shell.run_cell(cell).raise_error()
assert len(names["losses"]) == 3
""",
}
# The one promise that has been withdrawn. That example checks its values in place of its hits.
REMEMBERED = "# A download that comes back is remembered.\n    assert table.stats().hits == 3\n"
VALUES = "\n    assert (x == np.random.default_rng(0).random(4_000_000) * 2**5).all()\n"
# numba-cuda needs this name, which NumPy 2.5 has dropped.
ROW_STACK = 'import numpy\nvars(numpy).setdefault("row_stack", numpy.vstack)\n'


def from_history() -> dict[str, str]:
    """Each example's code by its name. One that a later manual repeats is there once."""
    names: dict[str, str] = {}
    for name, code in _blocks():
        names.setdefault(code, name)
    if sum(REMEMBERED in code for code in names) != 1:
        sys.exit("exactly one example should count the hits of a remembered download")
    return {name: code.replace(REMEMBERED, VALUES) for code, name in names.items()}


def _blocks() -> Iterator[tuple[str, str]]:
    for release in RELEASES:
        paths = call("git", "ls-tree", "-r", "--name-only", release, cwd=ROOT).splitlines()
        for page in (path for path in paths if path.endswith(".md")):
            text = call("git", "show", f"{release}:{page}", cwd=ROOT)
            for number, (language, code) in enumerate(BLOCK.findall(text), 1):
                if language != "python":
                    [setting] = (each for word, each in SETTINGS.items() if word in code)
                    code = setting.format(code)
                prelude = ROW_STACK if library_of(code) == "numba" else ""
                yield f"{release}-{Path(page).stem}-{number}", prelude + code


def library_of(code: str) -> str | None:
    """The library for which the example needs a GPU, if any."""
    found = re.search(rf"^(?:import|from) ({'|'.join(GPU_LIBRARIES)})\b", code, re.MULTILINE)
    return found[1] if found else None


def write(examples: dict[str, str], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, code in examples.items():
        (folder / f"{name}.py").write_text(code)


def outcome_of(script: Path, cuda: bool) -> str:
    library = library_of(script.read_text())
    if library and not cuda:
        return "skipped: it needs --cuda"
    if library and not importlib.util.find_spec(library):
        return f"skipped: {library} is not installed"
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables = {"MEMOTABLE_BACKEND": "cuda" if cuda else "emulated", "PYTHONPATH": path}
    command = sys.executable, script
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    return f"failed:\n{done.stdout}{done.stderr}" if done.returncode else "passed"


def run(folder: Path, cuda: bool) -> int:
    if not (scripts := sorted(folder.glob("*.py"))):
        sys.exit(f"{folder} has no examples: save them there with --write")
    counts = dict.fromkeys(("passed", "failed", "skipped"), 0)
    for script in scripts:
        outcome = outcome_of(script, cuda)
        counts[outcome.partition(":")[0]] += 1
        print(f"{script.stem:24}{outcome}", flush=True)
    print(", ".join(f"{number} {word}" for word, number in counts.items()))
    return 1 if counts["failed"] else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--cuda", action="store_true", help="run on the GPU")
    place = parser.add_mutually_exclusive_group()
    place.add_argument("--write", type=Path, metavar="FOLDER", help="only save them as scripts")
    place.add_argument("--read", type=Path, metavar="FOLDER", help="run what --write has saved")
    options = parser.parse_args()
    if options.read:
        return run(options.read, options.cuda)
    examples = from_history()
    if options.write:
        write(examples, options.write)
        print(f"wrote {len(examples)} examples to {options.write}")
        return 0
    with tempfile.TemporaryDirectory() as name:
        write(examples, Path(name))
        return run(Path(name), options.cuda)


if __name__ == "__main__":
    sys.exit(main())
