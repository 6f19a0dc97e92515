"""`Report.since`: what has grown between two reports."""

import pytest
from support import MiB, random

import memotable
from memotable.diagnostics.traffic import Reason, traffic


@pytest.fixture
def table(emulator):
    with memotable.MemoTable(backend=emulator) as table:
        yield table
    traffic.clear()


def test_it_gives_the_change_in_each_device_and_the_new_transfers(table):
    line, x = traffic.call_site("torch", "upload"), random(4 * MiB)
    line.add(MiB, 1 / 512, 0, Reason.NEW)
    earlier = table.report()
    line.add(2 * MiB, 1 / 256, 0, Reason.NEW)
    table.shared(x)
    change = table.report().since(earlier)
    data = change.to_dict()
    (device,), (row,) = data["devices"], data["transfers"]
    assert device["used_bytes"] == device["split"]["idle"] == 4 * MiB
    assert (row["calls"], row["nbytes"], row["seconds"]) == (1, 2 * MiB, 1 / 256)
    for form in str(change), change.to_html():
        assert "+4.0 MiB" in form
        assert "3.9 ms" in form
        assert "x[indices]" in form


def test_it_refuses_what_it_cannot_compare(table):
    report = table.report(holders=False)
    with pytest.raises(TypeError, match="earlier Report"):
        report.since(report.to_dict())
    with pytest.raises(ValueError, match="another since"):
        report.since(report.since(report))
    older = memotable.Report(report.to_json().replace('"created": "2', '"created": "1'))
    with pytest.raises(ValueError, match=r"later\.since\(earlier\)"):
        older.since(report)
