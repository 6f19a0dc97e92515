"""How to get memory back from a traceback or a notebook's outputs, which `del` does not reach."""

import re
from collections.abc import Sequence

_IN_TRACEBACK = " in the traceback of "
_CHAINED = re.compile(r"(\.__context__|\.__cause__)+")
_OUTPUT = re.compile(
    r"(Out|_{1,3}|_\d+)\b"
    r"|get_ipython\(\)\.(user_ns_hidden|displayhook|last_execution_result|history_manager)"
)
# `%reset out` leaves each output in the shell's record of the names that it has made.
_FORGET_OUTPUTS = (
    "the notebook keeps each cell's output: "
    "run %reset -f out and get_ipython().user_ns_hidden.clear(), then reclaim()"
)


def remedy_for(kind: str, path: str, also_held_by: Sequence[str], in_notebook: bool) -> str | None:
    """The remedy for a row, if letting go of its holders is not all that there is to say."""
    own = None
    if kind == "traceback":
        own = _for_traceback(path, in_notebook)
    elif kind == "notebook" and _OUTPUT.search(path):
        own = _FORGET_OUTPUTS
    steps = [own or ("to free it all, let go of each" if also_held_by else "")]
    for other in also_held_by:
        if _IN_TRACEBACK in other:
            steps.append(_for_traceback(other, in_notebook))
        elif other.startswith("sys.last_"):
            steps.append(_for_traceback(_IN_TRACEBACK + other, in_notebook))
        elif other == "Out":
            steps.append(_FORGET_OUTPUTS)
    return "; ".join(dict.fromkeys(steps)) if own or len(steps) > 1 else None


def _for_traceback(path: str, in_notebook: bool) -> str:
    _, is_variable, exception = _CHAINED.sub("", path).rpartition(_IN_TRACEBACK)
    if not is_variable:
        return "saved exceptions keep their calls' variables: let go of them, then reclaim()"
    if " being handled>" in exception:
        return "the failed call's variables go when the except block ends: reclaim() after it"
    # `traceback.clear_frames` is not enough. It misses chained exceptions, and before Python 3.13
    # also the copy of the variables that printing the traceback in IPython leaves on each frame.
    if in_notebook and exception.startswith(("sys.last_", "get_ipython()")):
        return (
            "the notebook keeps the last failed cell's variables: "
            "run 1/0 in a cell to replace that error, then reclaim()"
        )
    if exception.startswith("sys.last_"):
        return (
            "the last error keeps its call's variables: "
            "run sys.last_exc = sys.last_value = sys.last_traceback = None, then reclaim()"
        )
    return f"a saved exception keeps its call's variables: let go of {exception}, then reclaim()"
