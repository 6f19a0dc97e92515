"""`upload` and `download`, and what their async forms share with them."""

import weakref

import numpy as np
import pytest
from support import MiB, eventually, host, random
from transfer_support import LAYOUTS, SOURCES, break_call, matrix, reclaim

import memotable

ROWS = {"small": 7, "large": 250_001}  # the large one takes several staging buffers


@pytest.fixture(params=["sync", "async"])
def upload(request, backend):
    if request.param == "sync":
        return memotable.upload
    return lambda *args, **options: memotable.upload_async(*args, **options).wait()


@pytest.fixture(params=["sync", "async"])
def download(request, backend):
    if request.param == "sync":
        return memotable.download
    return lambda *args, **options: memotable.download_async(*args, **options).wait()


def on_device(values, layout):
    if layout == "spaced":
        wide = np.zeros((len(values), 2 * values.shape[1]), values.dtype)
        wide[:, ::2] = values
        return memotable.upload(wide)[:, ::2]
    return memotable.upload(LAYOUTS[layout](values))


@pytest.mark.parametrize("size", ROWS)
@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("destination", [None, "C", "F", "spaced"])
def test_upload(upload, size, source, destination):
    values = matrix(ROWS[size])
    a, out = SOURCES[source](values), destination and on_device(0 * values, destination)
    d = upload(a, out)
    a[...] = 0
    assert d is out or (out is None and d.flags.f_contiguous == (source == "F"))
    assert d.dtype == np.int32
    assert np.array_equal(host(d), values)


@pytest.mark.parametrize("size", ROWS)
@pytest.mark.parametrize("source", ["C", "F", "spaced"])
@pytest.mark.parametrize("destination", [None, *LAYOUTS])
def test_download(download, size, source, destination):
    values = matrix(ROWS[size])
    out = destination and LAYOUTS[destination](0 * values)
    result = download(on_device(values, source), out)
    assert result is out or (out is None and result.flags.f_contiguous == (source == "F"))
    assert np.array_equal(result, values)
    if destination == "spaced":
        assert out.base.sum() == values.sum()  # nothing went between the elements


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("destination", [None, *LAYOUTS])
def test_a_download_keeps_the_byte_order_of_a_view_on_the_device(download, step, destination):
    expected = matrix().view(">i4")[:, ::step]
    out = destination and LAYOUTS[destination](np.zeros_like(expected))
    result = download(memotable.upload(matrix()).view(">i4")[:, ::step], out)
    assert result.dtype == ">i4"
    assert np.array_equal(result, expected)


@pytest.mark.parametrize(
    "a",
    [np.float32(3), np.empty((0, 3)), [True, False], np.broadcast_to(np.arange(3.0), (4, 3))],
    ids=["0-d", "empty", "list", "broadcast"],
)
def test_round_trip(upload, download, a):
    result, expected = download(upload(a)), np.asarray(a)
    assert (type(result), result.shape, result.dtype) == (np.ndarray, np.shape(a), expected.dtype)
    assert np.array_equal(result, expected)


def test_a_device_array_is_not_copied_unless_there_is_an_out(upload):
    d, out = memotable.upload(matrix()), on_device(0 * matrix(), "F")
    assert upload(d) is d
    assert memotable.asarray(swapped := d.view(">i4")) is swapped
    assert upload(d, out) is out
    assert np.array_equal(host(out), matrix())


def test_a_wrong_out_is_refused(upload, download):
    a, d = matrix(), memotable.upload(matrix())
    for copy, source, out in [(upload, a, d), (download, d, a)]:
        with pytest.raises(ValueError, match="shape"):
            copy(source, out[1:])
        with pytest.raises(ValueError, match="dtype"):
            copy(source, out.view(np.float32))
        with pytest.raises(TypeError, match="out must be"):
            copy(source, [])
    with pytest.raises(ValueError, match="read-only"):
        download(d, np.broadcast_to(np.int32(0), a.shape))
    with pytest.raises(TypeError, match="on the host"):
        download(d, d)
    with pytest.raises(TypeError, match="device array"):
        download([1])


@pytest.mark.parametrize("validate", ["auto", "digest", "trust"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_table_sees_a_download_into_a_cached_array(download, validate, layout):
    values = matrix(50_000)
    out = LAYOUTS[layout](0 * values)
    with memotable.MemoTable(validate=validate) as one, memotable.MemoTable() as other:
        earlier = one.shared(out)
        other.shared(out.T)
        download(memotable.upload(values[100:]), out[100:])
        values[:100] = 0
        assert np.array_equal(host(one.shared(out)), values)
        assert np.array_equal(host(other.shared(out.T)), values.T)
        assert not host(earlier).any()


@pytest.mark.parametrize("from_device", [False, True])
def test_device_arrays_outlive_an_upload_on_another_stream(emulator, from_device):
    stream, a = emulator.create_stream(), matrix()
    source = memotable.upload(a, backend=emulator) if from_device else a
    out = memotable.upload(0 * a, backend=emulator)
    alive = weakref.ref(out)
    with emulator.hold(stream):
        memotable.upload(source, out, stream=stream)
        del source, out
        reclaim(emulator)
        assert alive() is not None
    eventually(lambda: alive() is None)


def test_a_download_comes_from_the_arrays_own_device(emulator, download):
    with emulator.use_device(1):
        d = memotable.upload(matrix(), backend=emulator)
    assert np.array_equal(download(d), matrix())
    with pytest.raises(ValueError, match="on device 1"):
        memotable.upload(matrix(), d)


@pytest.mark.parametrize("after", [0, 1])
def test_a_failed_upload_leaks_nothing(emulator, monkeypatch, upload, after):
    a = random(9 * MiB)[::2]
    break_call(monkeypatch, emulator, "copy_to_device", after)
    with pytest.raises(memotable.BackendError, match="out of order"):
        upload(a, backend=emulator)
    reclaim(emulator)
    assert emulator.mem_info()[0] == emulator.mem_info()[1]
