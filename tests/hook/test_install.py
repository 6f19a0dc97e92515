"""`install`, and patching each library when it is imported."""

import importlib
import importlib.util
import sys
import threading

import pytest
from support import ROOT, MiB, random, run_python

import memotable
from memotable import hook
from memotable.api import store_of
from memotable.diagnostics.traffic import traffic
from memotable.hook.fallback import guarded
from memotable.hook.imports import ImportWatcher
from memotable.libraries.catalog import LIBRARIES
from memotable.settings import parse_libraries

TESTED_VERSIONS = {each.distribution: each.tested for each in LIBRARIES.values()}

native = pytest.mark.native


def test_installations_nest_and_race(backend):
    cupy = pytest.importorskip("cupy")
    stock = cupy._core.array
    with memotable.install() as outer:
        tables = []

        def install_briefly():
            with memotable.install() as table:
                tables.append(table)

        threads = [threading.Thread(target=install_briefly) for _ in range(8)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert [table is outer for table in tables] == [True] * 8
        assert (cupy._core.array is not stock) == (backend.name == "cuda")
        outer.shared(x := random(MiB))
    assert cupy._core.array is stock
    assert x not in outer
    memotable.install()
    memotable.install(outer)
    memotable.uninstall()
    memotable.uninstall()
    assert cupy._core.array is stock


def test_install_refuses_what_is_no_open_table(table):
    with pytest.raises(TypeError, match="MemoTable"):
        memotable.install("1GiB")
    table.close()
    with pytest.raises(memotable.FreedError):
        memotable.install(table)


def test_bad_libraries_are_named(monkeypatch):
    with pytest.raises(TypeError, match="list of names, not 'torch'"):
        memotable.install(libraries="torch")
    with pytest.raises(
        ValueError, match="among cupy, torch, jax, numba, safetensors, not 'pytorch'"
    ):
        memotable.install(libraries=["cupy", "pytorch"])
    monkeypatch.setenv("MEMOTABLE_LIBRARIES", "torch,tensorflow")
    with pytest.raises(ValueError, match=r"MEMOTABLE_LIBRARIES must be .* not 'tensorflow'"):
        memotable.install()
    assert parse_libraries(" Torch, cupy,") == ("cupy", "torch")


@pytest.fixture
def as_on_a_gpu(monkeypatch, fresh_traffic):
    monkeypatch.setattr(hook, "start_interposer", lambda: None)
    monkeypatch.setattr(hook._Target, "is_emulated", lambda self: False)
    yield
    memotable.uninstall()


def test_only_the_chosen_libraries_are_patched(as_on_a_gpu, monkeypatch):
    cupy = pytest.importorskip("cupy")
    stock = cupy._core.array
    monkeypatch.setenv("MEMOTABLE_LIBRARIES", "jax")
    with memotable.install():
        assert cupy._core.array is stock
        with memotable.install(libraries=["cupy"]):
            assert cupy._core.array is not stock
        assert cupy._core.array is stock


def test_a_lazy_table_is_made_by_the_first_large_copy(as_on_a_gpu, monkeypatch, table):
    cupy = pytest.importorskip("cupy")
    monkeypatch.setattr(cupy._core, "array", lambda *args, **options: None)
    installation = hook.install_lazily(lambda: table, ["cupy"])
    cupy.asarray(random(MiB - 4))
    assert not installation.started
    assert cupy.asarray(random(MiB)) is not None
    assert (installation.started, table.stats().misses) == (True, 1)
    memotable.uninstall()


@pytest.mark.parametrize("is_made_first", [False, True])
def test_the_default_table_gives_way_only_while_it_is_the_hooks(as_on_a_gpu, table, is_made_first):
    def gives_way():
        return store_of(memotable.default_table()).gives_way

    memotable.default_table().close()
    if is_made_first:
        assert not gives_way()
    hook.install_lazily(memotable.default_table, [])
    assert gives_way()
    with memotable.install(table):
        assert not gives_way()
    assert gives_way()
    memotable.uninstall()
    assert not gives_way()
    with memotable.install(table):
        memotable.default_table().close()
        assert not gives_way()


def test_a_copy_that_races_with_the_hooks_end_leaves_the_table_as_it_was(table):
    def make_table():
        state.stop()
        return table

    state = hook.HookState(make_table)
    store = state.start()
    assert (store.gives_way, store.caps) == (False, [])


def test_a_table_that_cannot_be_made_leaves_the_program_to_run(as_on_a_gpu, monkeypatch):
    def refuse():
        raise memotable.BackendError("no driver answers")

    cupy = pytest.importorskip("cupy")
    monkeypatch.setattr(cupy._core, "array", lambda *args, **options: "stock")
    hook.install_lazily(refuse, ["cupy"])
    assert cupy.asarray(random(MiB)) == "stock"
    assert traffic.left_alone == {"cupy": "no driver answers"}
    memotable.uninstall()


@pytest.mark.parametrize(
    ("library", "module", "seam"),
    [
        ("cupy", "cupy.cuda.memory", "_set_thread_local_allocator"),
        ("jax", "jax._src.pjit", "_get_fastpath_data"),
        pytest.param("numba", "numba.cuda.cudadrv.driver", "host_to_device", marks=native),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_an_unknown_version_is_left_alone(as_on_a_gpu, monkeypatch, library, module, seam):
    patched = pytest.importorskip(module)
    assert hook.why_left_alone(library) is None
    monkeypatch.delattr(patched, seam)
    with memotable.install(libraries=[library]):
        assert traffic.left_alone == {library: f"this version has no {module}.{seam}"}
    assert hook.why_left_alone(library) == traffic.left_alone[library]


@native
@pytest.mark.parametrize("version", ["0.0.9", "99.0.0"])
@pytest.mark.parametrize("package", TESTED_VERSIONS)
@pytest.mark.filterwarnings("ignore")
def test_only_tested_versions_are_hooked(as_on_a_gpu, monkeypatch, package, version):
    if (package, version) == ("safetensors", "0.0.9"):
        version = "0.9.0"  # Its older releases need no adapter.
    module, library = pytest.importorskip(package.replace("-", "_")), package.partition("-")[0]
    importlib.import_module(LIBRARIES[library].module)
    if package == "torch":
        monkeypatch.setattr("memotable.libraries.torch.hook.require_cuda", id)
    assert hook.why_left_alone(library) is None
    monkeypatch.setattr(module, "__version__", version)
    with memotable.install():
        assert traffic.left_alone[library].startswith(f"this is {package} {version}, and the hook")
        patched = {adapter.name for adapter in hook._hook.state.libraries}
        imported = {name for name, each in LIBRARIES.items() if each.module in sys.modules}
        assert patched == imported - {*traffic.left_alone}


def test_the_manual_gives_the_tested_versions():
    manual = (ROOT / "docs" / "hook.md").read_text()
    for package, ((a, b), (c, d)) in TESTED_VERSIONS.items():
        assert f"| `{package}` | {a}.{b} to {c}.{d} |" in manual


@pytest.mark.parametrize("fails", ["before", "after"])
def test_an_error_of_ours_gives_the_stock_result_of_one_call(fails):
    calls = []

    def work(stock):
        if fails == "after":
            stock()
        raise AttributeError

    assert (guarded(work, lambda: calls.append(1) or "stock"), calls) == ("stock", [1])


def test_the_librarys_own_error_comes_out_of_one_call():
    calls = []
    with pytest.raises(ZeroDivisionError):
        guarded(lambda stock: stock(), lambda: calls.append(1) or 1 / 0)
    assert calls == [1]


def test_a_patch_that_fails_half_way_is_undone(as_on_a_gpu, monkeypatch):
    cupy = pytest.importorskip("cupy")
    stock = cupy._core.array, cupy.cuda.get_allocator()
    monkeypatch.setattr("memotable.libraries.cupy.hook.CupyAdapter.emptying", None)
    with memotable.install(libraries=["cupy"]):
        assert (cupy._core.array, cupy.cuda.memory.get_allocator()) == stock
        assert "hooking it failed: TypeError" in traffic.left_alone["cupy"]
    assert hook.why_left_alone("cupy") == traffic.left_alone["cupy"]


@pytest.mark.parametrize("library", ["cupy", "jax", pytest.param("numba.cuda", marks=native)])
def test_installing_imports_no_library_and_each_is_patched_when_it_comes(library):
    if importlib.util.find_spec(library.partition(".")[0]) is None:
        pytest.skip(f"needs {library}")
    code = f"""
        import sys, warnings, numpy, memotable
        from memotable import hook

        warnings.simplefilter("ignore")
        vars(numpy).setdefault("row_stack", numpy.vstack)
        hook._Target.is_emulated, hook.start_interposer = lambda self: False, lambda: None
        memotable.install()
        print([name for name in hook.LIBRARIES if name in sys.modules])
        import {library}
        print([adapter.name for adapter in hook._hook.state.libraries])
    """
    done = run_python(code)
    assert done.stdout == f"[]\n{[library.partition('.')[0]]}\n", done.stderr


@pytest.fixture
def module(tmp_path, monkeypatch):
    """The file of a module called `watched`, and a watcher's record of its values."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    seen, finders = [], list(sys.meta_path)
    watcher = ImportWatcher({"watched": lambda module: seen.append(module.value)})
    watcher.start()
    yield tmp_path / "watched.py", seen
    watcher.stop()
    sys.modules.pop("watched", None)
    assert sys.meta_path == finders


def test_a_module_never_sees_the_watcher(module):
    path, seen = module
    path.write_text("value = type(__loader__).__name__, type(__spec__.loader).__name__")
    assert importlib.util.find_spec("watched").loader.get_filename() == str(path)
    assert seen == []
    importlib.reload(importlib.import_module("watched"))
    assert seen == [("SourceFileLoader", "SourceFileLoader")]


def test_an_import_that_fails_is_watched_again(module):
    path, seen = module
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("watched")
    path.write_text("1 / 0")
    importlib.invalidate_caches()
    with pytest.raises(ZeroDivisionError):
        importlib.import_module("watched")
    path.write_text("value = 7")
    importlib.import_module("watched")
    assert seen == [7]
