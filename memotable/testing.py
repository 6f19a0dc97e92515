"""For testing code that uses memotable, on a machine without a GPU."""

from memotable.cuda.emulator.backend import EmulatedBackend

__all__ = ["EmulatedBackend"]
