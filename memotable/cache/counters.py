"""A table's running totals. Every run loads this as it starts, so it imports nothing."""


class Counters:
    """What a table counts on one device. The table's lock guards it."""

    def __init__(self) -> None:
        self.hits = self.misses = self.refreshes = self.evictions = self.entries = 0
        self.peak = self.uploaded = self.downloaded = self.hashed = 0
        self.held = 0  # This copy of the entries' bytes is for other processes to read.
        self.saved = 0  # The gaps of a strided view count against this when they are sent.
