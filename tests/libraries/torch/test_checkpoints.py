"""`torch.load` and safetensors under the hook, against stock.

Without a GPU, "cuda" is played by a copy on the host, which notes where its source lay.
"""

import io
import operator
import os
import pickle
import zipfile
from pathlib import Path

import psutil
import pytest
from support import MiB, why_no_cuda

from memotable.diagnostics.traffic import traffic
from memotable.libraries.safetensors import files

torch = pytest.importorskip("torch")
GPU = not why_no_cuda() and torch.cuda.is_available()
if not why_no_cuda() and not GPU:
    pytest.skip("this PyTorch cannot use the GPU", allow_module_level=True)
pytestmark = pytest.mark.native


def mappings_of(path):
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = [line.split()[0].split("-") for line in lines if line.endswith(str(path))]
    return [range(int(start, 16), int(stop, 16)) for start, stop in spans]


def is_let_go(path):
    return not mappings_of(path) and str(path) not in [
        f.path for f in psutil.Process().open_files()
    ]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


@pytest.fixture
def sources(monkeypatch, path):
    """For each storage that `torch.load` uploads, whether it lay in a mapping of `path`."""
    seen = []

    def upload(storage, location):
        if location.startswith("cuda"):
            seen.append(any(storage.data_ptr() in span for span in mappings_of(path)))
            return None if GPU else storage.clone()

    registry = [(0, lambda storage: None, upload), *torch.serialization._package_registry]
    monkeypatch.setattr(torch.serialization, "_package_registry", registry)
    return seen


@pytest.fixture
def hooked(hooking, monkeypatch):
    if not GPU:
        monkeypatch.setattr("memotable.libraries.torch.hook.require_cuda", id)
    return hooking


def weights():
    generator = torch.Generator().manual_seed(0)
    large = torch.rand(600, 1000, generator=generator)
    return {
        "small": torch.arange(3, dtype=torch.int8),
        "large": large,
        "half": large.bfloat16(),
        "scalar": torch.tensor(2.5),
        "empty": torch.empty(0, 4),
    }


def describe(tensors):
    facts = operator.attrgetter("device", "dtype", "shape", "requires_grad")
    return {
        name: (
            *facts(t),
            t.stride(),
            t.storage_offset(),
            t.untyped_storage().nbytes(),
            t.double().cpu().numpy().tobytes(),
        )
        for name, t in tensors.items()
    }


def outcome(load):
    try:
        return describe(load())
    except Exception as error:
        return type(error), str(error)


@pytest.mark.parametrize("place", ["cuda", torch.device("cuda", 0), {"cpu": "cuda:0"}])
@pytest.mark.parametrize("weights_only", [True, False])
def test_large_storages_are_uploaded_from_the_file(hooked, sources, path, place, weights_only):
    saved = weights()
    torch.save(saved | {"view": saved["large"][5:].t()}, path)
    expected = describe(torch.load(path, place, weights_only=weights_only))
    assert not any(sources)
    with hooked("torch"):
        loaded = torch.load(path, place, weights_only=weights_only)
        assert is_let_go(path)
    assert sum(sources) == 2
    assert describe(loaded) == expected
    assert loaded["view"].untyped_storage() is loaded["large"].untyped_storage()


@pytest.mark.parametrize("place", [None, "cpu", {"cuda:0": "cpu"}, lambda storage, _: storage])
def test_what_stays_on_the_host_does_not_depend_on_the_file(hooked, path, place):
    torch.save(weights(), path)
    with hooked("torch"):
        loaded = torch.load(path, place)
        assert is_let_go(path)
    path.write_bytes(b"")
    assert describe(loaded) == describe(weights())
    resizable = loaded["large"].untyped_storage().resizable()
    torch.save(weights(), path)
    assert resizable == torch.load(path, place)["large"].untyped_storage().resizable()


def rewritten(data, compression=zipfile.ZIP_STORED, change=lambda name, body: body):
    with zipfile.ZipFile(io.BytesIO(data)) as old, io.BytesIO() as buffer:
        with zipfile.ZipFile(buffer, "w", compression) as new:
            for name in old.namelist():
                new.writestr(name, change(name, old.read(name)))
        return buffer.getvalue()


