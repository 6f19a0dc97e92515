"""The lines that follow the traceback of a program that has run out of device memory."""

import time
from collections.abc import Iterator

from memotable._native import loader
from memotable.concurrency.interrupts import ignoring
from memotable.diagnostics import summary
from memotable.diagnostics.outside import describe_gpus, describe_outside
from memotable.diagnostics.summary import Record, printable, without_traceback
from memotable.libraries.catalog import ARRAY_LIBRARIES
from memotable.libraries.memory import MODEL_ROLES, LibraryMemory, of_all_libraries
from memotable.pressure.causes import STOP_THE_PROCESS, Situation, find_causes
from memotable.pressure.failure import Failure
from memotable.pressure.looks import looks
from memotable.remote.answers import report_in_existing_contexts
from memotable.sizes import GiB, MiB, format_size

_ROLES_TIMEOUT_S = 2.0
_JUST_NOW_S = 5.0
_MAX_ROWS = 4  # This many of the failed call's variables are shown, and as many other holders.
_MIN_SHOWN_BYTES = MiB
_CONTEXT_BYTES = GiB  # A device with this much free has room for a new context.


def explain(failure: Failure) -> str | None:
    """None if no device turns out to be short of memory."""
    report = report_in_existing_contexts().to_dict()
    if (device := _failed_device(failure, report["devices"])) is None:
        return _explain_without_context(failure)
    if failure[1:] == (None, None, None) and device["free_bytes"] > device["total_bytes"] / 10:
        return None  # CUDA has the same error for a lack of pinned host memory.
    if failure.library == "memotable" and (failure.nbytes or 0) <= device["free_bytes"]:
        return None  # A limit has refused it, and the error says so.
    library = next((each for each in of_all_libraries() if each.name == failure.library), None)
    relief = looks.reliefs.get(device["device"])
    now = Situation(
        report,
        device,
        library,
        asked=failure.nbytes or 0,
        roles=_roles(library, device["device"], failure.error),
        cycle=looks.totals.cycle.decode(errors="ignore"),
        was_just_collected=relief is not None and time.monotonic() < relief.helped_at + _JUST_NOW_S,
    )
    first, *rest = map(printable, _lines(failure, now))
    return "\n  ".join([f"memotable: {first}", *rest])


def _explain_without_context(failure: Failure) -> str | None:
    """CUDA needs room to start, and may not have found that."""
    devices = describe_gpus()
    if full := [line for free, line in devices if free < _CONTEXT_BYTES]:
        lines = [
            *(f"cause:  another process. {line}" for line in full),
            f"remedy: {STOP_THE_PROCESS}",
        ]
    elif devices and failure.library is None and _has_no_context():
        lines = [
            "cause:  no device is full now. A context also needs some of the card's queues, which "
            "many processes can use up, and address space, which ulimit -v limits",
            *(line for _, line in devices),
        ]
    else:
        return None
    return "\n  ".join(["memotable: out of memory before CUDA could start", *map(printable, lines)])


def _has_no_context() -> bool:
    return not loader.why_unavailable() and not loader.engine().active_devices()


def _failed_device(failure: Failure, devices: list[Record]) -> Record | None:
    """Where the error names none, it is the one on which the library has the most."""

    def rank(device: Record) -> tuple[bool, int, int]:
        own = sum(p["live_bytes"] for p in device["pools"] if p["library"] == failure.library)
        return device["device"] == failure.device, own, -device["free_bytes"]

    if not devices and failure.device is not None and not loader.why_unavailable():
        found: Record | None = loader.engine().call_on_device(
            failure.device, lambda: _bare_device(failure.device or 0)
        )
        return found
    return max(devices, key=rank, default=None)


def _bare_device(device: int) -> Record:
    """What the interposer knows by itself, for a program that uses none of the known libraries."""
    free, total, _ = loader.engine().device_memory(device)
    used = total - free
    sizes = {"total_bytes": total, "free_bytes": free, "used_bytes": used, "split": {"other": used}}
    outside = describe_outside(device, None, used, used, {})
    return {"device": device, **sizes, "pools": [], "outside": outside}


