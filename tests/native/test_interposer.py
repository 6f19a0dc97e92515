"""The interposer's Python side, on the fake driver. The scenarios in interposer/ test the rest."""

import collections
import ctypes
import importlib.util
import mmap
import os
import signal
import sys
import tempfile
import threading
import time
import weakref

import numpy as np
import pytest
from fake_driver import CudaError, cu, fake, on_fake_driver
from lifetimes import in_threads
from support import MiB, eventually, random

from memotable._native import cores, loader
from memotable.host.memory import PAGE, address, aligned_bytes

pytestmark = [
    pytest.mark.native,
    pytest.mark.skipif(cores.usable_cores() < 2, reason="one core's copies are the driver's"),
]
needs_bindings = pytest.mark.skipif(not importlib.util.find_spec("cuda"), reason="no cuda-bindings")

SIZE = 2 * MiB
UP, DOWN = 0, 1
STAGED, SERVED, SMALL, REFILLED, NOT_PAGEABLE, CAPTURED, NOT_LINEAR, UNAVAILABLE = range(8)
UNTIMED = 8
ILLEGAL_ADDRESS = 700

engine = loader.extension()
Counts = ctypes.c_uint64 * 5 * 9 * 2


class UploadListener:
    def __init__(self, answer=lambda source, copy: (False,)):
        self.answer, self.asked, self.notes = answer, [], []

    def ask(self, source, copy):
        self.asked.append((source, copy))
        return self.answer(source, copy)

    def note(self, copied, answer):
        *facts, seconds, waited, new_bytes = copied
        assert 0 < seconds + waited < 60
        assert new_bytes <= facts[2]
        self.notes.append((*facts, answer))


def raising(error):
    def call(*args):
        raise error

    return call


def start():
    """Return an array, and room for it on the device."""
    assert engine.start_interposer(2) is None
    cu.start()
    return random(SIZE), cu.new("cuMemAlloc_v2", SIZE)


def upload(ptr, a):
    cu.cuMemcpyHtoD_v2(ptr, a, a.nbytes)
    return "uploaded"


def holds(ptr, a):
    fake.peek(found := np.empty_like(a), ptr, a.nbytes)
    return np.array_equal(found, a)


def naming(listener, source, function, *args, **keywords):
    return engine.call_naming(listener, source, function, args, keywords)


def counts():
    """(calls, bytes) by (direction, outcome)."""
    table = np.ctypeslib.as_array(Counts.from_address(engine.counts_address()))
    return {tuple(at): tuple(table[*at][:2]) for at in np.argwhere(table[..., 0]).tolist()}


@on_fake_driver()
def test_the_listener_is_asked_and_then_told():
    a, ptr = start()
    listener, stream = UploadListener(), cu.new("cuStreamCreate", 1)
    cu.cuStreamGetId(stream, stream_id := np.zeros(1, np.uint64))
    naming(listener, "source", cu.cuMemcpyHtoDAsync_v2, ptr, a, SIZE, stream)
    assert listener.asked == [("source", (address(a), SIZE, ptr, stream, stream_id[0]))]
    assert listener.notes == [(UP, STAGED, SIZE, (False,))]
    cu.cuStreamSynchronize(stream)
    assert holds(ptr, a)
    assert counts() == {}


@on_fake_driver()
def test_a_served_copy_is_not_made_again_and_ends_with_a_synchronous_call():
    a, ptr = start()

    def serve(source, copy):
        cu.cuMemsetD8Async(copy[2], 0xFF, copy[1], copy[3])
        return True, "entry"

    assert naming(listener := UploadListener(serve), a, upload, ptr, a=a) == "uploaded"
    assert holds(ptr, np.full_like(a, -1))
    assert listener.notes == [(UP, SERVED, SIZE, (True, "entry"))]


@on_fake_driver()
def test_only_true_serves_a_copy():
    a, ptr = start()
    for answer in None, (), (1,), [True]:
        cu.cuMemsetD8_v2(ptr, 0, SIZE)
        naming(listener := UploadListener(lambda *_, x=answer: x), a, upload, ptr, a)
        assert listener.notes == [(UP, STAGED, SIZE, answer)]
        assert holds(ptr, a)


@on_fake_driver()
def test_only_the_first_upload_that_the_engine_would_make_is_asked_about():
    a, ptr = start()

    def library():
        cu.cuMemcpyDtoH_v2(np.empty_like(a), ptr, SIZE)
        upload(ptr, a[:10])
        upload(ptr, a)
        upload(ptr, a)

    naming(listener := UploadListener(), a, library)
    assert [copy[:2] for _, copy in listener.asked] == [(address(a), SIZE)]
    assert listener.notes == [(UP, STAGED, 2 * SIZE, (False,)), (DOWN, STAGED, SIZE, None)]


