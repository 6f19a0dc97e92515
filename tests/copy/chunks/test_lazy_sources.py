"""`map_chunks` reads a lazy array one chunk at a time."""

import threading
import weakref

import numpy as np
import pytest
from support import MiB, random
from transfer_support import matrix

import memotable
from memotable import map_chunks
from memotable.copy.chunks import slots

pytestmark = pytest.mark.usefixtures("backend")


def double(chunk):
    return chunk * 2


class Lazy:
    def __init__(self, values, chunks=None):
        self.shape, self.dtype, self.chunks = values.shape, values.dtype, chunks
        self.values, self.reads, self.threads = values, [], set()
        self.results, self.most_alive = [], 0

    def __array__(self, dtype=None, copy=None):
        pytest.fail("the array was read whole")

    def __getitem__(self, rows):
        result = self.values[rows].copy()
        if result.size:
            self.reads.append((rows.start, rows.stop))
        self.threads.add(threading.current_thread())
        self.results.append(weakref.ref(result))
        self.most_alive = max(self.most_alive, sum(ref() is not None for ref in self.results))
        return result


@pytest.mark.parametrize("dtype", ["i4", ">f8"])
def test_each_row_is_read_once_on_the_callers_thread_and_soon_dropped(dtype):
    lazy = Lazy(matrix().astype(dtype))
    assert np.array_equal(map_chunks(double, lazy, chunk=5), 2 * matrix())
    assert lazy.reads == [(start, min(start + 5, 103)) for start in range(0, 103, 5)]
    assert lazy.threads == {threading.current_thread()}
    assert lazy.most_alive <= 4


@pytest.mark.parametrize(("stored", "rows"), [(None, 25), ((10, 6), 20), ((40, 6), 25)])
def test_a_chunk_that_is_given_as_a_size_holds_whole_stored_chunks(stored, rows):
    lazy = Lazy(matrix(), stored)
    map_chunks(double, lazy, chunk=f"{25 * 24}B")
    assert lazy.reads[0] == (0, rows)


class Reusing(Lazy):
    """It reads each chunk into the same buffer."""

    def __init__(self, values, buffer):
        super().__init__(values)
        self.buffer = buffer

    def __getitem__(self, rows):
        result = self.buffer[: rows.stop - rows.start]
        result[:] = self.values[rows]
        return result


def test_a_read_may_overwrite_the_rows_of_the_one_before():
    values = random(32 * MiB)
    lazy = Reusing(values, np.empty(2 * MiB, values.dtype))
    assert np.array_equal(map_chunks(double, lazy, chunk="8MiB"), 2 * values)


def test_so_it_may_if_they_are_pinned(monkeypatch):
    # The device would read them in its own time, which an idle emulator does not show.
    monkeypatch.setattr(slots, "queue_pinned", lambda *_: pytest.fail("the copy was only queued"))
    lazy = Reusing(matrix(), memotable.empty_pinned((10, 6), np.int32))
    assert np.array_equal(map_chunks(double, lazy, chunk=10), 2 * matrix())


def test_a_failed_read_propagates():
    class Damaged(Lazy):
        def __getitem__(self, rows):
            if rows.start == 30:
                raise OSError("bad block")
            return super().__getitem__(rows)

    with pytest.raises(OSError, match="bad block"):
        map_chunks(double, Damaged(matrix()), chunk=10)


def test_rows_that_do_not_match_the_shape_are_refused():
    lazy = Lazy(matrix())
    lazy.values = lazy.values[:50]
    with pytest.raises(memotable.UnsupportedArrayError, match=r"a\[40:60\] has shape \(10, 6\)"):
        map_chunks(double, lazy, chunk=20)


def test_an_object_that_cannot_be_sliced_is_converted_whole():
    class Convertible:
        shape, dtype = matrix().shape, matrix().dtype

        def __array__(self, dtype=None, copy=None):
            return matrix()

    assert np.array_equal(map_chunks(double, Convertible(), chunk=10), 2 * matrix())


def test_a_wrapper_of_memory_may_be_its_own_out_but_not_overlap_it():
    xarray, a = pytest.importorskip("xarray"), matrix()
    map_chunks(double, xarray.DataArray(a), a, chunk=10)
    assert np.array_equal(a, 2 * matrix())
    with pytest.raises(ValueError, match="overlaps"):
        map_chunks(double, xarray.DataArray(a[:-1]), a[1:], chunk=10)


def test_h5py(tmp_path, monkeypatch):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("a", data=matrix(), chunks=(8, 6), compression="gzip")
        monkeypatch.setattr(h5py.Dataset, "__array__", Lazy.__array__)
        assert np.array_equal(map_chunks(double, dataset, chunk="1KiB"), 2 * matrix())


def test_zarr(tmp_path, monkeypatch):
    zarr = pytest.importorskip("zarr", "3")
    array = zarr.create_array(tmp_path / "a.zarr", data=matrix(), chunks=(8, 6))
    monkeypatch.setattr(zarr.Array, "__array__", Lazy.__array__)
    assert np.array_equal(map_chunks(double, array, chunk="1KiB"), 2 * matrix())