def _roles(library: LibraryMemory | None, device: int, error: BaseException) -> dict[str, int]:
    with ignoring(Exception):  # The rest of the explanation is worth having without them.
        if library is not None:
            return library.roles(device, error, time.monotonic() + _ROLES_TIMEOUT_S)
    return {}


def _lines(failure: Failure, now: Situation) -> Iterator[str]:
    yield _headline(failure, now)
    cause, *others = find_causes(now)
    yield f"cause:  {cause.text}"
    yield f"remedy: {cause.remedy}"
    for other in others[:1]:
        yield f"also:   {other.text}"
    yield f"in use: {', '.join(_device_parts(now.device))}"
    if now.model_bytes:
        rest = now.pool["live_bytes"] - sum(now.roles.values())
        parts = {**now.roles, "other tensors": max(rest, 0)}
        shown = [
            f"{role} {format_size(n)}" for role, n in parts.items() if n or role in MODEL_ROLES
        ]
        yield f"tensors: {', '.join(shown)}"
    yield from _holders(now)


def _headline(failure: Failure, now: Situation) -> str:
    known = ARRAY_LIBRARIES.get(failure.library or "")
    who = str(known.pool_title).split()[0] if known else failure.library or "the program"
    asked = format_size(failure.nbytes) if failure.nbytes else "more"
    room = f"{format_size(now.free)} of {format_size(now.device['total_bytes'])} is free"
    if now.is_at_limit and now.limit is not None:
        room += f", but its pool's limit is {format_size(now.limit)}"
    return f"out of memory on device {now.device['device']}: {who} asked for {asked}. {room}"


def _device_parts(device: Record) -> Iterator[str]:
    cached = {f"{pool['library']}_pool": pool["cached_bytes"] for pool in device["pools"]}
    for part, nbytes in sorted(device["split"].items(), key=lambda item: -item[1]):
        if nbytes >= _MIN_SHOWN_BYTES and not (part == "other" and device["outside"]):
            idle = f" ({format_size(cached[part])} cached)" if cached.get(part) else ""
            yield f"{summary.PARTS[part]} {format_size(nbytes)}{idle}"
    for each in device["outside"][:_MAX_ROWS]:
        if each["nbytes"] >= _MIN_SHOWN_BYTES:
            yield f"{each['name']} {format_size(each['nbytes'])}"


def _holders(now: Situation) -> Iterator[str]:
    rows = [(row, details) for row, details in now.rows if row["nbytes"] >= _MIN_SHOWN_BYTES]
    variables = [pair for pair in rows if pair[1]["kind"] == "traceback"]
    others = [pair for pair in rows if pair[1]["kind"] != "traceback"]
    title = "other holders" if variables else "holders"
    for heading, group in ("the failed call's variables", variables), (title, others):
        if group:
            yield f"{heading}, {format_size(sum(row['nbytes'] for row, _ in group))} in all:"
        for row, details in group[:_MAX_ROWS]:
            yield f"{format_size(row['nbytes']):>11}  {_describe_holder(row, details)}"
    if not now.report["search"]["complete"]:
        yield f"the search {summary.search_line(now.report['search'])}"
    if variables and now.report["search"]["in_notebook"]:
        yield "the notebook keeps those variables: run 1/0 in a cell to replace this error"


def _describe_holder(row: Record, details: Record) -> str:
    path = without_traceback(row["path"])
    place = path[len(path.partition(" in ")[0]) :]  # The row has said which function it is.
    notes = [
        f"{format_size(part['nbytes'])} in {without_traceback(part['path']).removesuffix(place)}"
        for part in summary.notable_parts(row)[:1]
    ]
    if graph := details["parts"]["graph"]:
        notes.append(f"{format_size(graph)} in its autograd graph")
    if (trapped := details["parts"]["trapped"]) > row["nbytes"] / 4:
        notes.append(f"{format_size(trapped)} unused in the blocks that it splits")
    return path + f" ({'; '.join(notes)})" * bool(notes)
