"""Arrays of gibibytes. Their untouched pages cost the host nothing."""

import contextlib
import tracemalloc

import numpy as np
import pytest
from support import GiB, MiB, same, why_no_cuda

import memotable
from memotable._native import loader


@pytest.fixture
def table(request):
    backend = request.getfixturevalue("emulator" if why_no_cuda() else "backend")
    with memotable.MemoTable(backend=backend) as table:
        yield table


@contextlib.contextmanager
def extra_host_memory_is_capped(table):
    tracemalloc.start()
    try:
        yield
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    ring = table.backend.driver.ring_bytes()
    assert ring > 0 or loader.why_unavailable()
    assert peak + ring <= 256 * MiB


def test_many_uploads_of_any_size_share_bounded_staging(table):
    x = np.zeros(2 * GiB, np.uint8)
    x[-1] = 1
    with extra_host_memory_is_capped(table):
        same(table.shared(x)[-9:], x[-9:])
        table.clear()
        for size in np.geomspace(1, 8 * MiB, 200).astype(int):
            same(table.shared(x[-size:])[-9:], x[-size:][-9:])
    assert table.stats().bytes_uploaded > x.nbytes


@pytest.mark.parametrize("options", [{}, {"validate": "digest", "dtype": "f4"}], ids=["", "cast"])
def test_a_strided_matrix_needs_no_full_size_temporary(table, options):
    x = np.zeros((GiB // 8 // 4096, 4096))
    x[-1] = np.arange(4096)
    with extra_host_memory_is_capped(table):
        for _ in range(2):
            same(table.shared(x[:, 1:], **options)[-2:], x[-2:, 1:], options.get("dtype"))
    assert (table.stats().misses, table.stats().hits) == (1, 1)


def test_offsets_beyond_32_bits(table):
    x = np.zeros(4 * GiB + 8, np.uint8)
    places = [4, 2 * GiB, 4 * GiB, x.size - 4]

    def mark_and_check(first):
        for i, place in enumerate(places):
            x[place - 2 : place + 2] = np.arange(4) + first + 4 * i
        d = table.shared(x)
        assert d.shape == x.shape
        for place in places:
            same(d[place - 4 : place + 4], x[place - 4 : place + 4])
        return table.stats()

    stats = mark_and_check(1)
    assert stats.bytes_uploaded == stats.device_bytes == x.size
    stats = mark_and_check(101)
    assert stats.refreshes == 1
    assert stats.bytes_uploaded + stats.bytes_saved == 2 * x.size
    assert stats.bytes_uploaded - x.size <= 20 * MiB
