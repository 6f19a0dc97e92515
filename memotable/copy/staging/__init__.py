"""How the bytes move: directly if they are pinned, through a ring, or by the driver.

Start with `send` in `stager.py`, which chooses among `direct.py`, `rings.py` and `plain.py`.
`pins.py` pins users' memory, and `pending.py` keeps both sides of an async copy alive.
"""
