"""The package as a whole: its exports, its import, its layers and its variables."""

import ast
import graphlib
import importlib.resources
import tomllib

import pytest
from packaging.requirements import Requirement
from support import ROOT, run_python, start_python

import memotable
from memotable.libraries.catalog import ARRAY_LIBRARIES

TESTED_VERSIONS = {each.distribution: each.tested for each in ARRAY_LIBRARIES.values()}

# Lowest first. A module may import from its own folder, and from any row before its own.
LAYERS = [
    {"errors", "sizes", "tracing"},
    {"concurrency"},
    {"_native"},
    {"host"},
    {"libraries"},
    {"settings"},
    {"cuda"},
    {"memory", "detect"},
    {"copy"},
    {"cache"},
    {"diagnostics"},
    {"api"},
    {"remote"},
    {"pressure"},
    {"hook"},
    {"plugins"},
    {"torch", "jax", "notebook", "resources", "testing"},
    {"exports"},
    {"__init__"},
    {"run", "dask", "leaks"},
    {"__main__"},
]
RANKS = {name: rank for rank, names in enumerate(LAYERS) for name in names}
# These files of a library's folder build on the rest of the package, which loads them by name.
PLUGINS = {"allocators", "arrays", "checkpoints", "explicit", "framework", "hook", "stand_ins"}
EXPORTS = """
    MemoTable Stats Reclaimed Report DeviceBuffer Transfer
    MemoTableError OutOfMemoryError UnsupportedArrayError FreedError ForeignPointerError
    BackendError
    asarray shared lookup discard default_table reclaim report
    upload download pinned empty_pinned upload_async download_async map_chunks
    install uninstall using_resource resources testing
"""


def test_the_exports_are_pinned():
    assert sorted(memotable.__all__) == sorted(EXPORTS.split())
    assert [name for name in memotable.__all__ if not hasattr(memotable, name)] == []
    kinds = ("Driver", "Pool", "Cupy", "Caching", "Tracking")
    assert set(memotable.resources.__all__) - {"Resource"} == {f"{k}Resource" for k in kinds}
    assert memotable.testing.__all__ == ["EmulatedBackend"]
    assert importlib.resources.files(memotable).joinpath("py.typed").is_file()


def test_the_version_is_the_distributions():
    assert f'\nversion = "{memotable.__version__}"\n' in (ROOT / "pyproject.toml").read_text()


def test_the_extras_install_only_releases_that_the_hook_supports():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    for package, (oldest, (major, minor)) in TESTED_VERSIONS.items():
        library = package.partition("-")[0]
        ranges = [Requirement(extras[name][0]).specifier for name in (library, f"{library}-cuda12")]
        assert any("{}.{}".format(*oldest) in each for each in ranges)
        assert [f"{major}.{minor}" in ranges[0], f"{major}.{minor + 1}" in ranges[0]] == [
            True,
            False,
        ]
    assert "jax=={}.{}.0 ".format(*TESTED_VERSIONS["jax"][0]) in (ROOT / ".ci/run").read_text()


def imports_of(path):
    """The full names of all that a file imports, also inside functions."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def module_imports():
    """For each of the package's modules, those of the others that it imports."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "memotable").rglob("*.py")
    }
    return {
        module: {name if name in paths else name.rpartition(".")[0] for name in imports_of(path)}
        & paths.keys() - {module}
        for module, path in paths.items()
    }


def layer_of(module):
    _, folder, *rest = f"{module}.__init__".split(".")
    return "plugins" if folder == "libraries" and PLUGINS & {*rest} else folder


def test_imports_point_only_down_the_layers():
    upward = [
        f"{module} imports {other}"
        for module, others in module_imports().items()
        for other in others
        if layer_of(other) != layer_of(module) and RANKS[layer_of(other)] >= RANKS[layer_of(module)]
    ]
    assert upward == []


def test_no_imports_form_a_circle():
    imports = module_imports()
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert sorted(order) == sorted(imports)


def private_accesses(source):
    """Private names that a module takes from elsewhere: any that it does not define itself."""
    nodes = list(ast.walk(ast.parse(source)))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    on_self = [node for node in attributes if getattr(node.value, "id", None) == "self"]
    own = {node.attr for node in on_self} | {getattr(node, "name", None) for node in nodes}
    imported = [a.name for node in nodes if isinstance(node, ast.ImportFrom) for a in node.names]
    used = {node.attr for node in attributes} - own | set(imported)
    return {name for name in used if name.startswith("_") and not name.endswith("__")}


def test_private_accesses_are_found():
    source = "from a import _b\nclass C:\n def f(self, c): self._d, c._d, c._e"
    assert private_accesses(source) == {"_b", "_e"}


