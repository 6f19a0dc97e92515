"""The demo's last part: one array's life in a table, and a leak, measured and checked."""

import textwrap
from collections.abc import Callable
from typing import Any

import numpy as np

from memotable.api import MemoTable
from memotable.cuda.context import Backend
from memotable.cuda.framework import DeviceArray
from memotable.diagnostics.transfers import format_seconds
from memotable.host import Array
from memotable.run.commands import measure
from memotable.run.commands.measure import check
from memotable.sizes import MiB, format_size

_LEAK = """\
def train(x):
    history = []
    earlier = table.report()
    for batch in np.array_split(x, 64):
        history.append(table.asarray(batch))
    return table.report().since(earlier)
"""


def show_table(backend: Backend, nbytes: int) -> None:
    with MemoTable(backend=backend, name="demo") as table:
        _warm_up(table, nbytes)
        _show(table, nbytes)
        _find_a_leak(table, nbytes)


def _warm_up(table: MemoTable, nbytes: int) -> None:
    """Threads, staging buffers, pools and kernels are made once in a process, at first use."""
    x = measure.random_array(nbytes)
    kept = table.shared(x), table.asarray(x)
    x[0] = -1
    table.shared(x)
    table.asarray(x[::2])
    del kept
    table.clear()


def _show(table: MemoTable, nbytes: int) -> None:
    backend, x = table.backend, measure.random_array(nbytes)
    print(f"x is n random float32 values, {format_size(x.nbytes)} of ordinary host memory\n")
    print(f"  {'':22}{'':26}{'time':>10}{'sent':>12}")
    if backend.framework.has_allocator:
        stock = measure.best_time(backend, backend.xp.asarray, x)
        _row("cupy.asarray(x)", "for comparison", stock, x.nbytes)

    def step(call: Callable[[Any], DeviceArray], a: Array, remark: str, name: str = "x") -> Any:
        before = table.stats().bytes_uploaded
        result, seconds = measure.timed(backend, call, a)
        _row(f"{call.__name__}({name})", remark, seconds, table.stats().bytes_uploaded - before)
        return result

    first = step(table.shared, x, "first upload")
    sent = table.stats().bytes_uploaded
    step(table.shared, x, "a hit: nothing to do")
    step(table.asarray, x, "a hit: a private copy")
    middle = x.size // 2
    step(table.asarray, x[middle:], "a slice, from the device", "x[n // 2:]")
    step(table.asarray, x[::2], "a gather on the device", "x[::2]")
    check(table.stats().bytes_uploaded == sent, "an unchanged array was uploaded again")
    x[middle] = -1
    print("  x[n // 2] = -1")
    latest = step(table.shared, x, "only the change goes")
    check(measure.to_host(first)[middle] != -1, "an earlier result lost its values")
    rows = table.report(holders=False).to_dict()["entries"]
    entry = next(row for row in rows if row["table"] == table.name)
    how = "the kernel's write watch" if entry["validation"] == "watch" else "comparing digests"
    print(f"\nThe change was found by {how}. The earlier result kept its values.")

    del x, first, latest
    print(f"\ndel x; reclaim()\n  {table.reclaim()}")
    check(len(table) == 0, "an entry outlived its host array")


def _find_a_leak(table: MemoTable, nbytes: int) -> None:
    """A report never blames memotable's own variables, so the leak is in a program of its own."""
    print(f"\nNow a program with a leak:\n\n{textwrap.indent(_LEAK, '  ')}")
    program: dict[str, Any] = {"__name__": "program", "np": np, "table": table}
    exec(_LEAK, program)
    grown = program["train"](measure.random_array(max(nbytes // 4, MiB))).to_dict()["holders"]
    check(bool(grown) and "history" in grown[0]["path"], "the report did not find the leak")
    size, arrays, path = format_size(grown[0]["nbytes"]), grown[0]["arrays"], grown[0]["path"]
    print(f"Its report blames `{path}` for {size} in {arrays} arrays.")
    print(f"\nOnce train() has returned: reclaim()\n  {table.reclaim()}")


def _row(call: str, remark: str, seconds: float, sent: int) -> None:
    print(f"  {call:22}{remark:26}{format_seconds(seconds):>10}{format_size(sent):>12}")
