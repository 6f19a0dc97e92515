"""Devices in host memory, as strict as NVIDIA's driver or stricter."""
