"""Holders of CuPy arrays and of tensors."""

import dataclasses

import pytest
from holding import Box, abandon, find_range, find_strays, strays_of_app

from memotable.diagnostics import holders
from memotable.diagnostics.holders import Holder
from memotable.diagnostics.search.allocations import KnownBlock


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_cpu_tensor_as_owner(app, arrays, torch):
    app.x = torch.zeros(4).numpy()
    arrays.new(app.x.base)
    assert arrays.holder() == Holder("global", "a view of it, app.x")


def test_cpu_tensor_over_a_host_array(app, arrays, torch):
    app.batch = torch.from_numpy(arrays.new())[2:]
    assert arrays.holder() == Holder("global", "app.batch")


def test_gradient(app, torch):
    app.weight = torch.ones(4, requires_grad=True)
    app.loss = (app.weight * 2).sum()
    app.loss.backward()
    pointer = app.weight.grad.data_ptr()
    assert find_range(pointer, 16) == Holder("global", "app.weight.grad")


def test_unusual_tensors_run_no_user_code(app, torch):
    calls = []

    class Traced(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            calls.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            calls.append(func)

    app.tensors = [
        torch.ones(2).as_subclass(Traced),
        torch.Tensor._make_wrapper_subclass(
            Wrapper, (2,), dispatch_sizes_strides_policy="sizes", dispatch_device=True
        ),
        torch.ones(2, device="meta"),
        torch.ones(2).to_sparse(),
        torch.empty(0),
    ]
    calls.clear()
    assert strays_of_app() == []
    assert calls == []


@pytest.fixture
def phantom():
    """Makes CuPy arrays over addresses that are never read, which needs no GPU."""
    cupy = pytest.importorskip("cupy")

    def make(terabyte, nbytes):
        memory = cupy.cuda.UnownedMemory(terabyte << 40, nbytes, None, 0)
        return cupy.ndarray((nbytes // 4,), "f4", cupy.cuda.MemoryPointer(memory, 0))

    return make


def test_strays_come_largest_first_and_once_each(app, phantom):
    app.small, app.large = phantom(1, 1024), phantom(2, 4096)
    app.views = [app.large[8:], app.large[:8], phantom(3, 2048)[:2]]
    assert [dataclasses.astuple(stray) for stray in strays_of_app()] == [
        ("cupy", 0, 4096, (1024,), "float32", ("global", "app.large")),
        ("cupy", 0, 2048, (2,), "float32", ("global", "app.views[2]")),
        ("cupy", 0, 1024, (256,), "float32", ("global", "app.small")),
    ]


def test_a_stray_counts_as_its_allocation_whatever_the_view(app, phantom):
    broadcast_to = pytest.importorskip("cupy").broadcast_to
    app.repeated, app.trimmed = broadcast_to(phantom(1, 4096), (1000, 1024)), phantom(2, 2048)[1:]
    assert [stray.nbytes for stray in strays_of_app()] == [4096, 2048]


def test_strays_leave_out_what_is_known(app, phantom, no_gc):
    app.ours, app.small = phantom(1, 1 << 39), phantom(2, 1 << 37)
    abandon(phantom(3, 1 << 38))
    (stray,) = find_strays([KnownBlock(1 << 40, 1 << 39)], strays=1)
    assert stray.holder == Holder("cycle", "<Box>.value in an unreachable cycle")


def test_cupy_view_in_a_range(app, phantom):
    app.model = Box(phantom(1, 4096)[16:])
    assert find_range(1 << 40, 4096) == Holder("global", "app.model.value")


@pytest.mark.cuda
def test_real_cupy_array(app):
    cupy = pytest.importorskip("cupy")
    app.cache = {"k": cupy.empty((1000, 250), "f4")}
    app.views = [[app.cache["k"][5:]]]
    holder = Holder("global", "app.cache['k']")
    (stray,) = strays_of_app()
    rounded = 1_000_448  # CuPy's pool gives out multiples of 512 bytes
    assert stray == holders.Stray("cupy", 0, rounded, (1000, 250), "float32", holder)
    pointer = app.cache["k"].data.ptr
    assert find_range(pointer, 1_000_000) == holder


@pytest.fixture
def cuda_torch(torch):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    return torch


@pytest.mark.cuda
def test_real_cuda_tensor(app, cuda_torch):
    app.model = Box(cuda_torch.empty((1000, 250), device="cuda:0"))
    app.views = [[app.model.value[5:]]]
    holder = Holder("global", "app.model.value")
    (stray,) = strays_of_app()
    assert stray == holders.Stray("torch", 0, 1_000_000, (1000, 250), "float32", holder)


@pytest.mark.cuda
def test_tensor_shared_through_dlpack(app, cuda_torch):
    cupy = pytest.importorskip("cupy")
    app.arrays = [[cupy.empty(1 << 18, "f4")]]
    app.tensor = cuda_torch.from_dlpack(app.arrays[0][0][256:])
    holder = Holder("global", "app.tensor")
    pointer = app.arrays[0][0].data.ptr
    assert find_range(pointer, 1 << 20) == holder
    assert [(s.nbytes, s.holder) for s in strays_of_app()] == [(1 << 20, holder)]
