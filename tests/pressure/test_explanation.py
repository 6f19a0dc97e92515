"""What a program is told when it dies of a full device. Each remedy is followed, and must work."""

import re

import pytest

pytestmark = pytest.mark.native

POOLS = 'torch, cupy = ToyPool("torch"), ToyPool("cupy")\n'


def explanation(result):
    """The lines from the explanation's first to its last, which must follow the traceback."""
    before, found, rest = result.stderr.partition("memotable: out of memory on device ")
    assert found, result.stderr
    assert "Traceback" in before
    text = found + re.split(r"\n(?!  )", rest)[0] + "\n"
    assert len(text.splitlines()) <= 17
    return text


def test_garbage_is_named_and_a_collection_helps(run):
    code = POOLS + "gc.disable(); make_garbage(torch, 30); {}; torch(200)"
    text = explanation(run(code.format("pass"), status=1))
    assert "device 0: PyTorch asked for 200.0 MiB. 64.0 MiB of 1.0 GiB is free" in text
    assert "cause:  garbage. Dead reference cycles hold 960.0 MiB" in text
    assert "gc.collect()" in text
    run(code.format("gc.collect()"))


def test_a_growing_list_is_named_and_bounding_it_helps(run):
    code = """
        def train(pool):
            weights, history = pool(500), []
            for step in range(100):
                batch = pool(16)
                history.append(pool(24))
                del history[:-{}]
        train(ToyPool("torch"))
    """
    text = explanation(run(code.format(1000), status=1))
    assert re.search(
        r"cause:  a growing holder. history in a local of train\(\) has 2\d items", text
    )
    assert "keep fewer items" in text
    assert "500.0 MiB  weights in a local of train()\n" in text
    assert "16.0 MiB  batch in a local of train()" in text
    assert "traceback" not in text
    run(code.format(5))


def test_fragmentation_is_told_from_a_lack_of_memory(run):
    late = "temporaries = [torch(100) for _ in range(10)]; del temporaries\n"
    early = "kept = [torch(1) for _ in range(10)]\n"
    text = explanation(run(POOLS + late + early + "torch(200)", status=1))
    assert "cause:  fragmentation. The pool has 990.0 MiB unused" in text, text
    assert "__main__.kept (990.0 MiB unused in the blocks that it splits)" in text
    assert "remedy: start it with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True" in text
    in_force = {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}
    text = explanation(run(POOLS + late + early + "torch(200)", status=1, **in_force))
    assert "remedy: make the arrays that live long before the large temporaries" in text
    run(POOLS + early + late + "torch(200)")


def test_another_librarys_pool_is_named_and_reclaim_helps(run):
    code = POOLS + "cupy(700); {}; torch(600)"
    text = explanation(run(code.format("pass"), status=1))
    assert "cause:  another library's pool. The CuPy pool has 700.0 MiB" in text
    assert "remedy: call memotable.reclaim()" in text
    bare = "from fake_arrays import use_bare_arrays, BareFramework\n"
    bare += "from memotable.libraries.memory import of_all_libraries\n"
    bare += "BareFramework.libraries = of_all_libraries(); use_bare_arrays()\n"
    run(bare + code.format("memotable.reclaim()"))


def test_jaxs_pool_gets_jaxs_remedy(run):
    code = """
        from memotable.libraries.jax import memory
        jax = ToyPool("jax")
        memory.MEMORY.pool = lambda device: jax.pool(device)._replace(remedy=memory._pool_remedy())
        jax(768); ToyPool("torch")(500)
    """
    text = explanation(run(code, status=1))
    assert "The JAX pool has 768.0 MiB" in text
    assert "XLA_PYTHON_CLIENT_ALLOCATOR=platform" in text


NVML = """
import types
def nvmlInit(): pass
def nvmlDeviceGetHandleByUUID(name): return name
def nvmlDeviceGetComputeRunningProcesses(handle):
    import os
    sizes = {%s}
    return [types.SimpleNamespace(pid=p, usedGpuMemory=n << 20) for p, n in sizes.items()]
"""
UNSEEN = """
    import ctypes
    from memotable._native import loader
    from memotable.libraries import native_code
    native_code.bytes_by_file = lambda device: {}  # The toy pool's would be named after Python.
    driver, word = ctypes.CDLL("libcuda.so.1"), ctypes.c_size_t
    unseen = loader.driver_function(driver, "cuMemAlloc_v2", word, word)
    unseen(ctypes.addressof(start := ctypes.c_uint64()), 700 * MiB)
"""


