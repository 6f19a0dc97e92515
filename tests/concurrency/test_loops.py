"""From Python 3.13, a signal at a conditional jump to the top of a loop skips the `with` and
`finally` clauses of the function that it is in. So such loops must be in functions of their own.
"""

import ast

from support import ROOT

COMPREHENSIONS = ast.ListComp, ast.SetComp, ast.DictComp  # These run in their function's frame.
SCOPES = ast.FunctionDef, ast.Lambda, ast.GeneratorExp


def may_end_in_a_failed_test(body):
    last = body[-1]
    return isinstance(last, ast.If) and (
        not last.orelse
        or may_end_in_a_failed_test(last.body)
        or may_end_in_a_failed_test(last.orelse)
    )


def jumps_back_on_a_test(node):
    if isinstance(node, COMPREHENSIONS):
        return any(generator.ifs for generator in node.generators)
    if isinstance(node, ast.Call) and getattr(node.func, "id", None) in ("any", "all"):
        return isinstance(node.args[0], ast.GeneratorExp)  # Python 3.14 makes a loop of this.
    if isinstance(node, ast.While) and not isinstance(node.test, ast.Constant):
        return True
    return isinstance(node, ast.For | ast.While) and may_end_in_a_failed_test(node.body)


def unsafe_loops(node, guarded=False):
    if guarded and jumps_back_on_a_test(node):
        yield node.lineno
    guarded = not isinstance(node, SCOPES) and guarded
    guards = isinstance(node, ast.With | ast.Try)
    for child in ast.iter_child_nodes(node):
        inside = guards and child not in getattr(node, "finalbody", ())
        yield from unsafe_loops(child, guarded or inside)


def test_unsafe_loops_are_found():
    source = "with a:\n for b in c:\n  if b: d\n for b in c: d\n [b for b in c if b]\nwhile a: b"
    assert list(unsafe_loops(ast.parse(source))) == [2, 5]


def test_no_clean_up_can_be_skipped_by_a_signal_in_a_loop():
    found = [
        f"{path.relative_to(ROOT)}:{line}"
        for path in (ROOT / "memotable").rglob("*.py")
        if "_native" not in path.relative_to(ROOT).parts  # It holds nothing lasting.
        for line in unsafe_loops(ast.parse(path.read_text(encoding="utf-8")))
    ]
    assert found == []
