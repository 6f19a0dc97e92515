"""Where device memory comes from. `memotable.resources` has the public names."""
