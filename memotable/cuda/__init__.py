"""The driver, its devices and contexts, and the emulator that stands in for them."""
