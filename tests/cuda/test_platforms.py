"""Each unusual platform either works or is refused with the cause and the remedy."""

import sys
from types import SimpleNamespace

import psutil
import pytest
from support import GiB, MiB, random, run_python, same

import memotable
from memotable.cuda import backends
from memotable.cuda.driver import MemoryModel
from memotable.host.ram import available_ram
from memotable.run.commands.doctor import _devices
from memotable.testing import EmulatedBackend


def validation(backend):
    x = random(4 * MiB)
    with memotable.MemoTable(backend=backend) as table:
        table.shared(x), table.shared(x)
        x[500_000] = 0
        same(table.shared(x), x)
        [entry] = [e for e in table.report(holders=False).to_dict()["entries"] if e["table"]]
    return entry["validation"], entry["reason"]


@pytest.mark.watch
def test_the_watch_gives_way_where_kernels_use_host_memory(emulator, monkeypatch):
    emulator.driver.model = MemoryModel(pageable_access=True)
    assert validation(emulator)[0] == "watch"
    emulator.driver.model = MemoryModel(pageable_access=True, host_page_tables=True)
    assert validation(emulator) == ("digest", "the device shares the host's page tables")
    emulator.driver.model = MemoryModel()
    monkeypatch.setenv("CUPY_ENABLE_UMP", "1")
    assert validation(emulator) == ("digest", "CUPY_ENABLE_UMP lets kernels use host memory")


@pytest.mark.watch
@pytest.mark.parametrize("model", [(False, False), (True, False), (True, True)])
def test_the_doctor_warns_of_hmm(emulator, model):
    emulator.driver.model = MemoryModel(*model)
    assert ("HMM is on" in str(list(_devices(emulator)))) == (model == (True, False))


@pytest.mark.parametrize(("integrated", "free"), [(False, 1), (True, 6)])
def test_the_page_cache_counts_as_free_on_an_integrated_gpu(monkeypatch, integrated, free):
    cuda = pytest.importorskip("memotable.cuda.libcuda")
    driver = object.__new__(cuda.CudaDriver)
    driver.current_device, driver._models = int, {0: MemoryModel(integrated=integrated)}

    def get_info(name, available, total):
        available.value, total.value = GiB, 8 * GiB

    driver._change = get_info
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=6 * GiB))
    assert driver.mem_info() == (free * GiB, 8 * GiB)


@pytest.mark.cuda
def test_a_real_device_describes_its_memory(backend):
    model = backend.driver.memory_model(0)
    assert list(map(type, model)) == [bool] * 3
    assert model.pageable_access or not model.host_page_tables


V2 = {
    "a/b/memory.max": "max",
    "a/memory.max": "1000",
    "a/memory.current": "700",
    "a/memory.stat": "anon 500\nactive_file 150\ninactive_file 50",
}
V1 = {
    "memory/a/memory.limit_in_bytes": "900",
    "memory/a/memory.usage_in_bytes": "400",
    "memory/a/memory.stat": "total_active_file 100\ntotal_inactive_file 0",
}


@pytest.mark.parametrize(
    ("groups", "files", "room"),
    [
        ("0::/a/b", V2, 500),
        ("0::/elsewhere", V2, 5000),
        ("5:cpu,cpuacct:/b\n4:memory:/a\n0::/", V1, 600),
        ("4:memory:/docker/1234", {"memory/memory.limit_in_bytes": "300"}, 300),
    ],
    ids=["nested", "unlimited", "v1", "v1 in a container"],
)
def test_every_cgroup_limit_above_the_process_counts(tmp_path, monkeypatch, groups, files, room):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=5000))
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": groups, **texts}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert available_ram(tmp_path) == room


def old_version(cupy, monkeypatch):
    monkeypatch.setattr(cupy, "__version__", "13.6.0")
    return r"13\.6\.0 is too old.*memotable\[cuda13\]"


def rocm_build(cupy, monkeypatch):
    monkeypatch.setattr(cupy.cuda.runtime, "is_hip", True)
    return "built for ROCm"


def newer_than_the_driver(cupy, monkeypatch):
    monkeypatch.setattr(cupy.cuda.driver, "get_build_version", lambda: 13020)
    return r"only CUDA 12.*memotable\[cuda12\]"


@pytest.mark.parametrize("spoil", [old_version, rocm_build, newer_than_the_driver])
def test_an_unsupported_cupy_is_refused_and_no_other_library_with_it(emulator, monkeypatch, spoil):
    """The CUDA backend starts as usual, but on the emulator's driver."""
    cupy, torch = pytest.importorskip("cupy"), pytest.importorskip("torch")
    message = spoil(cupy, monkeypatch)
    monkeypatch.setattr(backends, "_named", {})
    monkeypatch.setattr(emulator.driver, "version", lambda: 12080)
    monkeypatch.setattr("memotable.cuda.libcuda.CudaDriver", lambda: emulator.driver)
    with memotable.MemoTable(backend="cuda") as table:
        x = random(MiB)
        for _ in range(2):
            assert torch.equal(memotable.torch.as_tensor(x, table=table), torch.from_numpy(x))
        assert table.stats().hits == 1
        for call in table.asarray, table.shared:
            with pytest.raises(memotable.BackendError, match=message):
                call(x)


@pytest.mark.cuda
def test_pytorch_is_hooked_beside_an_unsupported_cupy():
    pytest.importorskip("torch")
    done = run_python("""
        import cupy, torch, memotable
        from memotable.diagnostics.traffic import traffic

        cupy.__version__, x = "13.6.0", torch.ones(32 << 20)
        with memotable.install() as table:
            assert [x.cuda().sum().item() for _ in range(5)] == [x.numel()] * 5
            assert cupy.asarray(x.numpy()).sum() == x.numel()
            print(table.stats().hits > 0, *traffic.left_alone, table.reclaim(evict=True).entries)
    """)
    assert done.stdout == "True cupy 1\n", done.stderr


def test_python_without_the_gil_is_refused(monkeypatch):
    monkeypatch.setattr(sys, "_is_gil_enabled", lambda: False, raising=False)
    with pytest.raises(memotable.BackendError, match="PYTHON_GIL=1"):
        EmulatedBackend()


def test_the_first_import_may_come_after_the_main_thread_has_ended():
    done = run_python("""
        import threading
        import numpy as np

        def late():
            threading.main_thread().join()
            import memotable

            x = np.arange(1 << 20)
            try:
                d = memotable.shared(x)
            except memotable.BackendError as error:
                print("needs the main thread" in str(error) and "refused")
                return
            transfer = memotable.download_async(d)
            transfer.add_done_callback(id)
            y = memotable.map_chunks(lambda chunk: None, transfer.wait(), chunk="1MiB")
            print(np.array_equal(x, y) and memotable.default_table().backend.name)

        threading.Thread(target=late).start()
    """)
    assert done.stderr == ""
    assert done.stdout.strip() in (memotable.default_table().backend.name, "refused")
