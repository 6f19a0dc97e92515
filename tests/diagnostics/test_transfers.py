"""Sums, differences and the text of the transfers by line."""

import copy

import pytest
from support import MiB

from memotable.diagnostics.traffic import Reason, Row, Traffic
from memotable.diagnostics.transfers import combine, format_transfers, since


def row(line="/app/train.py:7", reason=None, **changes):
    why, remedy = reason.value if reason else (None, None)
    plain = Row(
        line=line,
        caller=None,
        library="torch",
        direction="upload",
        calls=2,
        hits=1,
        nbytes=2 * MiB,
        bytes_spared=MiB,
        seconds=0.25,
        reason=why,
        remedy=remedy,
    )
    return plain | changes


def test_the_rows_of_one_line_add_up_and_others_stay_apart():
    others = [row(direction="download"), row(library="jax"), row(caller="a.py:1"), row("b.py:1")]
    lists = [*others, row()], [row()], []
    given = copy.deepcopy(lists)
    doubled = row(calls=4, hits=2, nbytes=4 * MiB, bytes_spared=2 * MiB, seconds=0.5)
    assert combine(*lists) == [doubled, *others]
    assert lists == given
    assert combine() == []


def test_a_sum_has_the_reason_for_most_of_its_unsaved_bytes():
    first = row(reason=Reason.FIRST, nbytes=101 * MiB, bytes_spared=98 * MiB)
    new = row(reason=Reason.NEW, bytes_spared=0)
    assert combine([row(), new], [first])[0]["reason"] == Reason.FIRST.value[0]
    (total,) = combine([first], [new], [new])
    assert (total["reason"], total["remedy"]) == Reason.NEW.value


def test_since_leaves_what_happened_between_two_readings():
    traffic = Traffic()
    idle, busy = traffic.call_site("cupy", "download"), traffic.call_site("cupy", "upload")
    idle.add(MiB, 1.0, 0, Reason.PINNED)
    busy.add(MiB, 0.5, 0, Reason.FIRST)
    earlier = traffic.rows()
    busy.add(MiB, 0.25, MiB, None)
    traffic.call_site("jax", "upload").add(MiB, 2.0, 0, Reason.NEW)
    later = traffic.rows()
    new, grown = since(later, earlier)
    assert new == later[0]
    assert grown == row(grown["line"], library="cupy", calls=1, nbytes=MiB)
    assert since(later, later) == []


@pytest.mark.parametrize(
    ("calls", "nbytes", "seconds", "remedy"),
    [
        (1, 4, 0.8, "Look elsewhere"),
        (40, 4, 0.035, "Look elsewhere"),
        (10_000, 4, 0.0001, "Join the copies"),
        (1, 7 * MiB, 0.005, "Join the copies"),
        (3, 5 * MiB, 0.1, "Look elsewhere"),
    ],
)
def test_copies_are_not_blamed_for_their_waits(calls, nbytes, seconds, remedy):
    traffic = Traffic()
    line = traffic.call_site("jax", "upload")
    for _ in range(calls):
        line.add(nbytes, seconds, 0, Reason.SMALL)
    [found] = combine(traffic.rows())
    assert (found["reason"], found["remedy"][: len(remedy)]) == ("too small to gain", remedy)


def test_the_text_has_both_lines_the_figures_the_reason_and_the_remedy():
    inner = "/venv/site-packages/accelerate/hooks.py:350"
    rows = [row(inner, Reason.CHANGED, caller="/app/train.py:7"), row(None, seconds=2e-5)]
    assert format_transfers(rows).splitlines() == [
        "Transfers by line, slowest first",
        "      time  calls     size    saved  copy          line",
        "  250.0 ms      2  2.0 MiB  1.0 MiB  torch upload  "
        "app/train.py:7, through accelerate/hooks.py:350",
        "      reason: changed between uploads",
        "      remedy: Make the change on the device.",
        "     20 us      2  2.0 MiB  1.0 MiB  torch upload  other lines",
    ]
    assert format_transfers([]) == "No transfers were recorded."


def test_file_names_cannot_control_the_terminal():
    text = format_transfers([row("a\x1b[2J\n\u202e\udc80.py:1", caller="b\r\x9b.py:2")])
    assert all(line.isprintable() for line in text.split("\n"))
    assert r"b\r\x9b.py:2, through a\x1b[2J\n\u202e\udc80.py:1" in text


def test_many_long_rows_are_wrapped_and_the_rest_summed_up():
    rows = [row(f"/{'x' * 300}.py:{n}", Reason.NEW) for n in range(25)]
    lines = format_transfers(rows).splitlines()
    assert max(map(len, lines)) <= 100
    assert lines[-1] == "  and 5 more lines, 10.0 MiB and 1.25 s in all"
