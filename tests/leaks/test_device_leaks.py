"""`pytest --device-leaks` on the emulator. Many cases share one run, as each needs a process."""

import tomllib

import pytest
from inner_pytest import Run
from support import ROOT

HEAD = """
import logging, sys, unittest
import numpy as np
import pytest
import memotable

kept = []

def new(mib):
    return memotable.asarray(np.zeros(int(mib * 2**20), "u1"))
"""

CASES = """
import gc
gc.disable()
at_import = new(3)
host = np.zeros(4 << 20, "u1")
table = memotable.MemoTable()

def test_clean():
    x = new(4)

def test_global():
    kept.append(new(2))

def test_same_holder_again():
    kept.append(new(3))

def test_just_the_limit():
    kept.append(new(1))

def test_buffer():
    global buffer
    buffer = memotable.upload(host)

def test_idle_entry():
    table.shared(host)
    assert table.stats().misses == 1

def test_shared_array():
    kept.append(table.shared(host))

def test_a_librarys_own_cache():
    module = sys.modules["jaxlib.example"] = type(sys)("jaxlib.example")
    module.cache = {"constant": new(4)}

def test_garbage():
    cycle = [new(8)]
    cycle.append(cycle)

def test_expected_exception():
    x = new(8)
    with pytest.raises(ZeroDivisionError) as caught:
        1 / 0

def test_logged():
    logging.warning("%s", new(2))

def test_failed():
    x = new(8)
    raise RuntimeError("its own failure")

def test_clean_after_failure():
    pass

@pytest.mark.xfail
def test_xfailed():
    x = new(8)
    raise RuntimeError

def test_leak_after_failure():
    kept.append(new(2))

def test_skipped():
    x = new(8)
    pytest.skip()

@pytest.fixture
def own():
    x = new(4)
    yield x
    kept.append(None)

def test_own_fixture(own, monkeypatch):
    monkeypatch.setattr(sys, "patched", new(4), raising=False)

@pytest.fixture
def careless():
    kept.append(new(2))

def test_careless_fixture(careless):
    pass

@pytest.fixture
def broken():
    x = new(4)
    yield
    raise RuntimeError("its own failure")

def test_broken_teardown(broken):
    pass

@pytest.fixture(scope="session")
def weights():
    return [new(8)]

def test_first_with_wider_fixture(weights):
    pass

def test_grows_wider_fixture(weights):
    weights.append(new(2))

@pytest.fixture(scope="module")
def inner():
    return new(4)

@pytest.fixture(scope="module")
def late(request):
    return request.getfixturevalue("inner"), new(4)

@pytest.fixture(scope="module")
def later():
    return new(4)

def test_asks_as_it_runs(request):
    x = new(2)
    request.getfixturevalue("later")

def test_leaks_and_asks(request):
    x = new(8)
    kept.append(new(2))
    request.getfixturevalue("late")

@pytest.fixture(scope="module", params=[8, 4])
def sized(request):
    return new(request.param)

def test_each_size(sized):
    kept.append(new(2))

class TestPlain:
    def test_attribute(self):
        self.x = new(2)

class TestUnit(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.shared = new(4)

    def setUp(self):
        self.x = new(4)

    def test_unittest(self):
        pass

@pytest.mark.device_leaks("4MiB")
def test_allowed():
    kept.append(new(3))

@pytest.mark.device_leaks(0)
def test_strict():
    kept.append(new(1 / 1024))

@pytest.mark.device_leaks("plenty")
def test_bad_size():
    pass

@pytest.mark.device_leaks(1, 2)
def test_two_sizes():
    pass

def test_last_of_all(weights):
    kept.append(new(2))
"""
LEAKS = {
    "global": "2.0 MiB is held by test_a.kept",
    "same_holder_again": "3.0 MiB is held by test_a.kept",
    "buffer": "4.0 MiB is held by test_a.buffer",
    "shared_array": "4.0 MiB is held by test_a.kept",
    "leak_after_failure": "2.0 MiB is held by test_a.kept",
    "careless_fixture": "2.0 MiB is held by test_a.kept",
    "grows_wider_fixture": "2.0 MiB is held by <fixture>.weights",
    "leaks_and_asks": "2.0 MiB is held by test_a.kept",
    "each_size[8]": "2.0 MiB is held by test_a.kept",
    "each_size[4]": "2.0 MiB is held by test_a.kept",
    "attribute": "2.0 MiB is held by <test>.self.x",
    "strict": "1.0 KiB is held by test_a.kept",
    "last_of_all": "2.0 MiB is held by test_a.kept",
}
PAIR = """
def test_clean():
    new(4)

def test_leak():
    kept.append(new(2))
"""


@pytest.fixture(autouse=True)
def emulated(monkeypatch):
    monkeypatch.setenv("MEMOTABLE_BACKEND", "emulated")