@on_fake_driver()
def test_no_source_and_pinned_memory_are_noted_without_asking():
    a, ptr = start()
    naming(listener := UploadListener(), None, upload, ptr, a)
    cu.cuMemHostRegister_v2(a, SIZE, 0)
    naming(listener, a, upload, ptr, a)
    naming(listener, a, len, a)
    assert listener.asked == []
    assert listener.notes == [(UP, STAGED, SIZE, None), (UP, NOT_PAGEABLE, SIZE, None)]


@on_fake_driver()
def test_the_name_covers_neither_the_listeners_copies_nor_other_threads_nor_later_ones():
    a, ptr = start()

    def on_thread():
        thread = threading.Thread(target=lambda: (cu.start(), upload(ptr, a)))
        thread.start()
        thread.join()
        upload(ptr, a)

    naming(listener := UploadListener(lambda *_: (upload(ptr, a),)), a, on_thread)
    upload(ptr, a)
    assert len(listener.asked) == 1
    assert listener.notes == [(UP, STAGED, SIZE, ("uploaded",))]
    assert counts() == {(UP, STAGED): (3, 3 * SIZE)}


@on_fake_driver()
def test_a_library_may_keep_the_gil():
    a, ptr = start()
    copy = ctypes.PyDLL("libcuda.so.1").cuMemcpyHtoD_v2
    words = map(ctypes.c_uint64, (ptr, address(a), SIZE))
    assert naming(listener := UploadListener(), a, copy, *words) == 0
    assert len(listener.asked) == 1
    assert holds(ptr, a)


@on_fake_driver()
def test_an_exception_from_ask_waits_until_the_library_has_returned():
    a, ptr = start()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    ctrl_c = UploadListener(lambda *_: signal.raise_signal(signal.SIGINT))
    for listener, kind in (
        (UploadListener(raising(KeyError())), KeyError),
        (ctrl_c, KeyboardInterrupt),
    ):
        cu.cuMemsetD8_v2(ptr, 0, SIZE)
        steps = []
        with pytest.raises(kind):
            naming(listener, a, steps.extend, (upload(ptr, a) for _ in range(2)))
        assert (steps, len(listener.asked), listener.notes) == (["uploaded"] * 2, 1, [])
        assert holds(ptr, a)


@on_fake_driver()
def test_ctrl_c_during_a_copy_is_raised_after_it():
    a, ptr = start()
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def interrupt():
        cu.start()
        eventually(fake.waiters)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        fake.release(0)

    fake.hold(0)
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        naming(UploadListener(), None, upload, ptr, a)
    assert holds(ptr, a)
    upload(ptr, a)
    assert counts() == {(UP, STAGED): (1, SIZE)}


@on_fake_driver()
def test_the_librarys_own_error_is_kept():
    a, ptr = start()
    fake.fail("cuMemcpy", 0, ILLEGAL_ADDRESS)
    with pytest.raises(CudaError, match=str(ILLEGAL_ADDRESS)):
        naming(listener := UploadListener(), a, upload, ptr, a)
    assert listener.notes == []
    with pytest.raises(KeyError) as raised:
        naming(UploadListener(raising(KeyError())), a, upload, ptr, a)
    assert isinstance(raised.value.__context__, CudaError)


@on_fake_driver()
def test_an_exception_from_note_drops_the_result_and_nothing_is_kept():
    a, ptr = start()
    kept = weakref.WeakSet()

    def tracked(thing):
        kept.add(thing)
        return thing

    listener = tracked(UploadListener(lambda *_: (False, tracked(UploadListener()))))
    listener.note = raising(KeyError)
    with pytest.raises(KeyError):
        naming(
            listener,
            tracked(UploadListener()),
            lambda: upload(ptr, a) and tracked(UploadListener()),
        )
    assert len(listener.asked) == 1
    del listener
    assert not kept


@on_fake_driver()
def test_a_wrapped_method_names_self_or_its_first_argument():
    a, ptr = start()
    kind = collections.OrderedDict  # Its `update` is written in C, and runs a generator.
    method, first, second = vars(kind)["update"], UploadListener(), UploadListener()
    references = sys.getrefcount(first), sys.getrefcount(second)

    def update():
        (target := kind()).update(items := ((key, upload(ptr, a)) for key in "k"), more=1)
        assert target == {"k": "uploaded", "more": 1}
        return target, items

    engine.wrap_method(kind, "update", first, False)
    assert update()[0] is first.asked[0][0]
    engine.wrap_method(kind, "update", second, True)
    engine.unwrap_methods(first)
    assert update()[1] is second.asked[0][0]
    kind().update(no_first_argument=1)
    assert vars(kind)["update"] is method
    engine.unwrap_methods(second)
    update()
    assert (len(first.notes), len(second.notes), counts()) == (1, 1, {(UP, STAGED): (1, SIZE)})
    assert (sys.getrefcount(first), sys.getrefcount(second)) == references


