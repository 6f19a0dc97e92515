"""Builds the copy engine. Everything else about the package is in pyproject.toml."""

import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("memotable", "_native")

engine = Extension(
    "memotable._native.engine",
    sources=sorted(map(str, SOURCES.glob("*.c"))),
    depends=sorted(map(str, SOURCES.glob("*.h"))),
    define_macros=[("Py_LIMITED_API", "0x030B0000"), ("_GNU_SOURCE", "1")],
    extra_compile_args=["-std=gnu11", "-O3", "-pthread", "-fvisibility=hidden"],
    extra_link_args=["-pthread"],
    libraries=["m", "dl"],
    py_limited_api=True,
    optional=True,  # Without a compiler the package still installs, and copies on one thread.
)

# The engine sleeps on futexes, and free-threaded Python has no stable ABI.
if sys.platform == "linux" and not sysconfig.get_config_var("Py_GIL_DISABLED"):
    setup(ext_modules=[engine], options={"bdist_wheel": {"py_limited_api": "cp311"}})
else:
    setup()
