"""The kernel's write watch: each rule that keeps it from missing a write."""

import ctypes
import mmap
import re
import threading

import numpy as np
import pytest
from changing import HIT, call, methods, paged, reasons, settle
from support import MiB, eventually, same

import memotable
from memotable.detect import registry as watches
from memotable.detect.registry import registry
from memotable.detect.userfaultfd import Userfaultfd
from memotable.host.memory import PAGE, address, address_range, overlap

pytestmark = pytest.mark.watch

MAP_FIXED = 0x10


def remap(x):
    """Put fresh, zeroed pages at `x`'s addresses, as free and malloc can."""
    libc, flags = ctypes.CDLL(None), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_FIXED
    libc.mmap.restype = word = ctypes.c_size_t
    access = mmap.PROT_READ | mmap.PROT_WRITE
    assert libc.mmap(word(address(x)), word(x.nbytes), access, flags, -1, word(0)) == address(x)


def write_unseen(x, index):
    """As a device writes to locked memory: it leaves no trace in the page tables."""
    x[index] -= 1
    page = address(x[index:]) // PAGE * PAGE
    if registry.kernel.is_registered(page):
        registry.kernel.rearm((page, page + PAGE))


def alias(x):
    """Another owner of the same memory."""
    return np.ctypeslib.as_array((ctypes.c_int32 * x.size).from_address(address(x)))


@pytest.fixture
def x(table):
    x = paged(8 * MiB)
    settle(table, x)
    assert methods(table) == ["watch"]
    return x


def test_a_write_reaches_every_view_table_and_owner_over_its_page(table, backend, x):
    with memotable.MemoTable(backend=backend) as other:
        askers = [
            (table, x),
            (table, alias(x[1000:])),
            (table, alias(x)[::-3]),
            (table, alias(x)),
            (other, x),
        ]
        for asker in askers[1:]:
            settle(*asker)
        assert set(methods(table) + methods(other)) == {"watch"}
        for first in range(len(askers)):
            x[-300_001] += 1
            turns = askers[first:] + askers[:first]
            assert [call(*asker)[0] for asker in turns] == ["refresh"] * len(askers)
            assert [call(*asker) for asker in turns] == [HIT] * len(askers)


