"""Why an allocation failed: each thing that, had it gone, would have left room for it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from memotable.diagnostics.summary import PARTS, Record, count, holder_rows, without_traceback
from memotable.libraries.memory import ACTIVATIONS, MODEL_ROLES, OLD_GRAPHS, LibraryMemory
from memotable.sizes import GiB, MiB, format_size

STOP_THE_PROCESS = "stop it, or choose another device"
_MAX_CONTEXT_BYTES = 2 * GiB  # A context and its loaded code rarely take more.
_ROUNDING_BYTES = 64 * MiB  # A pool takes up to this much more than it was asked for.
_IN_A_FORWARD_PASS = re.compile(r" in a local of [^ ]*\bforward\(\)")
_NO_POOL: Record = {"live_bytes": 0, "cached_bytes": 0, "split_bytes": 0, "limit_bytes": None}


class Cause(NamedTuple):
    nbytes: int
    text: str
    remedy: str


@dataclass
class Situation:
    """`report` is the data of a `Report`, and `device` is one of its devices."""

    report: Record
    device: Record
    library: LibraryMemory | None
    asked: int
    roles: dict[str, int]
    cycle: str  # This is a cycle that an earlier collection has named, or "".
    was_just_collected: bool

    def __post_init__(self) -> None:
        name = self.library and self.library.name
        self.pool: Record = next(
            (p for p in self.device["pools"] if p["library"] == name), _NO_POOL
        )
        self.other_pools = [pool for pool in self.device["pools"] if pool is not self.pool]
        self.free: int = self.device["free_bytes"] + self.device["split"].get("idle", 0)
        self.limit: int | None = self.pool["limit_bytes"]
        size = self.pool["live_bytes"] + self.pool["cached_bytes"]
        self.available: int = self.free if self.limit is None else min(self.free, self.limit - size)
        self.model_bytes = sum(self.roles.get(role, 0) for role in MODEL_ROLES)
        self.rows = list(holder_rows(self.report, len(self.report["holders"])))

    @property
    def most_in_a_container(self) -> int:
        """A larger one must have the model's own tensors, as a list of its parameters does."""
        nbytes: int = self.pool["live_bytes"] if self.model_bytes else self.device["used_bytes"]
        return nbytes - self.model_bytes

    @property
    def has_room(self) -> bool:
        """Whether the request would succeed by now."""
        return 0 < self.asked <= self.available - _ROUNDING_BYTES

    @property
    def is_at_limit(self) -> bool:
        return self.available < min(self.free, self.asked or self.free)


def find_causes(now: Situation) -> list[Cause]:
    """The likeliest first. A job that is too large is the answer only if nothing outweighs it."""
    missing = now.asked if now.has_room else max(now.asked - now.available, 1)
    growing = max(_growing_holders(now), default=None)
    found = [_garbage(now), growing and growing[0], _fragmentation(now), _freed_since(now)]
    found += () if now.is_at_limit else [*_other_pools(now), _other_processes(now)]
    causes = sorted((c for c in found if c is not None and c.nbytes >= missing), reverse=True)
    job = _job(now, growing[1] if growing else 0)
    return causes if causes and causes[0].nbytes >= job.nbytes else [job, *causes]


def _garbage(now: Situation) -> Cause:
    rows = [row for row, details in now.rows if details["kind"] == "cycle"]
    nbytes = sum(row["nbytes"] for row in rows)
    remedy = f"break the cycle {now.cycle}".rstrip() + ", or call gc.collect() before this step"
    if now.was_just_collected and nbytes < now.asked <= now.available:
        return Cause(now.available, "garbage, which has been collected since the error", remedy)
    largest = f", such as {rows[0]['path'].partition(' in an unreachable')[0]}" if rows else ""
    text = f"garbage. Dead reference cycles hold {format_size(nbytes)}{largest}"
    return Cause(nbytes, text, remedy)


