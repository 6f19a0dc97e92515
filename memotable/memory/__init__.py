"""Device memory: allocating it, freeing it once nothing uses it, and reclaiming it."""
