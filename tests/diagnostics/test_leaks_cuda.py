"""The ordinary leaks of each library, on a real device. Each has a process of its own."""

import json
import textwrap

import pytest
from support import GiB, MiB, run_python

pytestmark = pytest.mark.cuda

LOOK = """
import json, memotable

def look(**options):
    report, result = memotable.report(), memotable.reclaim(**options)
    print(json.dumps([report.to_dict(), str(report), result.foreign_bytes, str(result)]))
"""


class Look:
    """A report, and the `reclaim` that followed it."""

    def __init__(self, line):
        self.data, self.text, self.freed, self.advice = json.loads(line)
        self.holders = {row["path"]: row["nbytes"] for row in self.data["holders"]}
        self.caches = {cache["name"]: cache["nbytes"] for cache in self.data["caches"]}
        self.pools = {pool["library"]: pool for pool in self.data["devices"][0]["pools"]}


def looks(library, code):
    module = pytest.importorskip(library)
    if library == "torch" and not module.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    result = run_python(f"{LOOK}\nimport {library}\n{textwrap.dedent(code)}")
    assert result.returncode == 0, result.stderr
    return list(map(Look, result.stdout.splitlines()))


@pytest.mark.parametrize(
    ("library", "new"),
    [
        ("cupy", "cupy.empty(n, 'u1')"),
        ("torch", "torch.empty(n, dtype=torch.uint8, device='cuda')"),
        ("jax", "jax.numpy.zeros(n, 'u1').block_until_ready()"),
        ("numba.cuda", "numba.cuda.device_array(n, 'u1')"),
    ],
)
def test_a_list_of_small_arrays_comes_before_the_weights(library, new):
    code = f"""
        weights = [{new} for n in [1 << 20] * 24]
        history = [{new} for n in [256 << 10] * 4000]
        import sys
        libraries = lambda: {{"cupy", "torch", "jax", "numba"}} & set(sys.modules)
        before = libraries()
        look()
        assert libraries() == before
    """
    (look,) = looks(library, code)
    assert [(row["path"], row["nbytes"], row["arrays"]) for row in look.data["holders"][:2]] == [
        ("__main__.history", 1000 * MiB, 4000),
        ("__main__.weights", 24 * MiB, 24),
    ]
    assert look.pools[library.partition(".")[0]]["live_bytes"] >= GiB
    assert look.data["remainder"]["unheld_bytes"] < 16 * MiB
    assert "1000.0 MiB is held by __main__.history" in look.advice


def test_a_sum_of_losses_is_blamed_for_its_graph():
    code = """
        weight, total = torch.ones(1, device="cuda", requires_grad=True), 0
        for _ in range(30):
            loss = (torch.ones(8 << 20, device="cuda") * weight).sum()
            total = total + loss
        look()
    """
    (look,) = looks("torch", code)
    assert look.data["holders"][0]["path"] == "__main__.total"
    assert 960 * MiB <= look.holders["__main__.total"] < 1000 * MiB
    assert "PyTorch's cuBLAS workspaces" not in look.caches
    assert "autograd graph" in look.advice


def test_cupys_fft_plans_are_named_and_freed_on_request():
    code = """
        for n in 8, 12, 16:
            cupy.fft.fft(cupy.ones(n << 20, "c16"))
        look(), look(caches=True), look()
    """
    first, second, last = looks("cupy", code)
    nbytes = first.caches["CuPy's cuFFT plan cache"]
    assert first.data["holders"][0]["path"] == "CuPy's cuFFT plan cache"
    assert "cuFFT plan cache: reclaim(caches=True)" in first.advice
    assert second.freed >= nbytes >= 128 * MiB
    assert (last.caches, last.pools) == ({}, {})


def test_pytorchs_cublas_workspaces_are_named_and_freed_on_request():
    code = """
        for stream in [torch.cuda.Stream() for _ in range(8)]:
            with torch.cuda.stream(stream):
                torch.ones(512, 512, device="cuda") @ torch.ones(512, 512, device="cuda")
        torch.cuda.synchronize()
        look(), look(caches=True), look()
    """
    first, second, last = looks("torch", code)
    nbytes = first.caches["PyTorch's cuBLAS workspaces"]
    assert nbytes == pytest.approx(first.pools["torch"]["live_bytes"], abs=8 * MiB)
    assert "cuBLAS workspaces: reclaim(caches=True)" in first.advice
    assert second.freed >= nbytes >= 64 * MiB
    assert (last.caches, last.pools) == ({}, {})


def test_a_numba_array_is_named_and_then_freed():
    code = """
        cache = {"k": numba.cuda.device_array(1 << 30, "u1")}
        look()
        del cache["k"]
        look(), look()
    """
    first, second, last = looks("numba.cuda", code)
    assert first.holders == {"__main__.cache": GiB}
    assert second.freed == second.pools["numba"]["cached_bytes"] == GiB
    assert last.pools == {}


