"""The table itself: entries of host buffers, the views served from them, and eviction."""
