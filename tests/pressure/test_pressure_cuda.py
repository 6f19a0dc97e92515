"""Preventing and explaining the real libraries' errors, in processes that have little room."""

import re
import subprocess
import sys
import textwrap

import pytest
from support import NEW_ARRAY, start_python

from memotable.cuda.backends import get_backend

pytestmark = [pytest.mark.cuda, pytest.mark.native, pytest.mark.whole_device]

START = """
import gc, time, memotable
MiB = 1 << 20
gc.set_threshold(10**9)

def leave(mebibytes):
    global ballast
    if {first!r} == "torch":
        nbytes = torch.cuda.mem_get_info()[0] - mebibytes * MiB
        ballast = torch.empty(nbytes, dtype=torch.uint8, device="cuda")
    elif {first!r} == "cupy":
        ballast = cupy.empty(cupy.cuda.Device().mem_info[0] - mebibytes * MiB, "u1")

def make_garbage(new, steps):
    for _ in range(steps):
        state = {{"array": new(256)}}
        state["self"] = state
"""


@pytest.fixture
def run(tmp_path):
    """Each library gets a function such as `new_torch(mebibytes)`, and has been used once."""

    def run(libraries, code, status=0, hooked=True, **environment):
        lines = [START.format(first=libraries[0])]
        for name in libraries:
            pytest.importorskip(name)
            lines += [
                f"import {name}",
                f"new_{name} = lambda n: {NEW_ARRAY[name]}",
                f"new_{name}(1)",
            ]
        lines += [f"new = new_{libraries[0]}", textwrap.dedent(code)]
        (tmp_path / "s.py").write_text("\n".join(lines))
        if libraries[0] == "jax":  # Its own pool is then the ceiling.
            total = get_backend().mem_info()[1]
            environment = {
                "XLA_PYTHON_CLIENT_PREALLOCATE": "true",
                "XLA_PYTHON_CLIENT_MEM_FRACTION": f"{(2 << 30) / total:.5f}",
            } | environment
        command = ["-m", "memotable", "run"] * hooked
        result = start_python(*command, "s.py", cwd=tmp_path, **environment)
        assert result.returncode == status, result.stderr
        return result.stderr

    return run


@pytest.mark.parametrize("library", ["torch", "jax"])
def test_a_loop_of_cycles_that_dies_by_itself_ends_under_the_hook(run, library):
    code = "leave(2048); make_garbage(new, 24)"
    assert re.search("out of memory", run([library], code, 1, hooked=False), re.IGNORECASE)
    summary = run([library], code)
    assert "GiB of garbage" in summary
    assert "<dict>['self']" in summary


