"""A finalizer or a signal handler calls the table at each point of the table's bookkeeping."""

import itertools
import signal
from functools import partial

import numpy as np
import pytest
from lifetimes import no_daemon, no_gc
from signals import nest, sweep
from support import KiB, same

from memotable import MemoTable
from memotable.api import store_of
from memotable.cache import entry, owners, store
from memotable.host import ranges

pytestmark = pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="needs SIGUSR1")

BOOKKEEPING = {module.__file__ for module in (store, owners, entry, ranges)}
CALLS = {
    "nothing": lambda table, x: None,
    "ask": lambda table, x: table.shared(x),
    "ask for a column": lambda table, x: table.shared(x[::16]),
    "ask for another column": lambda table, x: table.shared(x[1::16]),
    "discard": lambda table, x: table.discard(x),
    "index": lambda table, x: table.discard(np.ones(4)),
    "ask and index": lambda table, x: (table.shared(x[::16]), table.discard(np.ones(4))),
    "ask for parts": lambda table, x: [table.asarray(x[at : at + 128]) for at in (0, 256, 512)],
    "evict a part": lambda table, x: limit_for_a_moment(table, 2 * KiB),
    "evict all": lambda table, x: limit_for_a_moment(table, 0),
}


def limit_for_a_moment(table, limit):
    table.limit = limit
    table.limit = None


def in_bookkeeping(place):
    return place[0].co_filename in BOOKKEEPING


@pytest.mark.parametrize(
    ("before", "outer", "inner"),
    [
        ("nothing", "ask", "ask"),
        ("nothing", "ask", "ask for a column"),
        ("index", "ask", "discard"),
        ("index", "ask for a column", "ask for another column"),
        ("ask", "discard", "ask"),
        ("ask", "discard", "discard"),
        ("ask and index", "discard", "ask for another column"),
        ("ask for parts", "evict a part", "evict all"),
        ("ask for parts", "evict a part", "ask for parts"),
    ],
)
def test_the_table_stays_whole(emulator, monkeypatch, before, outer, inner):
    work_on = store.Store.work_on

    def without_spinning(*arguments, **options):
        assert next(tries) < 100, "the call never ends"
        return work_on(*arguments, **options)

    monkeypatch.setattr(store.Store, "work_on", without_spinning)
    with no_gc(), no_daemon():
        for point in sweep(stride=3):
            x, tries = np.arange(1024), itertools.count()
            with MemoTable(backend=emulator, validate="trust") as table:
                CALLS[before](table, x)
                calls = (partial(CALLS[name], table, x) for name in (outer, inner))
                if not nest(*calls, point, in_bookkeeping):
                    break
                assert len(table) == len(store_of(table).live_entries())
                for view in np.split(x, 8):
                    same(table.asarray(view), view)
                x[16:18] = -1
                table.discard(x[16:18])
                for view in (x[::16], x[1::16], x):
                    same(table.shared(view), view)
                del x, view
                assert (len(table), store_of(table).entries, store_of(table).owners) == (0, {}, {})
    assert point > 10
