"""Hooked PyTorch against stock PyTorch."""

import contextlib
import copy
import gc
import pickle
import warnings
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from stand_ins import TorchOnCpu
from support import ROOT, GiB, MiB, python_path, random, run_python, why_no_cuda

import memotable
from memotable.hook import costs
from memotable.hook import torch as torch_adapter
from memotable.hook.torch_copies import Cuda
from memotable.traffic import Reason, traffic

torch = pytest.importorskip("torch")
GPU = not why_no_cuda() and torch.cuda.is_available()
if not why_no_cuda() and not GPU:
    pytest.skip("this PyTorch cannot use the GPU", allow_module_level=True)
DEVICE, HOST = ("cuda", "cpu") if GPU else ("cpu:1", "cpu:0")
PATH = f"{python_path()}:{ROOT}/tests/hook"
EXAMPLES = settings(
    max_examples=150,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


@pytest.fixture
def hooked(hooking, monkeypatch):
    if not GPU:
        monkeypatch.setattr("memotable.hook.torch.Cuda", TorchOnCpu)
    return lambda: hooking("torch")


def on_device(tensor):
    return tensor.to("cuda") if GPU else TorchOnCpu.mark(tensor.clone())


def big(dtype=torch.float32, shape=(16, 8, 64, 160), seed=0):
    values = torch.rand(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return (values * 200 - (100 if dtype.is_signed else 0)).to(dtype)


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
        import numpy, memotable, stand_ins, torch
        from memotable.hook import Hook, torch as adapter

        name, action, device = sys.argv[1:]
        if device != "cuda":
            adapter.Cuda = stand_ins.TorchOnCpu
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
    "a cast": lambda x: torch.from_numpy(x).to(DEVICE, torch.float32),
    "copy_": lambda x: on_device(torch.empty(x.shape, dtype=torch.int32)).copy_(torch.as_tensor(x)),
    "as_tensor": lambda x: torch.as_tensor(x, device=DEVICE),
    "as_tensor twice": lambda x: torch.as_tensor(torch.as_tensor(x), device=DEVICE),
    "tensor": lambda x: torch.tensor(x, device=DEVICE),
    "asarray": lambda x: torch.asarray(x, device=DEVICE),
}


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


def test_batches_of_a_tensor_are_sent_about_once(hooked):
    data = torch.from_numpy(random(64 * MiB)).clone().reshape(16, -1)
    with hooked() as table:
        for batch in [*data, *data]:
            assert torch.equal(batch.cuda().to(HOST), batch)
        assert sent(table) == 68 * MiB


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


def test_downloads_take_the_engine(hooked):
    expected = big()
    source, out = on_device(expected), torch.empty_like(expected)
    with hooked() as table:
        results = source.cpu(), source.to("cpu"), out.copy_(source)
        assert table.stats().bytes_downloaded == 3 * source.nbytes
    assert [torch.equal(each, expected) for each in results] == [True] * 3


@pytest.mark.watch
def test_a_download_that_is_uploaded_again_is_remembered(hooked):
    start = big()
    x = start.clone()
    with hooked() as table:
        for _ in range(6):
            x = x.cuda().mul_(2).cpu()
        assert (sent(table), table.stats().hits) == (2 * x.nbytes, 4)
        assert torch.equal(x, start * 64)
        x[3, 3, 3, 3] = 1234
        assert torch.equal(x.cuda().cpu(), x)


def test_a_profile_examines_a_small_sample_only_if_it_goes_to_the_device(hooked, monkeypatch):
    """A DataLoader makes a tensor of every sample, and copies none of them to the device."""
    examined, choose = [], torch_adapter._choose
    monkeypatch.setattr(torch_adapter, "_choose", lambda *a: examined.append(a) or choose(*a))
    monkeypatch.setattr(traffic, "profiling", True)
    samples = random(MiB).reshape(128, -1)
    with hooked():
        batch = torch.utils.data.default_collate(list(samples))
        assert torch.as_tensor(batch) is batch
        assert not examined
        torch.as_tensor(samples[0], device=DEVICE)
        assert len(examined) == 1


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
    with hooked() as table:
        for _ in range(3):
            weight.to(DEVICE).sum().backward()
        assert sent(table) == 0
    assert bool((weight.grad == 3).all())
    assert traffic.rows()[0]["reason"] == Reason.UNMATCHED.value[0]


def test_autograd_notices_a_copy_into_a_saved_tensor(hooked):
    saved = on_device(big())
    loss = (on_device(big()).requires_grad_() * saved).sum()
    with hooked() as table:
        saved.copy_(big())
        assert sent(table) == saved.nbytes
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


def test_an_allocator_without_a_memory_fraction_sets_no_cap(table):
    def refuse(device):
        raise RuntimeError("CUDAPluggableAllocator does not yet support getMemoryFraction")

    cuda = SimpleNamespace(is_initialized=lambda: True, device_count=lambda: 1)
    vars(cuda).update(device=contextlib.nullcontext, get_per_process_memory_fraction=refuse)
    version, bindings = SimpleNamespace(hip=None, cuda="13.0"), SimpleNamespace()
    bindings._cuda_getCurrentRawStream = bindings._cuda_get_sync_debug_mode = None
    library = Cuda(SimpleNamespace(cuda=cuda, version=version, _C=bindings))
    assert library.room(table.backend.runtime.current()) is None


def test_all_that_works_too_when_pytorch_is_imported_under_the_hook():
    code = """
        import sys, warnings
        import memotable, stand_ins
        from memotable.hook import Hook, costs, torch as adapter

        costs.hashing_pays = lambda nbytes: True
        if sys.argv[1] != "cuda":
            adapter.Cuda = stand_ins.TorchOnCpu
        hook = Hook(memotable.default_table, ["torch"])
        print("torch" in sys.modules, hook.copier.store)
        import torch
        from test_torch_hook import DEVICE, big, moved, moved_and_broken

        warnings.simplefilter("ignore")
        x, device = big(), torch.device(DEVICE)
        torch.ones(3).to(device), torch.tensor([1.0], device=device).cpu()
        print(hook.copier.store)
        whole = torch.compile(moved, backend="aot_eager", fullgraph=True)
        broken = torch.compile(moved_and_broken, backend="eager")
        for f in moved, whole, broken, getattr(torch.jit, "script", lambda f: f)(moved):
            assert all(torch.equal(f(x, device).cpu(), x + 1) for _ in range(3))
        with torch.device("meta"):
            print(torch.tensor([1]).device, hook.copier.store.stats().hits > 0)
        print(type(torch.__loader__).__name__, type(torch.__spec__.loader).__name__)
    """
    done = run_python(code, DEVICE, PYTHONPATH=PATH)
    assert done.stdout == "False None\nNone\nmeta True\nSourceFileLoader SourceFileLoader\n", (
        done.stderr
    )


@pytest.mark.filterwarnings("ignore")
def test_tensors_without_plain_memory_are_left_alone(hooked):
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
    with hooked() as table:
        assert (outcomes(), sent(table)) == (expected, 0)


@pytest.mark.parametrize("kept", [0, 0.5])
@pytest.mark.parametrize("cut", ["source", "target"])
@pytest.mark.parametrize("up", [True, False])
def test_a_tensor_whose_storage_has_shrunk_is_left_to_pytorch(hooked, monkeypatch, up, cut, kept):
    source, target = (big(), on_device(big())) if up else (on_device(big()), big())
    (source if cut == "source" else target).untyped_storage().resize_(int(kept * source.nbytes))
    monkeypatch.setattr(torch.Tensor, "copy_", lambda *_: "stock")  # The CPU build would crash.
    with hooked():
        assert [target.copy_(source) for _ in range(3)] == ["stock"] * 3


def test_the_debug_mode_for_synchronizing_calls_sees_every_copy(hooked, monkeypatch):
    x, there = big(), on_device(big())

    def outcomes():
        calls = lambda: x.to(DEVICE), lambda: there.to(HOST), lambda: there.copy_(x)
        return [outcome(lambda call=call: torch.tensor(call().numel())) for call in calls]

    with contextlib.ExitStack() as undo:
        if GPU:
            undo.callback(torch.cuda.set_sync_debug_mode, "default")
            with warnings.catch_warnings(action="ignore"):  # PyTorch calls it a prototype.
                torch.cuda.set_sync_debug_mode("error")
        else:
            monkeypatch.setattr(TorchOnCpu, "reports_waits", lambda self: True)
        expected = outcomes()
        with hooked() as table:
            assert (outcomes(), table.stats()) == (expected, memotable.Stats())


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
    assert [a is b for a, b in zip(functions(), stock, strict=True)] == [True] * 5
    assert "to" not in vars(torch.Tensor)
    assert pickle.loads(pickled) == stock
    assert torch.equal(kept[0](x := big(), DEVICE).cpu(), x)


@pytest.mark.watch
def test_a_line_rests_while_its_buffer_is_refilled_and_hits_once_that_stops(hooked, monkeypatch):
    monkeypatch.setattr(costs, "engine_wins", lambda nbytes: False)
    x = random(MiB)
    with hooked() as table:
        for step in range(700):
            if step < 100:
                x += 1
            result = torch.from_numpy(x).to(DEVICE)
            assert (result[0].item(), result[-1].item()) == (x[0], x[-1])
            assert (on_host := torch.from_numpy(x)).to("cpu") is on_host
        stats = table.stats()
    assert [row["calls"] for row in traffic.rows()] == [700]
    assert (stats.misses < 20, stats.hits > 50) == (True, True)


def test_a_result_that_finds_no_room_gets_the_tables(hooked, monkeypatch):
    x, refusals = big(), []

    def refuse(*args, **options):
        refusals.append(1)
        raise torch.OutOfMemoryError("CUDA out of memory")

    with hooked() as table:
        x.to(DEVICE), x.to(DEVICE)
        monkeypatch.setattr(torch, "empty_like", refuse)
        assert torch.equal(x.to(DEVICE).to(HOST, copy=True), x)
        assert (len(table), bool(refusals)) == (0, True)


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
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        assert table.stats().idle_bytes == GiB
        torch.empty(torch.cuda.mem_get_info()[0] + GiB // 2, dtype=torch.uint8, device="cuda")
        torch.cuda.empty_cache()
        assert bool((x.cuda() == 1).all())
