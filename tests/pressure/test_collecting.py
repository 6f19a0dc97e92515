"""Collecting garbage as the device fills, with the real interposer on the fake driver."""

import re

import pytest

pytestmark = pytest.mark.native


@pytest.mark.parametrize("ballast", [0, 850])
def test_a_loop_that_dies_without_the_hook_ends_under_it(run, ballast):
    code = f"""
        ballast = {ballast} and cu.new("cuMemAlloc_v2", {ballast} * MiB)
        make_garbage(ToyPool("torch"), 200)
    """
    assert "CUDA out of memory" in run(code, status=1, hooked=False).stderr
    summary = run(code).stderr
    freed = float(re.search(r"collections freed ([\d.]+) GiB of garbage", summary)[1])
    assert 5.2 < freed < 6.3
    assert "break this reference cycle to free it at once: <dict>['self']\n" in summary


def test_install_collects_until_uninstall(run):
    pytest.importorskip("cuda.bindings")
    run(
        """
        pool = ToyPool("torch")
        kept = pool(100)
        with memotable.install():
            make_garbage(pool, 100)
        try:
            make_garbage(pool, 100)
        except RuntimeError:
            sys.exit(3)
        """,
        hooked=False,
        status=3,
    )


def test_numba_gets_its_memory_back(run):
    pytest.importorskip("numba_cuda")
    code = """
        import numpy as np, warnings
        vars(np).setdefault("row_stack", np.vstack)
        warnings.simplefilter("ignore")
        from numba import cuda

        make_garbage(lambda mebibytes: cuda.device_array(mebibytes * MiB, "u1"), 100)
    """
    assert "OUT_OF_MEMORY" in run(code, status=1, hooked=False).stderr
    assert "<dict>['self']" in run(code).stderr
    assert "Numba asked for 32.0 MiB" in run(f"\n        gc.disable(){code}", status=1).stderr


def test_a_library_that_memotable_does_not_know_gets_its_memory_back(run):
    summary = run(
        """
        import gc, sys
        from fake_driver import cu

        class Buffer:
            def __init__(self):
                self.itself, self.start = self, 0
                self.start = cu.new("cuMemAlloc_v2", 32 << 20)

            def __del__(self):
                cu.cuMemFree_v2(self.start)

        gc.set_threshold(10**9)
        cu.start()
        assert "memotable" not in sys.modules
        for _ in range(200):
            Buffer()
        """,
        prelude="",
    ).stderr
    assert re.search(r"collections freed [56]\.\d GiB of garbage", summary)


def test_the_pools_own_limit_is_the_ceiling(run):
    run('make_garbage(ToyPool("torch", limit=200 * MiB), 100)')


def test_garbage_in_one_library_is_collected_for_another(run):
    run("""
        make_garbage(ToyPool("cupy"), 20)
        assert not full_collections
        torch = ToyPool("torch")
        kept = [torch(32) for _ in range(30)]
    """)


@pytest.mark.parametrize("turn_off", ["gc.disable()", "gc.set_threshold(0)"])
def test_a_collector_that_is_off_stays_off(run, turn_off):
    result = run(f"{turn_off}; make_garbage(ToyPool('torch'), 100)", status=1)
    assert "cause:  garbage" in result.stderr, result.stderr
    assert "as the device filled" not in result.stderr


def test_a_full_device_with_no_garbage_costs_a_few_collections(run):
    summary = run("""
        pool = ToyPool("torch")
        weights = [pool(16) for _ in range(30)]
        for step in range(60):
            activations = [pool(16) for _ in range(31)]  # That makes 95%.
            time.sleep(0.005)
            del activations
        assert 1 <= len(full_collections) <= 4, full_collections
        assert pool.trims == 0
    """).stderr
    assert "garbage" not in summary


def test_another_threads_frees_are_not_taken_for_garbage(run):
    summary = run("""
        def train():
            cu.cuCtxSetCurrent(context)
            for step in range(50):
                activations = [pool(16) for _ in range(31)]
                time.sleep(0.01)
                del activations
                time.sleep(0.01)

        gc.callbacks.append(lambda phase, info: time.sleep(0.01))  # C++ frees without the GIL.
        pool = ToyPool("torch")
        weights = [pool(16) for _ in range(30)]
        (thread := threading.Thread(target=train)).start()
        thread.join()
        assert len(full_collections) <= 10 and pool.trims == 0, full_collections
    """).stderr
    assert "garbage" not in summary


