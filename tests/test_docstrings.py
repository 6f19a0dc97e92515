"""Every public name explains itself, and each of its parameters, in `help()`."""

import dataclasses
import importlib
import inspect
import re

import pytest

import memotable

MODULES = ["", ".resources", ".testing", ".torch", ".jax", ".dask"]
# Only memotable makes these, so their constructors are private.
RESULTS = {"DeviceBuffer", "Reclaimed", "Report", "Stats", "Transfer"}
# These have no underscore, but only memotable or Dask calls them.
INTERNAL = {"adopt", "cap", "forget", "in_library_pool", "setup", "teardown"}
INTERNAL |= {"check_device", "current", "forget_context", "on_device", "primary", "sweep"}


def public_objects(module):
    """The functions and classes of `__all__`, and the classes' methods and properties."""
    for name in module.__all__:
        if callable(obj := getattr(module, name)):
            yield name, obj
        if inspect.isclass(obj):
            for member, value in inspect.getmembers(obj):
                function = value.fget if isinstance(value, property) else value
                is_ours = inspect.isfunction(function) and "memotable" in function.__module__
                if is_ours and not member.startswith("_") and member not in INTERNAL:
                    yield f"{name}.{member}", function


def parameters(obj):
    if inspect.isclass(obj):
        if obj.__name__ in RESULTS or issubclass(obj, Exception):
            return []
        if obj is memotable.resources.Resource:  # A protocol has no constructor.
            return []
    return [name for name in inspect.signature(obj).parameters if name != "self"]


def described(obj, heading):
    """The names that a Google-style section of the docstring describes, in order."""
    section = inspect.cleandoc(obj.__doc__ or "").partition(f"\n{heading}:\n")[2].split("\n\n")[0]
    return re.findall(r"^    \**(\w+): \S", section, re.MULTILINE)


@pytest.fixture(params=[f"memotable{suffix}" for suffix in MODULES])
def public(request):
    if request.param == "memotable.dask":
        pytest.importorskip("distributed")
    objects = dict(public_objects(importlib.import_module(request.param)))
    assert objects
    return objects


def test_every_public_callable_has_a_docstring_with_a_summary_line(public):
    # A dataclass without a docstring gets its signature for one, which has no full stop.
    summaries = {name: (obj.__doc__ or "").split("\n\n")[0].strip() for name, obj in public.items()}
    assert [name for name, text in summaries.items() if "\n" in text or text[-1:] != "."] == []


def test_args_describes_each_parameter_and_no_other(public):
    documented = {name: described(obj, "Args") for name, obj in public.items()}
    assert documented == {name: parameters(obj) for name, obj in public.items()}


@pytest.mark.parametrize("cls", [memotable.Stats, memotable.Reclaimed])
def test_attributes_describes_each_public_field(cls):
    fields = [field.name for field in dataclasses.fields(cls) if not field.name.startswith("_")]
    assert described(cls, "Attributes") == fields