@pytest.mark.parametrize(
    ("library", "new"),
    [("cupy", "cupy.empty({}, 'u1')"), ("torch", "torch.empty({}, dtype=torch.uint8, device=0)")],
)
def test_a_small_array_is_blamed_for_the_block_that_it_splits(library, new):
    (look,) = looks(library, f"{new.format(GiB)}\nsmall = {new.format(2 * MiB)}\nlook()")
    assert (look.holders, look.freed) == ({"__main__.small": GiB}, 0)
    assert "cannot go back" in look.advice


@pytest.mark.parametrize(
    ("library", "pin"),
    [
        ("cupy", "cupy.cuda.alloc_pinned_memory(64 << 20)"),
        ("torch", "torch.empty(64 << 20, dtype=torch.uint8, pin_memory=True).cuda()"),
    ],
)
def test_idle_pinned_memory_is_named_and_freed(library, pin):
    first, second = looks(library, f"{pin}\nlook(), look()")
    assert list(first.caches.values()) == [64 * MiB]
    assert "unpinned 64.0 MiB" in first.advice
    assert second.caches == {}


@pytest.mark.parametrize(
    ("library", "new"),
    [("cupy", "cupy.empty({}, 'u1')"), ("torch", "torch.empty({}, dtype=torch.uint8, device=0)")],
)
def test_a_split_block_comes_back_by_either_remedy(library, new):
    large, small = new.format(GiB), new.format(2 * MiB)
    code = f"{large}\nsmall = {small}\nlook()\ndel small\nlook()\nsmall = {small}\n{large}\nlook()"
    split, dropped, reordered = looks(library, code)
    assert "drop them, or make them before the large temporaries" in split.advice
    assert split.freed == 0
    assert min(dropped.freed, reordered.freed) >= GiB


def test_dropping_a_cuda_graph_frees_its_private_pool():
    code = """
        x, graph = torch.ones(64 << 20, device="cuda"), torch.cuda.CUDAGraph()
        ((x + 1) * 2).sum()
        with torch.cuda.graph(graph):
            y = ((x + 1) * 2).sum()
        look()
        del graph, y
        look(), look()
    """
    first, second, last = looks("torch", code)
    assert "drop each CUDAGraph" in first.advice
    assert "torch.compiler.reset()" not in first.advice
    assert second.freed >= first.caches["PyTorch's private pools"] >= 256 * MiB
    assert "PyTorch's private pools" not in last.caches


def test_dropping_a_mempool_frees_it():
    code = """
        torch.ones(1, device="cuda")
        with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
            y = torch.ones(8, device="cuda")
            torch.ones(64 << 20, device="cuda")
        look()
        del y, pool
        look(), look()
    """
    first, _, last = looks("torch", code)
    assert "drop each CUDAGraph and MemPool" in first.advice
    assert first.caches["PyTorch's private pools"] >= 256 * MiB
    assert "PyTorch's private pools" not in last.caches
    assert last.pools.get("torch", {"cached_bytes": 0})["cached_bytes"] < 8 * MiB


def test_resetting_the_compiler_frees_the_pool_of_its_cuda_graphs():
    pytest.importorskip("triton")
    code = """
        layers = [torch.nn.Linear(1024, 1024, device="cuda") for _ in range(3)]
        model = torch.compile(torch.nn.Sequential(*layers), mode="reduce-overhead")
        with torch.no_grad():
            for _ in range(3):
                model(torch.ones(64 << 10, 1024, device="cuda"))
        torch.cuda.synchronize()
        del model, layers
        memotable.reclaim()
        look()
        torch.compiler.reset()
        look(), look()
    """
    first, second, last = looks("torch", code)
    name = "the CUDA graphs of torch.compile"
    assert "torch.compiler.reset()" in first.advice
    assert second.freed >= first.caches[name] >= 256 * MiB
    assert name not in last.caches


@pytest.mark.parametrize("setting", ["PREALLOCATE=false", "ALLOCATOR=platform"])
def test_each_setting_that_is_advised_shrinks_jaxs_pool(setting, monkeypatch):
    def cached_bytes(look):
        return look.pools.get("jax", {"cached_bytes": 0})["cached_bytes"]

    code = "x = jax.numpy.zeros(1 << 20, 'u1').block_until_ready()\nlook()"
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "true")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.05")  # The card may be shared.
    monkeypatch.delenv("XLA_PYTHON_CLIENT_ALLOCATOR", raising=False)
    (before,) = looks("jax", code)
    assert setting in before.advice
    monkeypatch.setenv(*f"XLA_PYTHON_CLIENT_{setting}".split("="))
    (after,) = looks("jax", code)
    assert cached_bytes(after) < cached_bytes(before) // 4
    assert setting not in after.advice + after.text


def test_pytorchs_fft_plans_are_named_and_dropped_on_request():
    code = """
        torch.fft.fft(torch.ones(1 << 20, dtype=torch.complex64, device="cuda"))
        torch.cuda.synchronize()
        look(caches=True), look()
    """
    first, last = looks("torch", code)
    assert "PyTorch's cuFFT plan cache" in first.caches
    assert "PyTorch's cuFFT plan cache" not in last.caches