def test_other_methods_are_refused():
    for kind, name in (list, "append"), (list, "missing"), (UploadListener, "ask"):
        with pytest.raises(TypeError, match=f"no method {name} that can be wrapped"):
            engine.wrap_method(kind, name, UploadListener(), False)


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
@on_fake_driver(CUDA_VISIBLE_DEVICES="")
def test_pytorchs_methods_can_be_wrapped():
    import torch

    a, ptr = start()

    class Uploading(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args, keywords=None):
            upload(ptr, a)
            seen.append(function)

    seen, listener, x, y = [], UploadListener(), torch.ones(2), torch.zeros(2)
    stock = [torch.Tensor.to, torch.Tensor.cuda, torch.Tensor.cpu, torch.Tensor.copy_]
    for method in stock:
        engine.wrap_method(torch._C.TensorBase, method.__name__, listener, method is stock[-1])
    assert x.to(dtype=torch.int8).tolist() == [1, 1]
    with Uploading():
        x.to("cpu"), x.cuda(), x.cpu(), y.copy_(x)
    assert seen == stock
    assert [source is x for source, _ in listener.asked] == [True] * 4


@on_fake_driver()
def test_counts_can_move_and_take_in_small_copies():
    a, ptr = start()
    upload(ptr, a[:10])
    cu.cuMemcpyDtoH_v2(a, ptr, SIZE)
    assert counts() == {(UP, UNTIMED): (1, 40), (DOWN, STAGED): (1, SIZE)}
    with pytest.raises(ValueError, match="null"):
        engine.count_at(0)
    engine.count_at(ctypes.addressof(elsewhere := Counts()))
    engine.time_small_copies(True)
    upload(ptr, a[:10])
    engine.stop_interposer()
    upload(ptr, a)
    assert counts() == {(UP, SMALL): (1, 40)}
    assert elsewhere[UP][SMALL][2] > 0


def cell(direction, outcome):
    """Calls, bytes, nanoseconds of copying, nanoseconds of waiting, and new bytes."""
    return list(Counts.from_address(engine.counts_address())[direction][outcome])


@on_fake_driver()
def test_a_wait_for_the_streams_work_is_counted_apart():
    start()
    engine.time_small_copies(True)
    a, ptr = random(40 * MiB), cu.new("cuMemAlloc_v2", 40 * MiB)
    stream = cu.new("cuStreamCreate", 1)

    def release():
        cu.start()
        eventually(fake.waiters)
        time.sleep(0.05)
        fake.release(stream)

    for kind, function, *operands in [
        ((DOWN, STAGED), cu.cuMemcpyDtoHAsync_v2, a, ptr, SIZE),
        ((DOWN, SMALL), cu.cuMemcpyDtoHAsync_v2, a, ptr, 40),
        ((UP, STAGED), cu.cuMemcpyHtoDAsync_v2, ptr, a, a.nbytes),  # This is more than a ring.
    ]:
        fake.hold(stream)
        (thread := threading.Thread(target=release)).start()
        function(*operands, stream)
        thread.join()
        assert cell(*kind)[3] >= 0.05e9, kind


@on_fake_driver()
def test_copies_side_by_side_share_their_time():
    a, ptr = start()
    both = threading.Barrier(2, timeout=20)

    def ask(source, copy):
        both.wait(), time.sleep(0.2), both.wait()
        return (True,)

    def work():
        cu.start()
        listener = UploadListener(ask)
        listener.note = lambda copied, answer: seconds.append(copied[3])
        naming(listener, a, upload, ptr, a)

    seconds, began = [], time.perf_counter()
    in_threads(work, work)
    assert 0.2 <= sum(seconds) <= 1.5 * (time.perf_counter() - began)


@on_fake_driver()
def test_a_download_to_new_memory_is_told_from_one_to_used_memory():
    a, ptr = start()
    upload(ptr, a)
    out = np.frombuffer(mmap.mmap(-1, SIZE, access=mmap.ACCESS_COPY), a.dtype)
    for _ in range(3):
        cu.cuMemcpyDtoH_v2(out, ptr, SIZE)
    assert cell(DOWN, STAGED)[4] == SIZE
    assert np.array_equal(out, a)


