"""Giving up idle entries when an allocation fails in another process of the run.

That process's interposer asks, and waits for the answer: see `_native/siblings.h`.
"""

import os

from memotable._native import loader
from memotable.cuda.context import Context
from memotable.run.ledger import Ledger, OfferRecord


class Offers:
    """What this process can give up on each device."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._records: dict[int, OfferRecord] = {}

    def expect_growth(self, context: Context) -> None:
        """Call this before the table grows, so that no entry exists without an offer."""
        device = context.device.ordinal
        if context.backend.name == "cuda" and context.driver.can_list_idle():
            if device not in self._records:
                record = self._ledger.new_offer()
                record.pid, record.uuid[:] = os.getpid(), context.driver.device_uuid(device)
                self._records[device] = record
            self._records[device].nbytes |= 1

    def answer(self) -> None:
        """Free what has been asked for, and bring the offers up to date."""
        for device, record in list(self._records.items()):
            is_asked, wanted = bool(record.asked_ns), 0
            if is_asked:
                wanted, record.wanted = record.wanted, 0
            record.nbytes = loader.engine().free_idle(device, wanted)
            if is_asked and not record.wanted:  # Otherwise another process has asked meanwhile.
                record.asked_ns = 0
