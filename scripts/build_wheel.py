"""Build the sdist, and from it a manylinux wheel for this machine's processor.

    python3 scripts/build_wheel.py [folder]

It needs only the standard library. The compiler is Zig's, from PyPI, which brings the headers and
the symbols of an old glibc. So the wheel does not depend on the glibc of this machine.
"""

import argparse
import os
import platform
import shlex
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

from isolation import ROOT, call, new_environment

TOOLS = "auditwheel>=6.8,<7", "build>=1.2", "patchelf>=0.17", "ziglang>=0.17,<0.18"
GLIBC = "2.17"
MACHINE = platform.machine()
ENGINE = "memotable/_native/engine.abi3.so"

# A function that the old glibc lacks links all the same, with no version. auditwheel accepts that.
UNRESOLVED = """
import sys
from elftools.elf.elffile import ELFFile

elf = ELFFile.load_from_path(sys.argv[1])
versions = elf.get_section_by_name(".gnu.version").iter_symbols()
for symbol, version in zip(elf.get_section_by_name(".dynsym").iter_symbols(), versions):
    is_needed = symbol["st_shndx"] == "SHN_UNDEF" and symbol["st_info"]["bind"] == "STB_GLOBAL"
    is_pythons = symbol.name.startswith(("Py", "_Py"))
    if is_needed and not is_pythons and version["ndx"] in ("VER_NDX_LOCAL", "VER_NDX_GLOBAL"):
        print(symbol.name)
"""


def compiler_variables(python: Path) -> dict[str, str]:
    """These replace the flags of this Python and of the shell, which may suit only this machine."""
    cc = shlex.join([str(python), "-m", "ziglang", "cc", f"--target={MACHINE}-linux-gnu.{GLIBC}"])
    return {
        "CC": cc,
        "LDSHARED": f"{cc} -shared",
        "CFLAGS": "-DNDEBUG -fwrapv",
        "CPPFLAGS": "-idirafter /usr/include",  # Debian keeps a part of pyconfig.h below there.
        "LDFLAGS": "-lunwind -s",  # Zig has its own _Unwind_Backtrace, and links it statically.
    }


def check_engine(wheel: Path, python: Path, log: str) -> None:
    """setup.py lets a build go on without the engine, but a wheel must have one that loads."""
    with zipfile.ZipFile(wheel) as archive:
        if ENGINE not in archive.namelist():
            sys.exit(f"{log}\nThe copy engine did not build. The compiler's errors are above.")
        engine = Path(archive.extract(ENGINE, wheel.parent))
    if names := call(python, "-c", UNRESOLVED, engine, cwd=wheel.parent).split():
        sys.exit(f"The copy engine uses {', '.join(names)}, which glibc {GLIBC} does not have.")
    call(python, "-c", "import engine", cwd=engine.parent)


def build(source: Path, destination: Path) -> tuple[Path, Path]:
    """The sdist and the wheel. Neither reaches `destination` unless all the checks pass."""
    if sys.platform != "linux" or sys.version_info < (3, 11):
        sys.exit("The wheel needs Linux and Python 3.11 or later: try `make PYTHON=python3.11 ...`")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tools = new_environment(folder / "tools", *TOOLS)
        python = tools / "python"
        compiler = compiler_variables(python)
        log = call(python, "-m", "build", "--outdir", "plain", source, cwd=folder, **compiler)
        [sdist], [plain] = folder.glob("plain/*.tar.gz"), folder.glob("plain/*.whl")
        check_engine(plain, python, log)
        tag = f"manylinux_{GLIBC.replace('.', '_')}_{MACHINE}"
        repair = "repair", "--plat", tag, "--only-plat", "--wheel-dir", "tagged"
        path = os.pathsep.join([str(tools), *os.get_exec_path()])  # auditwheel runs patchelf.
        call(tools / "auditwheel", *repair, plain, cwd=folder, PATH=path)
        [wheel] = folder.glob("tagged/*-cp311-abi3-*.whl")
        destination.mkdir(parents=True, exist_ok=True)
        return Path(shutil.copy(sdist, destination)), Path(shutil.copy(wheel, destination))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", nargs="?", type=Path, default=ROOT / "dist", help="default: dist")
    print(*build(ROOT, parser.parse_args().folder), sep="\n")


if __name__ == "__main__":
    main()
