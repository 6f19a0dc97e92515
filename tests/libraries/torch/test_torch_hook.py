"""Hooked PyTorch against stock PyTorch. Without a GPU, "cpu:1" stands in for the device."""

import contextlib
import copy
import functools
import gc
import io
import pickle
import warnings
import weakref

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from lifetimes import in_threads
from support import ROOT, GiB, MiB, python_path, random, run_python, sample_size, why_no_cuda

import memotable
from memotable.diagnostics.traffic import Reason, traffic
from memotable.libraries.torch.hook import TorchAdapter

torch = pytest.importorskip("torch")
GPU = not why_no_cuda() and torch.cuda.is_available()
if not why_no_cuda() and not GPU:
    pytest.skip("this PyTorch cannot use the GPU", allow_module_level=True)
DEVICE, HOST = ("cuda", "cpu") if GPU else ("cpu:1", "cpu:0")
PATH = f"{python_path()}:{ROOT}/tests/libraries/torch"
EXAMPLES = settings(
    max_examples=sample_size(50, 100),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


@pytest.fixture
def hooked(hooking, monkeypatch):
    if not GPU:
        monkeypatch.setattr("memotable.libraries.torch.hook.require_cuda", id)
    return lambda: hooking("torch")


def on_device(tensor):
    return tensor.to(DEVICE, copy=True)


@functools.lru_cache(4)
def noise(shape, seed, is_signed):
    values = torch.rand(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return values * 200 - 100 * is_signed


def big(dtype=torch.float32, shape=(16, 8, 64, 160), seed=0):
    return noise(shape, seed, dtype.is_signed).to(dtype, copy=True)


def describe(tensor):
    values = tensor.detach().resolve_conj().resolve_neg().to("cpu").contiguous()
    return (
        type(tensor),
        tensor.device,
        tensor.dtype,
        tensor.shape,
        tensor.stride(),
        tensor.storage_offset(),
        tensor.untyped_storage().nbytes(),
        tensor.requires_grad,
        type(tensor.grad_fn),
        (tensor.is_conj(), tensor.is_neg(), tensor.is_inference(), tensor._is_view()),
        None if tensor.is_inference() else tensor._version,
        hash(values.reshape(-1).view(torch.uint8).numpy().tobytes()),
    )


def outcome(call):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            result = call()
        except Exception as error:
            return type(error), str(error)
    return describe(result)


def agree(hooked, call):
    """The first, second and third calls take different ways through the hook."""
    expected = outcome(call)
    with hooked():
        assert [outcome(call) for _ in range(3)] == [expected] * 3


def sent(table):
    return table.stats().bytes_uploaded


DTYPES = [torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64, torch.float16]
DTYPES += [torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128]
DTYPES += [torch.float8_e4m3fn]
VIEWS = [
    lambda t: t,
    lambda t: t[1:15],
    lambda t: t.permute(3, 1, 0, 2),
    lambda t: t.transpose(1, 2)[:, :, 1:],
    lambda t: t[..., ::2],
    lambda t: t[:1].expand(t.shape),
    lambda t: t.contiguous(memory_format=torch.channels_last),
    lambda t: t.reshape(1, -1, 1),
    lambda t: t.conj(),
    lambda t: t._neg_view(),
    lambda t: torch.nn.Parameter(t, t.is_floating_point()),
]
FORMATS = [torch.preserve_format, torch.contiguous_format, torch.channels_last]
OPTIONS = {
    "dtype": st.sampled_from([None, *DTYPES[:9]]),
    "memory_format": st.sampled_from([*FORMATS, "nonsense"]),
    "non_blocking": st.sampled_from([False, True, "yes"]),
    "copy": st.booleans(),
}
MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode]


@EXAMPLES
@given(
    st.sampled_from(DTYPES),
    st.sampled_from(VIEWS),
    st.fixed_dictionaries({}, optional=OPTIONS),
    st.sampled_from(MODES),
    st.booleans(),
)
def test_to_agrees(hooked, dtype, view, options, mode, up):
    source = view(big(dtype) if up else on_device(big(dtype)))
    if not up and options.get("non_blocking") is True:
        options["non_blocking"] = False  # Reading its result would be a race.
    with mode():
        agree(hooked, lambda: source.to(DEVICE if up else HOST, **options))


@EXAMPLES
@given(
    st.sampled_from(DTYPES[:9]),
    st.sampled_from([None, torch.float32, torch.float64]),
    st.sampled_from(VIEWS),
    st.sampled_from(VIEWS),
    st.sampled_from(MODES),
    st.booleans(),
)
def test_copy_agrees(hooked, dtype, other_dtype, source_view, target_view, mode, up):
    source = source_view(big(dtype) if up else on_device(big(dtype)))
    blank = big(other_dtype or dtype, seed=1)

    def call():
        whole = on_device(blank) if up else blank.clone()
        target = target_view(whole)
        with mode():
            assert target.copy_(source) is target
        return whole if target.data_ptr() == whole.data_ptr() else target

    agree(hooked, call)


ARRAY_VIEWS = [
    lambda a: a,
    lambda a: a.T,
    lambda a: a[:, 1:],
    lambda a: a[::-1],
    lambda a: np.broadcast_to(a[0], a.shape),
    lambda a: a.view(np.recarray),
    lambda a: np.ma.array(a, mask=True),
]


@EXAMPLES
@given(
    st.sampled_from(["as_tensor", "tensor", "asarray"]),
    st.sampled_from(["?", "u1", "i2", ">i4", "i8", "f2", "f4", "f8", "c8", "M8[s]"]),
    st.sampled_from(ARRAY_VIEWS),
    st.fixed_dictionaries(
        {"device": st.sampled_from([DEVICE, DEVICE, torch.device(DEVICE), "nonsense"])},
        optional={"dtype": st.sampled_from([None, *DTYPES[:9]]), "requires_grad": st.booleans()},
    ),
)
def test_constructors_agree(hooked, name, dtype, view, options):
    a = view(random(6 * MiB).astype(dtype).reshape(96, 128, 128))
    agree(hooked, lambda: getattr(torch, name)(a, **options))


@pytest.mark.parametrize(
    ("name", "action"), [("as_tensor", "always"), ("as_tensor", "error"), ("asarray", "always")]
)
def test_a_read_only_array_is_warned_of_as_it_would_have_been(name, action):
    code = """
        import sys, warnings
        import numpy, memotable, torch
        from memotable.hook import Hook
        from memotable.libraries.torch import hook as adapter

        name, action, device = sys.argv[1:]
        adapter.require_cuda = id
        Hook(memotable.default_table, ["torch"])
        a = numpy.frombuffer(bytes(1 << 20), "u1")
        with warnings.catch_warnings(record=True) as found:
            warnings.filterwarnings(action, ".*not writable")
            try:
                getattr(torch, name)(a, device=device)
            except UserWarning:
                print("error")
        print("always\\n" * sum("not writable" in str(each.message) for each in found), end="")
    """
    done = run_python(code, name, action, DEVICE, PYTHONPATH=PATH)  # It warns once in a process.
    assert (done.returncode, done.stdout) == (0, f"{action}\n" * (name == "as_tensor")), done.stderr


UPLOADS = {
    "to": lambda x: torch.from_numpy(x).to(DEVICE),
    "to with keywords": lambda x: torch.from_numpy(x).to(device=DEVICE, non_blocking=True),
    "cuda": lambda x: torch.from_numpy(x).cuda(),
    "cuda with a number": lambda x: torch.from_numpy(x).cuda(0),
    "a slice": lambda x: torch.from_numpy(x[1:]).cuda(),
    "a view of a slice": lambda x: torch.from_numpy(x[1:])[1:].t().cuda(),
    "type_as": lambda x: torch.from_numpy(x).type_as(on_device(torch.ones(1, dtype=torch.int32))),
    "with gradients": lambda x: (
        torch.from_numpy(x.view("f4")).requires_grad_().cuda().detach().view(torch.int32)
    ),
    "copy_": lambda x: torch.empty(x.shape, dtype=torch.int32, device=0).copy_(torch.as_tensor(x)),
    "as_tensor": lambda x: torch.as_tensor(x, device=DEVICE),
    "as_tensor twice": lambda x: torch.as_tensor(torch.as_tensor(x), device=DEVICE),
    "tensor": lambda x: torch.tensor(x, device=DEVICE),
    "asarray": lambda x: torch.asarray(x, device=DEVICE),
}


@pytest.mark.cuda
@pytest.mark.parametrize("upload", UPLOADS.values(), ids=UPLOADS)
def test_each_kind_of_upload_hits_and_sees_a_change(hooked, upload):
    x = random(4 * MiB).reshape(8, -1)
    with hooked() as table:
        for _ in range(2):
            upload(x).zero_()
        first = upload(x)
        assert table.stats().hits == 1
        x[4, 1000] = 1234
        assert [int((each == 1234).sum()) for each in (first, upload(x))] == [0, 1]


@pytest.mark.cuda
def test_batches_of_a_tensor_are_sent_about_once(hooked):
    data = torch.from_numpy(random(64 * MiB)).clone().reshape(16, -1)
    with hooked() as table:
        for batch in [*data, *data]:
            assert torch.equal(batch.cuda().to(HOST), batch)
        assert sent(table) == 68 * MiB


@pytest.mark.cuda
def test_an_offloaded_models_weights_are_sent_twice_in_all(hooked):
    weights = torch.nn.Linear(1024, 1024).bfloat16()
    with hooked() as table:
        for _ in range(5):
            layer = copy.copy(weights)
            layer._parameters = {
                n: torch.nn.Parameter(p.data) for n, p in weights._parameters.items()
            }
            assert torch.equal(layer.to(DEVICE).weight.to(HOST), weights.weight)
        assert (sent(table), table.stats().hits) == (4 * MiB, 3)


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore")
def test_later_steps_under_accelerates_cpu_offload_send_no_weights(hooked):
    accelerate, x = pytest.importorskip("accelerate"), torch.ones(2, 1024)
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(3)))
    accelerate.cpu_offload(model, torch.device(DEVICE))
    with torch.no_grad():
        expected, totals = model(x), []
        with hooked() as table:
            for _ in range(4):
                assert torch.equal(model(x), expected)
                totals.append(sent(table) // MiB)
    assert totals == [12, 24, 24, 24]


@pytest.mark.cuda
def test_downloads_take_the_engine(hooked):
    expected = big()
    source, out = on_device(expected), torch.empty_like(expected)
    with hooked() as table:
        results = source.cpu(), source.to("cpu"), out.copy_(source)
        assert table.stats().bytes_downloaded == 3 * source.nbytes
    assert [torch.equal(each, expected) for each in results] == [True] * 3


OTHER_COPIES = {
    "numpy": lambda cpu, gpu: gpu.numpy(force=True),
    "setitem": lambda cpu, gpu: gpu.__setitem__(slice(None), cpu),
    "foreach": lambda cpu, gpu: torch._foreach_copy_([gpu], [cpu]),
    "a narrowing download": lambda cpu, gpu: gpu.to("cpu", torch.half),
    "a recorded download": lambda cpu, gpu: gpu.requires_grad_().cpu(),
    "save": lambda cpu, gpu: torch.save(gpu, io.BytesIO()),
}


@pytest.mark.cuda
@pytest.mark.parametrize("copy", OTHER_COPIES.values(), ids=OTHER_COPIES)
def test_every_other_kind_of_copy_takes_the_engine(hooked, copy):
    cpu = big(shape=(32, 1 << 18))
    gpu = on_device(cpu)
    with hooked():
        copy(cpu, gpu)
    [row] = traffic.rows()
    assert (row["calls"], row["nbytes"] >= cpu.nbytes // 2) == (1, True)
    assert row["reason"] in (None, Reason.UNNAMED.value[0])


@pytest.mark.cuda
def test_a_cast_is_pytorchs_own_even_with_an_entry(hooked):
    x = torch.full((1 << 20,), 1e-40, dtype=torch.float64)

    def nonzero():
        return int(x.to("cuda", torch.float32).view(torch.int32).count_nonzero())

    torch.set_flush_denormal(True)
    try:
        expected = nonzero()
        with hooked():
            x.cuda(), x.cuda()
            assert [nonzero() for _ in range(3)] == [expected] * 3
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.filterwarnings("ignore")
def test_a_traced_graph_and_a_profile_have_the_copy(hooked):
    from torch.fx.experimental.proxy_tensor import make_fx

    x = big()
    with hooked():
        graph = make_fx(lambda x: x.to(DEVICE) + 1, pre_dispatch=True)(x * 0)
        with torch.profiler.profile() as profile:
            results = [graph(x).cpu() for _ in range(3)]
    assert [torch.equal(each, x + 1) for each in results] == [True] * 3
    assert "aten::copy_" in {event.name for event in profile.events()}


@pytest.mark.cuda
def test_a_link_keeps_nothing_alive_that_stock_would_drop(hooked):
    with hooked() as table:
        x = random(2 * MiB)
        tensor, ref = torch.from_numpy(x), weakref.ref(x)
        tensor.cuda(), tensor.cuda()
        assert len(table) == 1
        del x, tensor
        assert (ref(), len(table)) == (None, 0)
        tensor = torch.from_numpy(random(2 * MiB))
        assert torch.equal(pickle.loads(pickle.dumps(tensor)), copy.deepcopy(tensor))


@pytest.mark.cuda
def test_a_storage_that_has_moved_is_not_taken_for_its_old_array(hooked):
    with hooked():
        x = random(2 * MiB)
        tensor = torch.from_numpy(x)
        tensor.cuda(), tensor.cuda()
        ref = weakref.ref(x)
        del x
        tensor.share_memory_().fill_(7)
        assert ref() is None
        assert bool((tensor.cuda() == 7).all())


def test_gradients_flow_back_to_the_host(hooked):
    weight = big().requires_grad_()
    with hooked():
        for _ in range(3):
            weight.to(DEVICE).sum().backward()
    assert bool((weight.grad == 3).all())


def test_autograd_notices_a_copy_into_a_saved_tensor(hooked):
    saved = on_device(big())
    loss = (on_device(big()).requires_grad_() * saved).sum()
    with hooked():
        saved.copy_(big())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_subclasses_and_modes_see_the_calls_that_they_would_have(hooked):
    from torch.utils._python_dispatch import TorchDispatchMode

    seen, x, a = [], big(), random(2 * MiB)
    there = on_device(x)

    class Subclass(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append((function.__name__, function == torch.Tensor.to))
            return super().__torch_function__(function, types, args, kwargs)

    class Functions(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append((function.__name__, function in {torch.Tensor.to, torch.as_tensor}))
            return function(*args, **kwargs or {})

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    def run():
        seen.clear()
        seen.append(type(x.as_subclass(Subclass).to(DEVICE)))
        like = torch.ones(1).as_subclass(Subclass)
        seen.extend([type(there.to(like)), type(there.to(tensor=like))])
        for mode in Functions, Operators:
            with mode():
                x.to(DEVICE), torch.as_tensor(a, device=DEVICE), torch.as_tensor(a)
        return list(seen)

    expected = run()
    with hooked():
        assert run() == expected


@pytest.mark.parametrize("first", ["stock", "hooked"])
def test_the_default_device_applies_whenever_pytorch_first_listed_its_functions(hooked, first):
    from torch.utils._device import _device_constructors

    def devices():
        with torch.device("meta"):
            return {f([1.0]).device.type for f in (torch.tensor, torch.as_tensor, torch.asarray)}

    _device_constructors.cache_clear()
    assert first == "hooked" or devices() == {"meta"}
    with hooked():
        assert devices() == {"meta"}
    assert devices() == {"meta"}


def moved(x, device: torch.device):
    return torch.as_tensor(x).to(device) + torch.tensor(1.0)


def moved_and_broken(x, device):
    y = torch.Tensor.to(x, device) + torch.from_numpy(np.ones((), "f4"))
    torch._dynamo.graph_break()
    return torch.asarray(y).cpu()


def traced(x):
    function = torch.jit.trace(lambda x: x.to(DEVICE) + 1, x * 0)
    return lambda x, _: function(x)


needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="it is gone")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(lambda x: torch.jit.script(moved), marks=needs_torchscript),
        pytest.param(traced, marks=needs_torchscript),
        lambda x: torch.compile(moved, backend="eager", fullgraph=True),
        lambda x: torch.compile(moved, backend="aot_eager", fullgraph=True),
        lambda x: torch.compile(moved_and_broken, backend="eager"),
        lambda x: torch.fx.symbolic_trace(
            lambda x, device: x.to(device) + torch.tensor([1.0]).to(device)
        ),
        lambda x: torch.vmap(moved, in_dims=(0, None)),
        lambda x: lambda x, device: torch.func.jvp(lambda x: x.to(device), (x,), (x + 1,))[1],
    ],
    ids=["script", "trace", "compile", "aot", "graph break", "fx", "vmap", "jvp"],
)
def test_compilers_and_transforms_work(hooked, transform):
    x = big(shape=(2, 1 << 19))
    torch._dynamo.reset()
    torch.jit._state._jit_caching_layer.clear()
    with hooked():
        function = transform(x)
        results = [function(x, torch.device(DEVICE)) for _ in range(3)]
    assert [torch.equal(each.cpu(), x + 1) for each in results] == [True] * 3


@pytest.mark.filterwarnings("ignore")
def test_compiling_gives_the_graphs_that_it_would_have(hooked):
    def graphs():
        torch._dynamo.reset()
        found = []

        def backend(graph, inputs):
            found.append([getattr(n.target, "__name__", n.target) for n in graph.graph.nodes])
            return graph

        for function in moved, moved_and_broken:
            torch.compile(function, backend=backend)(big(), torch.device(DEVICE))
        return found

    expected = graphs()
    with hooked():
        assert graphs() == expected
    assert graphs() == expected


@pytest.mark.filterwarnings("ignore")
def test_an_export_keeps_its_dynamic_shapes(hooked):
    class Mean(torch.nn.Module):
        def forward(self, x):
            return x.sum() / torch.tensor(x.shape[0])

    with hooked():
        shapes = ({0: torch.export.Dim("batch")},)
        exported = torch.export.export(Mean(), (torch.ones(4, 3),), dynamic_shapes=shapes)
        assert exported.module()(torch.ones(7, 3)) == 3


@pytest.mark.filterwarnings("ignore")
def test_a_graph_can_still_be_cached_on_disk(hooked):
    from torch._functorch._aot_autograd.autograd_cache import check_node_safe

    with hooked():
        graph = torch.fx.Graph()
        nodes = [graph.call_function(f, ([1.0],)) for f in (torch.tensor, torch.as_tensor)]
        assert [check_node_safe(node) for node in nodes] == [None, None]


def test_a_bound_method_can_be_sent_to_a_worker(hooked):
    cloudpickle, x = pytest.importorskip("cloudpickle"), torch.ones(3)
    with hooked():
        pickles = [module.dumps(x.to) for module in (pickle, cloudpickle)]
    assert [pickle.loads(each)(torch.int32).tolist() for each in pickles] == [[1, 1, 1]] * 2


@pytest.mark.native
def test_an_allocator_without_a_memory_fraction_sets_no_cap(table, monkeypatch):
    def refuse(device):
        raise RuntimeError("CUDAPluggableAllocator does not yet support getMemoryFraction")

    monkeypatch.setattr("memotable.libraries.torch.hook.require_cuda", id)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    for name, function in ("_cuda_getDevice", int), ("_cuda_getMemoryFraction", refuse):
        monkeypatch.setattr(torch._C, name, function, raising=False)
    assert TorchAdapter(torch, None).cap(table.backend.current()) is None


@pytest.mark.native
def test_all_that_works_too_when_pytorch_is_imported_under_the_hook():
    code = """
        import sys, warnings
        import memotable
        from memotable.hook import Hook, rules, start_interposer
        from memotable.libraries.torch import hook as adapter

        rules.hashing_pays, adapter.require_cuda = lambda nbytes: True, id
        hook, on_gpu = Hook(memotable.default_table, ["torch"]), sys.argv[1] == "cuda"
        assert not on_gpu or start_interposer() is None
        print("torch" in sys.modules, hook.state.store)
        import torch
        from test_torch_hook import DEVICE, big, moved, moved_and_broken

        warnings.simplefilter("ignore")
        x, device = big(), torch.device(DEVICE)
        torch.ones(3).to(device), torch.tensor([1.0], device=device).cpu()
        print(hook.state.store, len(hook.state.libraries))
        whole = torch.compile(moved, backend="aot_eager", fullgraph=True)
        broken = torch.compile(moved_and_broken, backend="eager")
        for f in moved, whole, broken, getattr(torch.jit, "script", lambda f: f)(moved):
            assert all(torch.equal(f(x, device).cpu(), x + 1) for _ in range(3))
        with torch.device("meta"):
            print(torch.tensor([1]).device, not on_gpu or hook.state.store.stats().hits > 0)
        print(type(torch.__loader__).__name__, type(torch.__spec__.loader).__name__)
    """
    done = run_python(code, DEVICE, PYTHONPATH=PATH)
    expected = "False None\nNone 1\nmeta True\nSourceFileLoader SourceFileLoader\n"
    assert done.stdout == expected, done.stderr


@pytest.mark.filterwarnings("ignore")
def test_tensors_without_plain_memory_agree(hooked):
    x = big(shape=(1024, 1024))
    kinds = [
        x.to_sparse(),
        x.to_sparse_csr(),
        torch.nested.nested_tensor([x, x[1:]]),
        torch.quantize_per_tensor(x, 1.0, 0, torch.qint8),
        torch._efficientzerotensor(x.shape),
        x.to("meta"),
    ]

    def outcomes():
        return [outcome(lambda t=t: torch.tensor(t.to(DEVICE).numel())) for t in kinds]

    expected = outcomes()
    with hooked():
        assert [outcomes() for _ in range(3)] == [expected] * 3


@pytest.mark.cuda
def test_the_debug_mode_for_synchronizing_calls_sees_every_copy(hooked):
    x, there = big(), on_device(big())

    def outcomes():
        calls = lambda: x.to(DEVICE), lambda: there.to(HOST), lambda: there.copy_(x)
        return [outcome(lambda call=call: torch.tensor(call().numel())) for call in calls]

    with contextlib.ExitStack() as undo:
        undo.callback(torch.cuda.set_sync_debug_mode, "default")
        with warnings.catch_warnings(action="ignore"):  # PyTorch calls it a prototype.
            torch.cuda.set_sync_debug_mode("error")
        expected = outcomes()
        with hooked():
            assert [outcomes() for _ in range(3)] == [expected] * 3


def test_the_patches_look_like_stock_and_can_be_pickled(hooked):
    def functions():
        return torch.Tensor.to, torch.Tensor.cuda, torch.tensor, torch.as_tensor, torch.from_numpy

    stock = functions()
    with hooked():
        assert [(f.__name__, f.__doc__) for f in functions()] == [
            (f.__name__, f.__doc__) for f in stock
        ]
        pickled = pickle.dumps(functions())
        assert pickle.loads(pickled) == functions()
        kept = functions()
        assert kept[0] is stock[0]
    assert [a is b for a, b in zip(functions(), stock, strict=True)] == [True] * 5
    assert "to" not in vars(torch.Tensor)
    assert pickle.loads(pickled) == stock
    assert torch.equal(kept[0](x := big(), DEVICE).cpu(), x)


@pytest.mark.cuda
def test_a_refilled_buffer_stays_with_the_driver_and_hits_once_that_stops(hooked):
    x = random(MiB)
    with hooked() as table:
        for step in range(20):
            if step < 10:
                x += 1
            assert torch.equal(torch.from_numpy(x).cuda().cpu(), torch.from_numpy(x))
    [row] = [row for row in traffic.rows() if row["direction"] == "upload"]
    assert (row["calls"], row["reason"]) == (20, Reason.REFILLED.value[0])
    assert table.stats().hits == 8


@pytest.mark.cuda
def test_an_offloaded_model_leaves_the_card_with_empty_cache(hooked):
    weights, kept = torch.nn.Linear(1024, 1024), random(MiB)
    with hooked() as table:
        table.asarray(kept)
        for _ in range(3):
            weights.weight.cuda()
        table.reclaim()
        assert len(table) == 2
        torch.cuda.empty_cache()
        assert (len(table), kept in table) == (1, True)


@pytest.mark.cuda
def test_threads_copy_at_once_on_their_own_streams(hooked):
    def job(seed):
        x = torch.from_numpy(random((3 + 2 * seed) * MiB, seed=seed))
        with torch.cuda.stream(torch.cuda.Stream()):
            return all(torch.equal(x.cuda().cpu(), x) for _ in range(6))

    with hooked() as table:
        assert in_threads(*[lambda seed=seed: job(seed) for seed in range(9)]) == [True] * 9
        assert table.stats().hits > 9


@pytest.mark.cuda
def test_copies_leave_another_threads_capture_intact(hooked):
    x, graph, total = big(), torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
    target, stream = on_device(x), torch.cuda.Stream()

    def copy():
        with torch.cuda.stream(stream):
            return [target.copy_(x, non_blocking=True) is target for _ in range(4)]

    with hooked() as table:
        with torch.cuda.graph(graph):
            total += 1
            assert in_threads(copy) == [[True] * 4]
        graph.replay()
        assert (total.item(), table.stats().hits) == (1, 2)


@pytest.mark.cuda
def test_pinned_tensors_keep_their_stream_order(hooked, controls):
    pinned, stream = big().pin_memory(), torch.cuda.Stream()
    ones = torch.ones_like(pinned, device="cuda")
    torch.cuda.synchronize()
    with hooked() as table, torch.cuda.stream(stream):
        torch.empty_like(ones)  # The allocator then needs no call that waits.
        with controls.hold(stream.cuda_stream):
            pinned.copy_(ones, non_blocking=True)
            result = pinned.cuda(non_blocking=True)
        assert ones.to("cpu", non_blocking=True).is_pinned()
        assert (bool((result == 1).all()), sent(table)) == (True, 0)


@pytest.mark.cuda
def test_a_blocking_hit_has_ended_when_it_returns(hooked, controls):
    x, stream = big(), torch.cuda.Stream()
    with hooked() as table, torch.cuda.stream(stream):
        for _ in range(2):
            x.cuda()
        torch.cuda._sleep(200_000_000)
        x.cuda()
        assert stream.query()
        with controls.hold(stream.cuda_stream):
            late = x.cuda(non_blocking=True)
            assert not stream.query()
        assert (torch.equal(late.cpu(), x), table.stats().hits) == (True, 2)


@pytest.mark.cuda
def test_a_capture_is_left_to_pytorch(hooked):
    pinned, graph = big().pin_memory(), torch.cuda.CUDAGraph()
    with hooked() as table:
        with torch.cuda.graph(graph):
            result = pinned.cuda(non_blocking=True)
        pinned.fill_(5)
        graph.replay()
        assert (bool((result == 5).all()), sent(table)) == (True, 0)


@pytest.mark.whole_device
@pytest.mark.cuda
def test_the_memory_fraction_holds_for_pytorch_and_the_table_together(hooked):
    arrays = [torch.full((32 * MiB,), i, dtype=torch.int32) for i in range(6)]
    gc.collect()
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + 300 * MiB
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        with hooked() as table:
            for x in arrays * 3:
                x.cuda()
                assert table.stats().device_bytes + torch.cuda.memory_reserved() <= limit
            assert table.stats().peak_bytes > 0
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x,
        lambda x: x.T,
        lambda x: x[::-1, 1:],
        lambda x: x.astype(">f8"),
        lambda x: x[:0],
        lambda x: np.array(x[0, 0]),
        lambda x: torch.from_numpy(x).bfloat16(),
    ],
)
def test_as_tensor_gives_private_tensors_and_sends_once(table, make):
    a = make(random(MiB).reshape(512, -1))
    memotable.torch.as_tensor(a, table=table).zero_()
    before, result = sent(table), memotable.torch.as_tensor(a, 0, table=table)
    expected = a if torch.is_tensor(a) else torch.from_numpy(a.astype(a.dtype.newbyteorder("=")))
    assert (result.dtype, result.is_cuda, sent(table)) == (expected.dtype, GPU, before)
    assert torch.equal(result.cpu(), expected)


