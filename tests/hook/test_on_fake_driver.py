"""The whole hook, with the real interposer and the real `CudaDriver`, on a fake libcuda.so.1."""

import re
import shutil
import subprocess
import textwrap

import pytest
from fake_driver import fake_driver_environment, run_on_fake_driver
from support import MiB, start_python

from memotable._native.cores import usable_cores

pytestmark = [
    pytest.mark.native,
    pytest.mark.skipif(usable_cores() < 2, reason="the engine needs two cores"),
]

START = """
import warnings
import numpy as np
import memotable
from fake_driver import cu, fake
from memotable.hook import rules
from memotable.diagnostics.traffic import traffic

warnings.simplefilter("ignore")
vars(np).setdefault("row_stack", np.vstack)
rules.hashing_pays = lambda nbytes: True
MiB = 1 << 20
x = np.random.default_rng(0).integers(0, 99, MiB, np.int32)

def read(ptr, like):
    cu.cuMemcpyDtoH_v2(out := np.empty_like(like), ptr, like.nbytes)
    return out
"""

# PyTorch's CPU build cannot reach a driver, so a mode makes the copy that `cuda` would.
TORCH = """
import torch
from memotable.libraries.torch import hook as adapter

adapter.require_cuda = lambda torch: None
cu.start()
ptr = cu.new("cuMemAlloc_v2", 64 * MiB)

class Uploading(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        source = args[0].contiguous()
        cu.cuMemcpyHtoDAsync_v2(ptr, source.data_ptr(), source.nbytes, 0)

def cuda(tensor):
    with Uploading():
        tensor.cuda()
    expected = tensor.contiguous().view(-1).view(torch.int32)
    assert np.array_equal(read(ptr, np.empty(len(expected), "i4")), np.from_dlpack(expected))
"""


def run(*parts, **environment):
    return run_on_fake_driver("".join(map(textwrap.dedent, (START, *parts))), **environment)


def run_with_torch(code):
    pytest.importorskip("torch")
    return run(TORCH, code)


@pytest.mark.parametrize("when", ["before", "after"])
def test_numba_hits_and_sees_a_change(when):
    pytest.importorskip("numba_cuda")
    run(f"""
        from numba import cuda

        if {when == "after"}:
            cuda.to_device(x[:10])
        with memotable.install() as table:
            arrays = [cuda.to_device(x) for _ in range(5)]
            assert table.stats().hits == 3, table.stats()
            x[1000] = 1234
            arrays[0].copy_to_device(x)
            assert [int((each.copy_to_host() == 1234).sum()) for each in arrays] == [1, 0, 0, 0, 0]
            assert table.stats().bytes_downloaded == 5 * x.nbytes
        rows = {{(row["library"], row["direction"], row["calls"]) for row in traffic.rows()}}
        assert rows == {{("numba", "upload", 5), ("numba", "upload", 1), ("numba", "download", 5)}}
    """)


def test_batches_of_an_array_hit_through_from_numpy():
    run_with_torch("""
        data = np.tile(x, 16).reshape(8, -1)
        with memotable.install() as table:
            for epoch in range(3):
                for batch in data:
                    cuda(torch.from_numpy(batch))
            assert (table.stats().hits, len(table)) == (15, 1), table.stats()
            data[3, 77] = 1234
            cuda(torch.from_numpy(data[3]))
            del data, batch
            assert len(table) == 0
    """)


def test_a_tensors_storage_is_its_owner_and_a_temporary_has_none():
    run_with_torch("""
        tensor = torch.from_numpy(x).clone().view(1024, -1)
        with memotable.install() as table:
            for _ in range(3):
                cuda(tensor), cuda(tensor.t())
            assert (table.stats().hits, len(table)) == (1, 1), table.stats()
            tensor.share_memory_().fill_(7)
            cuda(tensor)
    """)


def test_an_array_and_its_start_are_not_taken_for_a_refilled_buffer():
    run_with_torch("""
        tensor = torch.from_numpy(x)
        with memotable.install() as table:
            for _ in range(4):
                cuda(tensor), cuda(tensor[: MiB // 2])
        assert table.stats().hits == 5, table.stats()
    """)


@pytest.mark.parametrize("flaw", ["fill_bytes", "count_uncached", "traffic.call_site"])
def test_an_error_of_ours_never_reaches_the_program(flaw):
    run_with_torch(f"""
        from memotable.hook import naming

        with memotable.install():
            naming.{flaw} = lambda *_: 1 / 0
            for _ in range(3):
                cuda(torch.from_numpy(x))
    """)


