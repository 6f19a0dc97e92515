"""With digests alone, a slice pays only for its own bytes."""

import pytest
from changing import HIT, call, settle
from support import KiB, MiB, random, same

pytestmark = pytest.mark.usefixtures("no_watch")


def hashed_by_hit(table, a):
    before = table.stats()
    same(table.asarray(a), a)
    after = table.stats()
    assert after.hits == before.hits + 1
    return after.bytes_hashed - before.bytes_hashed


@pytest.mark.parametrize("nbytes", [20_000, 300 * KiB, MiB])
def test_batches_hash_only_themselves(table, nbytes):
    batches = random(80 * nbytes).reshape(80, -1)
    for batch in batches:
        table.asarray(batch)
    assert {hashed_by_hit(table, batch) for batch in batches} == {nbytes}


@pytest.mark.parametrize("nbytes", [16 * KiB, 200 * KiB, MiB])
@pytest.mark.parametrize("start", [0, 2 * MiB - 4 * KiB, 3 * MiB + 4])
def test_a_slice_of_a_whole_array_pays_for_the_pieces_around_it_only_once(table, start, nbytes):
    x = random(6 * MiB)
    settle(table, x)
    part = x[start // 4 :][: nbytes // 4]
    hashed_by_hit(table, part)
    assert hashed_by_hit(table, part) == nbytes
    assert hashed_by_hit(table, x) == x.nbytes


@pytest.mark.parametrize("written", ["before", "after"])
@pytest.mark.parametrize("index", [0, 100_000, 400_000])
def test_splitting_a_piece_loses_no_change(table, index, written):
    x = random(4 * MiB)
    settle(table, x)
    part = x[90_000:110_000]
    for moment in "before", "after":
        x[index] -= moment == written
        same(table.asarray(part), part)
    call(table, x)
    assert call(table, x) == HIT