def test_as_tensor_names_what_it_refuses(table):
    as_tensor = memotable.torch.as_tensor
    with pytest.raises(ValueError, match="CUDA device, not 'cpu'"):
        as_tensor(np.ones(3), "cpu", table=table)
    with pytest.raises(memotable.UnsupportedArrayError, match="PyTorch has no dtype"):
        as_tensor(np.zeros(3, "i4,f4"), table=table)
    with pytest.raises(TypeError, match="MemoTable"):
        as_tensor(np.ones(3), table="default")
    table.close()
    with pytest.raises(memotable.FreedError):
        as_tensor(np.ones(3), table=table)


@pytest.mark.whole_device
@pytest.mark.cuda
def test_pytorch_gets_the_room_that_idle_entries_hold(hooked):
    x = torch.ones(GiB, dtype=torch.uint8)
    with hooked() as table:
        x.cuda(), x.cuda()
        table.reclaim()
        assert table.stats().idle_bytes == GiB
        torch.empty(torch.cuda.mem_get_info()[0] - GiB // 4, dtype=torch.uint8, device="cuda")
        torch.cuda.empty_cache()
        assert bool((x.cuda() == 1).all())


@pytest.mark.whole_device
@pytest.mark.cuda
@pytest.mark.native
@pytest.mark.parametrize("allocator", ["", "expandable_segments:True", "backend:cudaMallocAsync"])
def test_each_allocator_gets_the_room_of_idle_entries_beside_nccl(allocator, tmp_path):
    code = """
        import sys, torch, memotable
        from memotable.hook import rules

        GiB, rules.hashing_pays = 1 << 30, lambda nbytes: True
        table = memotable.install().table
        store = torch.distributed.FileStore(sys.argv[1], 1)
        torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1)
        x = torch.ones(2 * GiB, dtype=torch.uint8)
        target = x.cuda()
        torch.distributed.all_reduce(target), torch.cuda._sleep(1), target.zero_().min().item()
        free = torch.cuda.mem_get_info()[0]
        target.copy_(x), target.copy_(x)
        assert (table.stats().hits, free - torch.cuda.mem_get_info()[0] < GiB // 8) == (1, True)
        torch.cuda._sleep(200_000_000)
        target.zero_().copy_(x, non_blocking=True)  # This hit is still queued.
        ballast = torch.empty(free - GiB, dtype=torch.uint8, device="cuda")
        assert target.min().item() == target.zero_().copy_(x).min().item() == 1
        torch.distributed.destroy_process_group()
    """
    done = run_python(code, str(tmp_path / "store"), PYTORCH_CUDA_ALLOC_CONF=allocator)
    assert done.returncode == 0, done.stderr