def test_an_interrupt_in_the_table_comes_out_once_the_copy_is_made():
    run_with_torch("""
        from memotable.hook import naming

        def interrupt(*_):
            raise KeyboardInterrupt

        with memotable.install():
            naming.count_uncached = interrupt
            try:
                cuda(torch.from_numpy(x))
            except KeyboardInterrupt:
                assert np.array_equal(read(ptr, x), x)
            else:
                assert False
    """)


def test_uninstall_leaves_every_copy_to_the_driver():
    run("""
        cu.start()
        ptr, counts = cu.new("cuMemAlloc_v2", x.nbytes), []
        engine_only = lambda: memotable.install(libraries=[])
        for switch in memotable.install, memotable.uninstall, engine_only:
            switch()
            before = fake.pageable_copies()
            cu.cuMemcpyHtoD_v2(ptr, x, x.nbytes)
            assert np.array_equal(read(ptr, x), x)
            counts.append(fake.pageable_copies() - before)
        assert counts == [0, 2, 0], counts
    """)


@pytest.mark.watch
def test_a_registered_inner_row_is_never_left_to_the_watch():
    pytest.importorskip("numba_cuda")
    run("""
        import ctypes
        from numba import cuda

        register = ctypes.CDLL("libcuda.so.1").cuMemHostRegister_v2  # The hook cannot find this.
        memotable.install()
        rows = np.ones((512, 4096), np.int32)
        cu.start()
        row = rows[301]
        assert not register(ctypes.c_void_p(row.ctypes.data), row.nbytes, 0)
        for _ in range(3):
            cuda.to_device(rows)
        [entry] = memotable.report(holders=False).to_dict()["entries"]
        assert "page-locked" in str(entry), entry
    """)


CLIENT = """
import ctypes, os, subprocess, sys
from fake_driver import cu, fake

cu.start()
size = 8 << 20
host, back = (ctypes.create_string_buffer(fill * size, size) for fill in (b"a", b"b"))
ptr = cu.new("cuMemAlloc_v2", size)
cu.cuMemcpyHtoD_v2(ptr, host, size), cu.cuMemcpyDtoH_v2(back, ptr, size)
cu.cuMemcpyHtoD_v2(ptr, cu.new("cuMemHostAlloc", size, 0), size)
print(host.raw == back.raw, fake.pageable_copies(), "numpy" in sys.modules, flush=True)
for _ in range(3):
    cu.cuMemcpyHtoD_v2(ptr, host, 100)
"""
COPIED = r"memotable: copied 8.0 MiB up in .*GB/s\), and 8.0 MiB down in "


def memotable_run(tmp_path, code, *options, **environment):
    (script := tmp_path / "program.py").write_text(code)
    variables = fake_driver_environment(**environment)
    return start_python("-m", "memotable", "run", *options, str(script), **variables)


def test_run_serves_a_program_that_imports_no_known_library(tmp_path):
    done = memotable_run(tmp_path, CLIENT)
    assert done.stdout == "True 0 True\n", done.stderr
    assert re.match(COPIED, done.stderr)
    assert "not timed: 8.0 MiB in pinned, captured, 2D or batched copies" in done.stderr
    assert "not timed: 300 B in 3 copies under 1 MiB" in done.stderr


@pytest.mark.parametrize(("options", "pageable"), [((), 0), (("--no-children",), 2)])
@pytest.mark.parametrize("start", ["import memotable", ""])
def test_run_serves_and_counts_a_workers_copies(tmp_path, options, pageable, start):
    worker = start + CLIENT
    code = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {worker!r}])"
    done = memotable_run(tmp_path, code, *options)
    assert done.stdout == f"True {pageable} {bool(start) or not options}\n", done.stderr
    assert bool(re.match(COPIED, done.stderr)) == (not pageable)


@pytest.mark.parametrize("child", ["os._exit(0)", "sys.exit()", "import memotable; sys.exit()"])
@pytest.mark.parametrize("copier", ["parent", "child"])
def test_a_copy_is_counted_once_however_a_forked_child_ends(tmp_path, copier, child):
    fork = f"if not os.fork():\n    exec({CLIENT * (copier == 'child')!r})\n    {child}\nos.wait()"
    done = memotable_run(tmp_path, f"import os, sys\n{CLIENT * (copier == 'parent')}\n{fork}")
    assert re.match(COPIED, done.stderr), done.stderr


