"""The meter with PyTorch and JAX, whose CPU arrays stand in for a device's."""

import sys
import types
import weakref

import pytest
from support import MiB

from memotable.leaks.meter import Meter
from memotable.libraries.jax import memory as jax_memory
from memotable.libraries.memory import PoolUsage
from memotable.libraries.torch import memory as torch_memory


class Pool:
    """Counts as a library's allocator would: the arrays that live, and a workspace."""

    def __init__(self, zeros):
        self.zeros, self.refs, self.workspace = zeros, [], 0

    def new(self, mib):
        array = self.zeros(mib * MiB // 4)
        self.refs.append(weakref.ref(array))
        return array

    def usage(self, device):
        arrays = [array for ref in self.refs if (array := ref()) is not None]
        return PoolUsage(sum(array.nbytes for array in arrays) + self.workspace, 0)


@pytest.fixture(params=["torch", "jax"])
def pool(request, monkeypatch):
    library = pytest.importorskip(request.param)
    if request.param == "torch":
        module, pool = torch_memory, Pool(library.zeros)
        monkeypatch.setattr(module, "ordinal_of", lambda device: {"cpu": 0}.get(device.type))
    else:
        module, pool = jax_memory, Pool(lambda n: library.numpy.zeros(n).block_until_ready())
        monkeypatch.setattr(module, "ordinal_of", lambda device: 0)
    memory = types.SimpleNamespace(name=request.param, devices=lambda: [0], pool=pool.usage)
    monkeypatch.setattr("memotable.leaks.usage.of_all_libraries", lambda: [memory])
    monkeypatch.setattr("memotable.leaks.usage.all_backends", list)  # Leave out other tests' own.
    return pool


@pytest.fixture
def app(monkeypatch):
    monkeypatch.setitem(sys.modules, "app", types.ModuleType("app"))
    return sys.modules["app"]


def test_a_workspace_is_no_leak_and_hides_none(pool, app):
    app.weights, meter = pool.new(4), Meter(dict)
    meter.start(MiB)
    pool.workspace = 32 * MiB
    assert meter.find_leak() is None
    app.history = [pool.new(2), pool.new(1)]
    assert meter.find_leak().splitlines()[:-1] == [
        "left 3.0 MiB on the device, over the limit of 1.0 MiB",
        "  3.0 MiB is held by app.history",
    ]


def test_an_array_that_has_only_changed_hands_is_not_named(pool, app):
    app.old, meter = pool.new(4), Meter(dict)
    meter.start(MiB)
    app.new, app.old, app.leak = app.old, None, pool.new(2)
    assert meter.find_leak().splitlines()[1:-1] == ["  2.0 MiB is held by app.leak"]
