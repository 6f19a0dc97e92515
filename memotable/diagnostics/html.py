"""A report as one HTML page with no script and no external resource.

The markup is in `report.html.jinja`. This module has the arithmetic and wording that only the page
needs, and `summary` has what the text form shares.
"""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jinja2

from memotable.diagnostics import summary, timeline
from memotable.diagnostics.summary import Record
from memotable.diagnostics.transfers import format_seconds
from memotable.sizes import format_size


class _Part(NamedTuple):
    """A part of a device's memory."""

    name: str
    label: str
    nbytes: int


def render_html(data: Mapping[str, Any]) -> str:
    """The HTML form of `Report.to_dict()`: a whole page, which a notebook can also embed."""
    page = _template().render(report=data)
    page = re.sub(r"(?m)^\s+", "", page)  # The indentation is for the template's readers.
    # As ASCII, the page survives being written in any locale's encoding.
    return page.encode("ascii", "xmlcharrefreplace").decode()


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("memotable", "diagnostics"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(
        size=format_size, seconds=format_seconds, number="{:,}".format, time=_time
    )
    environment.globals.update(
        summary=summary,
        timeline=timeline,
        percent=_percent,
        used_parts=_used_parts,
        all_parts=_all_parts,
        varying_keys=_varying_keys,
        place=_place,
        checks=_checks,
    )
    return environment.get_template("report.html.jinja")


def _printable(value: object) -> object:
    """Every `{{ value }}` passes through this before it is escaped. A macro's markup stays whole.

    Escaping alone would let through control characters, lone surrogates and text of any length.
    """
    return value if hasattr(value, "__html__") else summary.printable(value)


def _time(moment: str) -> str:
    return moment.replace("T", " ", 1).replace("+00:00", " UTC")


def _percent(value: float, whole: float) -> float:
    """From 0 to 100, whatever the figures."""
    return 100 * value / max(whole, value) if value > 0 else 0


def _used_parts(device: Record) -> list[_Part]:
    return [_Part(name, label, device["split"][name]) for name, label in summary.PARTS.items()]


def _all_parts(device: Record) -> list[_Part]:
    return [*_used_parts(device), _Part("free", "free", device["free_bytes"])]


def _varying_keys(entries: Sequence[Record]) -> list[str]:
    """Which of the table, the device and the context differ between the entries."""
    keys = ("table", "device", "context")
    return [key for key in keys if len({entry[key] for entry in entries} - {None}) > 1]


def _place(entry: Record, keys: Sequence[str]) -> list[str]:
    """For example ["weights", "device 1"]."""
    known = (key for key in keys if entry[key] is not None)
    return [f"{'' if key == 'table' else key} {entry[key]}".strip(" ") for key in known]


def _checks(entries: Sequence[Record]) -> list[tuple[str, str | None]]:
    """Each way in which the entries are validated, with its reason, once."""
    return list(dict.fromkeys((entry["validation"], entry["reason"]) for entry in entries))
