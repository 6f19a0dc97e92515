"""Pools that are given up with frees still queued, which the real driver must never destroy."""

import pytest
from support import MiB, run_python

pytestmark = pytest.mark.cuda

CHURN = """
    import random
    import memotable
    from memotable.device.slab import Slab
    from memotable.driver.base import LEGACY, Stream

    context = memotable.default_table().backend.runtime.current()
    driver, chance, slabs, handles, made = context.driver, random.Random(1), [], set(), 0
    streams = [LEGACY, context.stream, Stream(driver.create_stream())]
    large = driver.malloc(2 << 27)

    def copy(target, nbytes, stream):
        driver.copy_on_device(target, large, nbytes, stream.handle)

    for _ in range(4000):
        step, stream = chance.random(), chance.choice(streams)
        if not slabs or (step < 0.15 and len(slabs) < 4):
            slabs.append(slab := Slab(context, chance.choice([1, 3, 20]) * driver.granule))
            with slab.lock:
                slab.open(stream)
            handles.add(int(slab._pool))
            made += 1
        elif step < 0.6:
            slab = chance.choice(slabs)
            try:
                slab.use(stream, slab._ptr, 256, copy, slab._ptr, 256, stream)
            except memotable.MemoTableError:  # It has given way.
                pass
        elif step < 0.7:
            copy(large + (1 << 27), 1 << 27, stream)
        elif step < 0.9:
            slabs.pop(chance.randrange(len(slabs))).lost = True
            for slab in [slab for slab in context.runtime.slabs if slab.lost]:
                slab.trim()
        else:
            driver.synchronize_stream(stream.handle)
    print(made, len(handles))
"""


def test_slabs_come_and_go_on_busy_streams_and_share_a_few_pools():
    result = run_python(CHURN, MEMOTABLE_BACKEND="cuda")
    assert result.returncode == 0, result.stderr
    slabs, pools = map(int, result.stdout.split())
    assert slabs > 300 > 60 > pools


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