def test_cached_blocks_that_a_pool_cannot_use_are_no_room(run):
    run("""
        pool = ToyPool("torch")
        temporary = pool(400)
        del temporary
        splinter = pool(1)
        make_garbage(pool, 100)
    """)


def test_an_earlier_peak_leaves_large_steps_protected(run):
    run("""
        gc.callbacks.append(lambda phase, info: time.sleep(0.01))  # That makes the rests long.
        pool = ToyPool("torch")
        peak = [pool(16) for _ in range(63)]
        del peak
        pool.trim(0)
        time.sleep(0.3)
        make_garbage(pool, 50, 100)
    """)


def test_no_pool_is_emptied_beside_nccl(run, build_library):
    run(f"""
        import ctypes
        ctypes.CDLL({build_library("libnccl.so.2")!r}).take(ctypes.c_size_t(MiB), None)
        make_garbage(pool := ToyPool("torch"), 30)
        assert full_collections and pool.trims == 0
    """)


def test_an_allocation_at_the_recursion_limit_raises_nothing(run):
    run("""
        import ctypes
        allocate, start = ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2, ctypes.c_uint64()
        arguments = ctypes.byref(start), ctypes.c_size_t(MiB)

        def descend(depth):
            return descend(depth - 1) if depth else allocate(*arguments)

        for spare in range(6, 20):
            time.sleep(0.03)
            assert descend(sys.getrecursionlimit() - spare) == 0
    """)


def test_a_device_with_room_costs_none(run):
    run("""
        make_garbage(ToyPool("torch"), 23)
        time.sleep(0.3)
        assert not full_collections
    """)


def test_young_garbage_mostly_needs_no_full_collection(run):
    run("""
        make_garbage(ToyPool("torch"), 1000, 8)
        assert len(full_collections) <= 3, full_collections
    """)


def test_garbage_that_fills_a_pools_cached_blocks_is_seen(run):
    run("""
        pool = ToyPool("torch")
        gc.disable()
        [pool(32) for _ in range(32)]
        gc.enable()
        allocations = fake.calls("cuMemAlloc")
        for _ in range(30):
            make_garbage(pool, 1)
            time.sleep(0.04)
        assert full_collections and len(pool.used) < 20, pool.used
    """)


def test_a_program_that_works_on_another_thread_is_served(run):
    run("""
        def work():
            cu.cuCtxSetCurrent(context)
            for _ in range(100):
                make_garbage(pool, 1)
                time.sleep(0.01)
            done.append(True)

        pool, done = ToyPool("torch"), []
        (thread := threading.Thread(target=work)).start()
        thread.join()
        assert done
    """)


FINALIZED_ON = """
    class Witness:
        def __del__(self):
            threads.append(threading.get_ident())

    threads, witness = [], Witness()
"""


def test_an_allocator_that_waits_is_served_while_the_main_thread_is_blocked(run):
    run(f"""{FINALIZED_ON}
    pool = ToyPool("jax", limit=128 * MiB)
    live = [pool(32) for _ in range(4)]
    live += [live, witness]
    from memotable.pressure.looks import looks
    looks.reliefs.clear()
    del live, witness
    pool(32)
    assert threads and threads != [threading.get_ident()]
    """)


TAKEN_WHOLE = """
    from memotable.libraries.jax.memory import MEMORY, PoolUsage
    pool = ToyPool("jax", limit=130 * MiB)
    MEMORY.pool = lambda device: PoolUsage(live := sum(pool.used.values()) + 1, 130 * MiB - live)
    weights = pool(1)
"""


def test_a_pool_that_is_taken_whole_at_the_start_is_not_short(run):
    run(f"""{TAKEN_WHOLE}
    assert not full_collections
    make_garbage(pool, 6)
    """)


