"""The report's figures for devices and the process, against the driver's."""

import json

import pytest
from support import KiB, MiB, host, random, run_python

import memotable
from memotable.libraries.memory import PoolUsage
from memotable.resources import CachingResource, DriverResource
from memotable.testing import EmulatedBackend


def devices(table):
    return table.report(holders=False).to_dict()["devices"]


def nonzero(device):
    assert sum(device["split"].values()) == device["used_bytes"]
    return {part: nbytes for part, nbytes in device["split"].items() if nbytes}


def test_every_byte_is_in_exactly_one_part(emulator):
    resource = CachingResource(DriverResource(emulator))
    table, stream = memotable.MemoTable(resource=resource), emulator.create_stream()
    used, idle, gone, queued, pooled = (random(n * MiB) for n in (2, 4, 6, 8, 10))
    arrays = [table.shared(used), table.shared(gone)]
    table.shared(idle), table.shared(queued), table.shared(pooled)
    emulator.driver.malloc(12 * MiB)
    with emulator.hold(stream):
        table.shared(queued, stream=stream)
        emulator.launch(stream, lambda: None)
        del gone, queued, pooled
        (device,) = devices(table)
    parts = ("in_use", "idle", "detached", "pending", "pools", "other")
    assert nonzero(device) == {part: 2 * (n + 1) * MiB for n, part in enumerate(parts)}
    assert device["memotable_bytes"] == 30 * MiB
    assert (device["free_bytes"], device["total_bytes"]) == emulator.mem_info()
    assert (host(arrays[0]) == used).all()


def test_a_device_is_described_whole_whichever_table_is_asked(emulator):
    mine, theirs = (memotable.MemoTable(backend=emulator) for _ in range(2))
    x = random(2 * MiB)
    theirs.shared(x)
    assert nonzero(devices(mine)[0]) == {"idle": 2 * MiB}
    assert mine.report().to_dict()["entries"] == []


def test_an_inserted_array_of_ours_is_counted_once(emulator):
    table, x = memotable.MemoTable(backend=emulator), random(2 * MiB)
    table.insert(x, memotable.upload(x, backend=emulator))
    (device,) = devices(table)
    assert device["memotable_bytes"] == device["used_bytes"] == 2 * MiB


def test_blocks_in_another_librarys_pool_are_counted_once(emulator, monkeypatch):
    class Borrowed(DriverResource):
        in_library_pool = True
        idle_bytes = 4 * MiB

    table, x = memotable.MemoTable(resource=Borrowed(emulator)), random(2 * MiB)
    table.shared(x)
    emulator.driver.malloc(12 * MiB)
    pools = {"cupy": PoolUsage(2 * MiB, 4 * MiB), "torch": PoolUsage(8 * MiB, 0)}
    monkeypatch.setattr(emulator.framework, "foreign_pools", lambda device: pools)
    parts = {"idle": 2 * MiB, "cupy_pool": 4 * MiB, "torch_pool": 8 * MiB}
    assert nonzero(devices(table)[0]) == parts