def with_bad_header(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        at = max(archive.infolist(), key=lambda record: record.file_size).header_offset
    return data[:at] + b"XX" + data[at + 2 :]


DAMAGE = {
    "cut short": lambda data: data[: 2 * MiB],
    "a hole": lambda data: data[:MiB] + data[2 * MiB :],
    "a flipped byte": lambda data: data[:MiB] + bytes([data[MiB] ^ 1]) + data[MiB + 1 :],
    "a bad header": with_bad_header,
    "compressed": lambda data: rewritten(data, zipfile.ZIP_DEFLATED),
    "unaligned": rewritten,
    "a short record": lambda data: rewritten(data, change=lambda _, body: body[: 2 * MiB]),
    "big-endian": lambda data: rewritten(data, change=lambda _, b: b"big" if b == b"little" else b),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_an_odd_or_damaged_checkpoint_gives_what_stock_gives(hooked, sources, path, damage):
    torch.save({"large": torch.arange(600_000, dtype=torch.int32)}, path)
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    expected = outcome(lambda: torch.load(path, "cuda"))
    with hooked("torch"):
        assert outcome(lambda: torch.load(path, "cuda")) == expected
        assert is_let_go(path)


def test_weights_only_still_refuses_code(hooked, sources, path):
    torch.save([weights(), Path("x")], path)
    with hooked("torch"), pytest.raises(pickle.UnpicklingError, match="Weights only load failed"):
        torch.load(path, "cuda")
    assert is_let_go(path)


def test_a_file_that_the_caller_has_opened_is_not_mapped(hooked, sources, path):
    """That would close a second descriptor, and so drop the caller's locks on the file."""
    torch.save(weights(), path)
    with hooked("torch"), path.open("rb") as file:
        loaded = torch.load(file, "cuda")
    assert describe({name: t.cpu() for name, t in loaded.items()}) == describe(weights())
    assert not any(sources)


@pytest.mark.parametrize("place", [None, "cuda"])
def test_a_program_that_restores_storages_itself_gets_no_mapping(hooked, monkeypatch, path, place):
    torch.save(weights(), path)
    with hooked("torch"):
        monkeypatch.setattr(torch.serialization, "default_restore_location", lambda s, _: s)
        loaded = torch.load(path, place)
        assert is_let_go(path)
    assert describe(loaded) == describe(weights())


def test_nobody_can_truncate_the_file_while_a_storage_is_mapped(hooked, monkeypatch, path):
    def try_to_truncate(storage, location):
        if mappings_of(path):
            with pytest.raises(BlockingIOError):
                os.open(path, os.O_WRONLY | os.O_TRUNC | os.O_NONBLOCK)
            refused.append(storage.nbytes())
        return storage.clone()

    refused = []
    torch.save(weights(), path)
    monkeypatch.setattr(torch.serialization, "default_restore_location", try_to_truncate)
    with hooked("torch"):
        assert describe(torch.load(path, "cuda")) == describe(weights())
    assert refused == [2_400_000, 1_200_000]
    os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK))


def test_a_file_that_is_open_for_writing_is_read_as_usual(hooked, sources, path):
    torch.save(weights(), path)
    with hooked("torch"), path.open("ab"):
        assert len(torch.load(path, "cuda")) == len(weights())
    assert not any(sources)


@pytest.mark.cuda
def test_saving_and_loading_are_counted_for_their_lines_and_keep_nothing(hooked, path):
    tensor = torch.rand(16 * MiB, device="cuda")
    with hooked("torch") as table:
        torch.save(tensor, path)
        for _ in range(3):
            assert torch.equal(torch.load(path), tensor)
        assert table.stats().peak_bytes == 0
    rows = {row["direction"]: row for row in traffic.rows()}
    assert [rows[way]["bytes_taken"] // tensor.nbytes for way in ("download", "upload")] == [1, 3]
    assert all(row["line"].startswith(__file__) for row in rows.values())


@pytest.fixture
def safetensors(path):
    module = pytest.importorskip("safetensors")
    pytest.importorskip("safetensors.torch").save_file(weights(), path)
    return module


def test_safetensors_on_the_host_is_left_as_it_is(hooked, safetensors, path):
    stock = dict(vars(safetensors.safe_open))
    with hooked("safetensors"):
        assert describe(safetensors.torch.load_file(path)) == describe(weights())
        with safetensors.safe_open(filename=path, framework="np") as file:
            assert file.get_tensor(name="small").tolist() == [0, 1, 2]
    assert dict(vars(safetensors.safe_open)) == stock
    assert safetensors.safe_open(path, "pt").keys() == sorted(weights())


@pytest.mark.parametrize("damage", ["cut short", "a hole", "a flipped byte"])
def test_a_damaged_safetensors_file_gives_what_stock_gives(hooked, safetensors, path, damage):
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    expected = outcome(lambda: safetensors.torch.load_file(path, "cuda"))
    with hooked("safetensors"):
        assert outcome(lambda: safetensors.torch.load_file(path, "cuda")) == expected
    assert is_let_go(path)


def test_a_missing_tensor_and_a_closed_file_give_safetensors_errors(hooked, safetensors, path):
    with hooked("safetensors"):
        missing = pytest.raises(safetensors.SafetensorError, match="does not contain tensor other")
        with safetensors.safe_open(path, "pt", "cuda") as file, missing:
            file.get_tensor("other")
        del missing
        with pytest.raises(safetensors.SafetensorError, match="File is closed"):
            file.get_tensors()
        assert is_let_go(path)


def test_mapped_tensors_are_the_librarys_until_the_file_is_replaced(safetensors, path):
    kinds = [getattr(torch, name) for name in files._DTYPES.values()]
    more = {str(kind): torch.ones(3, 1, dtype=kind) for kind in kinds}
    safetensors.torch.save_file(weights() | more, path)
    expected, file = safetensors.torch.load_file(path), files.File.at(str(path))
    for name, tensor in file.map_tensors(torch, list(expected)):
        assert (tensor.dtype, tensor.shape) == (expected[name].dtype, expected[name].shape)
        assert bytes(tensor.untyped_storage()[:64]) == bytes(expected[name].untyped_storage()[:64])
    safetensors.torch.save_file(weights(), other := path.with_name("other"))
    other.replace(path)
    with pytest.raises(OSError, match="has changed"):
        next(file.map_tensors(torch, ["large"]))


@pytest.mark.cuda
@pytest.mark.parametrize("device", ["cuda", "cuda:0", 0])
def test_safetensors_uploads_from_the_file(hooked, safetensors, path, device):
    expected = describe(safetensors.torch.load_file(path, device))
    with hooked("torch") as table, hooked("safetensors"):
        for _ in range(3):
            loaded = safetensors.torch.load_file(path, device)
        assert is_let_go(path)
        assert table.stats().peak_bytes == 0
        with safetensors.safe_open(path, "pt", device) as file:
            assert describe({name: file.get_tensor(name) for name in expected}) == expected
    assert list(describe(loaded).items()) == list(expected.items())
    assert sum(row["bytes_taken"] for row in traffic.rows()) >= 4 * 3_600_000
