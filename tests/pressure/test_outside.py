"""Naming the memory outside all pools, in the report."""

import pytest

pytestmark = pytest.mark.native

OUTSIDE = """
        import ctypes
        def take(path, mebibytes):
            (library := ctypes.CDLL(path)).take.restype = ctypes.c_uint64
            return library.take(ctypes.c_size_t(mebibytes * MiB), None)

        def outside():
            [device] = memotable.report(holders=False).to_dict()["devices"]
            assert sum(part["nbytes"] for part in device["outside"]) == device["split"]["other"]
            named = [part for part in device["outside"] if part["kind"] == "library"]
            return {part["name"]: part["nbytes"] // MiB for part in named}
"""


def test_each_shared_library_is_named_until_it_frees(run, build_library):
    nccl, cudnn = build_library("libnccl.so.2"), build_library("libcudnn<b>.so.9")
    run(f"""{OUTSIDE}
        first, second = take({nccl!r}, 100), take({nccl!r}, 50)
        take({cudnn!r}, 30)
        assert outside() == {{"libnccl.so.2": 150, "libcudnn<b>.so.9": 30}}, outside()
        report = memotable.report()
        assert "libnccl.so.2" in str(report) and "libcudnn&lt;b&gt;.so.9" in report.to_html()
        cu.cuMemFree_v2(first)
        cu.cuMemFreeAsync(second, 0), cu.cuCtxSynchronize()
        assert outside() == {{"libcudnn<b>.so.9": 30}}, outside()
    """)


def test_a_pools_own_memory_is_not_named_again(run, build_library):
    run(f"""{OUTSIDE}
        from memotable.libraries.memory import PoolUsage
        from memotable.libraries.torch.memory import MEMORY
        take({build_library("libc10_cuda.so")!r}, 300)
        MEMORY.pool = lambda device: PoolUsage(200 * MiB, 100 * MiB)
        assert outside() == {{}}, outside()
    """)


def test_physical_allocations_are_named_until_their_release(run):
    run(f"""{OUTSIDE}
        handle = cu.new("cuMemCreate", 64 * MiB, (ctypes.c_int * 8)(1, 0, 1, 0), 0)
        assert sum(outside().values()) == 64
        cu.cuMemRelease(handle)
        assert outside() == {{}}
    """)
