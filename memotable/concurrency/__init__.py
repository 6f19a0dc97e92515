"""What keeps the package right under signals, threads, finalizers and forks.

Start with `interrupts.py`, which says where Ctrl-C can strike and what *atomic* means here.
`locks.py` has the lock order, and `reaper.py` the queue and the thread that do deferred frees.
"""
