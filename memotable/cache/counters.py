"""A table's running totals. This imports nothing, since `memotable run` loads it at start-up."""


class Counters:
    """What a table counts on one device. The table's lock guards it."""

    def __init__(self) -> None:
        self.hits = self.misses = self.refreshes = self.evictions = self.entries = 0
        self.peak = self.uploaded = self.downloaded = self.hashed = 0
        self.held = 0  # A copy of `DeviceLRU.nbytes`, for other processes to read.
        self.saved = 0  # Bytes asked for minus bytes sent. A strided view's gaps can lower it.
