"""Noticing writes, sending only what changed, and the four ways to validate."""

import ctypes
import itertools
import threading

import numpy as np
import pytest
from changing import HIT, SIZES, call, methods, paged, settle
from support import KiB, MiB, host, pointer, random, same

import memotable
from memotable._native import loader
from memotable.copy.staging import plain
from memotable.detect import monitor
from memotable.settings import MODES

sizes = pytest.mark.parametrize("nbytes", SIZES.values(), ids=SIZES)
PIECE = 2 * MiB


def read_from_file(x, i):
    with open(__file__, "rb", buffering=0) as file:
        file.readinto(x[i:][:1])


WRITERS = {
    "view": lambda x, i: x[i:].put(0, -1),
    "ufunc.at": lambda x, i: np.add.at(x, i, 1),
    "C code": lambda x, i: ctypes.memset(x[i:].ctypes.data, 255, 1),
    "system call": read_from_file,
}


@sizes
@pytest.mark.parametrize("validate", ["auto", "digest", "paranoid"])
@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_a_write_through_an_earlier_view_is_seen(table, write, validate, nbytes):
    x = random(nbytes)
    view = x[:]
    x.flags.writeable = False
    settle(table, x, validate=validate)
    for index in 0, x.size // 2, -1:
        earlier, old = table.shared(x, validate=validate), x.copy()
        write(view, index)
        assert call(table, x, validate=validate)[0] == "refresh"
        same(earlier, old)
    assert call(table, x, validate=validate) == HIT


@pytest.mark.parametrize("dtype", [None, "f8"])
@pytest.mark.parametrize("step", [1, -1])
def test_digests_send_only_the_changed_pieces(table, no_watch, step, dtype):
    x = random(6 * MiB)[::step]
    settle(table, x, dtype=dtype)
    x[[5, 6, -1]] = 0
    assert call(table, x, dtype=dtype) == ("refresh", 2 * PIECE)
    x[5] = 0
    assert call(table, x, dtype=dtype) == HIT


@pytest.mark.watch
@pytest.mark.parametrize("nbytes", [SIZES["medium"], SIZES["large"]])
def test_the_watch_sends_only_the_changed_pages_and_hashes_nothing(table, nbytes):
    x = random(nbytes)
    settle(table, x)
    hashed = table.stats().bytes_hashed
    for index in 0, x.size // 2, -1:
        x[index] = 0
        kind, sent = call(table, x)
        assert kind == "refresh"
        assert 0 < sent <= 64 * KiB or sent == 2 * MiB  # a kernel may mark a whole huge page
    assert table.stats().bytes_hashed == hashed


@pytest.mark.watch
def test_an_array_that_changes_a_little_before_every_call_gets_a_watch(table):
    x = paged(1 * MiB)
    sent = []
    for i in range(6):
        x[i * 20_000] = -1
        sent.append(call(table, x)[1])
    assert sent[:2] == [x.nbytes] * 2
    assert max(sent[2:]) <= 64 * KiB


@sizes
def test_writes_beside_a_view_leave_it_a_hit(table, nbytes):
    x = random(nbytes + 8)
    settle(table, x[1:-1])
    x[0] = x[-1] = 0
    assert call(table, x[1:-1]) == HIT


@sizes
@pytest.mark.parametrize("calls", [1, 2])
def test_a_failed_lookup_does_not_use_up_the_change(table, nbytes, calls):
    x = random(nbytes)
    for _ in range(calls):
        table.shared(x)
    for index in 0, x.size // 2:
        x[index] = 0
        assert table.lookup(x) is None
        assert x not in table
    x[-1] = 0
    assert call(table, x)[0] == "refresh"
    same(table.lookup(x), x)


