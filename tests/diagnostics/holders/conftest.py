import gc

import pytest
from holding import Tracker, temporary_module

import memotable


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


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    """A busy machine must not cut a search short."""
    monkeypatch.setattr("memotable.diagnostics.report._SEARCH_TIMEOUT_S", 60)
    monkeypatch.setattr("memotable.diagnostics.leftovers._SEARCH_TIMEOUT_S", 60)