def test_devices_and_contexts_are_kept_apart_and_dead_ones_go(emulator):
    table, x, y = memotable.MemoTable(backend=emulator), random(2 * MiB), random(4 * MiB)
    table.shared(x)
    own, far = emulator.create_context(), emulator.create_context(1)
    for context in own, far:
        with emulator.use_context(context):
            table.shared(y)

    def idle():
        return [[(c["primary"], c["idle"] // MiB) for c in d["contexts"]] for d in devices(table)]

    assert idle() == [[(True, 2), (False, 4)], [(False, 4)]]
    assert [nonzero(d) for d in devices(table)] == [{"idle": 6 * MiB}, {"idle": 4 * MiB}]
    emulator.destroy_context(own)
    emulator.destroy_context(far)
    assert idle() == [[(True, 2)]]


def test_a_full_device_that_we_have_never_used_is_described(monkeypatch):
    emulator = EmulatedBackend(memory="4MiB")
    emulator.driver.context_id()
    emulator.driver.malloc(4 * MiB)
    monkeypatch.setattr(
        emulator.driver, "describe_context", lambda: emulator.driver.malloc(1)
    )  # as CUDA's does
    assert nonzero(devices(memotable.MemoTable(backend=emulator))[0]) == {"other": 4 * MiB}


def test_a_report_does_not_break_a_capture(emulator):
    table = memotable.MemoTable(resource=DriverResource(emulator))
    kept, dropped = random(KiB), random(KiB)
    table.shared(kept), table.shared(dropped)
    with emulator.capture(emulator.create_stream()):
        del dropped
        assert table.report().to_dict()["totals"]["entries"] == 1


def test_history_marks_evictions_and_reclaims(emulator):
    table, arrays = memotable.MemoTable(backend=emulator, limit=KiB), [random(KiB), random(KiB)]
    for a in arrays:
        table.shared(a)
    table.reclaim()
    history = table.report(holders=False).to_dict()["history"]
    events = [("insert", KiB), ("evict", 0), ("insert", KiB), ("reclaim", KiB)]
    assert [(event["event"], event["nbytes"]) for event in history] == events
    seconds = [event["seconds"] for event in history]
    assert [*seconds, 0] == sorted([*seconds, 0])


@pytest.mark.native
def test_pinned_and_staging_bytes_are_counted(emulator, no_watch):
    table, x = memotable.MemoTable(backend=emulator), random(16 * MiB)
    table.shared(x)
    with memotable.pinned(x, backend=emulator):
        data = table.report(holders=False).to_dict()
    process = data["process"]
    assert process["rss_bytes"] > process["pinned_bytes"] == x.nbytes
    assert 0 < process["staging_bytes"] <= 256 * MiB
    assert data["watch"] == {"available": False, "cause": "turned off for this test"}
    assert table.report(holders=False).to_dict()["process"]["pinned_bytes"] == 0


@pytest.mark.cuda
@pytest.mark.whole_device
def test_our_bytes_match_the_change_in_cumemgetinfo(table, controls):
    arrays = [random(n * MiB) for n in (96, 160)]
    table.shared(arrays[0])  # staging, the pool and lazily loaded code come first
    memotable.reclaim(evict=True)
    before, free = devices(table)[0], controls.mem_info()[0]
    kept = table.shared(arrays[0])
    table.shared(arrays[1])
    after, taken = devices(table)[0], free - controls.mem_info()[0]
    change = {part: after["split"][part] - before["split"][part] for part in after["split"]}
    assert (change["in_use"], change["idle"]) == (kept.nbytes, arrays[1].nbytes)
    assert abs(after["memotable_bytes"] - before["memotable_bytes"] - taken) <= 32 * MiB
    assert sum(after["split"].values()) == after["used_bytes"]


@pytest.mark.cuda
def test_an_inserted_cupy_array_moves_out_of_cupys_pool(table):
    x = random(8 * MiB)
    d = table.xp.asarray(x)
    before = devices(table)[0]["split"]
    table.insert(x, d)
    after = devices(table)[0]["split"]
    assert after["idle"] - before["idle"] == before["cupy_pool"] - after["cupy_pool"] == x.nbytes


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("library", "make"),
    [("cupy", "cupy.empty(1 << 24, 'float32')"), ("torch", "torch.empty(1 << 24, device='cuda')")],
)
def test_an_array_that_never_passed_through_us_has_its_holder_named(library, make):
    pytest.importorskip(library)
    result = run_python(f"""
        import {library}
        history = [{make}]
        import memotable
        print(memotable.report().to_json())
    """)
    assert result.returncode == 0, result.stderr
    data = json.loads(result.stdout)
    stray = data["strays"][0]
    assert (stray["library"], stray["nbytes"], stray["dtype"]) == (library, 64 * MiB, "float32")
    assert stray["holders"] == [{"of": "device", "kind": "global", "path": "__main__.history[0]"}]
    assert data["devices"][0]["split"][f"{library}_pool"] >= 64 * MiB


def test_the_whole_devices_use_is_read_by_allocations_reclaims_and_reports(emulator):
    table = memotable.MemoTable(backend=emulator, limit=MiB)
    table.shared(random(KiB))
    table.reclaim()
    assert table.report(holders=False).to_dict()["usage"][0]["used_bytes"] == 0
    emulator.driver.malloc(8 * MiB)
    table.reclaim()
    emulator.driver.malloc(4 * MiB)
    usage = table.report(holders=False).to_dict()["usage"]
    levels = [each["used_bytes"] // (4 * MiB) for each in usage]
    assert list(dict.fromkeys(levels)) == [0, 2, 3]