def test_a_pool_that_fills_again_during_the_collection_gets_another(run):
    run(f"""{TAKEN_WHOLE}
    memotable.pressure.relief._REST_FACTOR = 10**6
    refills = []

    def refill(phase, info):
        if phase == "stop" and len(pool.used) < 4 and len(refills) < 2:
            refills.append(make_garbage(pool, 5 - len(pool.used)))

    gc.callbacks.append(refill)
    make_garbage(pool, 5)
    assert len(refills) == 2
    """)


def test_a_pool_that_is_taken_before_it_has_figures_is_watched(run):
    run("""
        from memotable.libraries.jax.memory import MEMORY
        pool = ToyPool("jax", limit=128 * MiB)
        MEMORY.pool = lambda device: None
        [pool(32) for _ in range(4)]
        MEMORY.pool = pool.pool
        make_garbage(pool, 6)
    """)


def test_an_earlier_peak_leaves_an_allocator_that_waits_protected(run):
    run(f"""{TAKEN_WHOLE}
    memotable.pressure.relief._REST_FACTOR = 10**6
    peak = [pool(32) for _ in range(4)]
    while not full_collections:
        time.sleep(0.01)
    del peak
    for _ in range(30):
        time.sleep(0.01)
    make_garbage(pool, 6)
    """)


def test_a_program_with_one_thread_keeps_its_finalizers_on_it(run):
    run(f"""{FINALIZED_ON}
    import _thread

    def allocate():
        cu.cuCtxSetCurrent(context)
        make_garbage(pool, 28)

    pool = ToyPool("torch")
    witness.itself = witness
    del witness
    _thread.start_new_thread(allocate, ())  # As PyTorch's thread for `backward` does.
    time.sleep(1.5)
    for _ in range(1000):
        time.sleep(0.001 * (not threads))
    assert threads == [threading.get_ident()]
    """)


def test_nothing_happens_during_a_capture(run):
    run("""
        pool, stream = ToyPool("torch"), cu.new("cuStreamCreate", 1)
        cu.cuStreamBeginCapture_v2(stream, 2)
        make_garbage(pool, 28)
        time.sleep(0.3)
        assert not full_collections and len(pool.used) == 28
        import ctypes
        cu.cuStreamEndCapture(stream, ctypes.byref(graph := ctypes.c_uint64()))
        assert graph.value
        make_garbage(pool, 100)
    """)


def test_a_capture_that_fails_or_loses_its_stream_is_over_too(run):
    run("""
        import ctypes
        stream, graph = cu.new("cuStreamCreate", 1), ctypes.byref(ctypes.c_uint64())
        assert cu.result("cuStreamBeginCapture_v2", 0, 0)
        cu.cuStreamBeginCapture_v2(stream, 0)
        assert cu.result("cuMemAlloc_v2", graph, MiB)
        assert cu.result("cuStreamEndCapture", stream, graph)
        assert cu.result("cuStreamEndCapture", stream, graph)
        cu.cuStreamBeginCapture_v2(stream, 2)
        cu.cuStreamDestroy_v2(stream)
        make_garbage(ToyPool("torch"), 100)
    """)


def test_nothing_happens_inside_an_allocator_that_calls_python(run, build_library):
    run(f"""
        import ctypes
        library = ctypes.CDLL({build_library("libc10_cuda.so")!r})
        inside = []

        @ctypes.CFUNCTYPE(None)
        def callback():
            for _ in range(20):
                time.sleep(0.01)
            inside.append(len(full_collections))

        library.take(ctypes.c_size_t(900 * MiB), callback)
        for _ in range(1000):
            time.sleep(0.005 * (not full_collections))
        assert inside == [0] and full_collections
    """)


def test_pytorch_is_not_polled_once_it_has_a_custom_allocator(run):
    pytest.importorskip("torch")
    run("""
        import torch
        from memotable.libraries.torch import hook as adapter
        from memotable.libraries.torch.memory import MEMORY

        adapter.require_cuda, torch._C._cuda_customAllocator = id, lambda *functions: "made"
        with memotable.install(libraries=["torch"]):
            assert torch._C._cuda_customAllocator(1, 2) == "made"
            pool, polls = ToyPool("torch"), []
            MEMORY.pool = polls.append
            kept = [pool(32) for _ in range(30)]
        assert full_collections and not polls
    """)


