"""The table itself: entries of host buffers, the views served from them, and eviction.

Start with the note at the top of `entry.py`, and then read `calls.ask`, where a call comes in.
`store.py` has a table's entries, and `owners.py` finds them and keeps each `HitPlan`. `lru.py` has
their order of use and the room that they take.

- A hit: `calls.ask` -> `Store.find` -> `hits.hit` -> `Monitor.quick_check`, and then a copy on the
  device or `loans.lend`. What that cannot decide takes the path of a miss, though it may send
  nothing: a strided or cast view's first hit, a range in several extents, and the first check of
  an array under 4 MiB, whose watch starts only then.
- A miss: `calls.ask` -> `Request.run` -> `Store.work_on` -> `Request._serve` -> `RangeUpdate`,
  which calls `admission.reserve`, `allocator.allocate` and `stager.send`. A whole array that is new
  takes the shorter `whole_upload`.
- A free: the owner dies -> the reaper -> `Store._owner_died` -> `Store.drop` -> `Entry.dispose` ->
  `Allocation.retire`, from where `memory/` takes over. An eviction starts at `Store.evict`.
"""