@on_fake_driver()
def test_a_file_that_is_not_cached_is_uploaded_up_to_its_end():
    start()
    a, ptr = random(70 * MiB + 12), cu.new("cuMemAlloc_v2", 71 * MiB)
    with tempfile.TemporaryFile() as file:
        a.tofile(file)
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        upload(ptr, np.memmap(file, a.dtype, "r")[5:])
    assert holds(ptr, a[5:])
    assert list(counts()) == [(UP, STAGED)]


@on_fake_driver()
def test_original_gives_the_drivers_function():
    def exported():
        return ctypes.cast(ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2, ctypes.c_void_p).value

    before = exported()
    assert engine.original("cuMemAlloc_v2") == 0
    start()
    assert engine.original("cuMemAlloc_v2") == before != exported()
    assert engine.original("cuInit") == 0


@on_fake_driver()
def test_a_forked_child_gets_the_drivers_error():
    a, ptr = start()
    upload(ptr, a)
    if not (child := os.fork()):
        os._exit(naming(UploadListener(), a, cu.result, "cuMemcpyHtoD_v2", ptr, a, SIZE))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3


@on_fake_driver()
def test_the_interpreter_exits_while_daemon_threads_copy():
    a, ptr = start()

    def keep_copying(listener):
        cu.start()
        while True:
            naming(listener, a, upload, ptr, a)

    for listener in (listeners := [UploadListener(), UploadListener()]):
        threading.Thread(target=keep_copying, args=(listener,), daemon=True).start()
    eventually(lambda: all(listener.notes for listener in listeners))


def cuda_driver():
    from memotable.cuda.libcuda import CudaDriver

    return CudaDriver()


def calls_for(function):
    before = fake.calls("cu")
    function()
    return fake.calls("cu") - before


def check_find_pinned(driver):
    a = aligned_bytes(SIZE)
    runs = address(a) + np.array([[0, PAGE], [MiB, SIZE]])
    assert driver.find_pinned(runs) is None
    for offset, found in (PAGE, None), (MiB + 3 * PAGE, address(a) + MiB + 3 * PAGE):
        cu.cuMemHostRegister_v2(a[offset:], PAGE, 0)
        assert driver.find_pinned(runs) == found
        cu.cuMemHostUnregister(a[offset:])
    assert driver.find_pinned(runs) is None
    assert driver.find_pinned(runs[:0]) is None


@needs_bindings
@on_fake_driver()
def test_find_pinned_with_the_list_of_registrations():
    engine.start_interposer(2, True)
    start()
    check_find_pinned(cuda_driver())
    assert fake.calls("cuPointerGetAttributes") < 10


@needs_bindings
@on_fake_driver()
def test_find_pinned_with_no_interposer():
    cu.start()
    check_find_pinned(cuda_driver())


@needs_bindings
@on_fake_driver()
def test_our_own_calls_cause_no_error_and_pass_the_interposer_by():
    early = cuda_driver()
    a, ptr = start()
    errors = fake.errors()
    for driver in early, cuda_driver():
        assert driver.is_alive(driver.describe_context())
        assert driver.pinned_span(address(a)) is driver.pinned_span(ptr) is None
        assert driver.allocation_size(ptr) == SIZE
        driver.copy_to_device(ptr, address(a), SIZE, 0)
        driver.copy_to_host(address(a), ptr, SIZE, 0)
        assert driver.mem_info()[0] == fake.free_memory(0)
        hooked = calls_for(driver.mem_info)  # The wrapper would ask whose idle entries to add.
        engine.stop_interposer()
        assert calls_for(driver.mem_info) == hooked
        engine.start_interposer(2)
    assert (fake.errors(), fake.pageable_copies(), counts()) == (errors, 4, {})


@needs_bindings
@on_fake_driver()
def test_bindings_that_have_copied_already_are_reached():
    from cuda.bindings import driver

    cu.start()
    a, ptr = random(SIZE), cu.new("cuMemAlloc_v2", SIZE)
    driver.cuMemcpyHtoD(ptr, a, SIZE)
    assert engine.start_interposer(2) is None
    driver.cuMemcpyHtoD(ptr, a, SIZE)
    assert counts() == {(UP, STAGED): (1, SIZE)}


@needs_bindings
@on_fake_driver()
def test_explicit_calls_share_the_interposers_rings():
    from fake_arrays import use_bare_arrays

    import memotable

    a, ptr = start()
    use_bare_arrays()
    upload(ptr, a)
    assert np.array_equal(memotable.asarray(a).get(), a)
    assert (engine.pooled_ring_bytes(), fake.pageable_copies()) == (40 * MiB, 0)
