"""Device memory: allocating it, freeing it once nothing uses it, and reclaiming it.

Start with `allocation.py`, the owner's handle, and `block.py`, the record that outlives the handle.
`resources/` has the sources of memory, and `idle.py` the blocks that other allocators may take.

- An allocation: `allocator.allocate` -> `Allocation.allocate` -> `Resource.allocate`. If that
  fails, `reclaim_stages.retry_with_reclaim` frees memory, cheapest first, and tries again.
- A free: `Allocation.retire`, and the death of the last array -> the reaper -> `Block.advance`,
  until the block's streams have finished with it -> `Block.free_on` -> `Resource.deallocate`.
  The default resource is a pool, whose `_DelayedTrim` gives the memory to the driver once frees
  have paused for a second.
"""