@pytest.mark.parametrize(
    ("listed", "name"),
    [
        ("os.getpid(): 250, 1: 650", r"process 1 \(.*\)"),
        ("os.getpid(): 250, 2: 25, 4000000: 600, 3: 25", "process 4000000 and 2 others"),
        ("4000000: 250", "other processes"),
    ],
    ids=["by its id", "among several", "in a container"],
)
def test_another_process_is_told_from_this_ones_context(run, tmp_path, listed, name):
    (tmp_path / "pynvml.py").write_text(NVML % listed)
    code = UNSEEN + '    pool = ToyPool("torch"); kept = pool(200); pool(200)'
    text = explanation(run(code, status=1))
    assert re.search(rf"cause:  another process. 650.0 MiB belongs to {name}\n", text), text
    assert "this process's context and loaded code 50.0 MiB" in text


def test_memory_that_has_been_freed_since_is_not_taken_for_a_job_that_is_too_large(run):
    code = (
        UNSEEN
        + """
    ToyPool("cupy")(1)
    try:
        ToyPool("torch")(600)
    finally:
        cu.cuMemFree_v2(start.value)
    """
    )
    text = explanation(run(code, status=1))
    assert "cause:  memory that has been freed since the error" in text
    assert "also:" not in text
    run('ToyPool("torch")(600)')


FAILS_TO_START = "import memotable; raise RuntimeError('CUDA error: out of memory')"


def write_nvml(folder, processes, free):
    """`free` has the free bytes of each device."""
    more = f"nvmlDeviceGetCount, nvmlDeviceGetHandleByIndex = lambda: {len(free)}, int\n"
    more += f"nvmlDeviceGetMemoryInfo = lambda i: types.SimpleNamespace(free={free}[i])"
    (folder / "pynvml.py").write_text(NVML % processes + more)


def test_a_device_that_is_too_full_to_start_on_is_explained(run, tmp_path):
    write_nvml(tmp_path, "4000000: 900", free=[8 << 30, 5 << 20])
    text = run(FAILS_TO_START, status=1, prelude="").stderr
    assert "another process. GPU 1 has 5.0 MiB free, and is in use by process 4000000" in text
    assert "GPU 0" not in text


def test_a_context_that_cannot_start_on_a_device_with_room_is_explained(run, tmp_path):
    write_nvml(tmp_path, "4000000: 900, 4000001: 500", free=[8 << 30])
    text = run(FAILS_TO_START, status=1, prelude="").stderr
    assert "cause:  no device is full" in text
    assert "GPU 0 has 8.0 GiB free, and is in use by process 4000000 and 1 other\n" in text
    assert "before CUDA could start" not in run(FAILS_TO_START, status=1).stderr
    for relayed in (
        "RuntimeError('the server says: CUDA out of memory. Tried to allocate 2.00 GiB')",
        "type('ChildFailedError', (Exception,), {})('CUDA error: out of memory')",
    ):
        result = run(f"import memotable; raise {relayed}", status=1, prelude="")
        assert "before CUDA could start" not in result.stderr


def test_a_console_keeps_its_tracebacks(run):
    run("""
        import code
        (console := code.InteractiveInterpreter()).write = (written := []).append
        console.runsource("1 / 0")
        assert "ZeroDivisionError" in written[0]
    """)


def test_a_job_that_is_too_large_is_not_blamed_on_a_trifle(run):
    code = """
        def step(pool, size):
            inputs = pool(size)
            return pool(size)
        log = [ToyPool("cupy")]
        log += [log[0](1) for _ in range(50)]
        step(log[0], {})
    """
    text = explanation(run(code.format(500), status=1))
    assert "CuPy asked for 500.0 MiB" in text
    assert "cause:  the job is too large" in text
    assert "also:   a growing holder. __main__.log has 51 items" in text
    run(code.format(250))


def test_a_limit_is_named_and_raising_it_helps(run):
    code = "pool = ToyPool('torch', limit={} * MiB); kept = pool(150); pool(150)"
    text = explanation(run(code.format(200), status=1))
    assert "but its pool's limit is 200.0 MiB" in text
    assert "raise torch.cuda.set_per_process_memory_fraction" in text
    run(code.format(300))


