"""Devices in host memory, as strict as NVIDIA's driver or stricter.

Start with `backend.py`, which is what tests use. `contexts.py` and `driver.py` together implement
`Driver`, over the queues of `streams.py` and the heap of `memory.py`.
"""
