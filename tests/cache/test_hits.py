"""The commonest calls take no `Request`, and their work does not grow with the table."""

import sys

import pytest
from support import KiB, MiB, random, same

from memotable import MemoTable
from memotable.api import store_of
from memotable.cache import calls


@pytest.fixture
def no_requests(monkeypatch):
    monkeypatch.setattr(calls, "Request", lambda *_: pytest.fail("this took a Request"))


@pytest.mark.parametrize("how", ["asarray", "shared"])
@pytest.mark.parametrize("validate", ["auto", "digest", "trust"])
def test_first_uploads_and_first_hits(table, no_requests, how, validate):
    x = random(4 * KiB)
    for view in x, x, x[256:], x.reshape(-1, 2):
        same(getattr(table, how)(view, validate=validate), view)
    assert table.stats().hits == 3


@pytest.mark.watch
def test_the_first_hit_of_a_watched_array(table, no_requests):
    x = random(4 * MiB)
    for view in x, x, x[: 1 << 18], x[1 << 18 :]:
        same(table.asarray(view), view)
    assert table.stats().hits == 3


@pytest.mark.parametrize("how", ["asarray", "shared"])
def test_first_uploads_that_evict(backend, no_requests, how):
    xs = [random(KiB, seed=seed) for seed in range(6)]
    with MemoTable(backend=backend, limit=2 * KiB) as table:
        for x in xs:
            same(getattr(table, how)(x), x)
        assert (table.stats().misses, table.stats().evictions) == (6, 4)


@pytest.mark.parametrize("validate", ["auto", "digest"])
def test_a_changed_piece_is_hashed_once_to_check_it_and_once_to_send_it(table, no_watch, validate):
    x = random(MiB)
    for _ in range(12):
        table.shared(x, validate=validate)
        before = table.stats().bytes_hashed
        x[5] += 1
        same(table.shared(x, validate=validate), x)
        assert table.stats().bytes_hashed - before == 2 * MiB


def test_the_extents_that_a_miss_looks_at_do_not_pile_up(backend):
    xs = [random(16, seed=seed) for seed in range(2001)]
    with MemoTable(backend=backend, limit=2000 * 16) as table:
        for x in xs:
            table.shared(x)
        [lru] = store_of(table).lrus.values()
        assert sys.getsizeof(lru._recently_used) < KiB