def test_only_the_tests_that_leak_fail_and_each_names_its_holder(tmp_path):
    run = Run(tmp_path, {"test_a.py": HEAD + CASES}, "--device-leaks")
    assert run.leaks() == {name: [line] for name, line in LEAKS.items()}, run.output
    assert {run.outcomes[name] for name in LEAKS} == {"failure"}
    assert run.others() == {
        "failed": "failure",
        "xfailed": "skipped",
        "skipped": "skipped",
        "broken_teardown": "error",
        "bad_size": "error",
        "two_sizes": "error",
    }
    assert "left 2.0 MiB on the device, over the limit of 1.0 MiB" in run.texts["leaks_and_asks"]
    assert "like '4MiB' or '1.5GB', not 'plenty'" in run.texts["bad_size"]
    assert "takes one size" in run.texts["two_sizes"]


def test_with_xdist_and_a_path_after_the_flag(tmp_path):
    pytest.importorskip("xdist")
    files = {
        "suite/test_a.py": HEAD + PAIR,
        "suite/conftest.py": "def pytest_addoption(parser): parser.addoption('--its-own')",
        "test_elsewhere.py": "def test_elsewhere(): pass",
    }
    run = Run(tmp_path, files, "-pxdist.plugin", "-n2", "--its-own=1", "--device-leaks", "suite")
    assert run.outcomes == {"clean": "passed", "leak": "failure"}, run.output
    assert run.leaks() == {"leak": ["2.0 MiB is held by test_a.kept"]}
    assert (run.status, "1 failed, 1 passed in" in run.output) == (1, True)


def test_the_flag_takes_a_size(tmp_path):
    source = HEAD + PAIR + "def test_more(): kept.append(new(3))"
    run = Run(tmp_path, {"test_a.py": source}, "--device-leaks=2MiB")
    assert run.outcomes == {"clean": "passed", "leak": "passed", "more": "failure"}, run.output


def test_the_marker_needs_no_flag(tmp_path):
    source = HEAD + PAIR + "@pytest.mark.device_leaks\ndef test_marked(): kept.append(new(3))"
    run = Run(tmp_path, {"test_a.py": source})
    assert (run.leaks(), run.others()) == ({"marked": ["3.0 MiB is held by test_a.kept"]}, {})


@pytest.mark.parametrize("size", ["plenty", "5%"])
def test_a_bad_size_is_a_usage_error(tmp_path, size):
    run = Run(tmp_path, {}, f"--device-leaks={size}")
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert run.output.startswith("ERROR: --device-leaks=SIZE takes a byte count or a size like")


def test_beside_a_plugin_that_runs_the_tests_a_leak_is_a_teardown_error(tmp_path):
    files = {"test_a.py": HEAD + PAIR, "conftest.py": "def pytest_runtest_protocol(): pass"}
    run = Run(tmp_path, files, "--device-leaks")
    assert run.outcomes == {"clean": "passed", "leak": "error"}, run.output
    assert run.leaks() == {"leak": ["2.0 MiB is held by test_a.kept"]}


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [([], "memotable numpy cuda"), (["--device-leaks"], "cuda cupy torch jax numba")],
)
def test_it_imports_nothing_that_is_not_needed(tmp_path, arguments, unwanted):
    source = f"""
        import sys

        def test_first():
            pass

        def test_imports():
            loaded = set(sys.modules) & set({unwanted.split()})
            # Some releases of cuda-bindings import their top package as Python starts.
            assert loaded <= {{"cuda"}} and "cuda.bindings.driver" not in sys.modules
    """
    run = Run(tmp_path, {"test_a.py": source}, *arguments, MEMOTABLE_BACKEND="cuda")
    assert run.outcomes == {"first": "passed", "imports": "passed"}, run.output


def test_clean_tests_cost_no_collection_and_no_search(tmp_path):
    source = """
import gc
gc.disable()
from memotable.leaks import usage

at_import, work = new(4), []

def test_first():
    usage.find_holders = lambda *arguments: work.append("search")
    gc.callbacks.append(lambda *arguments: work.append("collection"))

@pytest.fixture
def own():
    return new(4)

@pytest.mark.parametrize("number", range(3))
def test_clean(number, own):
    kept.append(new(1 / 1024))

def test_last():
    assert work == []
"""
    run = Run(tmp_path, {"test_a.py": HEAD + source}, "--device-leaks")
    assert run.status == 0, run.output


def test_pytest_leaves_the_packages_import_to_python(tmp_path):
    """`memotable run pytest` relies on that. pytest marks an installed plugin's packages so."""
    files = {
        "marking.py": "import pytest; pytest.register_assert_rewrite('memotable')",
        "test_a.py": "import memotable\ndef test_it(): assert '@pytest_ar' not in vars(memotable)",
    }
    run = Run(tmp_path, files, PYTEST_ADDOPTS="-p marking")
    assert run.outcomes == {"it": "passed"}, run.output


def test_the_entry_point_names_a_module_that_is_packaged():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    (module,) = project["project"]["entry-points"]["pytest11"].values()
    assert module in project["tool"]["setuptools"]["py-modules"]
    assert (ROOT / f"{module}.py").is_file()