@pytest.fixture
def quota(tmp_path):
    """Another interposer, to be preloaded."""
    source = "int cuMemAlloc_v2(void *out, unsigned long nbytes) { return 2; }"
    command = [shutil.which("cc"), "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "quota.so"]
    fake_driver_environment()
    subprocess.run(command, input=source, text=True, check=True)
    return str(tmp_path / "quota.so")


@pytest.mark.parametrize("imports", ["", "import memotable"])
def test_beside_another_interposer_the_summary_says_why_nothing_is_hooked(tmp_path, quota, imports):
    done = memotable_run(tmp_path, imports + CLIENT, LD_PRELOAD=quota)
    assert done.stdout.startswith("True 2 "), done.stderr
    assert f"process alone: {quota} hooks the CUDA driver's cuMemAlloc_v2 already" in done.stderr


def test_doctor_says_whether_the_driver_can_be_hooked(quota):
    code = "from memotable.run.commands import doctor; print(*doctor._hooks(None), sep='\\n')"
    assert "('CUDA driver', 'hooked" in run_on_fake_driver(code, MEMOTABLE_LIBRARIES="numba").stdout
    lines = run_on_fake_driver(code, MEMOTABLE_LIBRARIES="numba", LD_PRELOAD=quota).stdout
    assert f"left alone: {quota} hooks" in lines
    assert "installed and hooked" not in lines


def test_without_the_engine_numba_is_left_alone_and_the_summary_says_why(tmp_path):
    pytest.importorskip("numba_cuda")
    code = f"{START}\nfrom numba import cuda\nfor _ in range(3): cuda.to_device(x)"
    done = memotable_run(tmp_path, code, MEMOTABLE_NATIVE=0)
    assert "left numba alone: this needs the copy engine" in done.stderr
    assert "0 hits" in done.stderr


def test_an_allocation_gets_the_room_of_idle_entries_which_count_as_free():
    pytest.importorskip("numba_cuda")
    run(
        """
        import ctypes
        from numba import cuda

        def free():
            return cu.new("cuMemGetInfo_v2", ctypes.byref(ctypes.c_size_t()))

        big = np.tile(x, 16)
        with memotable.install() as table:
            target = cuda.to_device(big)
            before = free()
            target.copy_to_device(big), target.copy_to_device(big)
            assert table.stats().idle_bytes == big.nbytes
            assert before - free() < 4 * MiB
            assert before - memotable.reclaim().free_after >= big.nbytes
            cu.new("cuMemAlloc_v2", before - 8 * MiB)
            target.copy_to_device(big)
            assert np.array_equal(target.copy_to_host(), big)
            assert table.stats().evictions == 1
        """,
        FAKE_CUDA_MEMORY=512 * MiB,
    )


@pytest.mark.watch
@pytest.mark.parametrize("mib", [4, 32])
@pytest.mark.parametrize("has_extension", [True, False])
def test_without_the_hook_a_registered_inner_page_is_found_too(mib, has_extension):
    run(f"""
        import fake_arrays
        from memotable._native import loader

        if not {has_extension}:
            loader.extension, loader.why_unavailable = lambda: None, lambda: "it was not built"

        fake_arrays.use_bare_arrays()
        cu.start()
        table, rows = memotable.MemoTable(), np.ones(({mib} * 128, 2048), np.int32)
        cu.cuMemHostRegister_v2(rows[301], rows[301].nbytes, 0)
        table.asarray(rows)
        cu.cuMemHostUnregister(rows[301])
        table.asarray(rows)
        stats = table.stats()  # The second call has read the array, and not trusted the watch.
        assert stats.bytes_uploaded + stats.bytes_hashed >= 2 * rows.nbytes, stats
    """)


def test_the_hook_makes_no_call_that_the_driver_refuses():
    """compute-sanitizer would report each one."""
    pytest.importorskip("numba_cuda")
    run("""
        from numba import cuda

        cu.cuInit(0)
        before = fake.errors()
        with memotable.install() as table:
            table.backend.current()
            assert fake.errors() == before
            target = cuda.device_array_like(x)
            before = fake.errors()
            for _ in range(4):
                target.copy_to_device(x), target.copy_to_host()
            table.reclaim(evict=True)
        assert (table.stats().hits, fake.errors()) == (2, before)
    """)
