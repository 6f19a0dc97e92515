"""Install the last commit in every way that a user can, and run it outside the checkout.

    python3 scripts/test_install.py [--cuda 12|13] [sdist] [wheel] [git]

Each form is installed with and without a compiler, in a new environment. There the commands, a
spawned worker, the pytest plugin and every example of the first release's manual must run. They use
the emulator unless --cuda is given, and then the examples that import CuPy run too.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
RELEASE = "8a1e5f4"
FORMS = "sdist", "wheel", "git"

JOB = """
import multiprocessing

def work():
    import numpy as np
    import memotable

    x = np.arange(1 << 20)
    for _ in range(5):
        assert (memotable.download(memotable.asarray(x)) == x).all()

if __name__ == "__main__":
    worker = multiprocessing.get_context("spawn").Process(target=work)
    worker.start()
    worker.join()
    raise SystemExit(worker.exitcode)
"""
TEST = """
import numpy as np
import memotable

def test_upload():
    memotable.asarray(np.arange(1 << 20))
"""
# The manual's example for Dask takes a client for granted.
CLIENT = """
import distributed

with distributed.Client(processes=False, dashboard_address=None) as client:
    exec({!r})
"""


def call(*command, cwd, **variables):
    """The command's output. The script ends if the command fails."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "MEMOTABLE"))}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run(command, cwd=cwd, env=inherited | variables, **options)
    if done.returncode:
        sys.exit(f"failed: {' '.join(map(str, command))}\n{done.stdout}")
    return done.stdout


def expect(text, output):
    if not re.search(text, output):
        sys.exit(f"expected {text!r} in:\n{output}")


def new_environment(folder, requirement, **variables):
    call(sys.executable, "-m", "venv", folder, cwd=folder.parent)
    # With a cache, pip would reuse the wheel that it had built with a compiler.
    install = folder / "bin/pip", "install", "--no-cache-dir", "--no-compile", requirement
    call(*install, cwd=folder.parent, **variables)
    return folder / "bin"


def build(folder):
    """The URL of each form. The wheel is built from the sdist, and that from a clean clone."""
    call("git", "clone", "--quiet", ROOT, "clone", cwd=folder)
    tools = new_environment(folder / "tools", "build")
    call(tools / "python", "-m", "build", "--outdir", "dist", "clone", cwd=folder)
    [sdist], [wheel] = folder.glob("dist/*.tar.gz"), folder.glob("dist/*.whl")
    # An old pip refuses a git URL that names no host.
    urls = sdist.as_uri(), wheel.as_uri(), f"git+file://localhost{folder}/clone"
    return dict(zip(FORMS, urls, strict=True))


def released_examples():
    paths = call("git", "ls-tree", "-r", "--name-only", RELEASE, cwd=ROOT).split()
    for page in (path for path in paths if path.endswith(".md")):
        text = call("git", "show", f"{RELEASE}:{page}", cwd=ROOT)
        for code in re.findall(r"^```(?:python|py)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
            yield CLIENT.format(code) if "memotable.dask" in code else code


def check(url, compiler, has_engine, cuda, examples):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        requirement = f"memotable[dask{f',cuda{cuda}' if cuda else ''}] @ {url}"
        missing = {} if compiler else {"CC": str(folder / "no-compiler")}
        programs = new_environment(folder / "venv", requirement, **missing)
        if cuda:  # One example sorts, and CuPy needs the toolkit to compile that kernel.
            call(programs / "pip", "install", f"cupy-cuda{cuda}x[ctk]", cwd=folder)

        def run(program, *arguments):
            backend = "cuda" if cuda else "emulated"
            return call(programs / program, *arguments, cwd=folder, MEMOTABLE_BACKEND=backend)

        expect(f"copy engine +{'' if has_engine else 'un'}available", run("memotable", "doctor"))
        expect("was equal", run("memotable", "demo", "--size", "16MiB"))
        (folder / "job.py").write_text(JOB)
        for line in "job.py --its --arguments", "--limit 8GiB --report report.html -m job":
            expect("4 hits, 1 miss.*\n.*counts 1 worker", run("memotable", "run", *line.split()))
        expect("<style>", (folder / "report.html").read_text())
        call(programs / "pip", "install", "pytest", cwd=folder)
        (folder / "test_job.py").write_text(TEST)
        output = run("memotable", "run", "-m", "pytest", "--device-leaks", "test_job.py")
        expect("1 passed in (?s:.*)0 hits, 1 miss", output)
        for code in examples:
            run("python", "-c", code)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--cuda", choices=["12", "13"], help="run on the GPU, with this extra")
    parser.add_argument("forms", nargs="*", metavar="form", help=f"of {', '.join(FORMS)}")
    options = parser.parse_args()
    if unknown := set(options.forms) - set(FORMS):
        parser.error(f"the forms are {', '.join(FORMS)}, and not {', '.join(unknown)}")
    every = list(released_examples())
    examples = [code for code in every if options.cuda or "import cupy" not in code]
    with tempfile.TemporaryDirectory() as name:
        urls = build(Path(name))
        for form in options.forms or FORMS:
            for compiler in True, False:
                check(urls[form], compiler, compiler or form == "wheel", options.cuda, examples)
                how = "with a compiler" if compiler else "without a compiler"
                ran = f"{len(examples)} of {len(every)} examples"
                print(f"{form}, {how}: the commands, a worker and {ran} ran", flush=True)


if __name__ == "__main__":
    main()
