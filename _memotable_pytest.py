"""The pytest plugin's option and marker. The checks themselves are in `memotable/leaks/`.

pytest loads this file in every run. It stands outside the package because importing that imports
NumPy, which only a run that asks for the checks should pay for.
"""

from __future__ import annotations  # A pytest that is too old for the checks must still start.

import pytest

_FLAG = "--device-leaks"
_DEFAULT_SIZE = "1MiB"


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    # pytest takes over the import of each package that ships a plugin, to rewrite its asserts.
    # `memotable run` would then not see the package's import begin, and could not install the hook.
    getattr(pluginmanager.rewrite_hook, "_must_rewrite", set()).discard("memotable")
    parser.getgroup("memotable").addoption(
        _FLAG,
        nargs="?",
        const=_DEFAULT_SIZE,
        metavar="SIZE",
        help="fail each test that leaves more than SIZE on the GPU, and name the holder "
        f"(default: {_DEFAULT_SIZE})",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> None:
    """Give a bare flag its size, or argparse would take the path after it for one."""
    if _FLAG in args:
        args[:] = [f"{_FLAG}={_DEFAULT_SIZE}" if arg == _FLAG else arg for arg in args]
        # pytest has parsed the paths once already, and looks there for the first conftest files.
        early_config.known_args_namespace.file_or_dir = parser.parse_known_args(args).file_or_dir


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "device_leaks(size): fail this test if it leaves more than that on the GPU"
    )
    if config.getoption(_FLAG) is not None:
        _start_checks(config)


def pytest_collection_finish(session: pytest.Session) -> None:
    if any(item.get_closest_marker("device_leaks") for item in session.items):
        _start_checks(session.config)


def _start_checks(config: pytest.Config) -> None:
    from memotable.leaks.plugin import register

    register(config, config.getoption(_FLAG), _DEFAULT_SIZE)
