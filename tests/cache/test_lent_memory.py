"""A write to a lent or inserted array never shows in a later result."""

import ctypes
import threading

import numpy as np
import pytest
from changing import HIT, SIZES, call, paged, settle
from lifetimes import scribble
from support import KiB, MiB, host, pointer, random, same

import memotable
from memotable import BackendError, MemoTable, MemoTableError
from memotable.cuda.fingerprint import CELL_BYTES
from memotable.host.memory import bytes_at


def looked_up(table, x):
    table.asarray(x)
    return table.lookup(x)


def inserted(table, x):
    table.insert(x, d := memotable.upload(x, backend=table.backend))
    return d


def derived(table, x):
    table.asarray(x)
    return table.shared(x[::-1])


LOANS = {
    "shared": lambda table, x: table.shared(x),
    "a hit": lambda table, x: [table.shared(x) for _ in range(3)][-1],
    "trusted": lambda table, x: table.shared(x, validate="trust"),
    "a part": lambda table, x: [table.asarray(x), table.shared(x[x.size // 2 :])][-1],
    "lookup": looked_up,
    "buffer": lambda table, x: table.buffer(x).array,
    "insert": inserted,
    "derived": derived,
}
LATER = {
    "asarray": lambda table, x: (table.asarray(x), x),
    "shared": lambda table, x: (table.shared(x), x),
    "digest": lambda table, x: (table.shared(x, validate="digest"), x),
    "gathered": lambda table, x: (table.asarray(x[::-1]), x[::-1]),
    "derived": lambda table, x: (table.shared(x[::-1]), x[::-1]),
    "converted": lambda table, x: (table.asarray(x, "f8"), x.astype("f8")),
}


@pytest.mark.parametrize("kept", [True, False], ids=["kept", "dropped"])
@pytest.mark.parametrize("nbytes", [SIZES["small"], SIZES["large"]])
@pytest.mark.parametrize("later", LATER.values(), ids=LATER)
@pytest.mark.parametrize("loan", LOANS.values(), ids=LOANS)
def test_a_write_is_repaired(table, loan, later, nbytes, kept):
    x = random(nbytes)
    d = loan(table, x)
    scribble(table.backend, d, d.nbytes - 5)
    written = host(d)
    if not kept:
        del d
    for _ in range(2):
        same(*later(table, x))
    call(table, x)
    assert call(table, x) == HIT
    if kept:  # What the writer has made of it stays the writer's.
        same(d, written)


@pytest.mark.parametrize("loan", [LOANS["a hit"], inserted], ids=["shared", "insert"])
def test_a_lookup_finds_nothing_after_a_write(table, loan):
    x, y = random(MiB), random(MiB)
    for a in x, y:
        scribble(table.backend, loan(table, a), 7)
    sent = table.stats().bytes_uploaded
    assert (x in table, table.lookup(y), table.stats().bytes_uploaded) == (False, None, sent)


@pytest.mark.cuda
def test_a_complete_array_may_be_written_on_any_stream_once_it_is_inserted(table, controls):
    x, other = random(512 * MiB), controls.create_stream()
    d = memotable.upload(x)
    d[-1:] += 0  # This loads the kernel.
    d.device.synchronize()
    table.insert(x, d)
    with other:
        d[-1:] += 1
    other.synchronize()
    same(table.asarray(x), x)


def test_an_inserted_pointer_stays_checked(table, backend):
    x = random(MiB)
    backend.driver.context_id()
    backend.driver.copy_to_device(ptr := backend.driver.malloc(MiB), x.ctypes.data, MiB, 0)
    table.insert(x, ptr)
    for _ in range(2):
        same(table.asarray(x), x)
    backend.driver.copy_to_device(ptr + 64, x.ctypes.data, 64, 0)
    same(table.asarray(x), x)


@pytest.mark.parametrize("mode", ["auto", "trust"])
@pytest.mark.parametrize("kept", [True, False], ids=["moved", "patched"])
@pytest.mark.parametrize("offset", [8, MiB + 20 * KiB, 5 * MiB])
def test_a_refresh_does_not_take_a_write_along(table, offset, kept, mode):
    """The second offset shares its cell with the page that changes."""
    settle(table, x := paged(6 * MiB))
    d = table.shared(x)
    scribble(table.backend, d, offset)
    if not kept:
        del d
    memotable.download(memotable.upload(x[:1] - 1), x[MiB // 4 :][:1])  # Even trust sees this.
    table.shared(x, validate=mode)
    assert call(table, x)[0] in ("hit", "miss")


def test_a_result_that_trust_derived_from_a_write_is_not_reused(table):
    x = random(MiB)
    scribble(table.backend, window := table.shared(x), 0)
    kept = table.shared(x[::-1], validate="trust")
    same(kept, host(window)[::-1])
    same(table.shared(x[::-1]), x[::-1])


def test_joining_extents_does_not_take_a_write_along(table):
    x = random(4 * MiB).reshape(16, -1)
    windows = [table.shared(row) for row in x]
    scribble(table.backend, windows[5], 100)
    same(table.shared(x), x)


def test_only_the_written_extent_is_sent_again(table):
    x = random(4 * MiB).reshape(4, -1)
    windows = [table.shared(row) for row in x]
    scribble(table.backend, windows[2], 100)
    assert [call(table, row) for row in x] == [HIT, HIT, ("miss", MiB), HIT]


@pytest.mark.parametrize("loan", LOANS.values(), ids=LOANS)
def test_paranoid_raises(backend, loan):
    with MemoTable(backend=backend, validate="paranoid") as table:
        x = random(MiB)
        table.asarray(x)
        d = loan(table, x)
        scribble(backend, d, 9)
        view = x[::-1] if loan is derived else x
        with pytest.raises(MemoTableError, match="someone wrote to it"):
            table.shared(view)
        same(table.shared(view), view)


@pytest.fixture
def bytes_read(backend, monkeypatch):
    """A function that gives the bytes that have been fingerprinted since its last call."""
    sizes, fingerprint = [], backend.driver.fingerprint

    def counted(results, src, nbytes, stream):
        sizes.append(nbytes)
        fingerprint(results, src, nbytes, stream)

    monkeypatch.setattr(backend.driver, "fingerprint", counted)
    return lambda: sum(sizes.pop() for _ in list(sizes))


def test_only_lent_memory_is_read_and_only_once_in_a_call(table, bytes_read):
    x = random(8 * MiB).view("u1")
    for view in x, x, x[::-1], x[:MiB]:
        table.asarray(view)
    assert bytes_read() == 0
    window = table.shared(x[: 2 * MiB])
    assert bytes_read() == 2 * MiB
    calls = [
        (lambda: table.shared(x[: 2 * MiB]), 2 * MiB),
        (lambda: table.shared(x[: 2 * MiB], validate="trust"), 0),
        (lambda: table.asarray(x[4 * MiB :]), 0),
        (lambda: table.asarray(x[10:20]), CELL_BYTES),
        (lambda: table.asarray(x), 2 * MiB),
    ]
    assert [[make(), bytes_read()][1] for make, _ in calls] == [nbytes for _, nbytes in calls]
    del window
    assert [[table.asarray(x), bytes_read()][1] for _ in range(2)] == [2 * MiB, 0]


def test_a_write_that_is_still_queued_is_waited_for(table, controls):
    x, (writer, reader) = random(MiB), (controls.create_stream(), controls.create_stream())
    settle(table, x)
    source, held = memotable.upload(x[::-1]), threading.Event()
    window = table.shared(x, stream=writer)

    def write_late():
        with controls.hold(writer):
            table.backend.driver.context_id()
            table.backend.driver.copy_on_device(pointer(window), pointer(source), MiB, writer.ptr)
            held.set()
            answered.wait(0.3)  # A call that does not wait gets ahead of the write meanwhile.

    answered, thread = threading.Event(), threading.Thread(target=write_late)
    host(source)
    thread.start()
    held.wait()
    later = table.shared(x, stream=reader)
    answered.set()
    thread.join()
    same(later, x)


def test_a_hit_waits_only_for_the_streams_that_have_the_memory(table, controls):
    x, stream = random(MiB), controls.create_stream()
    settle(table, x)
    with controls.hold(stream):
        d = table.shared(x, stream=stream)
        again = table.shared(x, stream=stream, validate="trust")
    assert (table.stats().hits, pointer(again)) == (3, pointer(d))


def test_a_write_on_an_unknown_stream_that_lands_just_before_the_copy_is_found(
    emulator, monkeypatch
):
    with MemoTable(backend=emulator) as table:
        settle(table, x := random(MiB))
        windows, copy = [table.shared(x)], emulator.driver.copy_on_device
        kept = windows[0]

        def copy_after_a_write(*arguments):
            if windows:
                scribble(emulator, windows.pop(), 3)
            copy(*arguments)

        monkeypatch.setattr(emulator.driver, "copy_on_device", copy_after_a_write)
        same(table.asarray(x), x)
        assert not np.array_equal(kept, x)


@pytest.mark.parametrize("how", ["asarray", "shared"])
@pytest.mark.parametrize("bare", [False, True])
def test_a_write_never_overtakes_a_copy_that_was_queued_before_the_loan(emulator, how, bare):
    x, (slow, quick) = random(MiB), (emulator.create_stream(), emulator.create_stream())
    with MemoTable(backend=emulator) as table:
        table.asarray(x), table.asarray(x)
        with emulator.hold(slow):
            earlier = getattr(table, how)(x[::-1], stream=slow.ptr if bare else slow)
            window = table.shared(x, stream=quick)
            emulator.launch(quick, lambda: ctypes.memset(pointer(window), 0, 64))
        same(earlier, x[::-1])
        same(table.shared(x[::-1]), x[::-1])


def test_a_write_is_not_taken_for_what_was_sent(table):
    """The same write on both sides is undone on the device, after a call for other cells."""
    x = random(MiB).view("u1")
    window = table.shared(x)
    scribble(table.backend, window, 0)
    x[0] ^= 0x40
    table.asarray(x[MiB // 2 :])
    scribble(table.backend, window, 0)
    same(table.asarray(x), x)


def refuse(*arguments):
    raise BackendError("refused")


@pytest.mark.parametrize("validate", ["auto", "paranoid"])
@pytest.mark.parametrize("flaw", [("can_fingerprint", lambda: False), ("host_alloc", refuse)])
def test_what_cannot_be_checked_is_sent_again(emulator, monkeypatch, flaw, validate):
    monkeypatch.setattr(emulator.driver, *flaw)
    with MemoTable(backend=emulator, validate=validate) as table:
        x = random(4 * KiB)
        assert [call(table, x)[0] for _ in range(3)] == ["miss"] * 3
        scribble(emulator, table.shared(x), 0)
        same(table.asarray(x), x)


def test_the_space_for_fingerprints_is_used_again(emulator):
    with MemoTable(backend=emulator) as table:
        for _ in range(3000):
            table.shared(np.ones(4))
    assert len(emulator.driver._host_memory) == 1


@pytest.mark.parametrize("start", [0, 1, 15, 16, 250])
@pytest.mark.parametrize("nbytes", [1, 15, 33, 8 * KiB + 40, CELL_BYTES, 2 * CELL_BYTES + 21])
def test_a_fingerprint_covers_each_byte_of_its_cell_and_no_other(backend, start, nbytes):
    driver, d = backend.driver, memotable.upload(random(3 * CELL_BYTES, "u1"))
    assert driver.can_fingerprint()
    results = driver.host_alloc(32)

    def fingerprints():
        bytes_at(results, results + 32)[:] = bytes(32)
        driver.fingerprint(results, pointer(d) + start, nbytes, 0)
        driver.synchronize_stream(0)
        return np.frombuffer(bytes_at(results, results + 32).tobytes(), "u8")

    near = [start, start + nbytes, start + CELL_BYTES, start + 8 * KiB]
    places = {place + step for place in near for step in range(-17, 18)}
    before = fingerprints()
    assert np.count_nonzero(before) == -(-nbytes // CELL_BYTES)
    for place in sorted(p for p in places | {*range(0, nbytes, 509)} if p >= 0):
        scribble(backend, d, place)
        now, inside = fingerprints(), 0 <= place - start < nbytes
        assert np.flatnonzero(now != before).tolist() == [(place - start) // CELL_BYTES] * inside
        before = now


def in_torch(w):
    pytest.importorskip("torch").as_tensor(w, device="cuda").add_(1)


def donated_to_jax(w):
    jax = pytest.importorskip("jax")
    return jax.jit(lambda a: a + 1, donate_argnums=0)(jax.dlpack.from_dlpack(w))


def swap_two(w):
    w[[3, 4]] = w[[4, 3]]


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:Some donated buffers")
@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.__iadd__(1),
        lambda w: w.__imul__(-1),
        lambda w: w.__setitem__(slice(None), w[::-1].copy()),
        swap_two,
        in_torch,
        donated_to_jax,
    ],
)
def test_real_kernels_writes_are_found(table, write):
    settle(table, x := np.arange(4 * MiB, dtype="f4"))
    kept = write(table.shared(x))
    same(table.asarray(x), x)
    table.xp.cuda.Device().synchronize()
    same(table.shared(x), x)
    del kept
