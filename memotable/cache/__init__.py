"""The table itself: entries of host buffers, the views served from them, and eviction.

Start with the note at the top of `entry.py`, and then read `calls.ask`, where a call comes in.
`store.py` has a table's entries, and `lru.py` their order of use and the room that they take.

- A hit: `calls.ask` -> `Store.find` -> `hits.hit` -> `Monitor.recheck`, and then a copy on the
  device or `loans.lend`. A hit with no plan, or on several extents, takes the path of a miss.
- A miss: `calls.ask` -> `Request.run` -> `Store.work_on` -> `Request._serve` -> `RangeUpdate`,
  which calls `admission.reserve`, `stages.allocate` and `stager.send`. A whole array that is new
  takes the shorter `first_upload`.
- A free: the owner dies -> the reaper -> `Store._owner_died` -> `Store.drop` -> `Entry.dispose` ->
  `Allocation.retire`, from where `memory/` takes over. An eviction starts at `Store.evict`.
"""
