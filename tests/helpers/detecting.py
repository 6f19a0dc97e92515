"""Detectors by themselves, over an array's bytes."""

from memotable.detect.watch import WatchDetector
from memotable.host.image import Image
from memotable.host.memory import address_range
from memotable.testing import EmulatedBackend


def opened_watch(x):
    """A watch that tracks all that it can of `x`, and that range."""
    watch = WatchDetector(
        Image.of_bytes(*address_range(x)), address_range(x), EmulatedBackend().driver
    )
    watch.open()
    watch.track([watch.covered])
    return watch, watch.covered
