"""PyTorch's CPU tensors, which are keyed by their storage."""

import numpy as np
import pytest
from changing import HIT, SIZES, call, settle
from support import eventually, host

from memotable import UnsupportedArrayError

torch = pytest.importorskip("torch")


def values(tensor):
    return tensor.detach().contiguous().view(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize("nbytes", SIZES.values(), ids=SIZES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_view_of_a_parameter_hits(table, dtype, nbytes):
    p = torch.nn.Parameter(torch.rand(nbytes // 128, 32).to(getattr(torch, dtype)))
    views = [lambda p: p, lambda p: p.data, torch.detach, lambda p: p.data[3:9], lambda p: p.data.T]
    for turn in range(2):
        for view in views:
            d = table.shared(view(p))
            assert (d.dtype.name, d.shape) == (dtype, view(p).shape)
            assert host(d).tobytes() == values(view(p))
        stats = table.stats()
        assert (stats.misses, stats.refreshes, len(table)) == (1, turn, 1)
        p.data[5] += 1
    del p
    eventually(lambda: len(table) == 0)


def test_a_new_ndarray_over_a_tensor_hits(table):
    t = torch.arange(1000)
    settle(table, t)
    assert call(table, t.numpy()[5:]) == HIT


def test_storage_may_move_grow_and_be_swapped(table):
    t, other = torch.arange(1 << 20), torch.ones(5)
    moves = [lambda: t.resize_(1 << 22).fill_(3), t.share_memory_]
    for move in [*moves, lambda: torch.utils.swap_tensors(t, other)]:
        for _ in range(3):
            table.shared(t)
        move()
        t[2] += 1
        assert host(table.shared(t)).tobytes() == values(t)


def test_discard_takes_any_view_of_the_storage(table):
    t = torch.arange(1000)
    table.shared(t)
    table.discard(t.detach())
    assert len(table) == 0


@pytest.mark.parametrize("shape", [(), (0, 3)])
def test_degenerate_tensors(table, shape):
    assert np.array_equal(host(table.asarray(torch.ones(shape))), np.ones(shape))


@pytest.mark.parametrize(
    ("make", "remedy"),
    [
        (lambda: torch.ones(3, dtype=torch.complex64).conj(), "resolve_conj"),
        (lambda: torch.ones(3).to_sparse(), "to_dense"),
        (lambda: torch.ones(3).to(torch.float8_e5m2), "float8_e5m2"),
    ],
)
def test_a_tensor_whose_memory_is_not_its_values_is_refused(table, make, remedy):
    with pytest.raises(UnsupportedArrayError, match=remedy):
        table.asarray(make())


def test_the_report_names_the_tensor_that_holds_a_storage(table):
    weights = {"w": torch.ones(1 << 18)}
    table.shared(weights["w"])
    [row] = [row for row in table.report().to_dict()["entries"] if row["table"] == table.name]
    assert row["holders"][0]["path"].startswith("weights['w'] in a local")


@pytest.mark.parametrize("kept", [0, 16, 396])
def test_a_tensor_that_reaches_past_its_storage_is_refused(table, kept):
    t = torch.arange(100, dtype=torch.int32)
    views, inside, empty = [t, t[99:], t[9::10], t.view(10, 10).T], t[: kept // 4], t[50:50]
    t.untyped_storage().resize_(kept)
    for view in views:
        with pytest.raises(UnsupportedArrayError, match=f"storage has only {kept} bytes"):
            table.asarray(view)
    assert host(table.asarray(inside)).tolist() == list(range(kept // 4))
    assert table.asarray(empty).shape == (0,)