def _growing_holders(now: Situation) -> Iterator[tuple[Cause, int]]:
    """Each with its bytes in autograd graphs. What a forward pass builds up is the batch's."""
    rows = [(row, details) for row, details in now.rows if details["kind"] != "cycle"]
    for row, details in rows:
        graph = details["parts"]["graph"]
        sizes = {row["path"]: (row["nbytes"] - details["parts"]["trapped"], graph)}
        sizes |= {part["path"]: (part["nbytes"], 0) for part in row["parts"]}
        for path, items in details["containers"].items():
            nbytes, its_graph = sizes[path]
            if not _IN_A_FORWARD_PASS.search(path) and nbytes <= now.most_in_a_container:
                contents = f"{count(items, 'item')}, with {format_size(nbytes)}"
                yield _growing(path, nbytes, contents, its_graph), its_graph
    if (graph := now.roles.get(OLD_GRAPHS, 0)) and rows:
        row, _ = max(rows, key=lambda pair: pair[1]["parts"]["graph"])
        yield _growing(row["path"], graph, f"an autograd graph of {format_size(graph)}", graph), 0


def _growing(path: str, nbytes: int, contents: str, graph: int) -> Cause:
    remedy = "keep fewer items in it, or move each to the host first"
    if graph * 2 > nbytes:
        remedy = "if no gradient must flow through it, keep tensor.detach() or tensor.item() there"
    return Cause(nbytes, f"a growing holder. {without_traceback(path)} has {contents}", remedy)


def _fragmentation(now: Situation) -> Cause | None:
    if now.library is None:
        return None
    nbytes = now.pool["split_bytes" if now.library.can_trim else "cached_bytes"]
    text = f"fragmentation. The pool has {format_size(nbytes)} unused, in pieces that are too small"
    return Cause(nbytes, text, now.library.fragmentation_remedy())


def _other_pools(now: Situation) -> Iterator[Cause]:
    for pool in now.other_pools:
        nbytes, title = pool["cached_bytes"] - pool["split_bytes"], PARTS[f"{pool['library']}_pool"]
        text = f"another library's pool. The {title} has {format_size(nbytes)} that it is not using"
        is_reclaimed = pool["remedy"].startswith("reclaim()")
        remedy = "call memotable.reclaim() before this step" if is_reclaimed else pool["remedy"]
        yield Cause(nbytes, text, remedy)


def _other_processes(now: Situation) -> Cause | None:
    for part in now.device["outside"]:
        size, remedy = format_size(part["nbytes"]), STOP_THE_PROCESS
        if part["kind"] == "processes" and part["nbytes"] > now.device["total_bytes"] / 20:
            return Cause(
                part["nbytes"], f"another process. {size} belongs to {part['name']}", remedy
            )
        if part["kind"] == "unknown" and part["nbytes"] > _MAX_CONTEXT_BYTES:
            text = f"probably another process. {size} is in no pool or library of this one"
            return Cause(part["nbytes"] - _MAX_CONTEXT_BYTES, text, remedy)
    return None


def _freed_since(now: Situation) -> Cause | None:
    if not now.has_room or now.was_just_collected:
        return None
    text = "memory that has been freed since the error, by another process or by this one"
    remedy = "run it again with the device to itself. If that fails too, the step is too large"
    return Cause(now.available, text, remedy)


def _job(now: Situation, graphs_in_containers: int) -> Cause:
    """It weighs what the step needed, and an eighth of the model, so no trifle is blamed first."""
    activations = max(now.roles.get(ACTIVATIONS, 0) - graphs_in_containers, 0)
    weight = now.asked + activations + now.model_bytes // 8
    # A lone array outside the failed call, such as a data set, is neither model nor batch.
    lone = [r for r, details in now.rows if r["arrays"] == 1 and details["kind"] != "traceback"]
    rest = now.pool["live_bytes"] - now.model_bytes - sum(row["nbytes"] for row in lone)
    step = now.asked + max(rest, activations)
    if now.model_bytes > step:
        size = format_size(now.model_bytes)
        text = f"the model is too large. Its weights, gradients and optimizer state take {size}"
        remedy = "use a smaller model, or a smaller dtype"
    elif now.model_bytes:
        text = f"the batch is too large. Beside the model, it needs over {format_size(step)}"
        remedy = "use a smaller batch, or shorter inputs"
    else:
        text, remedy = "the job is too large", "work on smaller pieces, or let go of arrays sooner"
    if now.is_at_limit and now.library is not None and now.asked <= now.free:
        remedy += f", or raise {now.library.limit_setting}"
    return Cause(weight, text, remedy)
