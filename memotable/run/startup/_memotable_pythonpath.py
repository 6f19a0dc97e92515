"""Keeps this folder on the PYTHONPATH of child processes, and out of the program's sight.

A program may test, default or replace that variable, so `os.environ` shows only its own value. The
folder is put back in the few calls through which Python sets a variable or starts a process.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any

FOLDER = os.path.dirname(os.path.abspath(__file__))
_NAME, _RUN = "PYTHONPATH", "MEMOTABLE_RUN"


def with_folder(value: "str | None") -> str:
    """An empty value is marked by a second copy, since an empty entry would mean "here"."""
    own = _without_folder(value)
    return FOLDER if own is None else FOLDER + os.pathsep + (own or FOLDER)


def _without_folder(value: "str | None") -> "str | None":
    if value is None or value == FOLDER:
        return None
    return os.pathsep.join(entry for entry in value.split(os.pathsep) if entry != FOLDER)


def hide_folder() -> None:
    if _RUN in os.environ and os.name == "posix":
        _pass_folder_on()
    own = _without_folder(os.environ.get(_NAME))
    if own is None:
        os.environ.pop(_NAME, None)
    else:
        os.environ[_NAME] = own


def _for_child(variables: "Mapping[Any, Any]") -> "Mapping[Any, Any]":
    named = {os.fsdecode(name): value for name, value in variables.items()}
    if _RUN not in named:
        return variables
    return {**named, _NAME: with_folder(os.fsdecode(named[_NAME]) if _NAME in named else None)}


def _lines_for_child(lines: "list[bytes]") -> "list[bytes]":
    variables = _for_child(dict(line.partition(b"=")[::2] for line in lines))
    return [os.fsencode(name) + b"=" + os.fsencode(value) for name, value in variables.items()]


def _pass_folder_on() -> None:
    import _posixsubprocess

    set_variable, unset_variable = os.putenv, os.unsetenv

    def putenv(name: "Any", value: "Any") -> None:
        is_path = os.fsdecode(name) == _NAME
        set_variable(name, with_folder(os.fsdecode(value)) if is_path else value)

    def unsetenv(name: "Any") -> None:
        if os.fsdecode(name) == _NAME:
            set_variable(name, FOLDER)
        else:
            unset_variable(name)

    _replace(os, "putenv", putenv)
    _replace(os, "unsetenv", unsetenv)
    for name in "execve", "posix_spawn", "posix_spawnp":
        if hasattr(os, name):
            _replace(os, name, _changing(getattr(os, name), 2, _for_child))
    os.supports_fd.add(os.execve)
    fork_exec = _changing(_posixsubprocess.fork_exec, 5, _lines_for_child)
    _replace(_posixsubprocess, "fork_exec", fork_exec)
    if hasattr(sys.modules.get("subprocess"), "_fork_exec"):  # A .pth file has imported it.
        vars(sys.modules["subprocess"])["_fork_exec"] = fork_exec


def _changing(
    stock: "Callable[..., Any]", position: int, change: "Callable[[Any], Any]"
) -> "Callable[..., Any]":
    """Wrap a call whose argument at `position` is a child's environment, or None for our own."""

    def changed(environment: "Any") -> "Any":
        try:
            return change(environment)
        except (AttributeError, TypeError):  # It is None, or the stock call will refuse it.
            return environment

    def start(*arguments: "Any", **options: "Any") -> "Any":
        if "env" in options:
            options["env"] = changed(options["env"])
        changes = (changed(each) if at == position else each for at, each in enumerate(arguments))
        return stock(*changes, **options)

    return start


def _replace(module: "Any", name: str, wrapper: "Any") -> None:
    wrapper.__name__ = wrapper.__qualname__ = name
    wrapper.__module__, wrapper.__doc__ = module.__name__, getattr(module, name).__doc__
    setattr(module, name, wrapper)
