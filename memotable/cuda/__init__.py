"""The driver, its devices and contexts, and the emulator that stands in for them.

Start with `context.py`: every public call begins at `Backend.current`. A backend pairs a `Driver`
(`driver.py`) with an array library (`framework.py`). `libcuda.py` is the real driver, and
`emulator/` the one for machines with no GPU. `gather.py` and `fingerprint.py` are the two kernels.
"""
