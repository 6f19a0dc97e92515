"""Install the last commit in every way that a user can, and run it outside the checkout.

    python3 scripts/test_install.py [--cuda 12|13] [sdist] [wheel] [git]

Each form is installed with and without a compiler, in a new environment. The wheel is that of
`make wheel`. There the commands, a spawned worker, the pytest plugin and the examples of earlier
manuals must run, and the commands must say so if the copy engine is missing. They use the emulator
unless --cuda is given, and then the examples that need a GPU run too.
"""

import argparse
import re
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import build_wheel
import old_examples
from isolation import ROOT, call, new_environment

FORMS = "sdist", "wheel", "git"
NO_ENGINE = "reinstall memotable on Linux with a C compiler"
SECCOMP_PROFILE = '{"defaultAction": "SCMP_ACT_ERRNO", "syscalls": []}'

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


@dataclass
class Installation:
    """A command that fails ends the script. Wrong output is noted, and the checks go on."""

    folder: Path
    cuda: str | None
    has_engine: bool
    problems: list[str] = field(default_factory=list)

    def run(self, program: str, *arguments: str, given: str = "") -> str:
        path, backend = self.folder / "venv/bin" / program, "cuda" if self.cuda else "emulated"
        return call(path, *arguments, cwd=self.folder, given=given, MEMOTABLE_BACKEND=backend)

    def expect(self, pattern: str, output: str) -> None:
        if not re.search(pattern, output):
            self.problems.append(f"expected {pattern!r} in:\n{output}")

    def expect_truth_about_engine(self, command: str, output: str) -> None:
        if (NO_ENGINE in " ".join(output.split())) == self.has_engine:
            must = "must not" if self.has_engine else "must"
            self.problems.append(f"`memotable {command}` {must} say {NO_ENGINE!r}:\n{output}")


def build(folder: Path) -> dict[str, str]:
    """The URL of each form. The wheel is built from the sdist, and that from a clean clone."""
    call("git", "clone", "--quiet", ROOT, "clone", cwd=folder)
    sdist, wheel = build_wheel.build(folder / "clone", folder / "dist")
    # An old pip refuses a git URL that names no host.
    urls = sdist.as_uri(), wheel.as_uri(), f"git+file://localhost{folder}/clone"
    return dict(zip(FORMS, urls, strict=True))


def install(folder: Path, form: str, url: str, compiler: bool, cuda: str | None) -> Installation:
    requirement = f"memotable[dask{f',cuda{cuda}' if cuda else ''}] @ {url}"
    missing = {} if compiler else {"CC": str(folder / "no-compiler")}
    # With a cache, pip would reuse the wheel that it had built with a compiler.
    new_environment(folder / "venv", "--no-cache-dir", requirement, "pytest", **missing)
    return Installation(folder, cuda, has_engine=compiler or form == "wheel")


def check_commands(it: Installation) -> None:
    output = it.run("memotable", "doctor")
    it.expect(f"copy engine +{'' if it.has_engine else 'un'}available", output)
    it.expect_truth_about_engine("doctor", output)
    it.expect("a growing holder(?s:.*)was equal", it.run("memotable", "demo", "--size", "16MiB"))
    it.expect("userfaultfd", it.run("memotable", "seccomp", given=SECCOMP_PROFILE))
    (it.folder / "job.py").write_text(JOB)
    for line in (
        "--limit 8GiB --report report.html -m job",
        "--limit 8GiB --profile -m job",
        "job.py --its --arguments",
    ):
        output = it.run("memotable", "run", *line.split())
        it.expect("4 hits, 1 miss(?s:.*)counts 1 worker", output)
    it.expect_truth_about_engine("run", output)
    it.expect("<style>", (it.folder / "report.html").read_text())
    (it.folder / "test_job.py").write_text(TEST)
    output = it.run("memotable", "run", "-m", "pytest", "--device-leaks", "test_job.py")
    it.expect("1 passed in (?s:.*)0 hits, 1 miss", output)


def run_examples(it: Installation, examples: dict[str, str]) -> int:
    """How many have run. Each library comes from its extra, just before its own examples."""
    libraries: list[str | None] = [None]
    if it.cuda:
        # Without the engine, the hook leaves these two alone, so their examples count no hits.
        left_alone = () if it.has_engine else ("torch", "numba")
        libraries += [each for each in old_examples.GPU_LIBRARIES if each not in left_alone]
    old_examples.write(examples, it.folder / "examples")
    count = 0
    for library in libraries:
        if it.cuda:  # One plain example sorts, and CuPy needs its extra to compile that kernel.
            extra = (library or "cupy") + "-cuda12" * (it.cuda == "12")
            it.run("pip", "install", "--no-compile", f"memotable[{extra}]", "ipython")
        for name, code in examples.items():
            if old_examples.library_of(code) == library:
                it.run("python", f"examples/{name}.py")
                count += 1
    return count


def check(form: str, url: str, compiler: bool, cuda: str | None, examples: dict[str, str]) -> bool:
    with tempfile.TemporaryDirectory() as name:
        it = install(Path(name), form, url, compiler, cuda)
        check_commands(it)
        ran = f"{run_examples(it, examples)} of {len(examples)} examples"
    how = "with a compiler" if compiler else "without a compiler"
    print(f"{form}, {how}: the commands, a worker and {ran} ran", flush=True)
    for problem in it.problems:
        print(f"FAILED: {problem}", flush=True)
    return not it.problems


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--cuda", choices=["12", "13"], help="run on the GPU, with this extra")
    parser.add_argument("forms", nargs="*", metavar="form", help=f"of {', '.join(FORMS)}")
    options = parser.parse_args()
    if unknown := set(options.forms) - set(FORMS):
        parser.error(f"the forms are {', '.join(FORMS)}, and not {', '.join(unknown)}")
    examples = old_examples.from_history()
    with tempfile.TemporaryDirectory() as name:
        urls = build(Path(name))
        passed = [
            check(form, urls[form], compiler, options.cuda, examples)
            for form in options.forms or FORMS
            for compiler in (True, False)
        ]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
