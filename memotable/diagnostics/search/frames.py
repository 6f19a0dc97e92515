"""Reading a frame's variables without changing the frame.

Before Python 3.13, `frame.f_locals` copies the variables into a dict that stays on the frame. That
keeps a variable alive after its `del`, and undoes a debugger's pending assignments. Emptying the
dict afterwards is worse: under a trace function it unbinds the variables. So on 3.11 and 3.12,
whose layouts are final, the variables are read from the interpreter's own record of the frame.
"""

import ctypes
import sys
from contextlib import suppress
from inspect import CO_OPTIMIZED
from types import CellType, FrameType
from typing import Any

from memotable.libraries.peek import is_a, truncate

_WORD = ctypes.sizeof(ctypes.c_void_p)


def function_name(frame: FrameType) -> str:
    """For example "train()" or "Model.fit()"."""
    code = frame.f_code
    name = truncate(code.co_qualname, 1000).rpartition("<locals>.")[2]
    return truncate(name) + ("()" if code.co_flags & CO_OPTIMIZED else "")


if sys.version_info >= (3, 13):

    def variables(frame: FrameType) -> list[tuple[str, object]]:
        """The function's bound variables, with cells replaced by their contents."""
        proxy = frame.f_locals
        if type(proxy) is not type(sys._getframe().f_locals):
            return []
        return [(truncate(name), value) for name, value in proxy.items() if type(name) is str]

    def namespace(frame: FrameType) -> dict[str, Any] | None:
        """The dict that a module, a class body or `exec` keeps its variables in."""
        found: Any = frame.f_locals
        return found if is_a(found, dict) else None

else:
    # Indexes into `_PyInterpreterFrame`, seen as an array of pointers.
    _NAMESPACE = 3 if sys.version_info < (3, 12) else 5
    _FIRST_VARIABLE = 8 + 8 // _WORD

    def _slot(frame: FrameType, index: int) -> Any:
        """Raises ValueError if the slot is empty."""
        # The record moves when its function returns. This pointer aliases the frame's `f_frame`
        # field, so one uninterruptible C call follows it, reads the slot and takes a reference.
        f_frame = id(frame) + object.__basicsize__ + _WORD
        return ctypes.POINTER(ctypes.py_object).from_address(f_frame)[index]

    def variables(frame: FrameType) -> list[tuple[str, object]]:
        """The function's bound variables, with cells replaced by their contents."""
        code = frame.f_code
        cells = code.co_cellvars + code.co_freevars
        own_cells = tuple(name for name in code.co_cellvars if name not in code.co_varnames)
        found = []
        for index, name in enumerate(code.co_varnames + own_cells + code.co_freevars):
            with suppress(ValueError):
                value = _slot(frame, _FIRST_VARIABLE + index)
                # An argument is moved into its cell only once the function has started.
                if name in cells and type(value) is CellType:
                    value = value.cell_contents
                found.append((truncate(name), value))
        return found

    def namespace(frame: FrameType) -> dict[str, Any] | None:
        """The dict of a module, a class body or `exec`, or the copy that `locals()` left."""
        try:
            found = _slot(frame, _NAMESPACE)
        except ValueError:
            return None
        return found if is_a(found, dict) else None
