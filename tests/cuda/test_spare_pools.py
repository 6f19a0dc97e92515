"""Pools that are given up with frees still queued, which the real driver must never destroy."""

import pytest
from support import MiB

pytestmark = pytest.mark.cuda


def test_a_pool_with_a_queued_free_is_not_handed_out_and_empties_once_that_ends(backend, controls):
    driver, stream = backend.driver, backend.create_stream()
    pool = driver.create_pool(1 << 40)
    ptr = driver.pool_malloc(pool, 64 * MiB, stream.ptr)
    with controls.hold(stream):
        driver.pool_free(ptr, stream.ptr)
        driver.release_pool(pool)
        other = driver.create_pool(0)
        assert driver.pool_reserved(pool) >= 64 * MiB
        assert (driver.pool_reserved(other), int(other) == int(pool)) == (0, False)
    driver.synchronize_stream(stream.ptr)
    assert driver.pool_reserved(pool) == 0
    driver.release_pool(other)
