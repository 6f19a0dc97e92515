"""The memory timeline of the HTML report, as inline SVG.

Positions are percentages and the plot is stretched, so the chart fills any width while its text and
markers keep their size.
"""

import math
from collections.abc import Iterator, Sequence

from memotable.diagnostics.summary import Record, count, duration
from memotable.sizes import format_size

_HEIGHT_PX = 120
_VIEWBOX_WIDTH = 1000
_MIN_MARKER_GAP_PERCENT = 1.0  # Closer events share a marker.
_TICK_STEPS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21_600, 43_200)
_MARKERS = {
    "evict": ("eviction", '<path d="M-4-4h8L0 3z"/>'),
    "reclaim": ("reclaim", '<path d="M0-5l4.5 4.5L0 4l-4.5-4.5z"/>'),
}


def render_timeline(events: Sequence[Record], usage: Sequence[Record]) -> str:
    """One device's entries and all its used memory, oldest first, as a chart that ends now.

    Each change in the entries is known, so they are drawn in steps. The device's use is only read
    now and then, so its readings are joined by straight lines.
    """
    span_s = max(0.002, *(-each[0]["seconds"] for each in (events, usage) if each)) * 1.02
    peak = max([event["nbytes"] for event in events] + [each["used_bytes"] for each in usage])
    step = _size_step(peak)
    top = step * max(math.ceil(peak / step), 1)

    def x_percent(record: Record) -> float:
        return float(100 * min(max(1 + record["seconds"] / span_s, 0), 1))

    def curve(name: str, records: Sequence[Record], key: str, move: str) -> str:
        points = [
            (x_percent(r) * _VIEWBOX_WIDTH / 100, _HEIGHT_PX * (1 - r[key] / top)) for r in records
        ]
        line = "M{:.1f} {:.1f}".format(*points[0])
        line += "".join(move.format(*point) for point in points) + f"H{_VIEWBOX_WIDTH}"
        area = f"{line}V{_HEIGHT_PX}H{points[0][0]:.1f}z"
        return (
            f'<g class="mt-{name}"><path class="mt-area" d="{area}"/>'
            f'<path class="mt-line" d="{line}"/></g>'
        )

    curves = curve("device", usage, "used_bytes", "L{:.1f} {:.1f}") if usage else ""
    curves += curve("entries", events, "nbytes", "H{:.1f}V{:.1f}") if events else ""
    label = f"Device memory over the last {duration(span_s)}, peaking at {format_size(peak)}"
    return (
        f'<div class="mt-chart"><svg width="100%" height="{_HEIGHT_PX}" role="img" '
        f'aria-label="{label}">{"".join(_axes(span_s, top, step))}'
        f'<svg viewBox="0 0 {_VIEWBOX_WIDTH} {_HEIGHT_PX}" preserveAspectRatio="none">'
        f"{curves}</svg>{''.join(_markers(events, list(map(x_percent, events))))}</svg></div>"
    )


def render_key(events: Sequence[Record]) -> str:
    """What the curves and the markers mean, and how many markers there are."""
    curves = '<span><i class="mt-other"></i> whole device</span>'
    curves += '<span><i class="mt-in_use"></i> entries</span>' * bool(events)
    return curves + "".join(
        f'<span><svg class="mt-{kind}" width="10" height="10" viewBox="-5 -5.5 10 10">{shape}</svg>'
        f" {count(number, noun)}</span>"
        for kind, (noun, shape) in _MARKERS.items()
        if (number := sum(event["event"] == kind for event in events))
    )


def _size_step(peak: int) -> int:
    """A power of two that gives at most four grid lines."""
    return 1 << max((peak - 1).bit_length() - 2, 0)


def _time_step(span_s: float) -> float:
    fractions = (digit * 10.0**power for power in (-3, -2, -1) for digit in (1, 2, 5))
    days = 86_400 * math.ceil(span_s / 6 / 86_400)
    return next((step for step in (*fractions, *_TICK_STEPS_S) if span_s / step <= 6), days)


def _axes(span_s: float, top: int, step: int) -> Iterator[str]:
    for nbytes in range(0, top + 1, step):
        y = _HEIGHT_PX * (1 - nbytes / top)
        yield f'<line class="mt-grid" x2="100%" y1="{y:.1f}" y2="{y:.1f}"/>'
        label = format_size(nbytes).replace(".0 ", " ") if nbytes else "0"
        yield f'<text x="-8" y="{y + 4:.1f}" text-anchor="end">{label}</text>'
    every = _time_step(span_s)
    scale, unit = next(
        pair for pair in ((3600, "h"), (60, "min"), (1, "s"), (1e-3, "ms")) if every >= pair[0]
    )
    for tick in range(int(span_s / every) + 1):
        x = 100 * (1 - tick * every / span_s)
        label = f"&minus;{tick * every / scale:.0f} {unit}" if tick else "now"
        anchor = "middle" if tick else "end"
        yield f'<text x="{x:.2f}%" y="{_HEIGHT_PX + 17}" text-anchor="{anchor}">{label}</text>'


def _markers(events: Sequence[Record], x_percent: Sequence[float]) -> Iterator[str]:
    for kind, (noun, shape) in _MARKERS.items():
        groups: list[tuple[float, list[Record]]] = []
        for event, x in zip(events, x_percent, strict=True):
            if event["event"] == kind:
                if not groups or x - groups[-1][0] > _MIN_MARKER_GAP_PERCENT:
                    groups.append((x, []))
                groups[-1][1].append(event)
        for x, group in groups:
            last = group[-1]
            yield (
                f'<svg class="mt-{kind}" x="{x:.2f}%" y="-9"><title>{count(len(group), noun)}, '
                f"{duration(abs(last['seconds']))} ago; {format_size(last['nbytes'])} left</title>"
                f'<line y1="4" y2="{_HEIGHT_PX + 9}"/>{shape}</svg>'
            )
