"""The gallery's rows beside its targets, as text and as plain data."""

from collections.abc import Iterator, Sequence
from typing import Any

from benchmarks.gallery.trials import Side, Trial
from memotable.sizes import format_size

FLOOR = 0.97  # No program should run below this share of its stock speed.
MIN_JUDGED_SECONDS = 1  # An estimate of a saving above this should be within a factor of two.

_ROW = "{:25}{:>7}{:>9}{:>8}{:>8}{:>9}{:>8}{:>8}{:>10}{:>11}{:>11}  {:17}{}"
HEADING = _ROW.format(
    *("program", "rounds", "phase", "hooked", "expert", "process", "hooked"),
    *("saved", "estimate", "peak", "hooked", "results", ""),
).rstrip()


def _times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.3f}x"


def row(trial: Trial) -> str:
    program = trial.program
    if trial.failure is not None:
        return f"{program.name:25}FAILED: {trial.failure.splitlines()[0]}"
    if not trial.measured:
        return f"{program.name:25}skipped: {trial.skipped or 'it has not run'}"
    sides: tuple[Side, Side] = "stock", "hooked"
    notes = {
        f"BELOW {FLOOR}": trial.ratio < FLOOR,
        "cannot gain": program.control,
    }
    return _ROW.format(
        program.name,
        len(trial.of("stock")),
        f"{trial.phase_seconds('stock'):.2f} s",
        _times(trial.phase_ratio()),
        _times(trial.phase_ratio("expert")),
        f"{trial.seconds('stock'):.2f} s",
        _times(trial.ratio),
        f"{trial.seconds_saved:.2f} s",
        f"{trial.estimate:.2f} s",
        *(
            "unknown" if peak is None else format_size(peak)
            for peak in map(trial.peak_bytes, sides)
        ),
        trial.agreement.verdict,
        ", ".join(note for note, applies in notes.items() if applies),
    ).rstrip()


def targets(trials: Sequence[Trial]) -> Iterator[str]:
    """A target that is about every program is not met while one has no measurement."""
    measured = [trial for trial in trials if trial.measured]
    unmeasured = len(trials) - len(measured)
    for target, misses in (
        ("no result changes", [t for t in measured if t.agreement.verdict == "CHANGED"]),
        (f"none runs below {FLOOR} of stock", [t for t in measured if t.ratio < FLOOR]),
        ("the estimates are within a factor of two", list(filter(_is_misjudged, measured))),
    ):
        if misses:
            yield f"{target}: MISSED by {', '.join(trial.program.name for trial in misses)}"
        else:
            yield f"{target}: {f'unknown, with {unmeasured} not measured' if unmeasured else 'met'}"


def _is_misjudged(trial: Trial) -> bool:
    saved, estimate = trial.seconds_saved, trial.estimate
    return max(saved, estimate) > MIN_JUDGED_SECONDS and not saved / 2 <= estimate <= saved * 2


def explanations(trials: Sequence[Trial]) -> Iterator[str]:
    """The error of each program that failed, and the summary of each other one."""
    for trial in trials:
        if trial.failure is not None:
            yield f"{trial.program.name}: {trial.failure}\n"
        elif trial.measured:
            yield f"{trial.program.name}, at {trial.ratio:.3f}x:\n{trial.profile}\n"


def as_data(trial: Trial) -> dict[str, Any]:
    data = {
        "name": trial.program.name,
        "control": trial.program.control,
        "skipped": trial.skipped,
        "failure": trial.failure,
        "runs": [
            {name: value for name, value in vars(run).items() if name != "results"}
            for run in trial.runs
        ],
        "profile": trial.profile,
    }
    if trial.measured:
        data |= {"ratio": trial.ratio, "results": trial.agreement._asdict()}
    return data
