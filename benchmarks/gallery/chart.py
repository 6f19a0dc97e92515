"""The README's chart: `python -m benchmarks.gallery.chart gallery.json > docs/jobs.svg`."""

import json
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# These are all the programs that have an expert's rewrite.
JOBS = {
    "torch_checkpoints": "save and load checkpoints",
    "torch_swapping": "swap two models",
    "diffusers_offload": "images, with model offload",
    "accelerate_offload": "text, with layer offload",
    "torch_save_on_cpu": "activations on the host",
    "torchvision_segmentation": "results to NumPy",
    "opt_einsum_power": "NumPy operands to CuPy",
    "jaxopt_regression": "NumPy data to JAX",
}
SIDES = {
    "stock": ("stock", "#8b949e"),
    "hooked": ("memotable run", "#1f7ae0"),
    "expert": ("an expert's rewrite", "#d4a72c"),
}
LEFT, FULL_BAR, BAR, GAP, TOP = 190, 400, 10, 9, 56  # These are in pixels.
TITLE = "Time for each job, as a share of stock's. Shorter is better"


def _bars(runs: list[dict[str, Any]], top: int) -> Iterator[str]:
    seconds = {
        side: statistics.median(run["phase_seconds"] for run in runs if run["side"] == side)
        for side in SIDES
    }
    for index, (side, (_, colour)) in enumerate(SIDES.items()):
        y, width = top + BAR * index, FULL_BAR * seconds[side] / seconds["stock"]
        yield f'<rect x="{LEFT}" y="{y}" width="{width:.1f}" height="{BAR - 1}" fill="{colour}"/>'
        label = f"{seconds[side]:.1f} s"
        yield f'<text x="{LEFT + width + 5:.1f}" y="{y + 8}" font-size="10">{label}</text>'


def draw(programs: list[dict[str, Any]]) -> str:
    runs, step = {program["name"]: program["runs"] for program in programs}, BAR * len(SIDES) + GAP
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="640" viewBox="0 0 640 '
        f'{TOP + step * len(JOBS)}" role="img" font-family="sans-serif" font-size="13" '
        f'fill="#24292f"><title>{TITLE}</title>',
        '<rect width="100%" height="100%" rx="6" fill="#fff"/>',
        f'<text x="12" y="21" font-weight="bold">{TITLE}</text>',
    ]
    for x, (label, colour) in zip((LEFT, LEFT + 70, LEFT + 200), SIDES.values(), strict=True):
        parts.append(f'<rect x="{x}" y="34" width="10" height="10" fill="{colour}"/>')
        parts.append(f'<text x="{x + 14}" y="44">{label}</text>')
    for index, (name, label) in enumerate(JOBS.items()):
        top = TOP + step * index
        parts.append(f'<text x="{LEFT - 8}" y="{top + 19}" text-anchor="end">{label}</text>')
        parts += _bars(runs[name], top)
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    sys.stdout.write(draw(json.loads(Path(sys.argv[1]).read_text())["programs"]))