@pytest.mark.parametrize("first", [600, 2000])
def test_native_code_is_explained_and_named(run, build_library, first):
    code = f"""
        import ctypes
        from fake_driver import cu
        cu.start()
        library = ctypes.CDLL({build_library("libnccl.so.2")!r})
        library.take.restype = ctypes.c_uint64
        for size in {first}, 600:
            if not library.take(ctypes.c_size_t(size << 20), None):
                raise RuntimeError("ncclUnhandledCudaError: Cuda failure 2 'out of memory'")
    """
    text = explanation(run(code, status=1, prelude=""))
    assert f"the program asked for {'600.0 MiB' if first == 600 else '2.0 GiB'}" in text
    assert ("libnccl.so.2 600.0 MiB" in text) == (first == 600)


DIE = "pool = ToyPool('torch'); die = lambda *_: pool(2000)\n"


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("sys.excepthook = __import__('traceback').print_exception; pool(1); die()", 1),
        ("pool(1)\ntry: die()\nexcept RuntimeError as error: raise ValueError from error", 1),
        ("pool(1)\nfor _ in 1, 2: (t := threading.Thread(target=die)).start(); t.join()", 0),
    ],
    ids=["another excepthook", "a chained error", "threads"],
)
def test_it_is_explained_once_however_it_ends(run, code, status):
    result = run(DIE + code, status=status)
    assert "asked for 2.0 GiB" in explanation(result)
    assert result.stderr.count("out of memory on device") == 1


def test_install_explains_it_until_uninstall(run):
    code = DIE + "stock = sys.excepthook; memotable.install(); pool(1); {}; die()"
    assert "asked for 2.0 GiB" in explanation(run(code.format("pass"), status=1, hooked=False))
    result = run(
        code.format("memotable.uninstall(); assert sys.excepthook is stock"), 1, hooked=False
    )
    assert "CUDA out of memory" in result.stderr
    assert "memotable:" not in result.stderr


def test_a_worker_explains_its_own_error_and_its_parent_does_not(run):
    code = """
        import multiprocessing, memotable
        from fake_driver import cu
        from toy_pools import ToyPool

        def die():
            cu.start()
            kept = (pool := ToyPool("torch"))(600)
            pool(600)

        if __name__ == "__main__":
            (worker := multiprocessing.get_context("spawn").Process(target=die)).start()
            worker.join()
            assert worker.exitcode == 1
            cu.start()
            kept = ToyPool("torch")(1)
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                pool.apply(die)
    """
    result = run(code, status=1, prelude="")
    assert "600.0 MiB  kept in a local of die()" in explanation(result)
    assert result.stderr.count("out of memory on device") == 1


def test_a_notebook_cell_gets_the_answer_and_the_way_to_free_its_variables(run):
    pytest.importorskip("IPython")
    code = """
        from IPython.core.interactiveshell import InteractiveShell
        pool = ToyPool("torch")
        shell = InteractiveShell.instance()
        shell.push({"pool": pool})
        sys.stdout = sys.stderr
        shell.run_cell("%load_ext memotable")
        shell.run_cell("def f():\\n  x = pool(600)\\n  pool(600)\\nf()")
        shell.run_cell("1/0")
        gc.collect()
        assert not pool.used
    """
    result = run(code, hooked=False)
    assert "600.0 MiB  x in a local of f()" in result.stderr
    assert "run 1/0 in a cell" in result.stderr
    assert result.stderr.count("out of memory on device") == 1


@pytest.mark.parametrize(
    "error",
    [
        "MemoryError('out of memory')",
        "RuntimeError('DefaultCPUAllocator: out of memory')",
        "RuntimeError('CUDA error: out of memory')",
    ],
)
def test_the_hosts_errors_get_no_explanation(run, error):
    assert "on device" not in run(f"kept = ToyPool('torch')(9); raise {error}", status=1).stderr


def test_an_error_that_is_caught_costs_no_search_and_no_collection(run):
    result = run("""
        kept = (pool := ToyPool("torch"))(100)
        for _ in range(100):
            try:
                pool(2000)
            except RuntimeError:
                pass
        assert not full_collections and "memotable.diagnostics.holders" not in sys.modules
    """)
    assert "out of memory" not in result.stderr


def test_names_cannot_write_to_the_terminal(run):
    code = "pool = ToyPool('torch'); globals()['a\\x1b[2J\\nb'] = pool(600); pool(600)"
    assert r"a\x1b[2J\nb" in explanation(run(code, status=1))
