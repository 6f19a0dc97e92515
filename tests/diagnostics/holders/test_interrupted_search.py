"""A report that Ctrl-C or a timeout cuts short leaves the interpreter as it found it."""

import gc
import signal
import sys

import pytest
from signals import Timeout, count_points, strikers

from memotable.concurrency import interrupts
from memotable.concurrency.locks import is_held_here
from memotable.diagnostics import collector, holders
from memotable.libraries.torch import memory as torch_memory

pytestmark = pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="needs SIGUSR1")

SCOPES = {module.__file__ for module in (collector, holders, interrupts, torch_memory)}


def state():
    found = {"collector": gc.isenabled(), "lock": is_held_here(holders._searching)}
    if torch := sys.modules.get("torch"):
        found["torch functions"] = torch._C._is_torch_function_enabled()
        found["dispatch"] = repr(torch._C._dispatch_tls_local_exclude_set())
    return found


@pytest.mark.whole_heap  # Narrowing the search would add thousands of points to pass.
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_signal_may_land_wherever_a_scope_begins_or_ends(library, monkeypatch):
    pytest.importorskip(library)
    monkeypatch.setattr(holders._Search, "_find", lambda *_: None)  # The walk changes nothing.

    def search():
        with collector.paused():
            holders.find_holders(holders.HolderQuery())

    search()
    points = {p: n for p, n in count_points(search).items() if p[0].co_filename in SCOPES}
    before = state()
    assert len(points) > 30
    for seed in range(3):  # The seed picks the visit to a point, and the pause is entered twice.
        for striker in strikers(points, seed, len(points)):
            raised = None
            try:
                striker.run(search)
            except (Timeout, KeyboardInterrupt) as error:
                raised = error  # A debugger or a notebook keeps it, and all its frames.
            assert (state(), raised is None) == (before, striker.struck is None), striker.struck
            search()
            assert state() == before, striker.struck
