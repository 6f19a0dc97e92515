"""New environments, and commands that see nothing of the checkout or of the caller's settings."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def call(*command: str | Path, cwd: Path, given: str = "", **variables: str) -> str:
    """The command's output. The script ends if the command fails."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "MEMOTABLE"))}
    done = subprocess.run(
        command,
        cwd=cwd,
        env=inherited | variables,
        input=given,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if done.returncode:
        sys.exit(f"failed: {' '.join(map(str, command))}\n{done.stdout}")
    return done.stdout


def new_environment(folder: Path, *arguments: str, **variables: str) -> Path:
    """The folder of its programs. `arguments` are for `pip install`."""
    call(sys.executable, "-m", "venv", folder, cwd=folder.parent)
    call(folder / "bin/pip", "install", "--no-compile", *arguments, cwd=folder.parent, **variables)
    return folder / "bin"
