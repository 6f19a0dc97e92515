"""Sums, differences and the text of the transfers by line."""

import copy
import time

import pytest
from support import GiB, MiB

from memotable.diagnostics import savings
from memotable.diagnostics.traffic import Reason, Row, Traffic, traffic
from memotable.diagnostics.transfers import combine, describe_gain, format_transfers, since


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
        seconds_waited=0,
        seconds_starting=0,
        bytes_taken=0,
        seconds_taken=0,
        bytes_new=0,
        reason=why,
        remedy=remedy,
    )
    return plain | {"seconds_copying": changes.get("seconds", 0.25)} | changes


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


@pytest.fixture
def host_speeds(monkeypatch):
    """One thread copies a GiB in 0.1 s, and fills it in 0.4 s, or 0.2 s with huge pages."""
    monkeypatch.setattr(savings, "_seconds_per_byte", lambda: (0.1 / GiB, 0.4 / GiB, 0.2 / GiB))


def taken(nbytes, seconds, **changes):
    return row(nbytes=nbytes, bytes_taken=nbytes, seconds=seconds, seconds_taken=seconds, **changes)


def test_the_gain_has_sizes_times_rates_and_an_estimate_with_the_waits_apart(host_speeds):
    up = taken(10 * GiB, 0.25, seconds_starting=0.5)
    down = taken(2 * GiB, 0.125, direction="download", bytes_new=2 * GiB, seconds_waited=3)
    assert list(describe_gain([[up, down]], 10, "run")) == [
        "copied 10.0 GiB up in 250.0 ms (42.9 GB/s), and 2.0 GiB down in 125.0 ms (17.2 GB/s)",
        "time saved: an estimated 1.62 s; copying took 3.8% of the run's 10.00 s",
        "those calls also waited 3.00 s for kernels and 500.0 ms for CUDA to start",
    ]


@pytest.mark.parametrize(
    ("rows", "saved"),
    [
        ([taken(GiB, 0.05, bytes_new=GiB, library="cupy")], 0.25),
        ([taken(GiB, 0.05), row(nbytes=GiB, seconds=9)], 0.05),
        ([row(nbytes=GiB)], None),
        ([taken(MiB, 0)], None),
    ],
)
def test_only_what_memotable_has_copied_counts_as_saved(host_speeds, rows, saved):
    assert savings.seconds_saved(rows) == pytest.approx(saved)


def test_no_saving_is_claimed_for_a_loss_or_added_up_over_processes(host_speeds):
    assert "saved" not in " ".join(describe_gain([[taken(GiB, 5)]], 10, "run"))
    workers = [[taken(10 * GiB, 0.5)]] * 4
    assert "an estimated 500.0 ms;" in " ".join(describe_gain(workers, 10, "run"))


def test_copies_that_were_only_queued_are_left_out_of_the_rate():
    rows = [taken(GiB // 8, 0.0125), row(nbytes=GiB, reason=Reason.PINNED, seconds=1e-5)]
    assert next(describe_gain([rows], 10, "run")) == "copied 128.0 MiB up in 12.5 ms (10.7 GB/s)"


def test_a_copy_whose_time_all_went_to_starting_cuda_has_no_rate():
    rows = [row(nbytes=12 * MiB, seconds_copying=0, seconds_starting=0.25)]
    assert next(describe_gain([rows], 10, "run")) == "copied 12.0 MiB up"


def test_this_hosts_speeds_can_be_measured():
    assert savings.seconds_saved([taken(GiB, 0, bytes_new=GiB)]) > 0


def test_starting_cuda_is_not_booked_as_copying(fresh_traffic):
    traffic.time_start(lambda: time.sleep(0.01))
    for _ in range(2):
        traffic.call_site("cupy", "upload").add(MiB, 100, 0, None, is_taken=True)
    [found] = traffic.rows()
    assert 0.01 <= found["seconds_starting"] == pytest.approx(200 - found["seconds_taken"])


@pytest.mark.parametrize(("sizes", "is_advised"), [([4] * 9 + [3], True), ([32, 2, 8, 2], False)])
def test_batches_get_advice_and_a_models_weights_do_not(sizes, is_advised):
    record = Traffic()
    for size in sizes:
        record.call_site("torch", "upload").add(size * MiB, 0.1, 0, Reason.NEW)
    text = format_transfers(record.rows())
    assert ["reason" in text, "shuffled batches" in text] == [is_advised] * 2


def test_a_reason_is_given_only_where_something_is_left_to_gain():
    assert "reason" not in format_transfers([row(reason=Reason.FIRST), row(reason=Reason.UNNAMED)])
    changed = [row(reason=Reason.CHANGED)]
    assert ["reason" in format_transfers(changed, seconds) for seconds in (1, 99)] == [True, False]


def test_the_text_has_both_lines_the_figures_the_reason_and_the_remedy():
    inner = "/venv/site-packages/peft/utils/io.py:3"
    rows = [row(inner, Reason.CHANGED, caller="/a/b.py:7"), row(None, Reason.PINNED, seconds=2e-5)]
    assert format_transfers(rows).splitlines() == [
        "Transfers by line, slowest first",
        "      time  calls     size       rate    saved  copy          line",
        "  250.0 ms      2  2.0 MiB  0.01 GB/s  1.0 MiB  torch upload  "
        "a/b.py:7, through peft/utils/io.py:3",
        "      reason: changed between uploads",
        "      remedy: Make the change on the device.",
        "     20 us      2  2.0 MiB  not timed  1.0 MiB  torch upload  other lines",
    ]
    assert format_transfers([]) == "No transfers were recorded."


def test_file_names_cannot_control_the_terminal():
    text = format_transfers([row("a\x1b[2J\n\u202e\udc80.py:1", caller="b\r\x9b.py:2")])
    assert all(line.isprintable() for line in text.split("\n"))
    assert r"b\r\x9b.py:2, through a\x1b[2J\n\u202e\udc80.py:1" in " ".join(text.split())


def test_many_long_rows_are_wrapped_and_the_rest_summed_up():
    rows = [row(f"/{'x' * 300}.py:{n}", Reason.NEW) for n in range(25)]
    lines = format_transfers(rows).splitlines()
    assert max(map(len, lines)) <= 100
    assert lines[-1] == "  and 5 more lines, 10.0 MiB and 1.25 s in all"
