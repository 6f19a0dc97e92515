import gc

import numpy as np
import pytest
from holding import Tracker, temporary_module
from support import KiB

import memotable
from memotable.libraries.jax import memory as jax_memory
from memotable.libraries.torch import memory as torch_memory


@pytest.fixture
def app():
    with temporary_module("app") as module:
        yield module


@pytest.fixture
def internal():
    """A module that counts as the library's own."""
    with temporary_module("memotable.example") as module:
        yield module


@pytest.fixture
def arrays():
    return Tracker()


@pytest.fixture
def no_gc():
    gc.disable()
    yield
    gc.enable()
    gc.collect()


@pytest.fixture
def report(emulator):
    """Makes reports on an emulator of the test's own."""
    with memotable.MemoTable(backend=emulator) as table:
        yield table.report


@pytest.fixture
def new(emulator):
    """Makes an array on the emulator, or a list of `count`."""

    def new(kibibytes=1, count=None):
        if count is not None:
            return [new(kibibytes) for _ in range(count)]
        return memotable.upload(np.empty(kibibytes * KiB, np.uint8), backend=emulator)

    return new


@pytest.fixture
def torch(monkeypatch):
    """PyTorch, whose CPU tensors stand in for a device's."""
    monkeypatch.setattr(torch_memory, "ordinal_of", lambda device: {"cpu": 0}.get(device.type))
    return pytest.importorskip("torch")


@pytest.fixture
def jax(monkeypatch):
    monkeypatch.setattr(jax_memory, "ordinal_of", lambda device: 0)
    return pytest.importorskip("jax")


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    """A busy machine must not cut a search short."""
    monkeypatch.setattr("memotable.diagnostics.report._SEARCH_TIMEOUT_S", 60)
    monkeypatch.setattr("memotable.diagnostics.leftovers._SEARCH_TIMEOUT_S", 60)
