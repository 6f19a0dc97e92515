"""The CUDA driver's own logic, against stand-ins for the bindings."""

import contextlib
import ctypes
import functools
import itertools
import shutil
import signal
import subprocess
from types import SimpleNamespace

import pytest
from lifetimes import small_device
from signals import Striker, Timeout, nest
from support import KiB, MiB, random, same

from memotable import BackendError, MemoTable

cuda = pytest.importorskip("memotable.cuda.libcuda")


@pytest.fixture
def driver():
    driver = object.__new__(cuda.CudaDriver)
    driver._has_compiler, driver._kernels, driver._events, driver._dropped_events = None, {}, {}, {}
    driver.context_id, driver.exchange_capture_mode = int, lambda mode=None: 0
    return driver


@pytest.mark.parametrize("method", ["can_gather", "gather"])
def test_a_device_with_no_room_for_the_kernel_only_costs_a_hit(driver, monkeypatch, method):
    def cuModuleLoadData(source):
        return cuda._Result.CUDA_ERROR_OUT_OF_MEMORY, None

    monkeypatch.setattr(cuda, "cu", SimpleNamespace(cuModuleLoadData=cuModuleLoadData))
    with small_device(MiB) as gpu, MemoTable(backend=gpu) as table:
        setattr(gpu.driver, method, getattr(driver, method))
        table.asarray(x := random(KiB))
        same(table.asarray(x[::-1]), x[::-1])
    assert driver._has_compiler is None


@pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="needs SIGUSR1")
def test_each_dropped_event_is_destroyed_once_wherever_threads_switch(driver, monkeypatch):
    def create(name, handle, flags):
        handle.value = next(handles)

    driver._change, handles, kept, destroyed = create, itertools.count(1), [], []
    monkeypatch.setattr(cuda, "cu", SimpleNamespace(cuEventDestroy=destroyed.append))
    for point in itertools.count():
        kept[:] = [driver.create_event() for _ in range(3)]
        kept.clear()
        if not nest(driver.create_event, lambda: kept.append(driver.create_event()), point):
            break
    driver.create_event()
    assert sorted(destroyed) == list(range(1, next(handles) - 1))


@pytest.fixture
def pools(driver, monkeypatch):
    """The bytes that each pool has, which a trim cannot free, by its handle."""
    reserved, handles = {}, itertools.count(1)

    def create(name, handle, properties):
        assert name == "cuMemPoolCreate"
        handle.value = next(handles)
        reserved[handle.value] = 0

    driver._pool_devices, driver._spare_pools, driver.device = {}, {}, 0
    driver._change, driver.trim_pool = create, id
    driver.pool_reserved = lambda pool: reserved[int(pool)]
    monkeypatch.setattr(cuda, "_set_threshold", lambda pool, nbytes: None)
    monkeypatch.setattr(cuda.cu, "cuCtxGetDevice", lambda: (0, driver.device))
    return reserved


def test_a_released_pool_is_used_again_on_its_device_once_it_is_empty(driver, pools):
    driver.release_pool(driver.create_pool(0))
    pools[1] = MiB
    assert int(driver.create_pool(0)) == 2
    pools[1], driver.device = 0, 1
    assert int(driver.create_pool(0)) == 3
    driver.device = 0
    assert [int(driver.create_pool(0)) for _ in range(2)] == [1, 4]


@pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="needs SIGUSR1")
def test_a_spare_pool_goes_to_one_caller_wherever_threads_switch(driver, pools):
    def take():
        taken.append(int(driver.create_pool(0)))

    for point in itertools.count():
        driver.release_pool(spare := driver.create_pool(0))
        taken = []
        if not nest(take, take, point):
            break
        assert (len(set(taken)), taken.count(int(spare))) == (2, 1)
    assert point > 5


@pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="needs SIGUSR1")
def test_an_interrupt_loses_no_spare_pool(driver, pools):
    driver.release_pool(driver.create_pool(0))
    for point in itertools.count():
        passed = itertools.count()
        striker = Striker(lambda place, passed=passed, point=point: next(passed) == point)
        with contextlib.suppress(Timeout):
            assert int(striker.run(functools.partial(driver.create_pool, 0))) == 1
            break
        assert list(driver._spare_pools) == [1], striker.struck
    assert point > 5


def test_a_spare_pool_that_the_driver_refuses_is_passed_over(driver, pools):
    def refuse(pool):
        raise BackendError("cuMemPoolTrimTo failed")

    driver.release_pool(driver.create_pool(0))
    driver.trim_pool = refuse
    assert int(driver.create_pool(0)) == 2


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_mig_slices_of_one_card_have_their_own_uuids(tmp_path, monkeypatch):
    """As in NVIDIA's driver, the first version of the call gives the whole card's."""
    others = {*cuda._ATOMIC, "cuPointerGetAttribute"}
    source = [f"int {name}() {{ return 0; }}" for name in others if "Uuid" not in name]
    source += [
        "int cuDeviceGetUuid(char *uuid, int device) { uuid[15] = 9; return 0; }",
        "int cuDeviceGetUuid_v2(char *uuid, int device) { uuid[15] = device; return 0; }",
    ]
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "driver.so"]
    subprocess.run(command, input="\n".join(source), text=True, check=True)
    library = ctypes.CDLL(tmp_path / "driver.so")
    monkeypatch.setattr(cuda.loader, "extension", lambda: None)
    monkeypatch.setattr(cuda.ctypes, "CDLL", lambda name: library)
    bindings = SimpleNamespace(cuDriverGetVersion=lambda: (0, 12090), cuInit=lambda flags: (0,))
    monkeypatch.setattr(cuda, "cu", bindings)
    assert [cuda.CudaDriver().device_uuid(n) for n in (1, 2)] == [
        (1).to_bytes(16),
        (2).to_bytes(16),
    ]


@pytest.mark.cuda
def test_a_real_devices_uuid_is_the_one_that_cupy_gives(backend):
    properties = backend.xp.cuda.runtime.getDeviceProperties(0)
    assert backend.driver.device_uuid(0).startswith(properties["uuid"][:16])
    assert any(backend.driver.device_uuid(0))