def test_ctrl_c_during_a_look_comes_out_and_the_next_look_works(run):
    run(
        """
        import signal
        from memotable.libraries.torch.memory import MEMORY

        def interrupt(device):
            MEMORY.trim = pool.trim
            signal.raise_signal(signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        pool = ToyPool("torch")
        MEMORY.trim = interrupt
        try:
            make_garbage(pool, 100)
        except KeyboardInterrupt:
            assert cu.new("cuCtxGetCurrent") == context and gc.get_debug() == 0 == len(gc.garbage)
            make_garbage(pool, 100)
            sys.exit(3)
    """,
        status=3,
    )


def test_an_error_in_a_look_never_reaches_the_program(run):
    result = run("""
        fake.fail("cuMemGetInfo", 0, 999)
        make_garbage(ToyPool("torch"), 10)
    """)
    assert "Traceback" not in result.stderr


def test_a_look_starts_no_context_on_another_device(run):
    run(
        """
        import ctypes
        make_garbage(ToyPool("torch"), 100)
        flags, is_active = ctypes.c_uint(), ctypes.c_int()
        cu.cuDevicePrimaryCtxGetState(1, ctypes.byref(flags), ctypes.byref(is_active))
        assert not is_active.value
        """,
        FAKE_CUDA_DEVICES=2,
    )


def test_the_summary_counts_a_worker_that_is_killed(run):
    summary = run("""
        import signal, subprocess
        if sys.argv[1:]:
            make_garbage(ToyPool("torch"), 100)
            os.kill(os.getpid(), signal.SIGKILL)
        subprocess.run([sys.executable, __file__, "worker"])
    """).stderr
    assert "GiB of garbage" in summary
    assert "<dict>['self']" in summary


# Idle pools


def test_an_idle_pool_goes_back_when_another_library_starts_to_grow(run):
    code = """
        cupy, torch = ToyPool("cupy"), ToyPool("torch")
        cupy(700)
        time.sleep(0.2)
        small = torch(32)
        print(small.nbytes)
        large = torch(600)
    """
    run(code, status=1, hooked=False)
    assert "700 MiB of idle pools went back to the driver" in run(code).stderr.replace(".0", "")


def test_a_pool_that_shrinks_while_it_is_read_leaves_nothing_to_native_code(run):
    run("""
        from memotable.libraries.torch.memory import MEMORY
        from memotable.pressure.pools import read
        (pool := ToyPool("torch"))(100)
        MEMORY.pool = lambda device: pool.trim(device) or pool.pool(device)
        reading = read(0)
        assert (reading.native.live, reading.free) == (0, 1024 * MiB), reading
    """)


def test_an_idle_pool_goes_back_for_native_code(run):
    run("""
        ToyPool("torch")(900)
        for _ in range(20):
            cu.new("cuMemAlloc_v2", 32 * MiB)
    """)


@pytest.mark.parametrize(("steps", "most_trims"), [(14, 2), (20, 20)])
def test_pools_that_take_turns_empty_each_other_only_if_they_must(run, steps, most_trims):
    run(f"""
        pools = ToyPool("cupy"), ToyPool("torch")
        for pool in pools * 10:
            [pool(32) for _ in range({steps})]
        assert sum(pool.trims for pool in pools) <= {most_trims}, [pool.trims for pool in pools]
    """)


def test_a_notebooks_own_entries_give_way_before_the_hook_has_made_a_copy(run):
    pytest.importorskip("IPython")
    pytest.importorskip("cuda.bindings")
    code = """
        import numpy as np
        from fake_arrays import use_bare_arrays
        from IPython import InteractiveShell
        use_bare_arrays()
        InteractiveShell.instance().run_cell("%load_ext memotable").raise_error()
        result = memotable.asarray(x := np.ones(200 * MiB, "u1"))
        cu.new("cuMemAlloc_v2", fake.free_memory(0) + 100 * MiB)
    """
    run(code, hooked=False)
