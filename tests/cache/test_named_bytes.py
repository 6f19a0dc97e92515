"""A call reads and protects only the bytes that it names. The rest may not even exist."""

import pytest
from changing import call, paged
from support import MiB, random, run_python

from memotable.detect.registry import registry
from memotable.host.memory import address


@pytest.mark.parametrize("how", ["asarray", "shared"])
def test_a_run_of_batches_sends_only_those_batches(table, how):
    x = random(32 * MiB).reshape(512, -1)
    for count, batch in enumerate(x[:400], 1):
        getattr(table, how)(batch)
        assert table.stats().bytes_uploaded == count * batch.nbytes


@pytest.mark.watch
def test_the_pages_beside_a_view_are_not_protected(table):
    x = paged(16 * MiB).view("u1")
    for start in range(3 * MiB, 9 * MiB, MiB):
        call(table, x[start : start + MiB])
    call(table, x[3 * MiB : 9 * MiB])
    kernel, start = registry.start(), address(x)

    def is_protected(offset):
        return not kernel.any_written(
            kernel.scan_arguments((start + offset, start + offset + 4096))
        )

    offsets = 3 * MiB - 4096, 3 * MiB, 9 * MiB - 4096, 9 * MiB
    assert list(map(is_protected, offsets)) == [False, True, True, False]


# Reading past the end of a mapped file kills the process.
TRUNCATED = """
    import os, sys, tempfile
    import numpy as np
    import memotable
    from support import same

    table, file = memotable.MemoTable(), tempfile.TemporaryFile()
    records = np.memmap(file, np.float32, "w+", shape=1 << 24)
    kept = records[: (5 << 18) - 7]
    kept[:] = np.arange(kept.size) % 2039  # A cast to float16 is slow where it overflows.
    if sys.argv[1] == "cached":
        for _ in range(2):
            table.asarray(records), table.asarray(records, "f2")
    os.ftruncate(file.fileno(), kept.nbytes)
    views = [*np.array_split(kept, 64), kept, kept[::-1], kept[::3], kept[-5:]]
"""


@pytest.mark.parametrize("before", ["cached", "new"])
@pytest.mark.parametrize("validate", ["auto", "paranoid"])
def test_the_rest_of_a_file_may_be_cut_off(before, validate):
    code = f"""
    for view in views * 2:
        for dtype in None, "f2":
            same(table.asarray(view, dtype, validate="{validate}"), view, dtype)
            same(table.shared(view, dtype=dtype, validate="{validate}"), view, dtype)
    kept[-1] = 5
    same(table.asarray(kept), kept)
    print(table.stats().hits > 200)
    """
    done = run_python(TRUNCATED + code, before)
    assert (done.returncode, done.stdout, done.stderr) == (0, "True\n", "")


def test_the_rest_of_an_mmap_may_be_cut_off():
    done = run_python("""
        import mmap, numpy as np, memotable
        from support import same

        memory = mmap.mmap(-1, 4 << 20, flags=mmap.MAP_PRIVATE)
        a = np.ndarray(len(memory), "u1", memory)
        memotable.asarray(a), memotable.asarray(a)
        memory.resize(1 << 20)
        same(memotable.asarray(a[: 1 << 20]), a[: 1 << 20])
    """)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_hook_samples_only_the_view():
    pytest.importorskip("cupy")
    code = """
    import cupy
    from memotable.hook import Hook
    from support import why_no_cuda

    if why_no_cuda():
        cupy._core.array = lambda a, *rest, **options: np.array(a)
    Hook(lambda: table, ["cupy"])
    for view in [kept, kept[::-1], kept[::2], np.broadcast_to(kept[-9:], (1 << 20, 9))] * 3:
        same(cupy.asarray(view), view)
    print(table.stats().misses > 0)
    """
    done = run_python(TRUNCATED + code, "new")
    assert (done.returncode, done.stdout, done.stderr) == (0, "True\n", "")
