"""The adapters run against the real libraries: on the GPU, or else on their CPU builds.

There the emulator takes any host pointer for a device's. `test_on_fake_driver.py` has the tests of
the interposer's part that need no GPU.
"""

import contextlib

import pytest

import memotable
from memotable.diagnostics.traffic import traffic
from memotable.hook import Hook, start_interposer, stop_interposer


@pytest.fixture
def hooking(table, fresh_traffic, hashing_pays):
    """`with hooking("torch"):` patches that library for `table`, also on the emulator."""

    @contextlib.contextmanager
    def hooking(library):
        hook = Hook(lambda: table, [library])
        try:
            cause = traffic.left_alone.get(library, "")
            if "the hook supports" in cause or "needs the copy engine" in cause:
                pytest.skip(f"the adapter is off: {cause}")
            assert [each.name for each in hook.state.libraries] == [library], traffic.left_alone
            assert table.backend.name == "emulated" or start_interposer() is None
            hook.state.start()
            yield table
        finally:
            stop_interposer()
            hook.remove()

    return hooking


@pytest.fixture
def stock_calls(monkeypatch):
    """CuPy's own upload cannot run on the emulator, so this stands in for it."""
    calls = []

    def array(*args, **options):
        calls.append((args[1:], options))
        return "left to CuPy"

    monkeypatch.setattr(pytest.importorskip("cupy")._core, "array", array)
    return calls


@pytest.fixture
def hooked_cupy(stock_calls, emulator, fresh_traffic):
    """A table on the emulator, which the real `cupy.asarray` uploads through."""
    with memotable.MemoTable(backend=emulator) as table:
        hook = Hook(lambda: table, ["cupy"])
        hook.state.start()
        yield table
        stop_interposer()
        hook.remove()