@sizes
@pytest.mark.parametrize("dtype", [None, "f4"])
def test_any_mode_hits_what_any_other_uploaded(table, dtype, nbytes):
    x = random(nbytes)
    for first, second in itertools.permutations(MODES, 2):
        table.clear()
        settle(table, x, dtype=dtype, validate=first)
        assert call(table, x, dtype=dtype, validate=second) == HIT
        x[x.size // 2] += 1
        checking = first if second == "trust" else second
        assert call(table, x, dtype=dtype, validate=checking)[0] == "refresh"
        assert call(table, x, dtype=dtype, validate=first) == HIT


@sizes
def test_trust_checks_nothing_until_discard(table, nbytes):
    x = random(nbytes)
    old = x.copy()
    table.shared(x, validate="trust")
    x[1] = 0
    same(table.shared(x, validate="trust"), old)
    assert (table.stats().bytes_hashed, methods(table)) == (0, ["trust"])
    table.discard(x)
    assert call(table, x, validate="trust") == ("miss", nbytes)


@sizes
def test_digest_hashes_everything_on_every_call(table, nbytes):
    x = random(nbytes)
    table.shared(x, validate="digest")
    before = table.stats().bytes_hashed
    for _ in range(3):
        table.shared(x, validate="digest")
    assert (table.stats().bytes_hashed - before, methods(table)) == (3 * nbytes, ["digest"])


@pytest.mark.parametrize("validate", ["auto", "digest"])
@pytest.mark.parametrize("written", [False, True])
@pytest.mark.parametrize("nbytes", [128 * KiB, 15 * MiB])
def test_a_medium_array_is_not_hashed_until_it_is_seen_again(table, validate, written, nbytes):
    x = random(nbytes)
    assert call(table, x, validate=validate) == ("miss", x.nbytes)
    assert table.stats().bytes_hashed == 0
    if written:
        x[x.size // 2] += 1
    assert call(table, x, validate=validate)[0] == ("refresh" if written else "hit")
    assert call(table, x, validate=validate) == HIT


@sizes
def test_paranoid_sees_a_write_straight_after_its_first_upload(table, backend, nbytes):
    x, zero = random(nbytes), np.zeros(1, np.int32)
    d = table.shared(x, validate="paranoid")
    backend.driver.copy_to_device(pointer(d), zero.ctypes.data, 4, 0)
    assert host(d)[0] == 0
    with pytest.raises(memotable.MemoTableError, match="someone wrote to it"):
        table.shared(x, validate="paranoid")


@sizes
@pytest.mark.parametrize("earlier", ["auto", "digest", "paranoid"])
def test_paranoid_raises_if_a_shared_array_was_written(table, backend, earlier, nbytes):
    x, zero = random(nbytes), np.zeros(1, np.int32)
    settle(table, x, validate=earlier)
    d = table.shared(x, validate=earlier)
    backend.driver.copy_to_device(pointer(d) + nbytes - 4, zero.ctypes.data, 4, 0)
    assert host(d)[-1] == 0
    with pytest.raises(memotable.MemoTableError, match="someone wrote to it"):
        table.shared(x, validate="paranoid")
    assert call(table, x, validate="paranoid") == ("miss", nbytes)


@sizes
@pytest.mark.parametrize("dtype", [None, "f4"])
def test_page_locked_memory_is_checked_by_content(table, dtype, nbytes):
    x = memotable.empty_pinned(nbytes // 4, np.int32)
    x[:] = 1
    table.shared(x, dtype=dtype)
    x[-1] = 2
    assert call(table, x, dtype=dtype) == ("refresh", min(nbytes, PIECE))
    assert call(table, x, dtype=dtype) == HIT
    assert methods(table) == ["digest"]


@sizes
@pytest.mark.parametrize("dtype", ["i4", ">i4"])
def test_an_inserted_array_is_checked_like_any_other(table, dtype, nbytes):
    x = random(nbytes, dtype)
    table.insert(x, memotable.upload(x))
    assert call(table, x) == HIT
    x[0] = 0
    assert call(table, x)[0] == "refresh"


@pytest.mark.parametrize("nbytes", [*SIZES.values(), 17 * MiB], ids=[*SIZES, "staged"])
@pytest.mark.parametrize("validate", ["auto", "digest"])
@pytest.mark.parametrize("dtype", [None, "f8"])
def test_a_value_that_was_there_only_during_the_copy_is_not_kept(
    table, monkeypatch, dtype, validate, nbytes
):
    x, lock, toggled = random(nbytes), threading.Lock(), []
    places = [0, x.size // 2, -1]
    monkeypatch.setattr(loader, "why_unavailable", lambda: "only the plain path can be patched")

    def while_toggled(copy):
        def toggling(*args):
            with lock:
                x[places] *= -1
                copy(*args)
                x[places] *= -1
                toggled.append(copy)

        return toggling

    for _ in range(3):
        x[places] += 1
        toggled.clear()
        with monkeypatch.context() as patch:
            # The host's memory is read either into a staging buffer or by the driver itself.
            for reader, name in (plain, "pack"), (table.backend.driver, "copy_to_device"):
                patch.setattr(reader, name, while_toggled(getattr(reader, name)))
            table.shared(x, dtype=dtype, validate=validate)
        assert toggled
        call(table, x, dtype=dtype, validate=validate)


@sizes
@pytest.mark.parametrize("validate", ["auto", "digest"])
def test_once_a_concurrent_writer_stops_the_next_call_is_right(table, validate, nbytes):
    x = random(nbytes)
    ends = x[:: x.size - 1]

    def write(stop):
        while not stop.is_set():
            np.negative(ends, out=ends)
            x[x.size // 2] += 1
            np.negative(ends, out=ends)

    for _ in range(4):
        table.clear()
        thread = threading.Thread(target=write, args=[stop := threading.Event()])
        thread.start()
        try:
            for _ in range(3):
                table.shared(x, validate=validate)
        finally:
            stop.set()
            thread.join()
        call(table, x, validate=validate)


@pytest.mark.watch
def test_a_write_to_an_unwatched_end_during_the_check_that_arms_is_seen(table, monkeypatch):
    x, pack = random(MiB), monitor.pack
    table.shared(x)

    def pack_then_write(image, start, *rest, **options):
        pack(image, start, *rest, **options)
        if start == 0:
            x[0] = -1

    with monkeypatch.context() as patch:
        patch.setattr(monitor, "pack", pack_then_write)
        table.shared(x)
    assert x[0] == -1
    same(table.shared(x), x)
