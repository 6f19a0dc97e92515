"""The IPython extension: `%load_ext memotable`, `%unload_ext memotable` and `%%memotable`."""

import ast
import json
import time
from functools import partial
from types import CodeType
from typing import Any

from memotable import hook
from memotable.api import default_table, report_without_fail
from memotable.concurrency.interrupts import Guard, reraise_interrupt
from memotable.diagnostics.report import Report
from memotable.diagnostics.traffic import traffic

_MAGIC = "memotable"
_installation: hook.Installation | None = None


def load_ipython_extension(shell: Any) -> None:
    """This starts no backend, so a later cell can still choose the devices."""
    global _installation
    _installation = hook.install_lazily(default_table)

    def magic(line: str, cell: str) -> None:
        """Run the cell, then show its transfers by line and what it has left on the device."""
        __tracebackhide__ = True
        _profile(shell, line, cell)

    shell.register_magic_function(magic, "cell", _MAGIC)


def unload_ipython_extension(shell: Any) -> None:
    global _installation
    installation, _installation = _installation, None
    shell.magics_manager.magics["cell"].pop(_MAGIC, None)
    hook.uninstall()
    if installation is not None and installation.started:
        installation.table.clear()


def _profile(shell: Any, line: str, cell: str) -> None:
    from IPython.core.error import UsageError

    __tracebackhide__ = True
    if line.strip():
        raise UsageError(f"%%memotable takes no arguments: put {line.strip()!r} on the next line")
    parts = _compile(shell, cell)
    earlier, start = report_without_fail(), time.perf_counter()
    set_profiling = traffic.set_profiling
    try:
        with Guard(partial(set_profiling, True), partial(set_profiling, traffic.profiling)):
            for code in parts:
                exec(code, shell.user_global_ns, shell.user_ns)
    except Exception as error:  # The report matters most when the cell has run out of memory.
        reraise_interrupt(error)
        _show(shell, earlier, time.perf_counter() - start)
        raise
    _show(shell, earlier, time.perf_counter() - start)


def _compile(shell: Any, cell: str) -> list[CodeType]:
    """The cell's code, which shows a last expression as IPython would.

    `shell.run_cell` will not do: it swallows errors, so "Run All" would go on after one.
    """
    __tracebackhide__ = True
    # IPython drops blank lines at the top. With them and the magic's own, line numbers are right.
    skipped = 1 + cell[: len(cell) - len(cell.lstrip())].count("\n")
    source = "\n" * skipped + shell.transform_cell(cell)
    name = shell.compile.cache(source, shell.displayhook.prompt_count, raw_code=source)
    body = shell.transform_ast(shell.compile.ast_parse(source, name)).body
    is_shown = (
        body
        and isinstance(body[-1], ast.Expr)
        and not shell.displayhook.semicolon_at_end_of_expression(source)
    )
    last = [body.pop()] if is_shown else []
    return [
        shell.compile(ast.Module(body, []), name, "exec"),
        shell.compile(ast.Interactive(last), name, "single"),
    ]


def _show(shell: Any, earlier: Report, seconds: float) -> None:
    from IPython.display import display

    from memotable.diagnostics.transfers import describe_gain

    data = report_without_fail().since(earlier).to_dict()
    for row in data["transfers"]:
        row.update({key: _in_cell(shell, row[key]) for key in ("line", "caller") if row[key]})
    if rows := data["transfers"]:
        for line in describe_gain([rows], seconds, "cell"):
            print(f"{line[0].upper()}{line[1:]}.")
    for library, cause in traffic.left_alone.copy().items():
        print(f"Left {library} alone: {cause}")
    display(Report(json.dumps(data)))


def _in_cell(shell: Any, site: str) -> str:
    """A kernel names a cell's code after a temporary file, which users know as "In[3]"."""
    file, _, number = site.rpartition(":")
    label = shell.compile.format_code_name(file)
    return f"{label[1]}:{number}" if label else site
