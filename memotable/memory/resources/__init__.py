"""Where device memory comes from. `memotable.resources` has the public names.

Start with `default_resource` in `sources.py`. `caching.py` and `tracking.py` are adaptors that wrap
another resource. The protocol itself is in `cuda/resource.py`.
"""
