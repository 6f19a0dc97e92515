"""Copies between host and device, with no cache."""