def test_arming_another_owner_passes_on_what_it_finds(table, x):
    x[x.size // 2] = -1
    settle(table, alias(x[1:]))
    assert call(table, x)[0] == "refresh"


def test_pages_stay_registered_until_their_last_watch_closes(table, backend, x):
    inner = x[x.size // 4 :]
    with memotable.MemoTable(backend=backend) as other:
        settle(other, inner)
        table.clear()
        assert call(other, inner) == HIT
        x[-5000] = -1
        assert call(other, inner)[1] <= 2 * MiB
    assert not registry.kernel.is_registered(address(inner))


def test_no_caller_sees_clean_while_another_thread_rearms(table, x):
    views, wrong, turn = [x, alias(x[1:]), alias(x[2:])], [], threading.Barrier(3, timeout=60)

    def ask(view):
        for i in range(40):
            if turn.wait() == 0:
                x[-5000] = i
            turn.wait()
            try:
                same(table.shared(view)[-5000:][:1], x[-5000:][:1])
            except AssertionError:
                wrong.append(i)

    threads = [threading.Thread(target=ask, args=[view]) for view in views]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert wrong == []
    assert table.stats().refreshes + table.stats().misses == 1 + 3 * 40


def test_a_call_from_a_finalizer_in_the_middle_of_rearming_is_not_stale(table, x, monkeypatch):
    view, rearm = alias(x[1:]), registry.kernel.rearm
    settle(table, view)

    def rearm_then_ask(span):
        monkeypatch.undo()
        runs = rearm(span)
        assert call(table, view)[0] == "refresh"
        return runs

    x[5000] = -1
    monkeypatch.setattr(registry.kernel, "rearm", rearm_then_ask)
    assert call(table, x)[0] == "refresh"


def test_an_interrupted_scan_counts_as_a_write_for_the_neighbours(table, x, monkeypatch):
    view, rearm = alias(x[1:]), registry.kernel.rearm
    settle(table, view)

    def interrupted(span):
        monkeypatch.undo()
        rearm(span)
        raise KeyboardInterrupt

    x[5000] = -1
    monkeypatch.setattr(registry.kernel, "rearm", interrupted)
    with pytest.raises(KeyboardInterrupt):
        table.shared(x)
    assert (call(table, view)[0], call(table, x)[0]) == ("refresh", "miss")


@pytest.mark.parametrize("watched_again", [False, True])
def test_pages_that_were_mapped_anew_do_not_scan_clean(table, x, watched_again):
    remap(x[x.size // 2 :])
    if watched_again:
        settle(table, alias(x[1:]))
    assert call(table, x) == ("refresh", x.nbytes)
    assert call(table, x) == HIT


def test_new_arrays_at_the_addresses_of_dead_ones(table):
    before = set(registry.regions)
    for i in range(12):
        x = np.full(5 * MiB, i, np.uint8)
        settle(table, x)
        x[MiB] += 1
        assert call(table, x)[0] == "refresh"
        del x
    eventually(lambda: set(registry.regions) <= before)


def test_memory_that_another_userfaultfd_watches_is_digested_and_never_scanned(table):
    x, theirs = paged(6 * MiB), Userfaultfd()
    try:
        theirs.register(address_range(x))
        theirs.rearm(address_range(x))
        x[0] = -1
        settle(table, x)
        assert methods(table) == ["digest"]
        assert "refused a watch" in reasons(table)[0]
        assert theirs.rearm(address_range(x))[0][0] == address(x)
    finally:
        theirs.close()
    for _ in range(2):
        assert call(table, x) == HIT
    assert methods(table) == ["watch"]


def test_more_dirty_runs_than_one_scan_returns(table):
    x = paged(2 * 2500 * PAGE)
    settle(table, x)
    x[:: 2 * PAGE // x.itemsize] = -1
    assert call(table, x)[0] == "refresh"
    assert call(table, x) == HIT


def test_pinning_ends_the_watch_until_the_memory_is_unlocked(table, x):
    with memotable.pinned(x):
        for _ in range(2):
            write_unseen(x, 5000)
            assert call(table, x)[0] == "refresh"
        assert methods(table) == ["digest"]
    assert [call(table, x) for _ in range(2)] == [HIT] * 2
    assert methods(table) == ["watch"]


@pytest.mark.parametrize("part", [slice(None), slice(8192, 16384)], ids=["all", "a part"])
def test_a_lock_that_other_code_takes_after_arming_ends_the_watch(table, backend, x, part):
    with table.backend.current():
        backend.driver.pin(address_range(x[part]), False)
        try:
            x[part] = x[part].copy()  # a real lock faults its pages in for writing
            call(table, x)
            write_unseen(x, 9000)
            assert call(table, x)[0] == "refresh"
        finally:
            backend.driver.unpin(address(x[part]))


def test_a_download_into_a_watched_array_is_seen(table, x):
    memotable.download(memotable.upload(np.full(3000, -1, np.int32)), x[5000:8000])
    assert call(table, x)[0] == "refresh"


def test_arrays_beyond_the_cap_are_digested(table, x, monkeypatch):
    y = paged(8 * MiB)
    monkeypatch.setattr(watches, "max_regions_for", lambda span: 1)
    settle(table, y)
    assert (methods(table), reasons(table)[1]) == (["watch", "digest"], "too many watches")
    y[5000] = 0
    assert call(table, y)[0] == "refresh"


@pytest.mark.parametrize("fallback", [False, True], ids=["as tested", "looking for holes"])
@pytest.mark.parametrize("length", [PAGE, 2 * MiB], ids=["page", "huge page"])
def test_pages_given_back_to_the_kernel_read_as_zeros(table, monkeypatch, length, fallback):
    if fallback:
        monkeypatch.setattr(registry.kernel, "_misses_holes", True)
    x = paged(8 * MiB)
    settle(table, x)
    start, word = address(x) + 2 * MiB, ctypes.c_size_t
    assert ctypes.CDLL(None).madvise(word(start), word(length), mmap.MADV_DONTNEED) == 0
    assert call(table, x)[0] == "refresh"
    assert x[2 * MiB // x.itemsize] == 0
    assert call(table, x) == HIT


def test_pages_that_were_never_touched_are_watched_too(table):
    x = np.frombuffer(mmap.mmap(-1, 8 * MiB, flags=mmap.MAP_PRIVATE), np.int32)
    table.shared(x)
    x[300_000] = 1
    assert call(table, x)[0] == "refresh"
    assert (call(table, x), methods(table)) == (HIT, ["watch"])


def test_a_sparse_view_does_not_slow_the_writes_between_its_elements(table):
    column = np.zeros((200_000, 100), np.uint8)[:, 0]
    settle(table, column)
    assert reasons(table) == ["too sparse to watch"]


def test_a_watch_that_a_finalizer_arms_inside_another_misses_nothing(table, monkeypatch):
    x, register = paged(6 * MiB), Userfaultfd.register
    inner = alias(x[1024:])

    def interrupted(kernel, span):
        monkeypatch.setattr(Userfaultfd, "register", register)
        table.shared(inner)
        register(kernel, span)

    registry.start()
    monkeypatch.setattr(Userfaultfd, "register", interrupted)
    table.shared(x)
    assert len(table) == 2
    x[-5000] = -1
    assert [call(table, a)[0] for a in (x, inner)] == ["refresh", "refresh"]


def test_small_watches_do_not_force_a_large_array_onto_hashing(table, monkeypatch):
    monkeypatch.setattr(watches, "MAX_REGIONS", len(registry.regions) + 3)
    arrays = [*(paged(256 * 1024) for _ in range(5)), paged(16 * MiB)]
    for a in arrays:
        settle(table, a)
    assert methods(table) == ["watch"] * 3 + ["digest"] * 2 + ["watch"]


def test_writing_alternate_pages_takes_few_queries_and_copies(table, backend, monkeypatch):
    x, calls = paged(64 * MiB), []
    settle(table, x)
    x[:: 2 * PAGE // x.itemsize] = -1
    for name in "pinned_span", "copy_to_device":
        method = getattr(backend.driver, name)
        monkeypatch.setattr(backend.driver, name, lambda *a, f=method: calls.append(a) or f(*a))
    assert call(table, x)[0] == "refresh"
    assert len(calls) < 700


def test_only_the_pages_that_were_sent_are_protected(table):
    x = paged(64 * MiB)
    settle(table, x[MiB : 3 * MiB])
    start = address(x)
    unprotected = registry.kernel.rearm((start + PAGE, start + x.nbytes - PAGE))
    assert unprotected.tolist() == [
        [start + PAGE, start + 4 * MiB],
        [start + 12 * MiB, start + x.nbytes - PAGE],
    ]


def test_huge_pages_that_a_watch_has_split_are_put_back(table):
    x = paged(8 * MiB)
    span, kernel = (address(x) + 2 * MiB, address(x) + 6 * MiB), registry.start()

    def is_huge():
        with open("/proc/self/smaps") as lines:
            maps = re.findall(r"^(\w+)-(\w+) .*?^AnonHugePages: +(\d+)", lines.read(), re.S | re.M)
        return (
            sum(int(kib) for a, b, kib in maps if overlap(span, (int(a, 16), int(b, 16)))) >= 4096
        )

    settle(table, x)
    if kernel.huge_pages(span) != [span]:
        pytest.skip("the kernel gave no huge pages")
    x += 1
    assert not is_huge()
    table.discard(x)
    eventually(is_huge)