def test_jax_is_served_on_another_thread(run):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        ThreadPoolExecutor().submit(make_garbage, new, 24).result()
    """
    assert "GiB of garbage" in run(["jax"], code)


@pytest.mark.parametrize(
    "setting", ["expandable_segments:False", "expandable_segments:True", "backend:cudaMallocAsync"]
)
def test_each_of_pytorchs_allocators_is_served(run, setting):
    run(["torch"], "leave(2048); make_garbage(new, 100)", PYTORCH_CUDA_ALLOC_CONF=setting)


def test_pytorchs_fraction_is_the_ceiling(run):
    code = """
        torch.cuda.set_per_process_memory_fraction(2048 * MiB / torch.cuda.mem_get_info()[1])
        make_garbage(new, 100)
    """
    run(["torch"], code)


def test_cupys_limit_is_the_ceiling(run):
    code = "cupy.get_default_memory_pool().set_limit(2048 * MiB); make_garbage(new, 100)"
    assert "GiB of garbage" in run(["cupy"], code)


def test_cupys_garbage_is_collected_for_pytorch(run):
    code = "leave(4096); make_garbage(new_cupy, 12); kept = [new_torch(256) for _ in range(12)]"
    run(["cupy", "torch"], code)


@pytest.mark.parametrize(("idle", "growing"), [("cupy", "torch"), ("torch", "cupy")])
def test_an_idle_pool_goes_back_for_another_library(run, idle, growing):
    code = f"leave(4096); new(3000); kept = [new_{growing}(256) for _ in range(12)]"
    run([idle, growing], code, 1, hooked=False)
    assert "of idle pools went back" in run([idle, growing], code)


def test_a_capture_on_a_full_device_is_left_alone(run):
    code = """
        leave(2048)
        x, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            collections = gc.get_stats()[2]["collections"]
            make_garbage(new, 7)
            time.sleep(0.3)
            y = x * 2
            assert gc.get_stats()[2]["collections"] == collections
        graph.replay()
        assert y.sum().item() == 16
    """
    run(["torch"], code)


def test_a_compiled_function_is_not_disturbed(run):
    pytest.importorskip("triton")
    code = """
        @torch.compile(backend="eager")
        def step(x):
            state = {"array": x + 1}
            state["self"] = state
            torch._dynamo.graph_break()
            return state["array"][:1].clone()

        leave(2048)
        x = new(256)
        assert [step(x).item() for _ in range(40)] == [2] * 40
    """
    run(["torch"], code)


@pytest.mark.parametrize("library", NEW_ARRAY)
def test_a_growing_list_is_explained_and_bounding_it_helps(run, library):
    code = """
        def serve():
            history = []
            for _ in range(40):
                history.append(new(128))
                del history[:-{}]
        leave(2048)
        serve()
    """
    text = run([library], code.format(100), 1)
    assert "asked for 128.0 MiB" in text
    assert "cause:  a growing holder. history in a local of serve()" in text
    run([library], code.format(4))


def test_garbage_is_explained_when_the_collector_is_off(run):
    text = run(["torch"], "leave(2048); gc.disable(); make_garbage(new, 24)", 1)
    assert "cause:  garbage. Dead reference cycles hold" in text


def test_fragmentation_is_explained_and_its_remedy_helps(run):
    code = """
        leave(4096)
        temporaries = [new(512) for _ in range(7)]
        del temporaries
        halves = [new(256) for _ in range(14)]
        del halves[::2]
        new(1024)
    """
    text = run(["torch"], code, 1)
    assert "cause:  fragmentation" in text
    name, value = re.search(r"remedy: start it with (\w+)=(.*)", text).groups()
    run(["torch"], code, **{name: value})


def test_another_librarys_pool_is_explained_and_reclaim_helps(run):
    code = "leave(4096); new(3000); {}; new_torch(3000)"
    assert "cause:  another library's pool" in run(["cupy", "torch"], code.format("pass"), 1)
    run(["cupy", "torch"], code.format("memotable.reclaim()"))


def test_another_process_is_explained_and_stopping_it_helps(run):
    hog = "import cupy; x = cupy.empty(cupy.cuda.Device().mem_info[0] - (4 << 30), 'u1'); input(1)"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hog], **pipes) as other:
        other.stdout.read(1)
        text = run(["torch"], "new(8192)", 1)
        other.communicate(b"\n")
    assert re.search("cause:  (probably )?another process", text)
    run(["torch"], "new(8192)")


TRAIN = """
    from transformers import LlamaConfig, LlamaForCausalLM

    def train(batch, width):
        sizes = dict(hidden_size=width, intermediate_size=4 * width, num_hidden_layers=8)
        with torch.device("cuda"):
            model = LlamaForCausalLM(LlamaConfig(vocab_size=8000, num_attention_heads=8, **sizes))
        optimizer = torch.optim.AdamW(model.parameters())
        for rows in 1, batch:
            tokens = torch.randint(8000, (rows, 256), device="cuda")
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()

    leave(8192)
    train({}, {})
"""


@pytest.mark.parametrize(("batch", "width", "what"), [(256, 1024, "batch"), (1, 2304, "model")])
def test_training_is_split_by_role_and_a_smaller_job_fits(run, batch, width, what):
    pytest.importorskip("transformers")
    text = run(["torch"], TRAIN.format(batch, width), 1)
    explanation = text[text.index("memotable: out of memory") :].partition("\nmemotable: ")[0]
    assert f"cause:  the {what} is too large" in explanation
    assert re.search("weights .*, gradients .*, optimizer state ", explanation)
    assert " in a local of " in explanation
    assert "OutOfMemoryError" not in explanation
    assert "detach" not in explanation
    assert len(explanation.splitlines()) <= 17
    run(["torch"], TRAIN.format(2, 1024))


def test_a_sum_of_losses_is_explained_and_detaching_helps(run):
    code = """
        def evaluate():
            weight, total = torch.ones(1, device="cuda", requires_grad=True), 0
            for _ in range(40):
                total += (torch.ones(32 * MiB, device="cuda") * weight).sum(){}
        leave(2048)
        evaluate()
    """
    text = run(["torch"], code.format(""), 1)
    assert "a growing holder. total in a local of evaluate() has an autograd graph" in text
    run(["torch"], code.format(".detach()"))


def test_memory_outside_the_pools_is_named_by_its_library(run):
    code = """
        import torch.distributed as dist
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        dist.all_reduce(new_torch(1))
        kept = new_torch(1000), new_cupy(1000), new_jax(1000)
        [device] = memotable.report(holders=False).to_dict()["devices"]
        named = {p["name"]: p["nbytes"] for p in device["outside"] if p["kind"] == "library"}
        assert any("nccl" in name for name in named), device["outside"]
        assert max(named.values()) < 1000 * MiB, named  # No pool is named again.
        dist.destroy_process_group()
    """
    run(["torch", "cupy", "jax"], code)


def test_a_workers_idle_entries_go_for_its_sibling(run):
    code = """
        import subprocess, sys, numpy as np
        if sys.argv[1:]:
            x = np.ones(2048 * MiB, "u1")
            memotable.install().table.asarray(x)
            print(flush=True), input()
        else:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            worker = subprocess.Popen([sys.executable, __file__, "worker"], **pipes)
            worker.stdout.readline()
            time.sleep(2)
            free = torch.cuda.mem_get_info()[0]
            try:
                torch.empty(free + 1024 * MiB, dtype=torch.uint8, device="cuda")
            finally:
                worker.communicate(b"\\n")
    """
    run(["torch", "cupy"], code)