def test_no_module_reaches_into_another():
    others = {"_asdict", "_at_fork_reinit", "_getframe", "_is_owned", "_make", "_replace"}
    others |= {"_current_exceptions", "_current_frames", "_exit", "_lru_cache_wrapper"}
    found = {
        str(path.relative_to(ROOT)): names
        for path in (ROOT / "memotable").rglob("*.py")
        if path.parents[1].name != "libraries"  # Those rely on their library's private names.
        if (names := private_accesses(path.read_text(encoding="utf-8")) - others)
    }
    assert found == {}


def test_only_the_adapters_import_an_array_library():
    users = {
        path.relative_to(ROOT / "memotable").parts[0]
        for path in (ROOT / "memotable").rglob("*.py")
        if {name.partition(".")[0] for name in imports_of(path)} & {"cupy", "torch", "jax", "numba"}
    }
    assert users == {"libraries"}


def test_importing_has_no_side_effect():
    code = """
        import logging, sys, threading
        before = set(sys.modules)  # cuda-bindings 12.9 imports itself at start-up
        import memotable, memotable.run.commands
        heavy = {"cupy", "cuda", "torch", "jax", "numba", "distributed", "IPython", "psutil"}
        heavy |= {"importlib.metadata"}
        heavy &= set(sys.modules) - before
        print(heavy, threading.active_count(), logging.getLogger("memotable.gc").handlers)
    """
    result = run_python(code, MEMOTABLE_BACKEND="", MEMOTABLE_TRACE="1")
    assert (result.stdout, result.stderr) == ("set() 1 []\n", "")


@pytest.mark.parametrize("arguments", [[], ["run"]])
def test_any_other_program_than_the_command_gets_every_name_at_once(arguments):
    code = "import memotable; print(set(memotable.__all__) - set(vars(memotable)))"
    assert run_python(code, *arguments).stdout == "set()\n"


def test_so_does_another_package_whose_own_command_is_called_run(tmp_path):
    (tmp_path / "tool").mkdir()
    (tmp_path / "tool/__init__.py").write_text("from memotable import shared")
    (tmp_path / "tool/__main__.py").write_text("import tool; print(tool.shared.__name__)")
    assert start_python("-m", "tool", "run", cwd=tmp_path).stdout == "shared\n"


def test_the_diagnostics_are_loaded_by_the_first_report():
    code = """
        import sys, memotable
        for use in lambda: memotable.asarray([1]), memotable.report:
            use()
            print("memotable.diagnostics.holders" in sys.modules)
    """
    assert run_python(code).stdout == "False\nTrue\n"


def last_error(code, **environment):
    result = run_python(code, **environment)
    assert result.returncode == 1
    return result.stderr.splitlines()[-1]


def test_without_cupy_the_error_names_the_extra_and_the_emulator():
    code = "import sys, memotable; sys.modules['cupy'] = None; memotable.asarray([1])"
    error = last_error(code, MEMOTABLE_BACKEND="")
    for part in "BackendError", "cupy", "memotable[cuda13]", "MEMOTABLE_BACKEND=emulated":
        assert part in error


def test_without_a_device_the_error_names_the_emulator():
    code = "import memotable; memotable.asarray([1])"
    error = last_error(code, MEMOTABLE_BACKEND="", CUDA_VISIBLE_DEVICES="")
    assert "BackendError" in error
    assert "MEMOTABLE_BACKEND=emulated" in error


def test_without_distributed_the_error_names_the_extra():
    error = last_error("import sys; sys.modules['distributed'] = None; import memotable.dask")
    assert error.startswith("ImportError")
    assert "memotable[dask]" in error


@pytest.fixture
def new_default(monkeypatch):
    monkeypatch.setattr("memotable.api._default", None)
    return monkeypatch.setenv


def test_the_variables_set_the_default_table(new_default):
    new_default("MEMOTABLE_BACKEND", "emulated")
    new_default("MEMOTABLE_LIMIT", "1.5 kb")
    new_default("MEMOTABLE_VALIDATE", "digest")
    with memotable.default_table() as table:
        assert (table.backend.name, table.limit, table.validate) == ("emulated", 1500, "digest")


@pytest.mark.parametrize(
    ("variable", "error"),
    [
        ("MEMOTABLE_BACKEND", memotable.BackendError),
        ("MEMOTABLE_LIMIT", ValueError),
        ("MEMOTABLE_VALIDATE", ValueError),
    ],
)
def test_a_bad_variable_is_named(new_default, variable, error):
    new_default(variable, "nonsense")
    with pytest.raises(error, match=f"{variable} must be .*'nonsense'"):
        memotable.default_table()


def test_the_cuda_backend_imports_cupy_only_for_its_arrays():
    pytest.importorskip("cupy")
    code = """
        import sys
        from memotable.libraries.cupy.framework import CupyFramework

        framework = CupyFramework(99000)
        print(framework.current_stream().ptr, framework.cap_of(), framework.on_device([1]))
        framework.trim_foreign_pools(0)
        print("cupy" in sys.modules, framework.xp.__name__)
    """
    assert run_python(code).stdout == "0 None None\nFalse cupy\n"
