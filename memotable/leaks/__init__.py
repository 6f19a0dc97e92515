"""`pytest --device-leaks`. The top-level module `_memotable_pytest` loads this when it is used.

Start at `plugin.py`, which follows a test through pytest's hooks.

- `meter.py` decides how much a test has left, and who holds it.
- `usage.py` gives the meter its two readings: a cheap byte count, and a search for holders.
- `runner.py` has all that relies on pytest's internals.
"""
