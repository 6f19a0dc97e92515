"""Copies between host and device, with no cache.

Start with `upload` in `synchronous.py`. `asynchronous.py` has the forms that return a `Transfer`,
and `chunks/` has `map_chunks`. They move their bytes through `staging/`, as the cache does.
"""
