"""An array library for the hook's policy to learn from, on the tests' clock."""

import numpy as np
from support import MiB

from memotable.hook.adapter import Adapter
from memotable.hook.copier import Copier
from memotable.hook.copies import Source
from memotable.host.layout import Layout
from memotable.host.memory import address

COPY = MiB / 5e9  # The seconds that 1 MiB takes on the emulated bus.


class Library(Adapter):
    """An array library with one upload and one download, whose own copies take `stock` seconds."""

    name = "toy"

    def __init__(self, table, clock):
        super().__init__(None, Copier(lambda: table))
        self.table, self.clock = table, clock
        self.stock, self.mirroring, self.refusal = COPY, 3 * COPY, None
        self.latency = 0  # Each of our uploads takes this long besides, whether or not it hits.
        self.asked = self.stock_calls = 0

    def _stock(self, a):
        self.stock_calls += 1
        self.clock.now += self.stock
        return a.copy()

    def upload(self, a, dtype=None):
        def ours(upload):
            def work(context):
                upload.send(context, a, Layout.of(a, dtype), address(result), context.stream)
                upload.wait(context, context.stream)

            self.asked += 1
            if self.refusal is not None:
                raise self.refusal
            result, entries = np.empty_like(a, dtype), len(self.table)
            upload.visit(0, work)
            self.clock.now += self.latency + self.mirroring * (len(self.table) > entries)
            return result

        return self.copier.upload(self, Source.of(a), ours, lambda: self._stock(a))

    def download(self, d, new=True):
        def ours(download):
            def work(context):
                download.fetch(context, result, Layout.of(d), address(d), context.stream, new)

            result = np.empty_like(d)
            download.visit(0, work)
            return result

        return self.copier.download(self, d.nbytes, ours, lambda: self._stock(d))
