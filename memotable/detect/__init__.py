"""Finding which bytes of a host array have changed since they were uploaded.

Start at `monitor.py`. Each entry has a `Monitor`, which picks one of two detectors for each range:

- `digest.py` hashes the host's bytes and compares them. It works on any memory.
- `watch.py`, the *write watch*, asks Linux which pages were written. To *arm* a page is to
  write-protect it, so that the kernel notes the next write. The watch rests on `registry.py` (one
  for the process), `regions.py` (registered pages) and `userfaultfd.py` (the system calls).

Nothing simpler is sound: earlier views, `ufunc.at` and PyTorch all write through `writeable=False`,
and a sample misses small changes. Hashing on 16 threads is only about as fast as a pinned copy, so
the large gain comes from the watch.

`backoff.py` pauses the checks of an array that keeps being rewritten. `direct_io.py` looks for
devices that could write behind the watch. `reasons.py` and `advice.py` explain the choice to users.
"""
