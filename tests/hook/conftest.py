"""The adapters run against the real libraries: on the GPU, or else on their CPU builds.

There the emulator takes any host pointer for a device's, and `stand_ins` names the devices.
"""

import contextlib

import pytest

from memotable.hook import Hook
from memotable.traffic import traffic


@pytest.fixture
def hooking(table, clock, slow_link):
    """`with hooking("torch"):` patches that library for `table`, also on the emulator."""

    @contextlib.contextmanager
    def hooking(library):
        hook = Hook(lambda: table, [library])
        try:
            if "the hook supports" in (cause := traffic.left_alone.get(library, "")):
                pytest.skip(f"the adapter is off: {cause}")
            assert [each.name for each in hook.copier.libraries] == [library], traffic.left_alone
            yield table
        finally:
            hook.remove()

    return hooking
